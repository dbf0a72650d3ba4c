package rxd

import (
	"bytes"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// An inbox takes work from those who may not take the endpoint's lock: counters,
// queues, other contexts, the link's ICMP errors and offloaded jobs.
type inbox struct {
	pending atomic.Bool
	// forwarding says that the poll is taking a forwarded packet. The endpoint's lock guards it.
	forwarding bool

	mu       sync.Mutex
	calls    []func(now clock.Instant)
	arrivals [ownWork + 1]int // how many of the calls are for each
}

// An arrival is a kind of call. Each that the network causes has a bound of its own, so that a
// flood of one costs nothing of another. Those beyond it are dropped, as the network may drop any.
type arrival uint8

const (
	forwardedPacket arrival = iota
	icmpError
	ownWork // It is never dropped.

	maxArrivals = 1024
)

// poke has the endpoint look at its inbox and its tallies.
func (e *Endpoint) poke() {
	e.inbox.pending.Store(true)
	e.engine.Notify()
}

// takeForwarded takes a datagram that has come to another context or shard. e may be nil.
func (e *Endpoint) takeForwarded(p udpx.Packet) {
	p.Data = bytes.Clone(p.Data)
	e.callIfRoom(forwardedPacket, func(now clock.Instant) {
		e.inbox.forwarding = true
		e.wire.Receive(now, &p)
		e.inbox.forwarding = false
	})
}

// callIfRoom has the next poll call f, unless that kind is at its bound. e may be nil.
func (e *Endpoint) callIfRoom(kind arrival, f func(now clock.Instant)) {
	if e == nil {
		return
	}
	e.inbox.mu.Lock()
	if kind == ownWork || e.inbox.arrivals[kind] < maxArrivals {
		e.inbox.arrivals[kind]++
		e.inbox.calls = append(e.inbox.calls, f)
	}
	e.inbox.mu.Unlock()
	e.poke()
}

// callInPoll has the next poll call f.
func (e *Endpoint) callInPoll(f func(now clock.Instant)) { e.callIfRoom(ownWork, f) }

// offload runs job on another goroutine, and afterwards done in the poll.
func (e *Endpoint) offload(job func(), done func(now clock.Instant)) {
	run := func() {
		job()
		e.callInPoll(done)
	}
	if e.simulated {
		run() // Simulated time would not wait for a goroutine.
		return
	}
	go run()
}

func (e *Endpoint) drainInbox(now clock.Instant) {
	in := &e.inbox
	in.pending.Store(false)
	in.mu.Lock()
	calls := in.calls
	in.calls = nil
	clear(in.arrivals[:])
	in.mu.Unlock()
	for _, f := range calls {
		f(now)
	}
	e.completions.remote.settleRead()
}

// onICMP takes an error from inside the link. Contexts share a port, so the kernel
// may have told another than the one that sent the packet.
func (e *Endpoint) onICMP(said udpx.ICMPError, quote []byte) {
	sender := e
	var h wire.Header
	if h.Parse(quote) == nil && int(h.From) < len(e.group.contexts) {
		sender = e.group.contexts[h.From].Load()
	}
	quote = bytes.Clone(quote)
	tell := func(to *Endpoint) {
		to.callIfRoom(icmpError, func(now clock.Instant) { to.wire.Complained(now, &said, quote) })
	}
	tell(sender)
	e.eachOtherShard(tell) // A packet does not say which shard has sent it.
}
