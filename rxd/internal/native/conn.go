package native

import (
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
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

// A Conn is the channel.Conn of this wire, for the methods that no other wire has.
type Conn = conn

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
	traffic   traffic
	limit     channel.LimitMeter
}

func (ch *Channel) newConn(at sessionKey, route udpx.Route, id uint64) *conn {
	c := &conn{ch: ch, id: id, addr: at.Address, private: at.private}
	if ch.opts.TLS != nil {
		c.identity = new(identity)
	}
	c.joinParts()
	c.recvCredit.limit = baseCredit
	c.paths.reset(c, route)
	ch.sessions.byID.Set(id, c)
	ch.sessions.byAddr.add(at, c)
	ch.timers.Set(&c.timer, clock.Never, c)
	return c
}

// joinParts lets the parts that work together find each other.
func (c *conn) joinParts() {
	c.out.conn, c.in.conn, c.initiator.conn, c.target.conn = c, c, c, c
}

// Activate has the next Transmit look at c.
func (c *conn) Activate() {
	if !c.active && c.state != closed {
		c.active = true
		*c.ch.active.Push() = c
	}
}

// busy reports whether a transfer is under way in either direction.
func (c *conn) busy() bool {
	return c.initiator.hasOps() || c.out.hasUnacked() || c.in.bodies.any() || c.target.servesReads() || c.streams.BusyStreams() > 0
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
	c.Activate()
}

// Watch implements channel.Conn.
func (c *conn) Watch(on bool) {
	c.liveness.watched = on
	if on {
		c.Activate()
	}
}

// LeaseFresh reports whether the session is open and sure to be remembered
// by the peer. It must hold for an Append while no other is pending.
func (c *conn) LeaseFresh(now clock.Instant) bool {
	return c.state == open && c.liveness.leaseFresh(now)
}

type traffic = channel.Traffic

// count applies f to the session's counters, and to the endpoint's, which outlast
// it. The compiler inlines it, and f.
func (c *conn) count(f func(*traffic)) {
	f(&c.traffic)
	f(&c.ch.Stats.Traffic)
}

// Stats implements channel.Conn.
func (c *conn) Stats() channel.PeerStats {
	s := channel.PeerStats{Traffic: c.traffic, Unexpected: int(c.recvCredit.unsettled()), Unanswered: c.liveness.unanswered(c.ch.now)}
	s.Limit, s.Limited = c.limit.Read(c.ch.now, c.ch.Stats)
	for _, p := range c.paths.all {
		s.Paths = append(s.Paths, p.stats(c.ch.now))
	}
	return s
}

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
	if c.state != open && best.sent.InFlight == 0 {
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
	if limit != c.limit.Current() {
		c.limit.Set(c.ch.now, limit, c.ch.Stats)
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
		c.recvCredit.mayHaveNews() || c.initiator.waitsForCredit() || c.limit.Current() != channel.NoLimit
}

// recheckIfStale holds new operations back until the peer has shown that it
// still has a session that was long idle. If it has not, none of them has
// started, so they can go on in a new one.
func (c *conn) recheckIfStale() {
	if c.state == open && !c.liveness.leaseFresh(c.ch.now) && !c.initiator.hasStarted() && !c.streams.HasStarted() && c.needsPeer() {
		c.state = rechecking
	}
}
