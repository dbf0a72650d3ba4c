package libfabric

import (
	"encoding/binary"
	"io"
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A phase says what a session may send. It returns to greeting whenever the
// peer has been silent for long enough to have restarted, as an RTS is the one
// packet that a restarted libfabric survives.
type phase uint8

const (
	unused   phase = iota // dialed, and without work so far
	greeting              // RTS, until a CTS comes
	checking              // a probe, to learn where a plain peer's count stands
	open
	closed
)

// A conn is a session. It implements channel.Conn.
type conn struct {
	e     *endpoint
	h     channel.Handler
	route udpx.Route
	name  netip.AddrPort // ours, in every RTS
	mtu   int            // 0 until the link is asked

	id, peerID uint32 // the one that we chose, and the one that the peer chose
	phase      phase
	dialed     bool
	extended   bool
	greeted    bool   // peerID comes from the peer that is there now
	synced     bool   // the session has been open, so both counts are agreed
	confirmed  bool   // the peer has used id
	resume     resume // until synced, the counts that a plain peer may have

	tx sender
	rx receiver
	liveness

	charged int // bytes in tickets that are not yet settled
	active  bool
	sendErr error // the link's latest, since the peer was last heard

	traffic channel.Traffic
	meter   channel.LimitMeter
}

// newConn makes the session with peer, which goes on from an earlier one if
// that is remembered.
func (e *endpoint) newConn(peer netip.AddrPort) *conn {
	c := &conn{e: e, route: udpx.Route{Peer: peer}}
	c.tx.window, c.tx.cc = fiwire.Window, congestion{window: initialWindow, threshold: maxWindow}
	if m, ok := e.past.Get(peer); ok {
		e.past.Put(peer, endedSession{})
		c.id, c.peerID, c.route.Local = m.id, m.peerID, m.local
		c.resume, c.rx.next = m.resume, m.rxNext
	}
	for c.id == 0 {
		var b [4]byte
		_, _ = io.ReadFull(e.Rand, b[:]) // never fails
		c.id = binary.LittleEndian.Uint32(b[:])
	}
	e.conns.Set(peer, c)
	e.timers.Set(&c.timer, clock.Never, c)
	e.latest = c
	return c
}

func (c *conn) address() channel.Address { return channel.Address{AddrPort: c.route.Peer} }

// activate has the next Transmit visit c.
func (c *conn) activate() { c.visitAt(c.e.now) }

func (c *conn) visitAt(t clock.Instant) {
	e := c.e
	e.due = min(e.due, t)
	if !c.active {
		c.active = true
		*e.active.Push() = c
	}
}

func (c *conn) Submit(op *channel.Op) {
	op.Flags &^= wire.Unordered // This wire has one order.
	c.tx.queue.Push(op)
	c.activate()
}

// Cancel lets a started operation run on without the caller's memory: its
// packets are numbered, and the wire has no way to take them back.
func (c *conn) Cancel(op *channel.Op) {
	if op.IsFence() {
		c.tx.queue.FailOrdered(op, c.h)
	}
	switch {
	case !op.Started:
		c.tx.queue.Remove(op)
		c.activate()
		c.h.OpDone(op, channel.ErrCanceled)
	case op.State&opCanceled == 0:
		op.State |= opCanceled
		op.Src.Detach()
		op.Dst.Reset()
	}
}

func (c *conn) Watch(on bool) {
	c.watched = on
	c.activate()
}

func (c *conn) Abort(now clock.Instant, err error) {
	c.e.now = now
	c.leave(fiwire.Closed, err)
}

func (c *conn) Stats() channel.PeerStats {
	s := channel.PeerStats{Traffic: c.traffic, Unexpected: c.charged}
	s.Limit, s.Limited = c.meter.Read(c.e.now, c.e.Stats)
	s.Paths = []channel.PathStats{{
		Remote:     c.route.Peer,
		Up:         c.synced,
		RTT:        c.tx.rtt.smoothed,
		MinRTT:     c.tx.rtt.least,
		Window:     min(c.tx.cc.window, c.tx.window) * fiwire.MaxPacket,
		InFlight:   c.tx.inState[flying] * fiwire.MaxPacket,
		MaxPayload: fiwire.MaxPacket,
		BytesSent:  c.traffic.BytesSent,
	}}
	return s
}

// peerError describes the end of the session.
func (c *conn) peerError(err error, reason string) *channel.PeerError {
	pe := &channel.PeerError{Err: err, Peer: c.address(), Reason: reason}
	if c.heardAt != 0 {
		pe.Heard, pe.Silent = true, c.e.now.Sub(c.heardAt)
	}
	return pe
}

// forgotten ends a session that the peer no longer has. If nothing was under
// way, nothing is lost, and the work that waits can go on in a new one.
func (c *conn) forgotten(reason string) {
	err := channel.ErrSuperseded
	if c.tx.started.Len() > 0 || c.rx.transfer.left > 0 {
		err = c.peerError(channel.ErrPeerRestarted, reason)
	}
	c.remember(false)
	c.close(err)
}

// leave ends the session from this side, with a last ack. An extended peer
// learns why from it.
func (c *conn) leave(why fiwire.State, err error) {
	if c.phase == closed {
		return
	}
	if c.synced && (c.extended || c.phase == open && c.rx.ackAt != 0) {
		c.beginTrain()
		c.sendAck(why)
		c.e.train.commit()
	}
	c.suspend(err)
}

// suspend ends a session that the peer may still have, so that a later one can go on from it.
func (c *conn) suspend(err error) {
	c.remember(true)
	c.close(err)
}

// close ends the session and everything in it.
func (c *conn) close(err error) {
	c.detach()
	c.meter.Set(c.e.now, channel.NoLimit, c.e.Stats)
	c.phase = closed

	c.dropEarly()
	c.rx.transfer.abandon()
	t := &c.tx
	for t.replies.Len() > 0 {
		c.finishReply(false)
	}
	t.flights, t.current = container.Ring[flight]{}, flight{}
	t.started.Fail(c.h, err)
	t.queue.Fail(c.h, err)
	c.h.Closed(err)
}

// detach takes c out of the endpoint's tables, to make way for a successor.
func (c *conn) detach() {
	e := c.e
	if e.conns.Get(c.route.Peer) == c {
		e.conns.Delete(c.route.Peer)
	}
	if e.latest == c {
		e.latest = nil
	}
	e.timers.Remove(&c.timer)
}

// borrowed returns how much of c's charge counts against the budget that all
// peers share. A session that has ended keeps its Share, as the host counts it
// among MaxPeers until its messages have been received.
func (c *conn) borrowed() int { return max(c.charged-channel.Share, 0) }

// affords reports whether the peer may hold n more bytes.
func (c *conn) affords(n uint64) bool {
	const maxCharge = 1 << 30
	if n > maxCharge {
		return false
	}
	more := max(c.charged+int(n)-channel.Share, 0) - c.borrowed()
	return more <= c.e.MaxUnexpected-c.e.borrowed
}

func (c *conn) charge(n int) {
	c.e.borrowed -= c.borrowed()
	c.charged += n
	c.e.borrowed += c.borrowed()
	c.e.Stats.Unexpected += n
}

// ticket charges the peer for a message of which n bytes may have to be kept.
func (c *conn) ticket(n uint64) channel.Ticket {
	c.charge(int(n) + channel.Overhead)
	return channel.Ticket{Charge: uint32(n) + channel.Overhead}
}

func (c *conn) Settle(t channel.Ticket, s wire.Status) {
	c.charge(-int(t.Charge))
	if c.phase == closed {
		return
	}
	if x := &c.rx.transfer; t.Reply && x.announced == t.ID {
		x.sink, x.dropped, x.status = nil, true, s
	}
	if c.rx.holding() {
		c.activate()
	}
}

// RequestBody lets the announced message go on. The wire can neither repeat a message
// nor skip one, so only the first call counts.
func (c *conn) RequestBody(id, n uint64) bool {
	x := &c.rx.transfer
	if x.announced != id || x.left > 0 {
		return false
	}
	x.wanted = n
	c.activate()
	return true
}
