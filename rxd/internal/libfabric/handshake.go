package libfabric

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// restartProof is how long a plain peer must go on sending RTS, and nothing
// else, before we take it to have restarted. One RTS may be a late duplicate.
const restartProof = 50 * time.Millisecond

// greet stops the session's traffic until the peer has answered an RTS.
func (c *conn) greet() {
	c.phase, c.needRTS = greeting, true
}

func (c *conn) sendRTS() bool {
	e := c.e
	if !c.name.Addr().IsValid() {
		c.name = netip.AddrPortFrom(e.sourceFor(&c.route), e.local.Port())
	}
	offer := fiwire.Offer{Window: uint16(e.window)}
	if c.extended {
		offer.Known = c.peerID
	}
	return e.train.send(&fiwire.Packet{
		Type: fiwire.TypeRTS, RTSAddr: uint64(c.id), Source: c.name, Payload: offer.Append(e.trailer[:0]),
	})
}

// sourceFor returns an address at which the peer can reach us, or the zero
// value if there is no route to it. libfabric answers to the name in an RTS,
// not to its origin, so a wildcard will not do.
func (e *endpoint) sourceFor(r *udpx.Route) netip.Addr {
	if r.Local.IsValid() {
		return r.Local
	}
	if ip := e.local.Addr(); ip.IsValid() && !ip.IsUnspecified() {
		return ip
	}
	if e.Source == nil {
		return netip.Addr{}
	}
	return e.Source(r.Peer)
}

// receiveRTS handles an RTS from the peer of c, or from a stranger if c is nil.
func (e *endpoint) receiveRTS(c *conn, from *udpx.Route, p *fiwire.Packet) {
	offer, extended := fiwire.ParseOffer(p.Payload)
	peerID := uint32(p.RTSAddr)
	same := c != nil && c.synced && c.peerID == peerID && c.extended == extended
	switch {
	case offer.Known != 0 && (c == nil || c.id != offer.Known || c.synced && !same):
		e.Stats.Drop(channel.DropUnknownSession)
		report := fiwire.Report{State: fiwire.Unknown}
		ack := fiwire.Packet{Type: fiwire.TypeAck, Peer: peerID, Payload: report.Append(nil)}
		e.answer(from, ack.Append(e.trailer[:0]))
		return
	case c != nil && !c.synced: // both sides opened at once
		c.startAfresh()
		c.meet(from, peerID, offer, extended)
		c.open()
	case same && (extended || !c.confirmed):
		c.hear()
	case same && (c.suspectAt == 0 || e.now.Sub(c.suspectAt) < restartProof):
		// Answering a restarted libfabric would make its first packets look like
		// duplicates, which we would acknowledge and drop.
		c.suspectAt = cmp.Or(c.suspectAt, e.now)
		e.Stats.Drop(dropStaleOpening)
		return
	default:
		c = e.accept(c, from, p, offer, extended)
		if c == nil {
			return
		}
	}
	c.activate()
	cts := fiwire.Packet{Type: fiwire.TypeCTS, RTSAddr: p.RTSAddr, CTSAddr: uint64(c.id)}
	if extended {
		cts.Payload = fiwire.Offer{Window: uint16(e.window)}.Append(make([]byte, 0, fiwire.OfferLen))
	}
	e.answer(from, cts.Append(e.trailer[:0]))
}

// accept opens the session that an RTS asks for, in place of old unless that is
// nil. It returns nil if the peer is turned down.
func (e *endpoint) accept(old *conn, from *udpx.Route, rts *fiwire.Packet, offer fiwire.Offer, extended bool) *conn {
	refusal := e.admit(from.Peer)
	if refusal == wire.NotRefused {
		if old != nil {
			old.detach()
		}
		c := e.newConn(from.Peer)
		c.startAfresh()
		c.meet(from, uint32(rts.RTSAddr), offer, extended)
		c.open()
		accepted := c.handOver()
		if old != nil && old.phase != closed {
			old.close(old.peerError(channel.ErrPeerRestarted, "it opened a new session"))
		}
		if accepted {
			return c
		}
		refusal = wire.RefusedFull
	}
	e.Stats.Drop(channel.DropRefused)
	if extended {
		refuse := wire.Header{Type: wire.TypeRefuse, Session: rts.RTSAddr, Number: uint64(refusal)} // Both wires understand it.
		e.answer(from, refuse.Append(e.trailer[:0], nil))
	}
	return nil
}

