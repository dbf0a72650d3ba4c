package model

import (
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// receiveModes are all the ways to receive. A Claim without Peek follows one with it.
var receiveModes = []rxd.Flags{
	0, rxd.Alloc, rxd.MultiRecv, rxd.Discard,
	rxd.Peek, rxd.Peek | rxd.Claim, rxd.Peek | rxd.Discard,
	rxd.Claim, rxd.Claim | rxd.Alloc, rxd.Claim | rxd.Discard,
}

func metDyingSender(mode rxd.Flags) string { return fmt.Sprint("a dying sender met ", mode) }

// dieInMidMessage has n crash while a message of its own is arriving, and a
// receive of any mode meet what there is of that message.
func (w *world) dieInMidMessage(n *node) {
	to := w.other(n)
	if w.twins || !to.running() || n.handles[to.index] == av.Any {
		return
	}
	m := w.newMessage(n, to, pick(w, 60_000, 200_000)+w.rand.IntN(1000))
	receive := func(mode rxd.Flags) *op {
		r := w.newOp(to, rxd.OpRecv, nil)
		r.Flags, r.Tag = mode|m.Flags&rxd.Tagged, m.Tag
		w.postReceive(r)
		return r
	}
	first, before := receive(0), to.ep.Stats().BytesReceived
	target := to.process
	if !w.post(m) {
		return
	}
	begun := w.await(w.timeout/4, func() bool { return target.ep.Stats().BytesReceived > before+3000 })
	if !begun || m.ended != 0 || !n.running() || !to.running() {
		return
	}
	w.crash(n)
	if first.posted != 0 {
		w.cancelOp(first)
	}
	mode := pick(w, receiveModes...)
	if m.taker == nil {
		w.counts[metDyingSender(mode)]++
	}
	if mode&(rxd.Peek|rxd.Claim) == rxd.Claim {
		receive(rxd.Peek | rxd.Claim)
		w.claimWith(to, mode)
	} else {
		receive(mode)
	}
}
