package rxd

import (
	"errors"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/udpx"
)

// A server restarts with no gap by leaving its port to its successor while it drains. The
// kernel, or a balancer, goes on sending it the flows that it has. So a client that it
// turns away moves: its next session with that address leaves from another port.

// Vacate implements session.Host.
func (h *layerHost) Vacate() error {
	set := (*engineSet)(h)
	set.mu.Lock() // No shard starts from here on.
	again := set.vacated.Swap(true)
	set.mu.Unlock()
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

// vacate keeps only the flows of the sessions that there are.
func (e *Endpoint) vacate() error {
	e.engine.Lock()
	defer e.engine.Unlock()
	if e.life.phase == closed {
		return e.life.cause
	}
	var flows []udpx.Route
	kept := make(map[udpx.Route]int)
	for s := range e.peers.sessions.All {
		s.attachment.flows = s.attachment.carrier.Flows()
		flows = append(flows, s.attachment.flows...)
		for _, flow := range s.attachment.flows {
			kept[flow]++
		}
	}
	if err := e.link.Vacate(flows); err != nil {
		return err
	}
	e.attached.kept = kept
	e.engine.Notify() // It now waits on other sockets.
	return nil
}

// releaseFlows leaves an ended session's flows to the successor, unless another session has them too.
func (a *attachment) releaseFlows() {
	kept := a.e.attached.kept
	for _, flow := range a.flows {
		if kept[flow] == 1 {
			a.e.link.ReleaseFlow(flow)
		}
		if kept[flow] > 0 {
			kept[flow]--
		}
	}
}

// A moveTable has the addresses that we dial from another port than our own.
type moveTable struct {
	any    atomic.Bool
	mu     sync.Mutex
	byAddr map[netip.AddrPort]move
}

type move struct {
	dialer int
	until  time.Time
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
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if t.byAddr == nil {
		t.byAddr = make(map[netip.AddrPort]move)
	}
	maps.DeleteFunc(t.byAddr, func(_ netip.AddrPort, m move) bool { return now.After(m.until) })
	t.byAddr[addr] = move{(t.byAddr[addr].dialer + 1) % restartPorts, now.Add(moveMemory)}
	t.any.Store(true)
}

// goHome has the next session with addr leave from our own port.
func (t *moveTable) goHome(addr netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byAddr, addr)
	t.any.Store(len(t.byAddr) > 0)
}

// dialerFor returns the place of the dialer for an address, which is 0 unless that has moved.
func (t *moveTable) dialerFor(addr netip.AddrPort) int {
	if !t.any.Load() {
		return 0
	}
	t.mu.Lock()
	m, moved := t.byAddr[addr]
	t.mu.Unlock()
	if moved && time.Now().After(m.until) {
		t.goHome(addr)
		return 0
	}
	return m.dialer
}

// homeOfHandle returns the engine that dials an inserted handle.
func (set *engineSet) homeOfHandle(h av.Addr) *Endpoint {
	if !set.moves.any.Load() {
		return set.front
	}
	entry, ok := set.front.peers.vector.Lookup(uint64(h.WithContext(0)))
	if !ok || entry.Stranger {
		return set.front
	}
	return set.restartDialer(set.moves.dialerFor(entry.Addr))
}

// isFromOtherPort reports whether the session leaves from a port that the program does not know of.
func (a *attachment) isFromOtherPort() bool { return a.e.local.Port() != a.e.front.local.Port() }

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
