package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/congestion"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A train's packets must all have one size. To keep it going, a packet is padded by up to
// maxPadding, and the last of a body by up to one part in bodyPaddingDivisor of that body.
const (
	maxPadding         = 128
	bodyPaddingDivisor = 32
)

// maxAckLen lets an ack cross any path. Its loss would show nothing of the path's MTU.
const maxAckLen = wire.MinMTU - wire.HeaderLen - wire.TagLen - 1

// send sends trains until the streams run out or the path may not go on, and
// returns what stopped it. Only the best path takes what is urgent.
func (p *path) send(best bool) channel.Limit {
	c, ch := p.conn, p.conn.ch
	var plan packetPlan
	c.out.plan(&plan, p.mtu.size, best)
	for {
		var allowed congestion.Allowance
		limit := channel.NoLimit
		switch {
		case plan.isEmpty():
		case ch.budget <= 0:
			c.Activate() // Pings and acks still leave, or a path that takes every budget would silence the others.
		default:
			allowed, limit = p.allowance(c.out.isBulk(&plan, p.mtu.size))
		}
		if allowed.Bytes <= 0 && !p.ping && !p.acks.IsDue(ch.now) {
			if limit == channel.LimitWindow {
				p.resumeAt = p.cc.OnBlocked(ch.now)
			}
			return limit
		}
		sent := p.sendTrain(&plan, &allowed, best)
		if !sent {
			p.waitForLink()
			return channel.LimitSocket
		}
	}
}

// allowance returns how much of the streams may be sent now, and what limits that.
func (p *path) allowance(bulk bool) (congestion.Allowance, channel.Limit) {
	now := p.conn.ch.now
	p.resumeAt = 0
	a, limit := p.cc.Allowance(now, p.conditions(), p.peerWindow/unit.Bytes(p.conn.paths.sharers()), bulk), channel.LimitWindow
	if a.ByReceiver {
		limit = channel.LimitReceiver
	}
	switch until := p.sent.QuietSince.Add(persistTime); {
	case p.sent.ProbeDue && p.sent.ProbeCarriesData(now):
		a.Bytes = 1 // That allows one packet, whatever the window.
	case p.sent.ProbeDue:
		a.Bytes = 0
	case p.peerWindow == 0 && bulk && now < until:
		// It waits for its turn. Other packets go one at a time, as under any window that is too small.
		a.Bytes, p.resumeAt, limit = 0, until, channel.LimitReceiver
	}
	return a, limit
}

// findAckRate works out t.acks, once. A packet that nothing follows can do without.
func (p *path) findAckRate(t *train, plan *packetPlan) {
	if t.acks.Wait == 0 {
		t.acks = p.cc.AckRate(p.conditions(), &t.allowed, unit.Bytes(t.used)+p.conn.out.backlog(plan))
	}
}

// demand returns the window that the path could fill with the plan and what lies behind it.
func (p *path) demand(plan *packetPlan) wire.Demand {
	return wire.DemandOf(uint64(p.cc.Demand(p.conditions(), p.conn.out.backlog(plan))))
}

// waitForLink leaves it to the link to wake us, because no timer can help until
// it has room. An ack that is owed becomes a ping, so that it is not forgotten.
func (p *path) waitForLink() {
	c := p.conn
	c.ch.linkFull = true
	p.ping = p.ping || p.acks.Owed()
	p.acks.Postpone()
	c.liveness.onAsked(c.ch.now)
	c.Activate()
}

