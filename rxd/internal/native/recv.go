package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A drop is why a packet was not taken: a key of Stats.Drops, or empty.
type drop string

// These add to the reasons in package channel.
const (
	dropVersion        drop = "unknown_version"
	dropUnknownContext drop = "unknown_context"
	dropForged         drop = "not_authentic"
	dropBadAck         drop = "ack_beyond_sent"
	dropViolation      drop = "protocol_violation"
	dropCrossed        drop = "crossed_opening"
	dropWrongSecret    drop = "wrong_secret"
)

// Receive implements channel.Channel.
func (ch *Channel) Receive(now clock.Instant, p *udpx.Packet) {
	ch.now = now
	size := p.Segment
	if size <= 0 {
		size = len(p.Data)
	}
	for rest, first := p.Data, true; first || len(rest) > 0; first = false {
		b := rest[:min(size, len(rest))]
		rest = rest[len(b):]
		ch.Stats.PacketsReceived++
		var h wire.Header
		c, why := ch.receive(p, &h, b, len(rest) == 0)
		if why != "" {
			ch.Stats.Drop(string(why))
		} else if c != nil && len(rest) >= size && size >= wire.MinRunPacket {
			count := c.receiveRun(p, &h, rest)
			rest = rest[count*size:]
			ch.Stats.PacketsReceived += uint64(count)
		}
	}
	ch.Stats.BytesReceived += uint64(len(p.Data))
}

// receive takes the datagram b, which may be the last of p's train, and parses
// its header into h. If it is a Data packet, receive returns its session.
func (ch *Channel) receive(p *udpx.Packet, h *wire.Header, b []byte, last bool) (*conn, drop) {
	if err := h.Parse(b); err != nil || h.Version != wire.Version {
		return nil, ch.receiveForeign(p, h, b, err)
	}
	if h.Len != len(b) {
		return nil, channel.DropMalformed
	}
	if h.To != ch.opts.Context && int(h.To) < ch.opts.Contexts {
		ch.opts.Forward(h.To, udpx.Packet{Route: p.Route, Data: b, Age: p.Age, ECN: p.ECN})
		return nil, ""
	}
	if steer := ch.opts.Steer; steer != nil && (h.Session == 0 || wire.ShardOf(h.Session) != ch.opts.Shard) &&
		steer(*h, udpx.Packet{Route: p.Route, Data: b, Age: p.Age, ECN: p.ECN}) {
		return nil, ""
	}
	if h.Type != wire.TypeData {
		return nil, ch.receiveHandshake(p.Route, h, b[wire.HeaderLen:])
	}

	c := ch.sessions.forData(h.Session)
	if c == nil {
		if last { // One Reset answers a whole train.
			ch.sendReset(p.Route, h)
		}
		return nil, channel.DropUnknownSession
	}
	return c, c.receive(p, h, b)
}

func (ch *Channel) sendReset(route udpx.Route, to *wire.Header) {
	ch.sendBack(route, to, wire.Header{Type: wire.TypeReset, Number: to.Session}, nil)
}

// receiveForeign tells a peer of another version or wire so, if it is opening.
func (ch *Channel) receiveForeign(p *udpx.Packet, h *wire.Header, b []byte, err error) drop {
	const libfabricVersion, libfabricOpening, libfabricOpeningLen = 2, 9, 88
	switch {
	case err == nil || errors.Is(err, wire.ErrVersion):
		if h.Type == wire.TypeHello {
			ch.refuse(p.Route, h, wire.RefusedVersion)
		} else if c := ch.sessions.byID.Get(h.Session); h.Type == wire.TypeRefuse && c != nil && c.hello != nil {
			c.hello.handleRefuse(wire.RefusedVersion)
		}
		return dropVersion
	case len(b) >= libfabricOpeningLen && b[0] == libfabricVersion && b[1] == libfabricOpening:
		ch.refuse(p.Route, &wire.Header{}, wire.RefusedWire)
		return channel.DropOtherWire
	}
	return channel.DropMalformed
}

