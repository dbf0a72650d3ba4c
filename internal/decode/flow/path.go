package flow

import (
	"slices"
	"sort"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

// A packet counts as lost once the acks have passed it by this many packets, or
// have passed it at all and it was sent this long ago.
const (
	lostAfterPackets = 4096
	lostAfter        = time.Second
)

// A sent is a packet that awaits its ack.
type sent struct {
	number  uint64
	at      time.Duration
	size    uint16
	repeats uint8 // on libfabric's wire, where a resend keeps its number
	probe   bool
	data    bool // it has operations or their bytes
	late    bool // already counted as reordered
	acked   bool
}

// A flight is packets in order of number.
type flight []sent

// from returns the packets numbered n or higher.
func (f flight) from(n uint64) flight {
	return f[sort.Search(len(f), func(i int) bool { return f[i].number >= n }):]
}

// maxShift bounds the work of inserting a packet that came late.
const maxShift = 256

// insert adds a packet. It forgets the oldest to stay within limit.
func (f *flight) insert(p sent, limit int) {
	if later := len(f.from(p.number)); later <= maxShift {
		*f = slices.Insert(*f, len(*f)-later, p)
		*f = (*f)[max(len(*f)-limit, 0):]
	}
}

func (f *flight) shrink(limit int) {
	*f = slices.Clone((*f)[max(len(*f)-limit, 0):])
}

// A path follows one sequence of packet numbers. On the native wire, a number
// that was acknowledged arrived; one that was seen and never acknowledged was
// lost past the capture point; one that was neither was lost before it.
type path struct {
	side        *side
	seen, acked rangeSet
	flight      flight
	first       uint64  // the lowest number seen
	distinct    uint64  // numbers seen
	missed      uint64  // numbers acknowledged but not seen
	orders      []order // at the latest points
	overall     order   // in the whole capture

	// The acks have a running count of ECN marks. If the capture began after the
	// path did, the first ack shows only how many came before.
	marks      uint64
	marksKnown bool
}

// arrive notes a packet's numbers. It reports whether any is new, and whether a higher one came first.
func (h *path) arrive(p *decode.Packet, number, count uint64) (fresh, late bool) {
	s, lateHere := h.side, h.isLate(p, number)
	late = lateHere
	if !s.flow.copied { // Then the points are parallel links, and the order in the whole capture counts.
		late = h.overall.pass(p, number)
	}
	fresh = h.seen.add(number, number+count, s.limit.ranges) > 0
	if !fresh && !lateHere && p.Wire == decode.Native {
		s.strays++
	}
	return fresh, late
}

// saw takes a native packet, and reports whether its number is new.
func (h *path) saw(p *decode.Packet) bool {
	n, s := &p.Native, h.side
	fresh, late := h.arrive(p, n.Number, 1)
	if !fresh {
		s.Duplicates++
		return false
	}
	h.distinct++
	h.first = h.seen.RangeSet[0].Lo
	if late {
		s.Reordered++
	}
	switch has := n.Frames.Has; {
	case h.acked.Contains(n.Number): // the ack came first in the file, and was taken for that of a missed packet
		h.missed -= min(h.missed, 1)
	case has.WantsAck() || p.Inferred:
		data := has&(wire.HasRequests|wire.HasBody) != 0 || slices.ContainsFunc(n.Frames.Segments, func(s wire.Segment) bool { return s.Len > 0 })
		h.flight.insert(sent{number: n.Number, at: p.Elapsed, size: uint16(p.Len), probe: n.Probe(), data: data, late: late}, s.limit.entries)
	}
	return true
}

// ack takes an ack, and reports whether it has news.
func (h *path) ack(ack *wire.Ack, now time.Duration) (news bool) {
	s, before, top := h.side, h.acked.end(), ack.Ranges[0].Hi-1
	if h.marksKnown && ack.Marked > h.marks {
		s.reportedMarks += ack.Marked - h.marks
	}
	h.marks, h.marksKnown = max(h.marks, ack.Marked), true
	clean := true // So far no packet was repeated, or else we could not tell which try the ack answers.
	for _, r := range ack.Ranges {
		h.acked.Gaps(r.Lo, r.Hi, func(lo, hi uint64) {
			news = true
			h.missed += h.seen.lacks(max(lo, h.first), hi)
			for rest := h.flight.from(lo); len(rest) > 0 && rest[0].number < hi; rest = rest[1:] {
				p := &rest[0]
				p.acked = true
				if p.data {
					s.lastByte = max(s.lastByte, now)
				}
				clean = clean && p.repeats == 0
				if clean && p.number == top {
					s.roundTrip(now, now-p.at-ack.Hold, s.limit.points)
				}
				if p.number < before && !p.late { // a later packet overtook it past the capture point
					s.Reordered++
				}
			}
		})
		h.acked.add(r.Lo, r.Hi, s.limit.ranges)
	}
	if top >= before {
		s.Trace.Acked.add(now, float64(top), s.limit.points)
	}
	end := h.acked.end()
	h.settle(func(p *sent) bool {
		return p.number < end && (end-p.number > lostAfterPackets || now-p.at > lostAfter || len(h.flight) >= s.limit.entries)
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

	last := max(h.seen.end(), end)
	unseen := last - h.first - h.distinct
	unknown := h.seen.lacks(max(h.first, end), last)
	s.Missed += h.missed
	s.gaps += unknown
	s.lostBefore += unseen - min(unseen, unknown+h.missed)
}

// A rangeSet is a set of numbers that keeps to a limited number of ranges.
type rangeSet struct{ container.RangeSet[uint64] }

// lacks returns how many numbers of [lo, hi) are not in the set.
func (s rangeSet) lacks(lo, hi uint64) (n uint64) {
	if lo >= s.end() { // Most numbers come in order, and need no search.
		return max(hi, lo) - lo
	}
	s.Gaps(lo, hi, func(lo, hi uint64) { n += hi - lo })
	return n
}

// add adds [lo, hi) and returns how many of those numbers were new. To keep to
// limit ranges it closes the lowest gaps, which are the least likely to be filled.
func (s *rangeSet) add(lo, hi uint64, limit int) uint64 {
	fresh := s.lacks(lo, hi)
	if fresh > 0 {
		s.Add(lo, hi)
	}
	if extra := len(s.RangeSet) - limit; extra > 0 {
		s.Add(s.RangeSet[0].Lo, s.RangeSet[extra].Hi)
	}
	return fresh
}

// end returns the number after the highest in the set, or 0.
func (s rangeSet) end() uint64 {
	if len(s.RangeSet) == 0 {
		return 0
	}
	return s.RangeSet[len(s.RangeSet)-1].Hi
}
