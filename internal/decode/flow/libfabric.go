package flow

import (
	"math"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

const (
	// Handshake packets are repeated, and may trail the first data by this much.
	settled = 100 * time.Millisecond
	// A gap that fills sooner than libfabric's first timeout was reordering.
	reorderWithin = 500 * time.Microsecond
)

// A fabricSender follows one direction on libfabric's wire, where a resend is
// the same packet again and acks are cumulative.
type fabricSender struct {
	path
	gapAt    time.Duration // when a number was last skipped
	firstAck time.Duration // when a packet was first acknowledged
	repeats  int           // acks since the latest that had news
	window   stall         // the peer's window is closed, for a reason that it cannot give
	busy     stall         // the peer says that it has no room
	refused  uint64        // one more than the last packet that the peer turned down

	id uint32 // that the sender gave its peer
	// After a restart or a close at either end, packet 0 starts the count again.
	reopened bool
	// libfabric picks the same id after a restart. An RTS in an established
	// session therefore only raises a suspicion, which packet 0 confirms.
	suspect    bool
	reopenedAt time.Duration
}

// identify notes the id that s gives its peer in a handshake.
func (s *side) identify(id uint32, now time.Duration) {
	ours, theirs := s.fabric, s.peer.fabric
	if id == 0 { // the snap length cut it
		return
	}
	// After a restart the other end may take a new id too, which is not a second restart.
	if ours.id != 0 && ours.id != id && !ours.reopened && ours.seen.end()+theirs.seen.end() > 0 {
		s.note(Restarted, once(now, "it shook hands again under a new id"))
		ours.reopened, theirs.reopened = true, true
	}
	ours.id = id
}

func (f *fabricSender) established(now time.Duration) bool {
	return f.acked.end() > 0 && now-f.firstAck > settled
}

func (s *side) libfabric(p *decode.Packet) {
	if s.fabric == nil {
		s.fabric, s.peer.fabric = &fabricSender{path: path{side: s}}, &fabricSender{path: path{side: s.peer}}
	}
	now, ours := p.Elapsed, s.fabric
	if p.Marked() {
		s.Marked++
	}
	h := &p.Libfabric
	if h.Type != fiwire.TypeRTS && h.Type != fiwire.TypeCTS {
		s.opening = opening{}
	}
	switch h.Type {
	case fiwire.TypeRTS:
		s.hello(now, h.RTSAddr, false)
		s.identify(uint32(h.RTSAddr), now)
		if ours.established(now) && !ours.reopened {
			ours.suspect, ours.reopenedAt = true, now
		}
	case fiwire.TypeCTS:
		s.identify(uint32(h.CTSAddr), now)
		s.peer.greeted(now)
	case fiwire.TypeAck:
		s.peer.answered(now)
		if !p.Cut {
			s.peer.fabricAck(h, now)
		}
	default:
		s.fabricSend(p)
	}
}

func (s *side) fabricSend(p *decode.Packet) {
	f, h, now := s.fabric, &p.Libfabric, p.Elapsed
	if h.IsProbe() {
		s.ask(now)
		return
	}
	if h.Seq == 0 && (f.reopened || f.suspect) {
		if !f.reopened {
			s.peer.fabric.reopened = true
			s.note(Restarted, once(f.reopenedAt, "it shook hands again and counted from 0; a libfabric peer keeps its old count, and acknowledges packets that it drops"))
		}
		*f = fabricSender{path: path{side: s}, id: f.id}
		if theirs := s.peer.fabric; theirs.seen.end() == 0 {
			theirs.reopened = false // it has no count to start again
		}
	}
	end, unacked := f.seen.end(), h.Seq >= f.acked.end()
	if unacked {
		s.ask(now)
	}
	fresh, late := f.arrive(p, h.Seq, h.Numbers())
	if fresh || unacked {
		s.needless = run{}
	} else {
		s.needless.add(now)
	}
	resend := !fresh || late && now-f.gapAt >= reorderWithin
	switch {
	case resend:
	case late:
		s.Reordered++
	case h.Seq > end && end > 0:
		f.gapAt = now
	}
	s.sending(now, h.Seq, resend)
	if fresh && unacked {
		f.flight.insert(sent{number: h.Seq, at: now, size: uint16(p.Len), data: true}, s.limit.entries)
	}
	if h.Seq < end { // This may not be its first try, even if it is the first in the capture.
		if rest := f.flight.from(h.Seq); len(rest) > 0 && rest[0].number == h.Seq && rest[0].repeats < math.MaxUint8 {
			rest[0].repeats++
		}
	}
	if !fresh {
		return
	}
	s.carried(now, uint64(max(p.Len-h.HeaderLen(), 0)))
	switch {
	case h.Type == fiwire.TypeMsg, h.Type == fiwire.TypeTagged:
		s.Messages++
	case h.Type == fiwire.TypeWrite:
		s.Writes++
	case h.Type == fiwire.TypeRead:
		s.Reads++
	case h.Type.IsAtomic():
		s.Atomics++
		if h.NumSegs > 1 {
			s.note(StaleSegments, once(now, ""))
		}
	}
}

// fabricAck takes an ack of what s has sent.
func (s *side) fabricAck(h *fiwire.Packet, now time.Duration) {
	f := s.fabric
	if !s.fabricState(h, now) {
		return
	}
	if h.Seq == 0 && f.established(now) && !f.reopened {
		s.peer.note(Restarted, once(now, "its acks went back to 0"))
		f.reopened, s.peer.fabric.reopened = true, true
	}
	if f.acked.end() == 0 {
		f.firstAck = now
	}
	f.repeats++
	if h.Seq > 0 && f.ack(&wire.Ack{Ranges: []wire.Range{{Hi: h.Seq}}}, now) {
		f.repeats, s.peer.needless = 0, run{}
	}
}

// fabricState takes what an ack says of the peer of s, and reports whether its
// number means anything. Only an ack between two udpfab endpoints has a Report.
func (s *side) fabricState(h *fiwire.Packet, now time.Duration) bool {
	f, theirs := s.fabric, s.peer.fabric
	var r fiwire.Report
	_ = r.Parse(h.Payload) // if it is damaged, it says nothing
	if h.Window == 0 && r.State == fiwire.Ready {
		f.window.begin(now)
	} else {
		s.note(WindowClosed, f.window.end(now, false))
	}
	if r.State == fiwire.Busy {
		f.busy.begin(now)
	} else {
		s.note(CreditStall, f.busy.end(now, false))
	}
	switch {
	case r.State == fiwire.Refused && f.refused != h.Seq+1:
		f.refused = h.Seq + 1
		s.peer.note(Rejected, once(now, r.Status.String()))
	case r.State == fiwire.Closed:
		theirs.reopened, f.reopened = true, true
	case r.State == fiwire.Unknown && !theirs.reopened:
		s.peer.note(Restarted, once(now, "it no longer knew the session"))
		theirs.reopened, f.reopened = true, true
	}
	return r.State != fiwire.Unknown
}

// stuck returns the packet that the peer still expects after several tries, if
// it is larger than any that has arrived.
func (s *side) stuck() *sent {
	f := s.fabric
	if f == nil || len(f.flight) == 0 || f.window.active || f.busy.active {
		return nil
	}
	if p := &f.flight[0]; p.number == f.acked.end() && p.repeats >= minOversize && int(p.size) > max(s.sizes.largest, wire.MinMTU) {
		return p
	}
	return nil
}
