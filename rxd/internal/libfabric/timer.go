package libfabric

import (
	"cmp"
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// A peer may have restarted once it has left probes unanswered for
	// doubtAfter, or has had nothing to say for staleAfter.
	doubtAfter = 20 * time.Millisecond
	staleAfter = time.Second

	maxRetryWait = 250 * time.Millisecond

	// linger is how long Shutdown stays to repeat a lost last ack. libfabric
	// resends four times in it.
	linger = 20 * time.Millisecond
)

// liveness is a session's clock: when to ask the peer again, and when to give up.
type liveness struct {
	watched            bool
	needRTS, needProbe bool
	backoff            uint8 // retries since the last progress

	// Each of these is zero if it does not apply.
	heardAt   clock.Instant
	silentAt  clock.Instant // the later of heardAt and when the present wait began
	askedAt   clock.Instant // the first retry since heardAt
	retryAt   clock.Instant
	retriedAt clock.Instant // the latest retry
	suspectAt clock.Instant // the first RTS since heardAt
	closeAt   clock.Instant // when Shutdown has lingered enough

	sending, receiving channel.Stall // see stallReason

	complaints channel.Complaints // since heardAt

	timer container.HeapPlace // its key is no later than the next deadline
}

// hear notes proof that the peer is alive and has this session.
func (c *conn) hear() {
	c.heardAt, c.silentAt = c.e.now, 0
	c.askedAt, c.suspectAt, c.sendErr, c.complaints = 0, 0, nil, channel.Complaints{}
}

// busy reports whether the session has unfinished work.
func (c *conn) busy() bool {
	t := &c.tx
	return t.queue.Len()+t.started.Len()+t.replies.Len()+t.flights.Len() > 0 || c.rx.transfer.left > 0
}

// waits reports whether the peer's silence matters.
func (c *conn) waits() bool {
	return c.busy() || c.watched || c.phase != open && c.rx.ackAt != 0 || c.synced && c.e.KeepAlive > 0
}

// greetAfter returns the silence after which a peer that matters is asked for a sign of life.
func (e *endpoint) greetAfter() time.Duration {
	if e.KeepAlive > 0 {
		return min(e.KeepAlive, e.PeerTimeout/4)
	}
	return e.PeerTimeout / 4
}

// idle reports whether ending the session would lose nothing.
func (c *conn) idle() bool { return !c.waits() && (c.phase != open || !c.rx.holding()) }

// lapseAt returns when an idle session ends. By then an extended peer would
// greet us before it sent anything, so it need not be told.
func (c *conn) lapseAt() clock.Instant {
	return c.heardAt.Add(max(6*c.e.PeerTimeout, 2*staleAfter))
}

// retries reports whether something that we sent is unanswered.
func (c *conn) retries() bool { return c.phase != open || c.tx.flights.Len() > 0 }

func (c *conn) retryWait() time.Duration {
	wait := c.tx.rtt.timeout()
	if c.tx.refusals > 0 {
		wait = max(wait, refusalWait)
	}
	return min(wait<<c.backoff, max(wait, maxRetryWait), c.e.PeerTimeout/8)
}

// schedule sets the timer after a visit.
func (c *conn) schedule() {
	e := c.e
	at := clock.Never
	if c.waits() {
		if c.silentAt == 0 {
			c.silentAt = e.now
		}
		at = c.silentAt.Add(e.greetAfter())
		if !c.retries() {
			c.retryAt = 0
		} else {
			if c.retryAt == 0 {
				c.retryAt = e.now.Add(c.retryWait())
			}
			at = min(c.retryAt, c.silentAt.Add(e.PeerTimeout))
		}
		at = min(at, c.goneAt())
	} else {
		c.silentAt, c.retryAt = 0, 0
		if c.idle() {
			at = c.lapseAt()
		}
	}
	if e.closing && !c.busy() {
		c.closeAt = cmp.Or(c.closeAt, c.rx.lastAt.Add(linger))
		if c.rx.lastAt == 0 || c.closeAt <= e.now {
			c.leave(fiwire.Closed, channel.ErrClosed)
			return
		}
		at = min(at, c.closeAt)
	}
	if c.timer.Queued() && at < e.timers.Key(&c.timer) {
		e.timers.Set(&c.timer, at, c)
	}
}

