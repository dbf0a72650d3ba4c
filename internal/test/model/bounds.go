package model

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// This file checks that things end in bounded time, and that a healthy peer is
// served quickly whatever another does.

// pingSize is enough for pings, acks and handshakes, and too little for data.
const pingSize = 400

// passOnlyPings has a path drop the rest. Operations on memory need nothing of
// the peer's application, so one that cannot get through must fail.
func (w *world) passOnlyPings(n *node) {
	peer, length, since := w.other(n), pick(w, w.outageLength(), 10*w.timeout), w.now()
	d := &n.to[peer.index]
	if d.pingsOnly {
		return
	}
	d.pingsOnly = true
	w.outage(n, peer, length, false)
	w.during(length, func() {
		d.pingsOnly = false
		if n.paused || !n.caughtUp() || length < 10*w.timeout {
			return
		}
		for _, o := range n.pending {
			waited := w.now().Sub(max(since, o.postedAt, n.pausedAt, peer.pausedAt))
			if o.peer == peer && o.Kind == rxd.OpWrite && o.size > pingSize && waited > 4*n.cfg.PeerTimeout && !n.hasPendingSend(peer) {
				w.failf("guarantee 1: %v has made no progress in %v", o, waited)
			}
		}
	})
}

func (o *op) needsApplication() bool { return o.Kind == rxd.OpSend || o.Flags&rxd.HasData != 0 }

// hasPendingSend reports whether a message may be waiting for peer's application,
// with other operations behind it.
func (n *node) hasPendingSend(peer *node) bool {
	return slices.ContainsFunc(n.pending, func(o *op) bool { return (o.peer == peer || peer == nil) && o.needsApplication() })
}

// shutdownTimeouts allows for peers that are paused or cut off one after another.
const shutdownTimeouts = 40

// cancelWaitsForApplications cancels n's sends, and reports whether none is left.
func (w *world) cancelWaitsForApplications(n *node) bool {
	for _, o := range slices.Clone(n.pending) {
		if o.needsApplication() {
			w.cancelOp(o)
		}
	}
	return !n.hasPendingSend(nil)
}

// promptly is how long a message may wait for a receive that another peer's holds.
const promptly = 250 * time.Millisecond

// checkIsolation looks at n's youngest receive. Every older one has had its pick, so
// no order is at stake, and within the default budget any message can give way.
func (w *world) checkIsolation(n *node) {
	if n.leaving || !n.caughtUp() || len(n.receives) == 0 {
		return
	}
	r := n.receives[len(n.receives)-1]
	if r.ended != 0 || r.peer != nil || r.Flags&(rxd.Claim|rxd.MultiRecv) != 0 || n.cfg.MaxMessage < w.largest*maxNodes {
		return
	}
	for _, m := range n.inbound {
		waited := w.now().Sub(max(m.endedAt, r.postedAt, n.pausedAt))
		if n.held(m) && r.matches(m) && waited > promptly && !n.hasArriving(m.node) {
			w.failf("guarantee 5: %v has waited %v for %v", m, waited, r)
		}
	}
}

// hasArriving reports whether another message from peer may rightly be ahead.
func (n *node) hasArriving(peer *node) bool {
	return slices.ContainsFunc(n.inbound, func(m *op) bool { return m.node == peer && m.taker == nil && !m.succeeded() })
}
