package main

import (
	"fmt"
	"math/rand/v2"

	"github.com/udpfab/udpfab/rxd"
)

// serveMemory only waits: no entry comes, but waiting is what polls.
func (e *endpoint) serveMemory() error {
	region, err := e.Register(payload(e.Window*e.Size), rxd.RemoteRead|rxd.RemoteWrite)
	if err != nil {
		return err
	}
	e.m.ready(greeting{Addr: e.LocalAddr(), Key: region.Key()})
	_, err = e.completions()
	return err
}

// accessMemory touches as much memory as a stream of messages does: one source,
// and a destination for each operation in flight.
func (e *endpoint) accessMemory() error {
	ops, source := receives(e.Window, e.Size), payload(e.Size)
	for i := range ops {
		op := &ops[i]
		op.Peer, op.Key = e.peer, e.Peer.Key
		switch e.Pattern {
		case read:
			op.Kind = rxd.OpRead
		case write:
			op.Kind, op.Buf, op.Offset = rxd.OpWrite, source, uint64(i*e.Size)
		default:
			op.Kind, op.Buf, op.AtomicOp, op.Datatype, op.Operand = rxd.OpFetch, nil, rxd.AtomicSum, rxd.Uint64, 1
		}
	}
	if e.Window == 1 {
		return e.m.timeTrips(func() error {
			if err := e.post(ops...); err != nil {
				return err
			}
			_, err := e.completions()
			return err
		})
	}
	return e.keepInFlight(ops)
}

// keepInFlight posts each operation again when it ends. Their IDs are their indexes.
func (e *endpoint) keepInFlight(ops []rxd.Op) error {
	for again := append([]rxd.Op(nil), ops...); ; {
		if err := e.post(again...); err != nil {
			return err
		}
		entries, err := e.completions()
		if err != nil {
			return err
		}
		again = again[:0]
		for i := range entries {
			again = append(again, ops[entries[i].ID])
		}
		e.m.count(len(entries), len(entries)*e.Size)
	}
}

// call has each goroutine make requests under a tag of its own.
func (e *endpoint) call() error {
	for tag := range uint64(e.Flows) {
		request := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Peer: e.peer, Buf: payload(e.Size)}
		reply := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, Peer: e.peer, Buf: payload(e.Size)}
		e.m.spawn(func() error {
			return e.m.timeTrips(func() error {
				if _, err := e.Do(background, request); err != nil {
					return err
				}
				_, err := e.Do(background, reply)
				return err
			})
		})
	}
	select {}
}

// answerCalls returns each request under its tag.
func (e *endpoint) answerCalls() error {
	recvs := receives(e.Flows, e.Size)
	for i := range recvs {
		recvs[i].Flags, recvs[i].Ignore = rxd.Tagged, ^uint64(0)
	}
	for ops := append([]rxd.Op(nil), recvs...); ; {
		if err := e.post(ops...); err != nil {
			return err
		}
		entries, err := e.completions()
		if err != nil {
			return err
		}
		ops = ops[:0]
		for i := range entries {
			c := &entries[i]
			reply := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject | rxd.Silent, Tag: c.Tag, Peer: c.Peer, Buf: c.Buf}
			ops = append(ops, reply, recvs[c.ID])
		}
	}
}

// runMatching has an endpoint send to itself, so that no network hides the cost
// of matching. Each turn matches one of the Crowd at random, and replaces it.
func runMatching(j job, m *meter) error {
	cfg := j.config()
	cfg.RxDepth, cfg.MaxUnexpected = 1<<17, 1<<30
	e, err := openEndpoint(j, m, cfg)
	if err != nil {
		return err
	}
	self, err := e.AV().Insert(e.LocalAddr())
	if err != nil {
		return err
	}
	send := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.Inject | rxd.Silent, Peer: self, Buf: payload(j.Size)}
	recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Buf: payload(j.Size)}
	turn := []rxd.Op{send, recv}
	if j.Pattern == waiting {
		turn = []rxd.Op{recv, send}
	}
	for tag := range uint64(j.Crowd) {
		turn[1].Tag = tag
		if err := e.post(turn[1]); err != nil {
			return err
		}
	}
	m.ready(greeting{})
	for {
		tag := rand.Uint64N(uint64(j.Crowd))
		turn[0].Tag, turn[1].Tag = tag, tag
		if err := e.post(turn...); err != nil {
			return err
		}
		c, err := e.nextMessage()
		if err != nil {
			return err
		}
		if c.Tag != tag {
			return fmt.Errorf("tag %d matched tag %d", tag, c.Tag)
		}
		m.count(1, 0)
	}
}