// handOver gives the host a session that the peer opened, and reports whether it took it.
func (c *conn) handOver() bool {
	c.h = c.e.Host.Accept(c.address(), c)
	if c.h == nil {
		c.detach()
	}
	return c.h != nil
}

// admit asks whether a peer may open a session, and makes room for it if idle
// ones are in the way.
func (e *endpoint) admit(peer netip.AddrPort) wire.Refusal {
	if e.closing {
		return wire.RefusedClosing
	}
	from := channel.Address{AddrPort: peer}
	refusal := e.Host.Admit(from)
	if refusal == wire.RefusedFull && e.evictIdle() {
		return e.Host.Admit(from)
	}
	return refusal
}

// meet notes what an RTS or CTS says of the peer.
func (c *conn) meet(from *udpx.Route, peerID uint32, offer fiwire.Offer, extended bool) {
	c.route, c.peerID, c.extended, c.greeted = *from, peerID, extended, true
	if extended {
		c.tx.setWindow(offer.Window)
	}
}

// startAfresh forgets the counts of an earlier session, which the peer has lost.
func (c *conn) startAfresh() {
	if c.rx.next != 0 {
		c.dropEarly()
	}
	c.resume, c.rx.next = resume{}, 0
}

func (c *conn) receiveCTS(from *udpx.Route, p *fiwire.Packet) {
	offer, extended := fiwire.ParseOffer(p.Payload)
	peerID := uint32(p.CTSAddr)
	switch {
	case c.phase == unused || c.phase == open:
		return
	case !c.synced:
		if extended || peerID != c.peerID {
			c.startAfresh()
		}
		c.meet(from, peerID, offer, extended)
	case peerID != c.peerID || extended != c.extended:
		c.forgotten("it answers as a new endpoint")
		return
	}
	if extended {
		c.open()
	} else if c.phase == greeting {
		// libfabric answers an RTS alike whether or not its counts are ours.
		c.phase, c.needRTS, c.needProbe = checking, false, true
	}
}

// check takes an ack from a plain peer while the session is not open, and
// reports whether it opened.
func (c *conn) check(ack uint64) bool {
	t := &c.tx
	switch {
	case !c.greeted:
		return false
	case c.synced && ack == 0 && t.acked > 0:
		c.forgotten("it has lost count of our packets")
		return false
	case c.synced:
		if ack < t.acked || ack > t.next() {
			return false
		}
	case c.resume.allows(ack):
		t.acked = ack
	case ack == 0:
		c.startAfresh()
	default:
		// It would acknowledge our packets, as duplicates, and drop them.
		c.hear()
		c.remember(false)
		c.close(c.peerError(channel.ErrPeerRestarted,
			"it is part-way through an earlier session with this address, and libfabric cannot start over: use another port"))
		return false
	}
	c.open()
	return true
}

// open lets traffic flow, for the first time or again.
func (c *conn) open() {
	first := !c.synced
	c.phase, c.synced = open, true
	c.needRTS, c.needProbe = false, c.extended && c.tx.flights.Len() > 0
	c.hear()
	if c.tx.flights.Len() == 0 {
		c.backoff = 0
	}
	if first && c.dialed {
		c.h.Opened()
	}
}

// receiveForeign handles a datagram that is not of this wire. A native Hello
// gets a refusal, and a native refusal ends the opening that drew it.
func (e *endpoint) receiveForeign(from *udpx.Route, b []byte) {
	var h wire.Header
	if h.Parse(b) != nil {
		e.Stats.Drop(channel.DropForeign)
		return
	}
	c := e.find(from.Peer)
	if h.Type == wire.TypeRefuse && c != nil && c.phase == greeting && (h.Session == 0 || h.Session == uint64(c.id)) {
		c.hear()
		c.close(c.peerError(channel.ErrUnreachable, wire.Refusal(h.Number).String()))
		return
	}
	e.Stats.Drop(channel.DropOtherWire)
	if h.Type == wire.TypeHello {
		refuse := wire.Header{Type: wire.TypeRefuse, Session: h.Number, Number: uint64(wire.RefusedWire), To: h.From, From: h.To}
		e.answer(from, refuse.Append(e.trailer[:0], nil))
	}
}

// answer sends one packet at once, or drops it if the link is full.
func (e *endpoint) answer(to *udpx.Route, packet []byte) {
	e.train.begin(to, fiwire.MaxPacket, nil)
	copy(e.train.add(len(packet)), packet)
	e.train.commit()
}
