package model

import (
	"encoding/binary"

	"github.com/udpfab/udpfab/rxd"
)

// sharedWords are counters that every node adds to. Each operation adds 1 to two
// bits of its own, so a value shows which have been applied, and how often.
type sharedWords struct {
	owner *process
	key   uint64
	mem   []byte
	adds  []*op
}

const addsPerWord = 32

func (w *world) sharedAdd(n *node) { w.postAdd(n, 0) }

func (w *world) postAdd(n *node, threshold uint64) {
	o := w.newOp(n, rxd.OpFetch, w.peerOf(n))
	target := o.peer
	if target.leaving {
		return
	}
	if target.shared == nil {
		mem := make([]byte, 1024)
		r, err := target.ep.Register(mem, rxd.RemoteRead|rxd.RemoteWrite)
		w.must(err)
		target.shared = &sharedWords{owner: target.process, key: r.Key(), mem: mem}
	}
	s := target.shared
	i := uint64(len(s.adds))
	o.words, o.threshold, o.size = s, threshold, 8
	o.Datatype, o.AtomicOp = rxd.Uint64, rxd.AtomicSum
	o.Key, o.Offset, o.Operand = s.key, i/addsPerWord*8, 1<<(i%addsPerWord*2)
	w.vary(o)
	w.post(o)
}

// checkShared checks that each addition was applied once at most, and that those
// which succeeded have one order that agrees with time.
func (w *world) checkShared(s *sharedWords) {
	for i, o := range s.adds {
		times := binary.LittleEndian.Uint64(s.mem[o.Offset:]) / o.Operand & 3
		if times > 1 || times == 0 && o.err == nil || times == 1 && o.notSent() || o.fetched&(3*o.Operand) != 0 {
			w.failf("guarantee 2: %v was applied %d times, and ended with %v", o, times, o.err)
		}
		for _, a := range s.adds[i-i%addsPerWord : i] {
			if a.err != nil || o.err != nil {
				continue
			}
			first, second := a, o
			if o.fetched&a.Operand == 0 {
				first, second = o, a
			}
			inOrder := a.ended < o.posted || a.by == o.by && a.keepsOrder() && o.keepsOrder()
			if (first.fetched|first.Operand)&^second.fetched != 0 || inOrder && first != a {
				w.failf("guarantee 3: %v fetched %#x and %v fetched %#x", a, a.fetched, o, o.fetched)
			}
		}
	}
}
