package mux

import "github.com/udpfab/udpfab/internal/wire"

// Sent is the session's note of a frame that a packet had, and leads to the packet's others. The
// further packets of a run each have as many bytes again, which follow on. The zero value has none.
type Sent struct {
	id       wire.StreamID
	at       uint64 // a segment's offset, or a status's serial
	len      uint32 // the offsets that a segment takes up
	isStatus bool
	next     *Sent
}

// IsEmpty reports whether the packet had no frame of a stream.
func (n *Sent) IsEmpty() bool { return n.len == 0 && !n.isStatus }

func (n *Sent) add(e *Engine, frame Sent) {
	if !n.IsEmpty() {
		frame.next = n.next
		n.next = e.notes.Get()
		n = n.next
	}
	*n = frame
}

// extent returns the offsets that were in count packets of a run, from one on.
func (n *Sent) extent(from, count int) (lo, hi uint64) {
	lo = n.at + uint64(from)*uint64(n.len)
	return lo, lo + uint64(count)*uint64(n.len)
}

// minFrameRoom fits a status, or a segment that is worth its header.
const minFrameRoom = wire.MaxStreamStatus

// Append fills b to its capacity with frames, and notes them in sent. It reports whether
// they have bytes that were sent before, and whether an owner waits for their ack.
func (m *Set) Append(b []byte, sent *Sent) (out []byte, resent, awaited bool) {
	for s := m.schedule.next(); s != nil && cap(b)-len(b) >= minFrameRoom; s = m.schedule.next() {
		before := len(b)
		s.nameIfNew()
		if s.status.due {
			awaited = awaited || s.status.pinging
			b = s.appendStatus(b, sent)
		} else {
			resent = resent || s.out.HasLost()
			b = s.appendSegment(b, sent)
		}
		awaited = awaited || m.engine.Rules.AwaitsEnds && s.closure.closed && s.out.ready() == 0
		m.schedule.charge(s, len(b)-before)
		s.update()
	}
	return b, resent, awaited
}

// nameIfNew numbers a stream only as it first sends, so that the peer sees every number.
func (s *Stream) nameIfNew() {
	if m := s.set; !s.named {
		m.name(s, wire.StreamID(m.opened<<1))
		m.opened++
	}
}

func (s *Stream) appendStatus(b []byte, sent *Sent) []byte {
	frame := wire.StreamStatus{ID: s.id, Limit: s.in.limit, Blocked: s.status.blocked, Label: s.label}
	if c := s.closure; c.closed {
		frame.Closed = true
		frame.Code = c.code
		frame.Size = c.size
		frame.Limit = s.in.got.Base
	}
	s.status = statusState{unacked: true, serial: s.status.serial + 1}
	sent.add(s.set.engine, Sent{id: s.id, at: s.status.serial, isStatus: true})
	return frame.Append(b)
}

func (s *Stream) appendSegment(b []byte, sent *Sent) []byte {
	out := &s.out
	lo, hi, resend := out.Pending(out.stop())
	frame := wire.Segment{ID: s.id, Offset: lo, Resend: resend}
	start := len(b)
	b = frame.AppendHeader(b)
	frame.Len = int(min(uint64(cap(b)-len(b)), min(hi, out.end)-lo))
	frame.Fin = hi > out.end && lo+uint64(frame.Len) == out.end
	if !frame.Fin {
		hi = lo + uint64(frame.Len)
	}
	s.CopyOut(b[len(b):][:frame.Len], lo)
	out.MarkSent(lo, hi)
	frame.Finish(b[start:])
	if resend {
		out.resends++
	} else if out.isBlocked() {
		s.sendBlocked()
	}
	sent.add(s.set.engine, Sent{id: s.id, at: lo, len: uint32(hi - lo)})
	return b[:len(b)+frame.Len]
}

// NextStretch returns what is to be sent next, if that is new bytes of one stream that can go
// as a run of packets, each with one segment that has no flag. Otherwise s is nil. The caller
// must leave the last byte to Append, since that may end the stream or reach the limit.
func (m *Set) NextStretch() (s *Stream, id wire.StreamID, lo, hi uint64) {
	s = m.schedule.next()
	if s == nil || s.status.due || s.out.HasLost() || s.out.ready() < wire.MinMTU {
		return nil, 0, 0, 0
	}
	s.nameIfNew()
	return s, s.id, s.out.Next, min(s.out.end, s.out.limit)
}

// OnRunSent notes that the start of the stream's stretch has gone into count packets of each bytes.
func (s *Stream) OnRunSent(each, count int) Sent {
	lo := s.out.Next
	s.out.MarkSent(lo, lo+uint64(each*count))
	s.set.schedule.charge(s, each*count)
	s.update()
	return Sent{id: s.id, at: lo, len: uint32(each)}
}

// OnAcked takes the ack of count packets of sent's run, from one on.
func (m *Set) OnAcked(sent *Sent, from, count int) {
	for n := sent; n != nil; n = n.next {
		s := m.byID.Get(n.id)
		switch {
		case s == nil:
			continue
		case n.isStatus && n.at == s.status.serial:
			s.status.unacked = false
			m.Progress++
		case !n.isStatus && !s.out.dropped:
			before := s.out.Acked.Base
			s.out.MarkAcked(n.extent(from, count))
			s.freeUpTo(s.out.Acked.Base)
			m.Progress += s.out.Acked.Base - before
		}
		if s.watched {
			s.watched = false
			s.Notify()
		}
		s.update()
	}
	m.Release(sent)
}

// Resend has the frames of packets that were lost, or are probed for, sent again.
func (m *Set) Resend(sent *Sent, from, count int) {
	for n := sent; n != nil; n = n.next {
		s := m.byID.Get(n.id)
		switch {
		case s == nil:
			continue
		case n.isStatus && s.out.isBlocked(): // It may have been the one that said so.
			s.sendBlocked()
		case n.isStatus && n.at == s.status.serial:
			s.status.due = s.status.due || s.status.unacked
		case !n.isStatus && !s.out.dropped:
			s.out.MarkLost(n.extent(from, count))
		}
		s.update()
	}
}

// Release follows the loss of packets, once nothing more can become of them.
func (m *Set) Release(sent *Sent) {
	for n := sent.next; n != nil; n = sent.next {
		sent.next = n.next
		m.engine.notes.Put(n)
	}
}
