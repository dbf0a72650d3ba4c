package flow

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

// A packet counts as lost once the acks have passed it by this many packets, or
// have passed it at all and it was sent this long ago.
const (
	lostAfterPackets = 4096
	lostAfter        = time.Second
)

// A path follows one sequence of packet numbers on the native wire. A number
// that was acknowledged arrived; one that was seen and never acknowledged was
// lost past the capture point; one that was neither was lost before it.
type path struct {
	side        *side
	seen, acked rangeSet
	flight      flight
	distinct    uint64 // numbers seen
	missed      uint64 // numbers acknowledged but not seen
	order       order

	// The acks have a running count of ECN marks. If the capture began after the
	// path did, the first ack shows only how many came before.
	marks      uint64
	marksKnown bool
}

// saw notes a packet, and reports whether its number is new.
func (h *path) saw(a *Analyzer, p *decode.Packet) bool {
	n, s := &p.Native, h.side
	lateHere := h.order.saw(p.Place.Point, n.Number)
	late := s.isLate(lateHere, n.Number < h.seen.end())
	if h.seen.add(n.Number, n.Number+1, a.rangeLimit()) == 0 {
		s.Duplicates++
		if !lateHere {
			s.strays++
		}
		return false
	}
	h.distinct++
	if late {
		s.Reordered++
	}
	switch has := n.Frames.Has; {
	case h.acked.lacks(n.Number, n.Number+1) == 0: // the ack came first in the file, and was taken for that of a missed packet
		h.missed -= min(h.missed, 1)
	case has.WantsAck() || p.Inferred:
		data := has&(wire.HasRequests|wire.HasBody) != 0 || slices.ContainsFunc(n.Frames.Segments, func(s wire.Segment) bool { return s.Len > 0 })
		h.flight.insert(sent{number: n.Number, at: p.Elapsed, size: uint16(p.Len), probe: n.Probe(), data: data, late: late}, a.share)
	}
	return true
}

// ack takes an ack, and reports whether it has news.
func (h *path) ack(a *Analyzer, ack *wire.Ack, now time.Duration) (news bool) {
	s, before, top := h.side, h.acked.end(), ack.Ranges[0].Hi-1
	if h.marksKnown && ack.Marked > h.marks {
		s.reportedMarks += ack.Marked - h.marks
	}
	h.marks, h.marksKnown = max(h.marks, ack.Marked), true
	for _, r := range ack.Ranges {
		h.acked.gaps(r.Lo, r.Hi, func(lo, hi uint64) {
			news = true
			h.missed += h.seen.lacks(max(lo, h.seen[0].Lo), hi)
			for rest := h.flight.from(lo); len(rest) > 0 && rest[0].number < hi; rest = rest[1:] {
				p := &rest[0]
				p.acked = true
				if p.data {
					s.lastByte = max(s.lastByte, now)
				}
				if p.number == top {
					s.roundTrip(now, now-p.at-ack.Hold, a.share)
				}
				if p.number < before && !p.late { // a later packet overtook it past the capture point
					s.Reordered++
				}
			}
		})
		h.acked.add(r.Lo, r.Hi, a.rangeLimit())
	}
	if top >= before {
		s.Trace.acking(now, top, a.share)
	}
	end := h.acked.end()
	h.settle(func(p *sent) bool {
		return p.number < end && (end-p.number > lostAfterPackets || now-p.at > lostAfter || len(h.flight) >= a.share)
	})
	return news
}

// settle takes from the front of the flight the packets that are acknowledged or lost.
func (h *path) settle(lost func(*sent) bool) {
	for s := h.side; len(h.flight) > 0; h.flight = h.flight[1:] {
		switch p := &h.flight[0]; {
		case p.acked:
			s.sizes.arrived(int(p.size))
		case !lost(p):
			return
		default:
			s.sizes.vanished(p)
			if !p.probe {
				s.lostPast++
			}
		}
	}
}

func (h *path) finish() {
	s, end := h.side, h.acked.end()
	h.settle(func(p *sent) bool { return p.number < end })
	h.flight = nil

	first, last := h.seen[0].Lo, max(h.seen.end(), end)
	unseen := last - first - h.distinct
	unknown := h.seen.lacks(max(first, end), last)
	s.Missed += h.missed
	s.gaps += unknown
	s.lostBefore += unseen - min(unseen, unknown+h.missed)
}
