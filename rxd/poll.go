package rxd

import (
	"fmt"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/udpx"
)

// poller is the Endpoint as its engine sees it.
type poller struct{ *Endpoint }

// maxSkips bounds how long arriving packets hold off the timers. They come
// first because the ack that a timer waits for may be next in the link.
const maxSkips = 4

// Poll implements progress.Poller.
func (e poller) Poll(now clock.Instant) bool {
	n, err := e.link.RecvBurst(e.link.packets[:])
	if err != nil {
		e.cfg.Logger.Error("rxd: link failed", "local", e.local, "err", err)
		e.stop(fmt.Errorf("rxd: link failed: %w", err))
		return true
	}
	busy := n > 0
	if busy {
		now = e.engine.Now()
		for i := range n {
			e.wire.Receive(now, &e.link.packets[i])
		}
		if n > 1 || e.link.packets[0].Segment > 0 {
			now = e.engine.Now() // that took long enough to show in a round trip
		}
	}
	if e.inbox.pending.Load() {
		e.drainInbox(now)
		busy = true
	}
	e.skipped++
	if n == 0 || e.skipped > maxSkips {
		e.skipped = 0
		busy = e.wire.Expire(now) || busy
	}
	if now >= e.inbound.holds.deadline() {
		e.reviewHolds(now)
		busy = true
	}
	busy = e.transmit(now, false) || busy
	if busy {
		e.publish()
	}
	return busy
}

// Arm implements progress.Poller.
func (e poller) Arm(now clock.Instant, parker *progress.Parker) clock.Instant {
	if e.transmit(now, parker != nil) {
		e.publish()
	}
	if e.inbox.pending.Load() || e.link.Arm((*udpx.Waker)(parker)) {
		return now
	}
	return e.deadline()
}

// Due implements progress.Poller.
func (e poller) Due() clock.Instant {
	if e.dirty || e.link.unsent {
		return 0
	}
	return e.deadline()
}

func (e *Endpoint) deadline() clock.Instant {
	if e.loop.HasWork() {
		return 0
	}
	return min(e.wire.Deadline(), e.inbound.holds.deadline())
}

// transmit sends what the channels have, and reports whether there was anything.
func (e *Endpoint) transmit(now clock.Instant, parking bool) (busy bool) {
	if busy = e.loop.Run(); busy {
		// With a stale time, acks would understate how long they were held,
		// and the peer would take the difference for a queue in the network.
		now = e.engine.Now()
	}
	e.dirty = false
	busy = e.wire.Transmit(now, parking) || busy
	e.memory.lockRegion(nil)
	if l := &e.link; l.unsent {
		l.flush()
		e.wire.Flushed(e.engine.Now())
		for _, f := range l.failures {
			e.wire.Failed(f)
		}
		l.failures = slices.Delete(l.failures, 0, len(l.failures))
	}
	return busy
}

// callTime reads the clock once in a call or a poll, which ends with publish.
func (e *Endpoint) callTime() clock.Instant {
	if e.calledAt == 0 {
		e.calledAt = e.engine.Now()
	}
	return e.calledAt
}

// unlock ends a call that may have made work, and sends it.
func (e *Endpoint) unlock() {
	if e.dirty && e.phase != closed {
		e.transmit(e.callTime(), false)
		e.unlockLater()
		return
	}
	e.publish()
	e.engine.Unlock()
}

// unlockLater ends a call and leaves its work to the next poll.
func (e *Endpoint) unlockLater() {
	e.publish()
	e.engine.UnlockChanged()
}

// unlockBatched is unlock for a blocking call, whose sends may share packets and
// a system call with those of other goroutines, or with its own next ones.
func (e *Endpoint) unlockBatched() {
	switch {
	case !e.dirty || e.phase == closed:
		e.unlock()
	case e.engine.Batches(e.callTime()):
		e.publish()
		e.engine.UnlockBatched()
	default:
		if e.transmit(e.callTime(), false) {
			e.engine.Sent(e.engine.Now())
		}
		e.unlockLater()
	}
}
