package rxd

import (
	"bytes"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

// An inbox takes work from those who may not take the endpoint's lock: counters,
// queues, other contexts and offloaded jobs.
type inbox struct {
	pending atomic.Bool
	// draining says that the poll is taking the packets. The endpoint's lock guards it.
	draining bool

	mu      sync.Mutex
	packets []udpx.Packet
	calls   []func(now clock.Instant)
}

// maxForwarded bounds the packets in an inbox. More are dropped, like any loss.
const maxForwarded = 1024

// backlog returns how many calls wait for a poll.
func (in *inbox) backlog() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.calls)
}

// poke has the endpoint look at its inbox and its tallies.
func (e *Endpoint) poke() {
	e.inbox.pending.Store(true)
	e.engine.Notify()
}

// forward passes on a datagram that a NIC joined to another context's train.
func (g *group) forward(to uint8, p udpx.Packet) {
	if e := g.contexts[to].Load(); e != nil {
		e.takeForwarded(p)
	}
}

// takeForwarded takes a datagram that has come to another context or shard.
func (e *Endpoint) takeForwarded(p udpx.Packet) {
	e.inbox.mu.Lock()
	if len(e.inbox.packets) < maxForwarded {
		p.Data = bytes.Clone(p.Data)
		e.inbox.packets = append(e.inbox.packets, p)
	}
	e.inbox.mu.Unlock()
	e.poke()
}

// callInPoll has the next poll call f.
func (e *Endpoint) callInPoll(f func(now clock.Instant)) {
	e.inbox.mu.Lock()
	e.inbox.calls = append(e.inbox.calls, f)
	e.inbox.mu.Unlock()
	e.poke()
}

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
	packets, calls := in.packets, in.calls
	in.packets, in.calls = nil, nil
	in.mu.Unlock()
	in.draining = true
	for i := range packets {
		e.channels.wire.Receive(now, &packets[i])
	}
	in.draining = false
	for _, f := range calls {
		f(now)
	}
	e.completions.remote.settleRead()
}
