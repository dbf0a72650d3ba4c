package native

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
)

// wakeBy makes sure that Expire looks at c no later than the given time. A closed
// session has no timer.
func (c *conn) wakeBy(at clock.Instant) {
	if c.timer.Queued() && at < c.ch.timers.Key(&c.timer) {
		c.ch.timers.Set(&c.timer, at, c)
	}
}

// A timer is one row of a table of timers. Its time is worked out from the state
// of its owner, so nothing has to set or stop it.
type timer[T any] struct {
	at   func(*T) clock.Instant // zero: it is not running
	fire func(*T)
}

// sessionTimers are those of a session that is not closing, in the order in which they fire.
var sessionTimers = [...]timer[conn]{
	{(*conn).alarmAt, (*conn).soundAlarm},
	{(*conn).helloAt, func(c *conn) { c.hello.expire() }},
	{(*conn).icmpEndsAt, (*conn).expireICMPErrors},
	{func(c *conn) clock.Instant { return c.keys.deadline() }, func(c *conn) { c.keys.previous, c.keys.forgetAt = nil, 0 }},
	{(*conn).receiveIdleAt, (*conn).pingIdleSender},
	{(*conn).remindOfTurnAt, (*conn).remindOfTurn},
}

// pathTimers are those of each path. The ack needs only the transmit that follows every timer.
var pathTimers = [...]timer[path]{
	{func(p *path) clock.Instant { return p.acks.DueAt }, func(*path) {}},
	{func(p *path) clock.Instant { return p.sent.LossCheckAt }, (*path).detectLoss},
	{(*path).probeAt, (*path).handleProbeTimeout},
	{(*path).searchAt, (*path).advanceSearch},
	{(*path).returnAt, (*path).challengeOwnPort},
	{func(p *path) clock.Instant { return p.resumeAt }, func(p *path) { p.resumeAt = 0 }},
	{(*path).challengeAt, func(p *path) { p.proof.retryAt, p.proof.due = 0, true }},
	{(*path).lapseAt, (*path).lapse},
}

// deadline returns the earliest of the session's timers.
func (c *conn) deadline() clock.Instant {
	if c.state == closing {
		return c.goodbyeAt
	}
	at := clock.Never
	for i := range sessionTimers {
		at = earliest(at, sessionTimers[i].at(c))
	}
	for _, p := range c.paths.all {
		for i := range pathTimers {
			at = earliest(at, pathTimers[i].at(p))
		}
	}
	return at
}

// expire runs the timers that are due. It is called only once deadline has come.
func (c *conn) expire() {
	c.Activate()
	if c.state == closing {
		c.repeatGoodbye()
		return
	}
	for _, t := range &sessionTimers {
		if c.state != closed && due(t.at(c), c.ch.now) {
			t.fire(c)
		}
	}
	for _, p := range c.paths.all {
		for _, t := range &pathTimers {
			if c.state != closed && due(t.at(p), c.ch.now) {
				t.fire(p)
			}
		}
	}
}

func (c *conn) helloAt() clock.Instant {
	if c.hello == nil {
		return 0
	}
	return earliest(earliest(earliest(clock.Never, c.hello.repeatAt), c.hello.giveUpAt), c.hello.search.At)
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

// hurryAcks sends the acks that would fall due before a sleep could end.
func (c *conn) hurryAcks() {
	for _, p := range c.paths.all {
		if now := c.ch.now; p.acks.IsDue(now.Add(recovery.AckDelay)) {
			p.acks.OweBy(now)
			c.Activate()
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