// sendTrain builds packets in the link's buffer until they hold what is allowed,
// and at least one. It brings the plan up to date, and reports false if the link is full.
func (p *path) sendTrain(plan *packetPlan, allowed *congestion.Allowance, best bool) bool {
	c, ch, mtu := p.conn, p.conn.ch, p.mtu.size
	room := min(allowed.Bytes, p.cc.MaxTrain(p.conditions()))
	if room > 0 && p.mtu.wantsProbe(ch.now) {
		p.sendMTUProbe()
	}
	buf := ch.Link.Reserve(&p.route, mtu)
	if buf == nil {
		return false
	}
	if !p.mtu.useTrains(ch.now) {
		buf = buf[:mtu]
	}
	if room <= 0 {
		*plan = packetPlan{}
	}
	t := train{buf: buf, mtu: mtu, room: room, allowed: *allowed}
	for more := true; more; {
		added := p.appendRun(&t, plan)
		if added {
			more = c.out.replan(plan, mtu, best) && t.takesPacketAt(t.used)
		} else {
			more = p.appendPacket(&t, plan, best)
		}
	}
	built := udpx.Train{Len: t.used, Token: c.id}
	// Only packets above the base size are ECN-capable. A path that drops such
	// packets then looks like one with a small MTU, and still works.
	if t.anyFull && mtu > wire.BaseMTU {
		built.ECN = p.ecn()
	}
	p.commit(built, t.packets)
	p.cc.OnSent(ch.now, unit.Bytes(t.used))
	if t.anyFull {
		p.mtu.filledAt = ch.now
	}
	return true
}

// appendPacket adds one packet to the train, brings the plan up to date, and
// reports whether another packet follows in the train.
func (p *path) appendPacket(t *train, plan *packetPlan, best bool) (more bool) {
	c := p.conn
	tag := c.keys.tagLen()
	end, packet, s := t.mtu-tag, t.buf[t.used:], p.sent.Begin()
	awaited, padding := plan.lanes[wire.Requests] || plan.body != nil, maxPadding
	if plan.body != nil && !plan.resend {
		padding = max(padding, int(min(plan.body.end/bodyPaddingDivisor, wire.MaxMTU)))
	}
	b, kind := p.appendFrames(packet[:wire.HeaderLen:end], plan, &s.Ranges)
	full := end-len(b) <= maxPadding
	pending := c.out.replan(plan, t.mtu, best)
	more = pending && end-len(b) <= padding && t.takesPacketAt(t.used+t.mtu)
	if more {
		b = wire.Pad(b, end)
	}
	size := len(b) + tag
	h := p.nextHeader(size)
	if kind == recovery.Data {
		next := runsDry
		if pending {
			next, h.Demand = goesOn, p.demand(plan)
			p.findAckRate(t, plan)
		}
		// What is pending may leave on another path, and then no packet of this one would ask.
		if pending && !more && (t.stopsAt(t.used+size) || len(c.paths.all) > 1) {
			next = heldBack
		}
		h.AckWait = p.chooseAckWait(s, size, awaited, next, &t.acks)
		p.ping = false
	}
	s.Ranges.inTrain = more || t.packets > 0
	p.finishPacket(&h, packet[:size], s, kind)
	t.add(1, size, full || more)
	return more
}

// appendFrames fills a packet to b's capacity by the plan, and notes in k what it took.
func (p *path) appendFrames(b []byte, plan *packetPlan, k *sentRanges) ([]byte, recovery.Kind) {
	c, ch := p.conn, p.conn.ch
	if p.acks.Owed() {
		p.acks.Fill(ch.now, &ch.ack)
		ch.ack.Window = c.linkWindow()
		b = ch.ack.Append(b, min(p.mtu.size/2, maxAckLen))
	}
	var hasData bool
	if plan.streams {
		b, hasData = p.appendStreams(b, plan, k), true
	} else {
		b, hasData = c.out.appendChunks(b, plan, k)
	}
	if hasData {
		ch.focus.onData(ch.now, c)
		if plan.resend {
			c.count(func(t *traffic) { t.Retransmits++ })
		}
		return b, recovery.Data
	}
	// A packet with no frame at all would be wasted, and a key that only
	// seals acks would never be confirmed.
	if p.ping || len(b) == wire.HeaderLen || c.keys != nil && c.keys.needsAck() && p.sent.InFlight == 0 {
		p.ping = false
		return wire.AppendPing(b), recovery.Ping
	}
	return b, recovery.Untracked
}

// nextHeader returns the header of the path's next packet.
func (p *path) nextHeader(size int) wire.Header {
	c := p.conn
	h := wire.Header{
		Path: p.id, To: c.addr.Context, From: c.ch.opts.Context,
		Len: size, Session: c.peerID, Number: uint64(p.sent.Next),
	}
	if c.keys != nil {
		c.keys.chooseKey(&h)
	}
	return h
}

