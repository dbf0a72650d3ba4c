package main

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/udpfab/udpfab/rxd"
)

// onMemory returns a program whose server offers a region and drops any message.
// The client gets a window of accesses, each to its own part of that region.
func onMemory(client func(e *endpoint, accesses []rxd.Op)) program {
	return func(p *process) {
		e := p.open()
		if p.Server {
			p.greeting.Key = must(e.Register(payload(p.window*p.size), rxd.RemoteRead|rxd.RemoteWrite)).Key()
			repeat(func() {
				e.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Discard})
				e.completions() // Even if no message comes, waiting is what polls.
			})
			return
		}
		ops := receives(p.window, p.size)
		for i := range ops {
			op := &ops[i]
			op.Kind, op.Peer, op.Key, op.Offset = p.accesses[i%len(p.accesses)], e.peer, p.Peer.Key, uint64(i*p.size)
		}
		client(e, ops)
	}
}

// repeatAccesses touches as much memory as a stream of messages does: one source,
// and a destination for each operation in flight.
func repeatAccesses(e *endpoint, ops []rxd.Op) {
	for i := range ops {
		switch op := &ops[i]; op.Kind {
		case rxd.OpWrite:
			op.Buf = ops[0].Buf
		case rxd.OpRead:
			op.Offset = 0
		case rxd.OpFetch:
			op.Buf, op.AtomicOp, op.Datatype, op.Operand = nil, rxd.AtomicSum, rxd.Uint64, 1
		}
	}
	if e.window > 1 {
		e.keepInFlight(ops)
		return
	}
	e.timeTrips(func() {
		e.post(ops...)
		e.completions()
	})
}

// keepInFlight posts each operation again when it ends. Their IDs are their indexes.
func (e *endpoint) keepInFlight(ops []rxd.Op) {
	again := slices.Clone(ops)
	repeat(func() {
		e.post(again...)
		entries := e.completions()
		again = again[:0]
		for i := range entries {
			again = append(again, ops[entries[i].ID])
		}
		e.count(len(entries), len(entries)*e.size)
	})
}

// sendHeartbeats times small sends, each until a receive has taken it, while
// another goroutine keeps an ordered transfer going.
func sendHeartbeats(e *endpoint, accesses []rxd.Op) {
	repeat(func() { must(e.Do(background, accesses[0])) })
	beat := rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete | e.flags, Peer: e.peer, Buf: payload(small)}
	e.timeTrips(func() { must(e.Do(background, beat)) })
}

func mixAccesses(e *endpoint, accesses []rxd.Op) {
	for i := range accesses {
		accesses[i].Flags = e.flags
	}
	e.keepInFlight(accesses)
}

// matchAmong has an endpoint send to itself, so that no network hides the cost of matching.
// A crowd of sends or of receives waits. Each turn matches one at random, and replaces it.
func matchAmong(waiting rxd.Kind) program {
	return func(p *process) {
		p.config.RxDepth, p.config.MaxUnexpected = 1<<17, 1<<30
		e := p.openUnwatched(p.config)
		self := must(e.AV().Insert(e.LocalAddr()))
		turn := []rxd.Op{
			{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject | rxd.Silent, Peer: self, Buf: payload(p.size)},
			{Kind: rxd.OpRecv, Flags: rxd.Tagged, Buf: payload(p.size)},
		}
		if waiting == rxd.OpSend {
			slices.Reverse(turn)
		}
		for tag := range uint64(p.crowd) {
			turn[1].Tag = tag
			e.post(turn[1])
		}
		repeat(func() {
			tag := rand.Uint64N(uint64(p.crowd))
			turn[0].Tag, turn[1].Tag = tag, tag
			e.post(turn...)
			if c := e.nextMessage(); c.Tag != tag {
				fail(fmt.Errorf("tag %d matched tag %d", tag, c.Tag))
			}
			p.count(1, 0)
		})
	}
}
