package native

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// icmpErrors are what the network has said against a session, until the peer answers.
type icmpErrors struct {
	channel.Complaints
	// asked has each path's next packet at the first error. Acks of earlier ones
	// settle nothing: the peer may have sent them before it died.
	asked  [wire.MaxPaths]unit.PacketNumber
	quoted wire.Header // by the latest error
}

// Complained implements channel.Channel. It believes only an error that quotes a
// session's random id, and a packet whose fate is still open.
func (ch *Channel) Complained(now clock.Instant, e *udpx.ICMPError, quote []byte) {
	ch.now = now
	var h wire.Header
	if h.Parse(quote) != nil {
		return
	}
	switch h.Type {
	case wire.TypeHello, wire.TypeTLS:
		if c := ch.sessions.byID.Get(h.Number); c != nil && c.state == opening && e.To == c.addr.AddrPort && e.Port == c.paths.first.route.Port {
			c.onICMPError(e, &h)
		}
	case wire.TypeData:
		if c := ch.sessions.byPeerID.Get(h.Session); c != nil && c.state > tentative && c.state < closing {
			c.paths.onICMPError(e, &h)
		}
	}
}

func (s *pathSet) onICMPError(e *udpx.ICMPError, h *wire.Header) {
	p, number := s.find(h.Path), unit.PacketNumber(h.Number)
	if p == nil || number >= p.sent.Next {
		return
	}
	c := p.conn
	if toName := p == s.first && e.To == c.addr.AddrPort; !toName && e.To != p.route.Peer {
		return
	}
	if e.Kind == udpx.TooBig {
		p.tooBig = e
		if h.Len > p.mtu.size {
			return // The search for the MTU expects that.
		}
	}
	// An error is about one flow, and a firewall may reject those that we only try.
	if !p.up || e.Port != p.route.Port {
		return
	}
	// A spare port may close while the peer lives on. Only its own port can tell.
	toSpare := e.To.Port() != c.addr.Port()
	switch {
	case number < p.sent.AckedTo, toSpare && p != s.first:
	case toSpare && e.Kind == udpx.PortClosed && !s.initiator:
		route := p.route
		route.Peer = c.addr.AddrPort
		p.sendDetour(&route, wire.DetourCheck, p.id)
	default:
		c.onICMPError(e, h)
	}
}

// onICMPError takes an error as a reason to ask the peer.
func (c *conn) onICMPError(e *udpx.ICMPError, quoted *wire.Header) {
	c.dropAnsweredErrors()
	if c.icmp == nil {
		c.icmp = new(icmpErrors)
		for _, p := range c.paths.all {
			c.icmp.asked[p.id] = p.sent.Next
			p.ping = p.ping || p.up && c.state != opening
		}
	} else if c.state != opening && *quoted == c.icmp.quoted {
		return // A copy is no second witness.
	}
	c.icmp.quoted = *quoted
	c.icmp.Add(c.ch.now, e)
	c.Activate()
}

// dropAnsweredErrors looks for an answer only when that matters, which keeps
// them off the way of an ack. The handshake drops its own.
func (c *conn) dropAnsweredErrors() {
	if c.icmp == nil {
		return
	}
	for _, p := range c.paths.all {
		spokeLater := c.liveness.heardAt > c.icmp.Since().Add(2*recovery.ProbeTimeout(&p.sent.RTT))
		if spokeLater || p.sent.AckedTo > c.icmp.asked[p.id] {
			c.icmp = nil
			return
		}
	}
}

// showRouteWorks reports whether an error has come from the peer's own host. d may be nil.
func (d *icmpErrors) showRouteWorks() bool { return d != nil && d.ReachedHost() }

// icmpEndsAt returns when the errors end the session if the peer has not answered, or zero.
func (c *conn) icmpEndsAt() clock.Instant {
	switch d := c.icmp; {
	case d == nil:
		return 0
	case c.state >= rechecking:
		return d.PeerGoneAt(c.probeTimeout())
	case c.opensForStreams() && d.ReachedHost():
		return d.Since()
	case c.ch.FailFast || c.opensForStreams():
		return d.FailFastAt()
	}
	return 0
}

// expireICMPErrors ends a session whose peer has left the errors unanswered.
func (c *conn) expireICMPErrors() {
	c.dropAnsweredErrors()
	if due(c.icmpEndsAt(), c.ch.now) {
		silence := c.ch.now.Sub(c.liveness.askedAt).Round(time.Millisecond)
		c.failSilent(fmt.Sprintf("no answer in %v", silence))
	}
}

// failSilent ends a session whose peer has not answered, with what the network said.
func (c *conn) failSilent(reason string) {
	err := c.peerError(channel.ErrUnreachable, reason)
	c.dropAnsweredErrors()
	if c.icmp != nil {
		c.icmp.Explain(err)
	}
	err.TimedOut = err.Cause == nil
	c.close(err)
}