// finishPacket seals a packet, which has room for its header and tag. h is from
// nextHeader, and s is the record that p.sent.Begin last returned.
func (p *path) finishPacket(h *wire.Header, packet []byte, s *sentRecord, kind recovery.Kind) {
	c := p.conn
	h.Put(packet)
	if h.Sealed {
		s.Ranges.keyEpoch = c.keys.encrypt(h, packet)
	}
	p.sent.OnSent(c.ch.now, s, kind, len(packet), 1)
	if kind == recovery.Ping || kind == recovery.Data {
		c.liveness.onAsked(c.ch.now)
	}
}

func (p *path) commit(t udpx.Train, packets int) {
	ch := p.conn.ch
	ch.Link.Commit(t)
	ch.committed, ch.unstamped = true, append(ch.unstamped, p)
	ch.budget -= unit.Bytes(t.Len)
	p.bytesSent += uint64(t.Len)
	p.conn.count(func(n *traffic) {
		n.PacketsSent += uint64(packets)
		n.BytesSent += uint64(t.Len)
	})
}

// sendUntracked sends one packet that loss recovery does not follow.
func (p *path) sendUntracked(route *udpx.Route, frames []byte) {
	size := wire.HeaderLen + len(frames) + p.conn.keys.tagLen()
	p.sendAlone(route, frames, recovery.Untracked, udpx.Train{Len: size, Token: p.conn.id})
}

// sendAlone sends a train of one packet, whose frames it pads. It reports false if the link is full.
func (p *path) sendAlone(route *udpx.Route, frames []byte, kind recovery.Kind, t udpx.Train) bool {
	buf := p.conn.ch.Link.Reserve(route, t.Len)
	if buf != nil {
		h := p.nextHeader(t.Len)
		p.finishPacket(&h, wire.Pad(append(buf[:wire.HeaderLen], frames...), t.Len), p.sent.Begin(), kind)
		p.commit(t, 1)
	}
	return buf != nil
}

func (p *path) sendMTUProbe() {
	ch := p.conn.ch
	if p.mtu.ceiling == 0 {
		p.mtu.ceiling = min(ch.Link.MaxPayload(p.route), ch.info.MaxDatagram, p.conn.paths.peerMTU)
		p.mtu.tooBig = p.mtu.ceiling + 1
	}
	probe := udpx.Train{Len: p.mtu.nextProbe(ch.now), ECN: p.ecn()} // It has no token, because its failure is no news.
	if probe.Len > 0 && p.sendAlone(&p.route, wire.AppendPing(ch.scratch), recovery.MTUProbe, probe) {
		p.mtu.probing = probe.Len
	}
}

// A train is the packets that are being built side by side in the link's
// buffer. All but the last are mtu bytes long.
type train struct {
	buf  []byte
	mtu  int
	room unit.Bytes // what it may hold; its last packet may overshoot that

	allowed congestion.Allowance // for this train and those that follow at once
	acks    congestion.AckRate

	used, packets int
	anyFull       bool
}

// stopsAt reports whether the path can send no further train now, if this one holds so many bytes.
func (t *train) stopsAt(bytes int) bool { return t.allowed.Bytes-unit.Bytes(bytes) < t.allowed.Least }

// packetsBeforeStop returns how many more full packets it takes, without one at which the path stops.
func (t *train) packetsBeforeStop() int {
	packets := min(int(t.room)-t.used+t.mtu-1, len(t.buf)-t.used) / t.mtu
	if t.stopsAt(t.used + packets*t.mtu) {
		packets--
	}
	return packets
}

// takesPacketAt reports whether a packet may start at an offset of buf.
func (t *train) takesPacketAt(offset int) bool {
	return unit.Bytes(offset) < t.room && offset+t.mtu <= len(t.buf)
}

func (t *train) add(packets, bytes int, full bool) {
	t.packets += packets
	t.used += bytes
	t.anyFull = t.anyFull || full
}
