package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// transmit sends what the session has and may send.
func (c *conn) transmit() {
	ch := c.ch
	if c.state < closing && ch.leaving {
		c.leave()
	}
	switch c.state {
	case tentative, closing, closed:
		return
	case opening:
		if c.hello == nil {
			c.startHello(0)
		}
	case open:
		if !c.LeaseFresh(ch.now) && !c.hasStarted() && c.waiting() {
			c.state = rechecking
		}
	}
	if c.hello != nil && c.hello.due {
		c.sendHello()
	}
	if c.state == opening {
		return
	}
	best := c.bestPath()
	if c.state != open && best.inFlight == 0 {
		best.ping = true
	}

	c.updateCredit()
	limit := c.sendOn(best, true)
	for _, p := range c.paths {
		if p == nil {
			continue
		}
		if p.proof != nil {
			c.sendProof(p)
		}
		if p != best && p.up {
			c.sendOn(p, false)
		}
	}
	if limit == channel.NoLimit && (c.credit.asked && c.queue.Len() > 0 || c.credit.tight && len(c.awaited) > 0) {
		limit = channel.LimitCredit
	}
	if limit != c.limit {
		c.setLimit(limit)
	}
}

const (
	// stripeBytes is the backlog at which the request lane also uses the
	// slower paths. Below it, they would only delay what is behind.
	stripeBytes = 32 << 10
	// minChunkRoom is the least room in which a chunk is started.
	minChunkRoom = wire.MaxChunkHeader + 16
	// maxPadding is spent to keep a train going.
	maxPadding = 128
)

// An offer is what the streams have for one packet.
type offer struct {
	control, requests bool
	body              *outBody
	resend            bool
}

func (o *offer) any() bool { return o.control || o.requests || o.body != nil }

// lasts reports whether o still holds after a packet was filled from it: it has
// only new bytes of one stream, and there are plenty more.
func (c *conn) lasts(o *offer) bool {
	if o.control || o.resend {
		return false
	}
	if l := &c.requestsOut; o.requests {
		return o.body == nil && l.end-l.next >= wire.MaxMTU
	}
	return o.body != nil && o.body.turn > 0
}

// offer looks at the streams. Resent bytes travel alone, so that a receiver
// which cannot take one stream does not hold up another.
func (c *conn) offer(o *offer, mtu int, best bool) {
	*o = offer{}
	if c.state != open {
		return
	}
	control, requests := &c.controlOut, &c.requestsOut
	if c.queue.Len() > 0 || c.writing != nil {
		c.admit(mtu)
	}
	switch {
	case len(control.lost) > 0:
		o.control, o.resend = true, true
	case len(requests.lost) > 0:
		o.requests, o.resend = true, true
	default:
		o.body = c.nextBody()
		o.control = best && control.hasData()
		o.requests = requests.hasData() && (best || requests.end-requests.next >= stripeBytes)
		if o.body != nil && len(o.body.lost) > 0 {
			if o.resend = !o.control && !o.requests; !o.resend {
				o.body = nil
			}
		}
	}
}

// isBulk reports whether o has nothing but part of a long run of new bytes.
func (c *conn) isBulk(o *offer, mtu int) bool {
	l := &c.requestsOut
	return !o.resend && !o.control && (!o.requests || l.end-l.next >= uint64(mtu))
}

// sendOn sends trains along p until it runs out of data or may not go on, and
// returns what stopped it.
func (c *conn) sendOn(p *path, best bool) channel.Limit {
	ch := c.ch
	var o offer
	for {
		c.offer(&o, p.mtu.size, best)
		room, limit := 0, channel.NoLimit
		if o.any() {
			room, limit = p.allowance(ch.now, c.isBulk(&o, p.mtu.size))
			if p.loss.probes > 0 {
				if room = 0; p.probesData(ch.now) {
					room = 1
				}
			}
		}
		if room <= 0 && !p.ping && !due(p.acks.at, ch.now) {
			if limit == channel.LimitWindow {
				p.cc.limited = true
				if p.cc.pacer.filledAt == ch.now && p.cc.pacer.tokens < 1 {
					p.resumeAt = p.cc.pacer.resumeAt()
				}
			}
			return limit
		}
		if ch.budget <= 0 {
			c.activate()
			return channel.NoLimit
		}
		if !c.sendTrain(p, &o, min(room, ch.budget, p.maxTrain()), best) {
			// The link will wake us. Until then no timer of this path can help.
			ch.linkFull, p.acks.at, p.ping = true, 0, p.ping || p.acks.at != 0
			c.asked()
			c.activate()
			return channel.LimitSocket
		}
	}
}

// sendTrain builds packets in the link's buffer until they hold room bytes,
// and at least one. It reports false if the link is full.
func (c *conn) sendTrain(p *path, o *offer, room int, best bool) bool {
	ch, mtu := c.ch, p.mtu.size
	if room > 0 && p.mtu.wantsProbe(ch.now) {
		c.sendMTUProbe(p)
	}
	buf := ch.Link.Reserve(&p.route, mtu)
	if buf == nil {
		return false
	}
	if !p.mtu.useTrains(ch.now) {
		buf = buf[:mtu]
	}
	if room <= 0 {
		*o = offer{}
	}
	c.beginSending(p)
	end := mtu - c.tagLen()
	used, packets, full := 0, 0, false
	for more := true; more; packets++ {
		s := p.sent.Push()
		b := c.appendFrames(buf[used:used+wire.HeaderLen:used+end], p, o, s)
		full = full || end-len(b) <= maxPadding
		more = end-len(b) <= maxPadding && used+mtu < room && used+2*mtu <= len(buf)
		if more {
			if !c.lasts(o) {
				c.offer(o, mtu, best)
			}
			if more = o.any(); more {
				b = wire.Pad(b, end)
			}
		}
		if more || packets > 0 {
			s.flags |= inTrain
		}
		used += c.finishPacket(p, buf[used:used+len(b)+c.tagLen()], s)
	}
	train := udpx.Train{Len: used, Token: c.id}
	// A path that drops ECN-capable packets looks like a black hole, and
	// stays at the base size.
	if full && mtu > wire.BaseMTU {
		train.ECN = udpx.ECT0
	}
	c.commit(p, train, packets)
	p.cc.pacer.spend(ch.now, used)
	if full {
		p.mtu.filledAt = ch.now
	}
	return true
}

