package model

import (
	"slices"

	"github.com/udpfab/udpfab/rxd"
)

// finish heals the outages, and checks that everything owed arrives, that every
// address works, and that the endpoints then fall silent and forget each other.
// Loss, reordering and the like go on.
func (w *world) finish() {
	w.await(1000*w.timeout, func() bool { return w.faults == 0 })
	w.run(w.timeout + 1)
	w.logf("healed")
	for _, n := range w.nodes {
		for _, r := range n.pending {
			if r.Kind == rxd.OpRecv && r.claimed == nil && r.Flags&rxd.MultiRecv == 0 && !n.hasArriving(r.matches) {
				w.checkNoneWaits(r)
			}
		}
		w.openGate(n, 1<<32)
	}
	w.receiveAll()
	// The first round may find a broken session, and so the second may not.
	for range 2 {
		for _, n := range w.nodes {
			for _, peer := range w.nodes {
				if !peer.nat {
					w.post(w.newMessage(n, peer, w.rand.IntN(100)))
				}
			}
		}
		w.receiveAll()
	}
	w.checkSilence()

	for _, n := range w.nodes {
		n.leaving, n.swept = true, true
		w.must(n.ep.Close())
		w.bury(n)
	}
	w.checkHistory()
}

// receiveAll receives until no operation is pending and no message waits.
func (w *world) receiveAll() {
	w.cancelReceives()
	var open [maxNodes][2]*op
	var stuck *op
	supply := func() {
		stuck = nil
		for i, n := range w.nodes {
			for kind, r := range open[i] {
				if r == nil || r.ended != 0 {
					open[i][kind] = w.receiveAny(n, rxd.Alloc|messageKinds[kind])
				}
			}
			w.claim(n)
			if len(n.claims) > 0 {
				stuck = n.claims[0]
			}
			for _, o := range n.pending {
				if o.untracked && o.taker == nil && o.peer.born < o.posted ||
					!o.untracked && (o.Kind != rxd.OpRecv || o.claimed != nil) {
					stuck = o
					break
				}
			}
		}
	}
	// A receive that completes at once makes no event, so look again until none does.
	settled := func() bool {
		for supply(); slices.ContainsFunc(w.nodes, func(n *node) bool { return !n.caughtUp() }); supply() {
			w.observe()
		}
		return stuck == nil
	}
	if !w.await(100*w.timeout, settled) {
		w.failf("guarantee 1: %v never ends", stuck)
	}
	// What failed at its sender, or was injected, may still be on its way.
	w.await(3*w.timeout, func() bool { settled(); return false })
	w.cancelReceives()
}

// messageKinds has the flags of the two kinds of message, which no one receive can match.
var messageKinds = [...]rxd.Flags{0, rxd.Tagged}

// receiveAny posts a receive that matches every message of its kind. It returns nil if that is refused.
func (w *world) receiveAny(n *node, flags rxd.Flags) *op {
	r := w.newOp(n, rxd.OpRecv, nil)
	r.Flags = flags
	if flags&rxd.Tagged != 0 {
		r.Ignore = ^uint64(0)
	}
	if !w.postReceive(r) {
		return nil
	}
	return r
}

func (w *world) cancelReceives() {
	for _, n := range w.nodes {
		w.cancelAll(n, func(o *op) bool { return o.Kind == rxd.OpRecv })
	}
}

// checkSilence runs with nothing pending.
func (w *world) checkSilence() {
	w.run(3 * w.timeout)
	sent := w.net.Stats.Sent
	w.logf("silence")
	if !w.await(30*w.timeout, w.net.Idle) || w.net.Stats.Sent != sent {
		w.failf("guarantee 6: with nothing pending, %d packets were sent; timers left: %v", w.net.Stats.Sent-sent, !w.net.Idle())
	}
	for _, n := range w.nodes {
		inserted, own := len(w.known(n)), 0
		if _, ok := n.ep.PeerStats(n.handles[n.index]); ok {
			own = 1
		}
		if s := n.ep.Stats(); s.Peers != own || s.Unexpected != 0 || n.ep.AV().Len() != inserted {
			w.failf("guarantee 4: %v is left with %d sessions, %d bytes of messages and %d strangers",
				n, s.Peers-own, s.Unexpected, n.ep.AV().Len()-inserted)
		}
	}
}

// checkHistory runs once every endpoint has closed.
func (w *world) checkHistory() {
	for _, o := range w.ops {
		if !isPoison(o.buf) || !isPoison(o.Result) {
			w.failf("guarantee 1: the buffer of %v was written after it ended", o)
		}
		if c := o.Counter; c != nil && o.Flags&rxd.Silent != 0 && value(c)+c.Errors() != 1 {
			w.failf("guarantee 1: %v counted %d successes and %d failures", o, value(c), c.Errors())
		}
	}
	w.checkFences()
	for _, r := range w.regions {
		w.checkRegion(r)
	}
	for _, n := range w.nodes {
		w.checkMessages(n)
		for _, p := range n.past {
			if p.shared != nil {
				w.checkShared(p.shared)
			}
		}
	}
}
