package native

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// The Goodbye of a closing session carries the last ack. So it is repeated, up to
// maxGoodbyes times, until a Reset shows that the peer has ended its side.
const maxGoodbyes = 12

// closeIfIdle begins to end the session of an endpoint that is shutting down.
func (c *conn) closeIfIdle() {
	switch {
	case c.busy():
	case c.state <= tentative:
		c.close(channel.ErrClosed)
	default:
		c.state = closing
		c.endHello()
		c.repeatGoodbye()
	}
}

func (c *conn) repeatGoodbye() {
	if c.goodbyes == maxGoodbyes {
		c.close(channel.ErrClosed)
		return
	}
	c.sendGoodbye()
	c.goodbyeAt = c.ch.now.Add(min(c.probeTimeout()<<c.goodbyes, c.ch.maxBackoff()))
	c.goodbyes++
}

func (c *conn) sendGoodbye() {
	frames := wire.AppendGoodbye(c.ch.scratch, uint64(c.in.lanes[wire.Requests].next))
	if c.streams != nil {
		frames = wire.AppendUnseen(frames, c.streams.Unseen())
	}
	for _, p := range c.paths.all {
		if p.up {
			p.sendUntracked(&p.route, frames)
		}
	}
}

// abandon ends the session now, with one try at telling the peer. Replies that
// are ready go first, so that the peer's finished operations succeed.
func (c *conn) abandon(err error) {
	if c.state == closed {
		return
	}
	if control := c.out.control(); c.state == open && (control.unsent() > 0 || control.HasLost()) {
		c.ch.budget = wire.BaseMTU
		c.paths.best().send(true)
	}
	if c.state > tentative {
		c.sendGoodbye()
	}
	c.close(err)
}

// Abort implements channel.Conn. Openings from the same address that have been
// admitted already must start over.
func (c *conn) Abort(now clock.Instant, err error) {
	ch := c.ch
	ch.now = now
	ch.tls.StopAccepting(func(peer channel.Address) bool { return peer == c.addr })
	for _, s := range c.siblings() {
		if s.state == tentative {
			s.close(channel.ErrSuperseded)
		}
	}
	c.abandon(err)
}

// handleGoodbye ends a session whose peer has said what it has taken.
func (c *conn) handleGoodbye(from udpx.Route, h *wire.Header, f *wire.Frames) {
	c.ch.sendReset(from, h)
	if c.state == rechecking {
		c.close(channel.ErrSuperseded)
		return
	}
	if f.Has&wire.HasUnseen != 0 && c.streams != nil {
		c.streams.PeerUnseen = f.Unseen
	}
	c.initiator.handleGoodbye(unit.Offset(f.Goodbye))
	c.endInOrder("it has closed its endpoint, or disconnected this one")
}

func (c *conn) timeOut() {
	if c.hello != nil && c.hello.refusal != wire.NotRefused {
		c.fail(channel.ErrUnreachable, refusedBecause(c.hello.refusal))
		return
	}
	if c.state == opening && c.hello != nil && c.hello.tls.IsUnderWay() {
		c.hello.tls.TimeOut(c.ch.now)
		return
	}
	c.failSilent(c.timeoutReason())
}

// closeForgotten ends a session that the peer no longer has.
func (c *conn) closeForgotten() {
	if c.state < open {
		c.close(channel.ErrSuperseded)
		return
	}
	c.fail(channel.ErrPeerRestarted, "it no longer has this session")
}

func (c *conn) fail(kind error, reason string) { c.close(c.peerError(kind, reason)) }

func (c *conn) endInOrder(reason string) {
	err := c.peerError(channel.ErrUnreachable, reason)
	err.Orderly = true
	c.close(err)
}

func (c *conn) peerError(kind error, reason string) *channel.PeerError {
	err := &channel.PeerError{Err: kind, Peer: c.addr, Reason: reason}
	if heardAt := c.liveness.heardAt; heardAt != 0 {
		err.Heard, err.Silent = true, c.ch.now.Sub(heardAt)
	}
	return err
}

// close is where every session ends.
func (c *conn) close(err error) {
	ch := c.ch
	c.limit.Set(ch.now, channel.NoLimit, c.ch.Stats)
	c.state = closed
	c.endHello()
	c.paths.releasePorts()
	c.stopContending()
	ch.sessions.remove(c)
	ch.timers.Remove(&c.timer)
	c.refund(0) // That gives up its part of the pool.
	if c.handler == nil {
		return // It never opened, so its streams are empty.
	}

	c.initiator.failAll(err)
	c.target.failAnnounced()
	c.in.abandon()
	c.target.failRemote()
	c.handler.Closed(err)

	// Unsettled tickets keep the conn alive, so keep only what Settle needs.
	*c.paths.first = path{}
	*c = conn{ch: ch, state: closed, recvCredit: c.recvCredit, paths: pathSet{first: c.paths.first}}
	c.joinParts()
}
