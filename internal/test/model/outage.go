package model

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// The faults in this file can end sessions.

// A direction says which of one node's operations to another may fail.
//
// A session that an outage has broken may lie unnoticed until its next use. So
// failures are excused until an operation posted after the outage has ended,
// one way or the other. Whatever is posted after that must succeed.
type direction struct {
	broken    bool          // ever
	calmAt    clock.Instant // when both sides have got over the last outage that could break it
	provedAt  int           // the stamp of that operation's end, or zero
	quietAt   clock.Instant // the end of the last outage of any length
	hindered  bool          // ever, by an outage of the network or a pause
	cut       bool          // by a partition
	pingsOnly bool          // larger packets vanish
}

func (w *world) mayFail(o *op) bool {
	if o.toStranger() {
		return w.sessionMayHaveEnded(o)
	}
	d := o.direction()
	return d.broken && (d.provedAt == 0 || o.posted < d.provedAt)
}

// sessionMayHaveEnded reports whether a session with o's peer can have broken or lapsed.
func (w *world) sessionMayHaveEnded(o *op) bool {
	return o.direction().broken || w.net.Elapsed() > 3*w.timeout
}

// outage notes that a and b cannot talk for the given time. One that is short,
// and well apart from the last, must go unnoticed.
func (w *world) outage(a, b *node, length time.Duration, breaks bool) {
	end := w.now().Add(length)
	w.logf("outage between %v and %v for %v", a, b, length)
	for _, d := range [...]*direction{&a.to[b.index], &b.to[a.index]} {
		if breaks || length > w.timeout/4 || w.now() < d.quietAt.Add(w.timeout) {
			d.broken, d.provedAt, d.calmAt = true, 0, max(d.calmAt, d.quietAt.Add(w.timeout), end.Add(w.timeout))
		}
		d.quietAt, d.hindered = max(d.quietAt, end), d.hindered || !breaks
	}
}

func (w *world) isolate(n *node, length time.Duration, breaks bool) {
	for _, peer := range w.nodes {
		if peer != n {
			w.outage(n, peer, length, breaks)
		}
	}
}

// outageLength is short, close to a timeout, or well over one.
func (w *world) outageLength() time.Duration {
	t := w.timeout
	return pick(w, w.between(w.delay, t/4), w.between(t/50, t/4), w.between(t/2, 3*t), 7*t)
}

// checkGivenUp checks, at the end of an outage, that n has not waited for peer
// much beyond its timeout.
func (w *world) checkGivenUp(n, peer *node, since clock.Instant) {
	if n.paused || !n.caughtUp() {
		return
	}
	for _, o := range n.pending {
		waited := w.now().Sub(max(since, o.postedAt, n.pausedAt))
		if o.peer == peer && o.threshold == 0 && !o.untracked && waited > 3*n.cfg.PeerTimeout {
			w.failf("guarantee 5: %v has waited %v for a peer that is gone", o, waited)
		}
	}
}

func (w *world) partition(n *node) {
	peer, length, since := w.other(n), w.outageLength(), w.now()
	cut := &w.nodes[min(n.index, peer.index)].to[max(n.index, peer.index)].cut
	if *cut {
		return
	}
	*cut = true
	w.net.Partition(n.host, peer.host)
	w.outage(n, peer, length, false)
	w.during(length, func() {
		w.checkGivenUp(n, peer, max(since, w.replayedAt))
		w.checkGivenUp(peer, n, max(since, w.replayedAt))
		w.net.Heal(n.host, peer.host)
		*cut = false
	})
}

func (w *world) pause(n *node) {
	length := w.outageLength()
	n.paused = true
	n.host.Pause()
	w.isolate(n, length, false)
	w.during(length, func() {
		n.paused, n.pausedAt = false, w.now()
		n.host.Resume()
	})
}

func (w *world) refuseSends(n *node) {
	if n.host.SendError != nil {
		return
	}
	length, share := w.outageLength(), pick(w, 0.03, 1)
	err := pick(w, syscall.EPERM, syscall.ENOBUFS)
	n.host.SendError = func(udpx.Route, int) error {
		if w.chance(share) {
			return err
		}
		return nil
	}
	if share == 1 {
		w.isolate(n, length, false)
	}
	w.during(length, func() { n.host.SendError = nil })
}

func (w *world) stall(n *node) {
	length := w.outageLength()
	n.host.Stall(length)
	w.isolate(n, length, false)
	w.during(length, func() {})
}