// beginRun takes the time, and keeps a pause of ours from counting as any peer's silence.
func (e *endpoint) beginRun(now clock.Instant) {
	e.now = now
	pause := e.timers.OnRun(now, e.PeerTimeout)
	if pause == 0 {
		return
	}
	for c := range e.conns.Values() {
		if c.silentAt != 0 {
			c.silentAt = min(c.silentAt.Add(pause), now)
		}
	}
}

func (e *endpoint) Expire(now clock.Instant) (fired bool) {
	e.beginRun(now)
	for ; e.timers.First() <= now; fired = true {
		_, c := e.timers.Min()
		e.timers.Set(&c.timer, clock.Never, c)
		c.expire()
	}
	return fired
}

func (c *conn) expire() {
	e := c.e
	c.activate()
	if !c.waits() {
		if c.idle() && c.lapseAt() <= e.now {
			c.suspend(channel.ErrSuperseded)
		}
		return
	}
	switch silence := e.now.Sub(cmp.Or(c.silentAt, e.now)); {
	case silence >= e.PeerTimeout || c.goneAt() <= e.now:
		err := c.peerError(channel.ErrUnreachable, c.silenceReason(min(silence, e.PeerTimeout)))
		c.complaints.Explain(err)
		c.suspend(err)
	case c.retries():
		if c.retryAt != 0 && c.retryAt <= e.now {
			c.retry()
		}
	case silence >= e.greetAfter():
		// The peer may owe us the rest of a transfer or a reply, unless it is we who make it wait.
		if (c.rx.transfer.left > 0 || c.tx.requests > 0) && !c.rx.holding() {
			c.receiving.OnSetback(e.now, c.rx.next, e.PeerTimeout/3)
		}
		c.greet()
	}
}

// Complained takes an ICMP error as a reason to ask the peer. This wire's packets
// have nothing that a forger could not guess, so the quote is no help.
func (e *endpoint) Complained(now clock.Instant, said *udpx.ICMPError, _ []byte) {
	e.now = now
	c := e.find(said.To)
	if c == nil || said.Kind == udpx.TooBig || !c.waits() {
		return
	}
	first := c.complaints.Add(now, said)
	if first && c.phase == open {
		c.greet()
	}
	c.activate()
}

// goneAt returns when the ICMP errors that the peer has left unanswered end the session.
func (c *conn) goneAt() clock.Instant {
	var at clock.Instant
	switch {
	case c.phase == open:
		at = c.complaints.PeerGoneAt(c.tx.rtt.timeout())
	case c.e.FailFast:
		at = c.complaints.FailFastAt()
	}
	return cmp.Or(at, clock.Never)
}

// stallReason says why a session whose peer answers has got nowhere for
// PeerTimeout. It is empty for any other.
func (c *conn) stallReason() string {
	const hint = "the path may drop large packets, or IP fragments, and this wire cannot send smaller ones"
	switch timeout := c.e.PeerTimeout; {
	case c.sending.LengthAt(c.tx.acked) >= timeout:
		return fmt.Sprintf("it answers probes, but has taken none of the data resent to it in %v; %s", timeout, hint)
	case c.receiving.LengthAt(c.rx.next) >= timeout:
		return fmt.Sprintf("it answers probes, but none of the data that it owes has arrived in %v; %s", timeout, hint)
	}
	return ""
}

func (c *conn) silenceReason(silence time.Duration) string {
	reason := fmt.Sprintf("no answer in %v", silence.Round(time.Millisecond))
	switch {
	case c.sendErr != nil:
		return fmt.Sprintf("%s; sending failed: %v", reason, c.sendErr)
	case !c.greeted:
		return reason + " on the Libfabric wire"
	case !c.extended:
		return reason + "; libfabric answers only while its program calls into it"
	}
	return reason
}

// retry asks a silent peer where it stands. It resends no data, as the peer is
// more often slow than the packets lost: the answer tells which.
func (c *conn) retry() {
	const maxBackoff = 12
	now := c.e.now
	c.retryAt, c.backoff = 0, min(c.backoff+1, maxBackoff)
	c.retriedAt = now
	c.askedAt = cmp.Or(c.askedAt, now)
	switch {
	case c.phase != open || now.Sub(c.askedAt) >= doubtAfter:
		c.greet()
	case c.tx.refused:
		c.tx.refused = false // The refusal has stood for a while.
		if c.tx.refusals == maxRefusals {
			c.tx.refusals = 0
			c.replace(errRefused)
		}
		c.rewind()
	default:
		c.needProbe = true
	}
}