// appendFrames fills a packet to b's capacity with what o has, and notes it in s.
func (c *conn) appendFrames(b []byte, p *path, o *offer, s *sentPacket) []byte {
	ch := c.ch
	if p.acks.at != 0 {
		p.acks.fill(ch.now, &ch.ack)
		ch.ack.Window = ch.linkWindow()
		b = ch.ack.Append(b, wire.BaseMTU/2)
	}
	var n int
	if o.control {
		b, s.controlAt, n = c.controlOut.appendChunk(b, wire.Control)
		s.controlLen = uint16(n)
	}
	if o.requests && cap(b)-len(b) >= minChunkRoom {
		b, s.requestsAt, n = c.requestsOut.appendChunk(b, wire.Requests)
		s.requestsLen = uint16(n)
	}
	if o.body != nil && cap(b)-len(b) >= minChunkRoom {
		b = c.appendBody(b, o.body, s)
	}
	hasData := s.hasData()
	if hasData && o.resend {
		c.count(func(t *traffic) { t.Retransmits++ })
	}
	// A packet with no frame at all would be wasted, and a key that only
	// seals acks would never be confirmed.
	if hasData || p.ping || len(b) == wire.HeaderLen || c.keys != nil && c.keys.needsAck() && p.inFlight == 0 {
		s.flags |= unsettled
		if !hasData {
			b = wire.AppendPing(b)
		}
		p.ping, p.loss.probes = false, 0
	}
	p.acks.noteSend(ch.now, hasData)
	return b
}

func (c *conn) tagLen() int {
	if c.keys != nil {
		return wire.TagLen
	}
	return 0
}

func (c *conn) beginSending(p *path) {
	if p.stamped == p.next {
		c.ch.unstamped = append(c.ch.unstamped, p)
	}
}

// finishPacket numbers and seals a packet, which has room for header and tag,
// and returns its size. s is the record last pushed to p.sent.
func (c *conn) finishPacket(p *path, packet []byte, s *sentPacket) int {
	h := wire.Header{
		Path: p.id, To: c.addr.Context, From: c.ch.opts.Context,
		Len: len(packet), Session: c.peerID, Number: p.next,
	}
	p.next++
	if c.keys == nil {
		h.Put(packet)
	} else if c.keys.seal(&h, packet); h.KeyPhase {
		s.flags |= oddPhase
	}
	s.at, s.size = c.ch.now, uint16(len(packet))
	if s.flags&(unsettled|mtuProbe) == unsettled {
		p.inFlight += len(packet)
		p.loss.quietSince = c.ch.now
		c.asked()
	}
	return len(packet)
}

func (c *conn) commit(p *path, t udpx.Train, packets int) {
	c.ch.Link.Commit(t)
	c.ch.committed = true
	c.ch.budget -= t.Len
	p.bytesSent += uint64(t.Len)
	p.dropSettled()
	c.count(func(n *traffic) {
		n.PacketsSent += uint64(packets)
		n.BytesSent += uint64(t.Len)
	})
}

// sendFrames sends one packet that loss recovery does not follow.
func (c *conn) sendFrames(p *path, route *udpx.Route, frames []byte) {
	size := wire.HeaderLen + len(frames) + c.tagLen()
	if buf := c.ch.Link.Reserve(route, size); buf != nil {
		c.beginSending(p)
		copy(buf[wire.HeaderLen:], frames)
		c.finishPacket(p, buf[:size], p.sent.Push())
		c.commit(p, udpx.Train{Len: size, Token: c.id}, 1)
	}
}

func (c *conn) sendMTUProbe(p *path) {
	ch := c.ch
	size := p.mtu.nextProbe(ch.now, func() int {
		return min(ch.Link.MaxPayload(p.route), ch.info.MaxDatagram, c.peerMTU)
	})
	if size == 0 {
		return
	}
	buf := ch.Link.Reserve(&p.route, size)
	if buf == nil {
		return
	}
	wire.Pad(wire.AppendPing(buf[:wire.HeaderLen]), size)
	s := p.sent.Push()
	s.flags, p.mtu.probing = unsettled|mtuProbe, size
	c.finishPacket(p, buf[:size], s)
	c.commit(p, udpx.Train{Len: size, ECN: udpx.ECT0}, 1) // no token: its failure is no news
}

// sendStateless sends a packet that belongs to no open session.
func (ch *Channel) sendStateless(route *udpx.Route, packet []byte, token uint64) {
	if buf := ch.Link.Reserve(route, len(packet)); buf != nil {
		ch.Link.Commit(udpx.Train{Len: copy(buf, packet), Token: token})
		ch.committed = true
		ch.Stats.PacketsSent++
		ch.Stats.BytesSent += uint64(len(packet))
	}
}

// answer sends a packet back to where the one with header to came from.
func (ch *Channel) answer(route udpx.Route, to *wire.Header, h wire.Header, body []byte) {
	h.To, h.From, route.Context = to.From, to.To, to.From
	ch.sendStateless(&route, h.Append(ch.scratch, body), 0)
}
