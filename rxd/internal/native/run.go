package native

import (
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// Most packets of a large transfer only carry on where the one before left off.
// This file sends them as runs, each with one template, one record and one step
// of its stream, and takes them in the same way.

// A stretch is new bytes of one stream that need nothing between them: the rest
// of a body, or of the payload of a record in the request lane.
type stretch struct {
	stream wire.Stream
	id     unit.Offset // of a body
	lo, hi unit.Offset
	body   *outBody
	piece  *piece
	ofMux  *mux.Stream
}

// stretch returns what the plan takes next, or nothing if that is not a stretch.
func (w *chunkWriter) stretch(p *packetPlan) stretch {
	switch {
	case p.resend || p.lanes[wire.Control]:
	case p.streams:
		if s, id, lo, hi := w.conn.streams.NextStretch(); s != nil {
			return stretch{stream: wire.StreamBytes, id: unit.Offset(id), lo: unit.Offset(lo), hi: unit.Offset(hi), ofMux: s}
		}
	case p.body != nil && !p.lanes[wire.Requests]:
		b := p.body
		return stretch{stream: b.stream, id: b.id, lo: b.Next, hi: b.end, body: b}
	case p.body == nil && p.lanes[wire.Requests]:
		l := w.requests()
		if piece := l.pieces.At(l.cursor); !piece.isRun && l.Next > piece.offset {
			// The last byte is left to appendChunk, which moves on to the next piece.
			return stretch{stream: wire.Requests, lo: l.Next, hi: piece.end() - 1, piece: piece}
		}
	}
	return stretch{}
}

// read fills data from an offset of the stream. Only the answer to a read can fail.
func (s *stretch) read(data []byte, at unit.Offset) wire.Status {
	switch {
	case s.body != nil:
		return s.body.read(data, at)
	case s.piece != nil:
		s.piece.read(data, uint64(at-s.piece.offset))
	default:
		s.ofMux.CopyOut(data, uint64(at))
	}
	return wire.OK
}

// onRunSent notes that the start of a stretch has gone into count packets of
// each bytes, and returns the ranges of the first.
func (w *chunkWriter) onRunSent(s *stretch, each, count int) (k sentRanges) {
	if s.stream == wire.StreamBytes {
		k.streams = s.ofMux.OnRunSent(each, count)
		w.streamLead.add(each * count)
		return k
	}
	w.streamLead.add(-each * count)
	hi := s.lo + unit.Offset(each*count)
	if b := s.body; b != nil {
		k.body, k.serial, k.bodyAt, k.bodyLen = b, b.serial, s.lo, uint16(each)
		b.MarkSent(s.lo, hi)
		w.bodies.advance(b, unit.Bytes(each*count))
		w.laneLead.add(-each * count)
	} else {
		k.laneAt[wire.Requests], k.laneLen[wire.Requests] = s.lo, uint16(each)
		w.requests().MarkSent(s.lo, hi)
		w.laneLead.add(each * count)
	}
	return k
}

// minRun is the fewest packets for which a template is worth making.
const minRun = 2

// appendRun adds a run to the train if the plan allows one, and reports whether it did.
func (p *path) appendRun(t *train, plan *packetPlan) bool {
	c, ch := p.conn, p.conn.ch
	if p.acks.Owed() || p.ping {
		return false
	}
	s := c.out.stretch(plan)
	if s.hi-s.lo < unit.Offset(minRun*t.mtu) {
		return false
	}
	p.findAckRate(t, plan)
	// A packet that may have to ask for an ack is left to appendPacket. So is the stretch's last byte.
	limit := min(t.packetsBeforeStop(), p.waits.packetsBeforeAsking(&t.acks, t.mtu), recovery.MaxRun)
	if limit < minRun {
		return false
	}
	h, template := p.nextHeader(t.mtu), &ch.template
	h.AckWait, h.Demand = wire.AckWaitOf(t.acks.Wait), p.demand(plan)
	template.Start(&h, s.stream, uint64(s.id), uint64(s.lo))
	limit = int(min(uint64(limit), template.Fit(uint64(s.hi-s.lo-1))))
	count, epoch := 0, keyEpoch(0)
	for ; count < limit; count++ {
		packet := t.buf[t.used+count*t.mtu:][:t.mtu]
		if s.read(template.Stamp(packet), unit.Offset(template.Offset)) != wire.OK {
			break // The next packet meets the same failure, and ends the read.
		}
		if h.Sealed {
			epoch = c.keys.encrypt(&template.Header, packet)
		}
		template.Advance()
	}
	if count == 0 {
		return false
	}

	r := p.sent.Begin()
	r.Ranges = c.out.onRunSent(&s, template.DataLen, count)
	r.Ranges.inTrain, r.Ranges.keyEpoch = true, epoch
	p.sent.OnSent(ch.now, r, recovery.Data, t.mtu, count)
	p.waits.unasked += unit.Bytes(count * t.mtu)
	ch.focus.onData(ch.now, c)
	c.liveness.onAsked(ch.now)
	t.add(count, count*t.mtu, true)
	return true
}

// A runTarget is where the chunks of a run go: into a body, or on into the
// payload of the record that the request lane is in the middle of.
type runTarget struct {
	stream wire.Stream
	id     uint64      // of a body
	lo, hi unit.Offset // the bytes that it may take
	body   *inBody
	ofMux  *mux.Stream
}

// runAfter returns the place for bytes that follow on from the packet just
// taken, whose frames are f. It has room for none if they would need a closer look.
func (r *chunkReader) runAfter(f *wire.Frames) runTarget {
	if n := len(f.Segments); n > 0 {
		last := &f.Segments[n-1]
		s, limit := r.conn.streams.RunAfter(last)
		next := last.Offset + uint64(last.Len)
		return runTarget{stream: wire.StreamBytes, id: uint64(last.ID), lo: unit.Offset(next), hi: unit.Offset(limit), ofMux: s}
	}
	if k := &f.Body; f.Has&wire.HasBody != 0 {
		b := r.bodies.find(k)
		if b == nil || k.Resend {
			return runTarget{}
		}
		return runTarget{stream: k.Stream, id: k.ID, lo: unit.Offset(k.Offset) + unit.Offset(k.Len), hi: b.end, body: b}
	}
	l := &r.lanes[wire.Requests]
	if f.Has&wire.HasRequests == 0 || l.partial == nil || l.early.Len() > 0 || !r.conn.target.takesRequests() {
		return runTarget{}
	}
	// The record's last byte is left out, so that a run never ends one.
	return runTarget{stream: wire.Requests, lo: l.next, hi: l.next + unit.Offset(l.partial.Payload-l.partial.got-1)}
}

// receiveRun takes the datagrams at the start of rest that continue the packet
// just taken, whose header is h, and returns how many. They came in one train
// with it, so what was checked for it holds for them too, and each need only be
// compared with what must come next. The first that differs is left to receive.
func (c *conn) receiveRun(pkt *udpx.Packet, h *wire.Header, rest []byte) (count int) {
	ch, size := c.ch, h.Len
	p := c.paths.find(h.Path)
	if c.state != open || p == nil || p.acks.Next() != unit.PacketNumber(h.Number+1) || !p.up || pkt.Route.Peer != p.route.Peer {
		return 0
	}
	to := c.in.runAfter(&ch.frames)
	if to.hi <= to.lo {
		return 0
	}
	next, template := *h, &ch.template
	next.Number++
	template.Start(&next, to.stream, to.id, uint64(to.lo))
	limit := int(min(uint64(len(rest)/size), template.Fit(uint64(to.hi-to.lo))))
	for ; count < limit; count++ {
		data := c.runData(template, rest[count*size:][:size])
		if data == nil {
			break
		}
		switch {
		case to.body != nil:
			to.body.put(data, template.Offset)
		case to.ofMux != nil:
			to.ofMux.Put(data, template.Offset)
		default:
			c.in.putPayload(&c.in.lanes[wire.Requests], data)
		}
		template.Advance()
	}
	if count == 0 {
		return 0
	}

	if to.body != nil {
		c.in.onBodyBytes(to.body, to.lo, unit.Offset(template.Offset))
	}
	c.traffic.PacketsReceived += uint64(count)
	c.traffic.BytesReceived += uint64(count * size)
	c.onLinkBytes(unit.Bytes(count*size), h.Demand)
	p.acks.OnPackets(ch.now, ch.now.Add(-pkt.Age), p.acks.Next(), count, wire.HasBody, h.AckWait)
	if pkt.ECN == udpx.CE {
		p.acks.Marks += uint64(count)
	}
	c.Activate()
	return count
}

// runData returns the data of a packet if it is authentic and is the template's
// current one, and otherwise nil.
func (c *conn) runData(template *wire.HeaderTemplate, packet []byte) []byte {
	if !template.MatchHeader(packet) {
		return nil
	}
	if c.keys == nil {
		return template.MatchFrames(packet[wire.HeaderLen:])
	}
	frames, authentic := c.keys.open(c.ch.plaintext, &template.Header, packet)
	if !authentic {
		return nil
	}
	return template.MatchFrames(frames)
}
