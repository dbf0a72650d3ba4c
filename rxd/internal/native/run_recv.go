package native

import (
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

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
			c.in.putInsideRequest(data)
		}
		template.Advance()
	}
	if count == 0 {
		return 0
	}

	if to.body != nil {
		c.in.onBodyBytes(to.body, to.lo, unit.Offset(template.Offset))
	}
	c.stats.traffic.PacketsReceived += uint64(count)
	c.stats.traffic.BytesReceived += uint64(count * size)
	c.onLinkBytes(unit.Bytes(count*size), h.Demand)
	p.acks.OnPackets(ch.now, ch.now.Add(-pkt.Age), p.acks.Next(), count, wire.HasBody, h.AckWait)
	if pkt.ECN == udpx.CE {
		p.acks.OnMarks(count)
	}
	c.activate()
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
	frames, authentic := c.keys.open(c.ch.plaintextBuffer(), &template.Header, packet)
	if !authentic {
		return nil
	}
	return template.MatchFrames(frames)
}

// putInsideRequest takes the next bytes of the request lane, which lie within
// one record's payload and do not end it.
func (r *chunkReader) putInsideRequest(b []byte) {
	l := &r.lanes[wire.Requests]
	l.next += unit.Offset(len(b))
	r.putPayload(l.partial, b)
}
