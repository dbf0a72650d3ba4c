package native

import (
	"github.com/udpfab/udpfab/internal/clock"
)

// wakeBy makes sure that Expire looks at c no later than the given time. A closed
// session has no timer.
func (c *conn) wakeBy(at clock.Instant) {
	if c.timer.Queued() && at < c.ch.timers.Key(&c.timer) {
		c.ch.timers.Set(&c.timer, at, c)
	}
}

// deadline returns the earliest of the session's timers.
func (c *conn) deadline() clock.Instant {
	if c.state == closing {
		return c.farewell.retryAt
	}
	at := clock.Never
	if c.liveness.awaitsAck() {
		at = c.liveness.timeoutAt(c.ch.PeerTimeout) // This is the common case, and needs no look at the streams.
	} else if c.state != opening { // Before the first Hello there is nothing to time.
		_, at = c.liveness.nextAlarm(&c.ch.Config, c.needsPeer())
	}
	if c.hello != nil {
		at = earliest(earliest(earliest(at, c.hello.retryAt), c.hello.giveUpAt), c.hello.scout.at)
	}
	at = earliest(earliest(earliest(at, c.doubt.endsAt()), c.lullAt()), c.keys.deadline())
	for _, p := range c.paths.all {
		at = p.deadline(at)
	}
	return at
}

// expire runs the timers that are due. It is called only once deadline has come.
func (c *conn) expire() {
	c.activate()
	if c.state == closing {
		c.repeatGoodbye()
		return
	}
	if alarm, at := c.liveness.nextAlarm(&c.ch.Config, c.needsPeer()); at <= c.ch.now {
		c.handleAlarm(alarm)
	}
	if c.hello != nil {
		c.hello.expire()
	}
	if c.doubt != nil {
		c.expireDoubt()
	}
	if c.state == closed {
		return
	}
	if due(c.keys.deadline(), c.ch.now) {
		c.keys.forgetPrevious()
	}
	if due(c.lullAt(), c.ch.now) {
		c.paths.pingAfterLull()
	}
	for _, p := range c.paths.all {
		p.expire()
	}
}

func (c *conn) handleAlarm(a alarm) {
	switch a {
	case timeOutAlarm:
		c.timeOut()
	case keepAliveAlarm:
		c.paths.best().ping = true
		c.liveness.onAsked(c.ch.now)
	case trimAlarm:
		c.trim()
	case lapseAlarm:
		c.endInOrder("the session lapsed while idle")
	}
}

// trim frees what only a working session needs.
func (c *conn) trim() {
	c.liveness.trimmed = true
	if c.handler != nil {
		c.handler.Idle()
	}
	c.watchdog.stalls = nil
	c.out.trim()
	c.in.trim()
	c.initiator.trim()
	c.target.trim()
	for _, p := range c.paths.all {
		p.sent.Trim()
		p.acks.Trim()
	}
}

// hurryAcks makes the acks that are owed due now.
func (c *conn) hurryAcks() {
	for _, p := range c.paths.all {
		if p.acks.Owed() {
			p.acks.Hurry(c.ch.now)
			c.activate()
		}
	}
}

// earliest returns the earlier of a deadline and a time that is zero when unset.
func earliest(deadline, t clock.Instant) clock.Instant {
	if t != 0 && t < deadline {
		return t
	}
	return deadline
}

// due reports whether t is set and has come.
func due(t, now clock.Instant) bool { return t != 0 && t <= now }