// rebind gives n a new port. A peer cannot find it there until it speaks.
func (w *world) rebind(n *node) {
	if n.nat {
		w.logf("now at port %d", n.host.Rebind(port))
		w.counts["new port"]++
		w.isolate(n, 0, true)
	}
}

func (w *world) crash(n *node) {
	n.muted = true
	w.close(n)
	n.muted = false
}

func (w *world) close(n *node) {
	n.swept = !w.twins && w.chance(0.7) && w.sweep(n)
	n.leaving = true
	w.must(n.ep.Close())
	w.closed(n)
}

// sweep discards the messages that n holds, so that none has an excuse to be
// missing, and reports whether it got them all.
func (w *world) sweep(n *node) bool {
	_, err := n.ep.Post() // or a message to itself with More would arrive behind the first Peek
	w.must(err)
	for _, kind := range messageKinds {
		for {
			r := w.receiveAny(n, rxd.Peek|rxd.Discard|kind)
			if r == nil {
				return false
			}
			w.drain(n)
			if errors.Is(r.err, rxd.ErrNoMessage) {
				break
			}
		}
	}
	return true
}

func (w *world) shutdown(n *node) {
	ep, patience := n.ep, pick(w, w.between(w.delay, w.timeout), 3*w.timeout)
	mustFinish := w.chance(0.3)
	if mustFinish {
		w.cancelAll(n, (*op).needsApplication)
		mustFinish = !n.hasPendingSend(nil)
	}
	if mustFinish {
		patience = shutdownTimeouts * w.timeout
	}
	n.leaving = true
	w.isolate(n, 2*patience+2*sim.DefaultDelay, true)
	w.faults++
	w.net.Go(patience, func() { _, _ = ep.Post() }, func(ctx context.Context) {
		err := ep.Shutdown(ctx)
		w.logf("%v: Shutdown returned %v", n, err)
		if left := w.collect(n); left != errors.Is(err, rxd.ErrUnreceived) {
			w.failf("guarantee 2: %v's Shutdown returned %v; it had left messages: %v", n, err, left)
		}
		n.swept = true
		n.drained = err == nil || errors.Is(err, rxd.ErrUnreceived) && !errors.Is(err, context.DeadlineExceeded)
		if n.drained {
			w.counts["clean shutdown"]++
		} else if mustFinish {
			w.failf("guarantee 1: %v has not shut down in %v, and waits for no application", n, patience)
		} else if !errors.Is(err, context.DeadlineExceeded) {
			w.must(err)
		}
		w.faults--
		w.closed(n)
	})
}

// collect receives the messages that n's Shutdown has left, and reports whether there were any.
func (w *world) collect(n *node) (left bool) {
	w.drain(n)
	for len(n.claims) > 0 {
		if w.claimWith(n, rxd.Claim|rxd.Alloc) {
			left = true
		} else {
			n.claims = n.claims[1:] // Shutdown has refused it.
		}
		w.drain(n)
	}
	for _, kind := range messageKinds {
		for w.receiveAny(n, rxd.Alloc|kind) != nil {
			w.drain(n)
			w.counts["received after Shutdown"]++
			left = true
		}
	}
	return left
}

// closed follows the end of n's process, and starts the next after a while.
func (w *world) closed(n *node) {
	w.bury(n)
	length, since := pick(w, 0, w.between(w.delay, w.timeout), w.outageLength()), w.now()
	w.isolate(n, length, true)
	w.during(length, func() {
		for _, peer := range w.nodes {
			w.checkGivenUp(peer, n, max(since, w.replayedAt))
		}
		w.start(n)
	})
}

// bury takes the last entries of an endpoint that has closed.
func (w *world) bury(n *node) {
	n.closed = w.stamp()
	for _, r := range w.regions {
		if r.owner == n.process && r.final == nil {
			w.closeRegion(r)
		}
	}
	w.drain(n)
	w.observeSilent()
	for len(n.pending) > 0 {
		o := n.pending[0]
		if !o.untracked {
			w.failf("guarantee 1: %v has not ended, and its endpoint is closed", o)
		}
		w.end(o, nil)
	}
	if g := &n.gate; value(&g.Counter) != g.successes || g.Errors() != g.failures {
		w.failf("guarantee 1: %v counted %d successes and %d failures, and had %d and %d",
			n, value(&g.Counter), g.Errors(), g.successes, g.failures)
	}
}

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
