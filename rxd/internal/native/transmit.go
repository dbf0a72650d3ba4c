package native

import "github.com/udpfab/udpfab/rxd/internal/channel"

// transmit sends what the session has and may send.
func (c *conn) transmit() {
	c.recheckIfStale()
	if !c.hasWork() {
		return
	}
	if c.state < closing && c.ch.draining {
		c.closeIfIdle()
	}
	if c.state == opening && c.IsPrivate() && c.parent == 0 && !c.needsPeer() {
		c.close(channel.ErrSuperseded) // Every dial has given up.
	}
	if c.state == tentative || c.state >= closing {
		return
	}
	if c.state == opening && c.hello == nil {
		c.startHello(0)
	}
	if c.hello != nil && c.hello.due {
		c.hello.send()
	}
	if c.state == opening {
		return
	}

	best := c.paths.best()
	if c.state != open && best.sent.InFlight() == 0 {
		best.ping = true // Its ack opens the session.
	}
	if c.state == open && c.streams.HasHeld() {
		c.admitStreams(best)
	}
	if c.recvCredit.mayHaveNews() {
		c.sendCreditNews()
	}
	limit := best.send(true)
	for _, p := range c.paths.all {
		if p.proof != nil {
			p.sendChallenge()
		}
		if p != best && p.up {
			p.send(false)
		}
	}
	if limit == channel.NoLimit && c.initiator.waitsForCredit() {
		limit = channel.LimitCredit
	}
	if limit != c.stats.limit.Current() {
		c.stats.limit.Set(c.ch.now, limit, c.stats.total)
	}
	if c.paths.striping != nil || limit == channel.LimitWindow {
		c.paths.balance()
	}
}

// hasWork reports whether transmit may have anything to do. It lets a received
// packet skip the next Transmit, and transmit does nothing without it either.
// So new work that is missing here never runs at all, rather than stalling a
// session once in a while.
func (c *conn) hasWork() bool {
	return c.busy() || c.paths.hasWork(c.ch.now) || c.state != open || c.ch.draining || c.hello != nil ||
		c.recvCredit.mayHaveNews() || c.initiator.waitsForCredit() || c.stats.limit.Current() != channel.NoLimit
}

// recheckIfStale holds new operations back until the peer has shown that it
// still has a session that was long idle. If it has not, none of them has
// started, so they can go on in a new one.
func (c *conn) recheckIfStale() {
	if c.state == open && !c.liveness.leaseFresh(c.ch.now) && !c.initiator.hasStarted() && !c.streams.HasStarted() && c.needsPeer() {
		c.state = rechecking
	}
}
