package native

import (
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Most packets of a large transfer only carry on where the one before left off.
// This file sends them as runs, each with one template, one record and one step
// of its stream. run_recv.go takes them in the same way.

// A stretch is new bytes of one stream that need nothing between them: the rest
// of a body, or of the payload of a record in the request lane.
type stretch struct {
	stream wire.Stream
	id     unit.Offset // of a body
	lo, hi unit.Offset
	body   *outBody
	piece  *piece
	ofMux  mux.Stretch
}

// stretch returns what the plan takes next, or nothing if that is not a stretch.
func (w *chunkWriter) stretch(p *packetPlan) stretch {
	switch {
	case p.resend || p.lanes[wire.Control]:
	case p.streams:
		if s, ok := w.conn.streams.NextStretch(); ok {
			return stretch{stream: wire.StreamBytes, id: unit.Offset(s.ID), lo: unit.Offset(s.Lo), hi: unit.Offset(s.Hi), ofMux: s}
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
		s.ofMux.Read(data, uint64(at))
	}
	return wire.OK
}

// onRunSent notes that the start of a stretch has gone into count packets of
// each bytes, and returns the ranges of the first.
func (w *chunkWriter) onRunSent(s *stretch, each, count int) (k sentRanges) {
	if s.stream == wire.StreamBytes {
		k.streams = s.ofMux.OnSent(each, count)
		w.addStreamLead(each * count)
		return k
	}
	w.addStreamLead(-each * count)
	hi := s.lo + unit.Offset(each*count)
	if b := s.body; b != nil {
		k.body, k.serial, k.bodyAt, k.bodyLen = b, b.serial, s.lo, uint16(each)
		b.MarkSent(s.lo, hi)
		w.bodies.advance(b, unit.Bytes(each*count))
		w.addLead(-each * count)
	} else {
		k.laneAt[wire.Requests], k.laneLen[wire.Requests] = s.lo, uint16(each)
		w.requests().MarkSent(s.lo, hi)
		w.addLead(each * count)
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
	count := 0
	for ; count < limit; count++ {
		packet := t.buf[t.used+count*t.mtu:][:t.mtu]
		if s.read(template.Stamp(packet), unit.Offset(template.Offset)) != wire.OK {
			break // The next packet meets the same failure, and ends the read.
		}
		if h.Sealed {
			c.keys.encrypt(&template.Header, packet)
		}
		template.Advance()
	}
	if count == 0 {
		return false
	}

	r := p.sent.Begin()
	r.Ranges = c.out.onRunSent(&s, template.DataLen, count)
	r.Ranges.inTrain, r.Ranges.keyEpoch = true, c.keys.epoch()
	p.sent.OnSent(ch.now, r, recovery.Data, t.mtu, count)
	p.waits.unasked += unit.Bytes(count * t.mtu)
	ch.focus.onData(ch.now, c)
	c.liveness.onAsked(ch.now)
	t.add(count, count*t.mtu, true)
	return true
}