// receive takes a Data packet. One that is forged, malformed or repeated changes
// nothing. One that the streams have no room for still counts for its ack and as
// a sign of life, but is not acked itself.
func (c *conn) receive(pkt *udpx.Packet, h *wire.Header, b []byte) drop {
	ch, f, number := c.ch, &c.ch.frames, unit.PacketNumber(h.Number)
	body := b[wire.HeaderLen:]
	if h.Sealed != (c.keys != nil) {
		return dropForged
	}
	if h.Sealed {
		var authentic bool
		body, authentic = c.keys.open(ch.plaintext, h, b)
		if !authentic {
			return dropForged
		}
		c.timePreviousKey()
		if c.keys.suspended {
			return dropWrongSecret
		}
	}
	if f.Parse(body) != nil || f.Has == 0 {
		return channel.DropMalformed
	}
	p := c.paths.find(h.Path)
	if p != nil && p.acks.IsDuplicate(number) || p == nil && c.paths.isLate(h, f) {
		return channel.DropDuplicate
	}
	if f.Has&wire.HasAck != 0 && (p == nil || !p.sent.HasSent(&f.Ack)) {
		return dropBadAck // Honouring it would complete sends that never left.
	}
	switch {
	case c.state == open:
	case c.state == confirming:
		c.becomeOpen()
	case f.Has&wire.HasGoodbye != 0:
		c.handleGoodbye(pkt.Route, h, f)
		return ""
	case c.state == closing:
		return ""
	case c.state == tentative:
		if why := c.confirm(); why != "" {
			return why
		}
	}
	if p == nil {
		p = c.paths.add(h.Path, udpx.Route{Rail: pkt.Route.Rail})
	}

	c.liveness.onPacket(ch.now)
	p.sent.OnPeerHeard()
	c.traffic.PacketsReceived++
	c.traffic.BytesReceived += uint64(len(b))
	if c.hello != nil {
		c.endHello() // The peer has the session, so there is no need to ask.
	}
	if f.Has&wire.HasDetour != 0 && f.Detour.Kind != wire.DetourSpare {
		c.paths.handleDetour(f.Detour) // It may come from any port, which says nothing of the path.
	} else if pkt.Route.Peer != p.route.Peer || !p.up || f.Has&(wire.HasChallenge|wire.HasResponse) != 0 {
		p.checkRoute(pkt.Route, h, f)
	}
	arrived := ch.now.Add(-pkt.Age)
	if f.Has&wire.HasAck != 0 && !p.hasLeft(pkt.Route) {
		p.handleAck(&f.Ack, arrived)
		if p.sent.InFlight == 0 {
			p.waits.onAllAcked(ch.now, !f.Has.Chunks())
		}
		if c.state == rechecking && c.liveness.ackedAt == ch.now {
			c.becomeOpen()
		}
	}
	if f.Has&wire.HasGoodbye != 0 {
		c.handleGoodbye(pkt.Route, h, f)
		return ""
	}
	if ch.now >= c.watchdog.lookAt {
		if err := c.findStall(); err != nil {
			c.abandon(err)
			return ""
		}
	}
	if !c.in.hasRoom(f) {
		c.Activate()
		return channel.DropNoRoom
	}

	if f.Has.Chunks() {
		ch.focus.onData(ch.now, c)
		c.paths.dataPackets = min(c.paths.dataPackets+1, receiveIdlePackets)
		c.onLinkBytes(unit.Bytes(len(b)), h.Demand)
	}
	if (f.Has &^ wire.HasControl).Chunks() {
		p.waits.onAnswer(ch.now)
	}
	if c.streams != nil {
		c.streams.Arrived = arrived
	}
	if err := c.in.receive(f); err != nil {
		c.fail(channel.ErrUnreachable, "it broke the protocol with "+err.Error())
		return dropViolation
	}
	p.acks.OnPackets(ch.now, arrived, number, 1, f.Has, h.AckWait)
	if pkt.ECN == udpx.CE {
		p.acks.Marks++
	}
	if c.active {
		return ""
	}
	// A request or a reply mostly leaves nothing but an ack to send later. That
	// is then the earliest timer, and the session is spared a visit.
	if p.acks.Owed() && !c.hasWork() {
		c.wakeBy(p.acks.DueAt)
	} else {
		c.Activate()
	}
	return ""
}
