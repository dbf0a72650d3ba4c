package rxd

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

// A server restarts with no gap by leaving its port to its successor while it drains. The
// kernel, or a balancer, goes on sending it the flows that it has. So a client that it
// turns away moves: its next session with that address leaves from another port.

// Vacate implements session.Host.
func (set *engineSet) Vacate() error {
	set.mu.Lock()           // No shard starts from here on.
	if set.network == nil { // Without further engines it could not dial afterwards.
		set.mu.Unlock()
		return errors.ErrUnsupported
	}
	again, occupant := set.vacated.Swap(true), set.occupant
	set.occupant = nil
	set.mu.Unlock()
	if occupant != nil {
		return occupant.vacate()
	}
	if again {
		return nil
	}
	err := set.front.vacate()
	if err != nil {
		set.vacated.Store(false)
		return err
	}
	set.front.eachOtherShard(func(e *Endpoint) { err = errors.Join(err, e.vacate()) })
	return err
}

// Occupy implements session.Host. A socket cannot listen again, so a further engine does.
func (set *engineSet) Occupy() (err error) {
	for _, former := range set.front.allEngines()[1:] {
		if !former.dialsOnly && former.shards == 0 && former.hasDrained() {
			set.mu.Lock()
			set.all.Store(new(without(slices.Clone(*set.all.Load()), former)))
			set.mu.Unlock()
			_ = former.Close() // It can get no session any more, and has nothing to lose.
			set.front.ledger.retire(former)
		}
	}
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.vacated.Load() && set.occupant == nil && !set.closed {
		set.occupant, err = set.open(role{set: set})
	}
	return err
}

func (e *Endpoint) hasDrained() bool {
	e.engine.Lock()
	defer e.engine.Unlock()
	return e.attached.kept != nil && e.peers.live.Load() == 0
}

// A vacater is a link that can leave its port to a successor, as that of udpx.Sockets can.
type vacater interface {
	Vacate(flows []udpx.Route) (release func(udpx.Route), err error)
}

// vacate keeps only the flows of the sessions that there are.
func (e *Endpoint) vacate() error {
	e.engine.Lock()
	defer e.engine.Unlock()
	if e.phase == closed {
		return e.cause
	}
	kept := make(map[udpx.Route]int)
	for s := range e.peers.sessions.All {
		if s.native != nil {
			s.attachment.flows = s.native.Flows()
		}
		for _, flow := range s.attachment.flows {
			kept[flow]++
		}
	}
	v, ok := udpx.As[vacater](e.link.opened)
	if !ok {
		return errors.ErrUnsupported
	}
	release, err := v.Vacate(slices.Collect(maps.Keys(kept)))
	if err != nil {
		return err
	}
	e.attached.kept, e.attached.releaseFlow = kept, release
	e.engine.Notify() // It now waits on other sockets.
	return nil
}

// keepFlows reports whether the packets of a session that a peer opens will go on arriving.
// After a Vacate only those of a kept flow do, and it returns that.
func (e *Endpoint) keepFlows(c channel.Conn) (flows []udpx.Route, reachable bool) {
	if e.attached.kept == nil {
		return nil, true
	}
	flows = c.(*native.Conn).Flows()[:1]
	return flows, e.attached.kept[flows[0]] > 0
}

// holdFlows has the session share flows that are kept already. a may be nil if there are none.
func (a *attachment) holdFlows(flows []udpx.Route) {
	for _, flow := range flows {
		a.e.attached.kept[flow]++
		a.flows = append(a.flows, flow)
	}
}

// releaseFlows leaves an ended session's flows to the successor, unless another session has them too.
func (a *attachment) releaseFlows() {
	kept := a.e.attached.kept
	for _, flow := range a.flows {
		if kept[flow] == 1 {
			a.e.attached.releaseFlow(flow)
		}
		if kept[flow] > 0 {
			kept[flow]--
		}
	}
}

// A moveTable has the addresses that we dial from another port than our own.
type moveTable struct {
	byAddr sync.Map     // the place of each one's dialer, as an *int
	recent atomic.Int32 // the moves of the last moveMemory; with none, byAddr is empty
}

const (
	// restartPorts is how many ports take turns, our own included.
	restartPorts = 8
	// moveMemory outlasts a flow in Linux's connection tracking, which is kept for two minutes.
	moveMemory = 3 * time.Minute
	// otherPortWait is how long an opening from another port than ours may take. A
	// firewall may admit only that one.
	otherPortWait = time.Second
)

// advance has the next session with addr leave from the next port.
func (t *moveTable) advance(addr netip.AddrPort) {
	place := new((t.dialerFor(addr) + 1) % restartPorts)
	t.recent.Add(1)
	t.byAddr.Store(addr, place)
	time.AfterFunc(moveMemory, func() {
		t.byAddr.CompareAndDelete(addr, place)
		t.recent.Add(-1)
	})
}

// dialerFor returns the place of the dialer for an address, which is 0 unless that has moved.
func (t *moveTable) dialerFor(addr netip.AddrPort) int {
	if place, moved := t.byAddr.Load(addr); moved {
		return *place.(*int)
	}
	return 0
}

// hasMoved reports whether the session leaves from another port than ours, which it could have used.
func (a *attachment) hasMoved() bool { return a.e.dialsOnly && !a.e.set.vacated.Load() }

// abortUnlessOpenSoon gives up an opening for which there is another way.
func (a *attachment) abortUnlessOpenSoon() {
	time.AfterFunc(otherPortWait, func() {
		a.e.engine.Lock()
		defer a.e.unlock()
		if !a.opened {
			a.Abort()
		}
	})
}
