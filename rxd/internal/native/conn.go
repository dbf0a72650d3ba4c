package native

import (
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A state is a session's place in its life cycle. No operation is sent before a
// session is open, so up to then any setback can be met by starting over.
type state uint8

const (
	opening    state = iota // Hello sent, or about to be
	tentative               // Welcome sent; the application knows nothing of it
	confirming              // Welcome received; pinging
	rechecking              // idle for so long that the peer may have forgotten it; pinging
	open
	closing // Goodbye sent
	closed
)

// A conn is one session. It holds the life cycle, and its parts do the rest.
type conn struct {
	ch      *Channel
	handler channel.Handler // nil while tentative
	state   state
	active  bool // it is in ch.active
	timer   container.HeapPlace

	peerService wire.Service
	peerEngines uint8
	hint        uint8 // of a member that we open
	keptOpen    bool
	peerECN     bool  // the peer counts congestion marks
	goodbyes    uint8 // sent while closing

	id, peerID uint64
	addr       channel.Address // the peer's, as last proved on path 0
	local      netip.Addr      // ours, as the peer used it
	next       [2]*conn        // in the chains of the sessionTable
	samePeer   samePeer
	private    uint64 // what sets a private session apart from others at addr; zero for any other
	parent     uint64 // as in wire.Params, whichever side has opened it

	hello     *hello       // the handshake that we began, or a query
	welcome   *sentWelcome // while tentative
	keys      *keys        // nil unless sealed
	identity  *identity    // nil without TLS
	icmp      *icmpErrors  // nil without an ICMP error
	liveness  liveness
	watchdog  watchdog
	goodbyeAt clock.Instant // when the next is due

	paths      pathSet
	out        chunkWriter
	in         chunkReader
	initiator  initiator
	target     target
	sendCredit sendCredit
	recvCredit recvCredit
	streams    *mux.Set // nil unless the endpoint has a Service

	linkShare linkShare
	stats     sessionStats
}

func (ch *Channel) newConn(at sessionKey, route udpx.Route, id uint64) *conn {
	c := &conn{ch: ch, id: id, addr: at.Address, private: at.private}
	if ch.opts.TLS != nil {
		c.identity = new(identity)
	}
	c.joinParts()
	c.recvCredit.limit = baseCredit
	c.paths.reset(c, route)
	ch.sessions.add(c)
	ch.timers.Set(&c.timer, clock.Never, c)
	return c
}

// joinParts lets the parts that work together find each other.
func (c *conn) joinParts() {
	c.out.conn, c.in.conn, c.initiator.conn, c.target.conn = c, c, c, c
	c.stats.total = c.ch.Stats
}

// activate has the next Transmit look at c.
func (c *conn) activate() {
	if !c.active && c.state != closed {
		c.active = true
		*c.ch.active.Push() = c
	}
}

// busy reports whether a transfer is under way in either direction.
func (c *conn) busy() bool {
	return c.initiator.hasOps() || c.out.hasUnacked() || c.in.bodies.any() || c.target.servesReads() || c.streams.Busy()
}

// needsPeer reports whether the peer's death would matter now.
func (c *conn) needsPeer() bool { return c.streams.Len() > 0 || c.waitsOnPeer() }

// waitsOnPeer is needsPeer, but for streams that are merely open.
func (c *conn) waitsOnPeer() bool {
	return c.liveness.watched || c.busy() || c.in.insideRequest() || c.target.write.inProgress()
}

// isInUse reports whether the session is worth packets that may draw further ones.
// Under heavy loss, those of an idle session could keep each other going for ever.
func (c *conn) isInUse() bool { return c.needsPeer() || c.state != open || c.ch.KeepAlive > 0 }

// Submit implements channel.Conn.
func (c *conn) Submit(op *channel.Op) {
	c.initiator.queue.push(op)
	c.activate()
}

// Cancel implements channel.Conn.
func (c *conn) Cancel(op *channel.Op) {
	c.activate()
	c.initiator.cancel(op)
}

// Watch implements channel.Conn.
func (c *conn) Watch(on bool) {
	c.liveness.watched = on
	if on {
		c.activate()
	}
}

// RequestBody implements channel.Conn.
func (c *conn) RequestBody(id, n uint64) bool { return c.target.requestBody(unit.Offset(id), n) }

// Settle implements channel.Conn.
func (c *conn) Settle(t channel.Ticket, s wire.Status) {
	c.refund(unit.Bytes(t.Charge))
	if t.Reply && c.state != closed {
		c.target.settle(unit.Offset(t.ID), s)
	}
}

// LeaseFresh implements channel.Express.
func (c *conn) LeaseFresh(now clock.Instant) bool {
	return c.state == open && c.liveness.leaseFresh(now)
}

// Append implements channel.Express.
func (c *conn) Append(op *wire.Op, n int) (run channel.Run, pos uint64) {
	return c.initiator.appendExpress(op, n)
}

// Stats implements channel.Conn.
func (c *conn) Stats() channel.PeerStats {
	s := &c.stats
	limit, limited := s.limit.Read(c.ch.now, s.total)
	return channel.PeerStats{
		Traffic: s.traffic, Limit: limit, Limited: limited,
		Unexpected: int(c.recvCredit.unsettled()), Unanswered: c.liveness.unanswered(c.ch.now),
		Paths: c.paths.stats(c.ch.now),
	}
}
