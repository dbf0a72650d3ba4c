package flow

import (
	"slices"
	"time"
)

const (
	maxPoints = 1200 // about one to a pixel
	maxBins   = 128
)

// A Trace is what one direction did over time, thinned to a bounded size.
type Trace struct {
	Sent, Resent Series // packet numbers
	Acked        Series // the highest packet number acknowledged
	RTT          Series // nanoseconds
	Goodput      Bins
}

// A Point is a value at a time since the capture began.
type Point struct {
	At    time.Duration
	Value float64
}

// A Series keeps points at least a gap apart, and widens the gap when it is
// full. Lone points therefore survive, where keeping every nth would lose them.
type Series struct {
	Points []Point
	gap    time.Duration
}

func (s *Series) add(at time.Duration, v float64, share int) {
	if n := len(s.Points); n > 0 && (at-s.Points[n-1].At).Abs() < s.gap {
		return
	}
	s.Points = append(s.Points, Point{at, v})
	s.thin(share)
}

func (s *Series) thin(share int) {
	limit := min(share, maxPoints)
	if len(s.Points) <= limit {
		return
	}
	for len(s.Points) > limit*3/4 {
		s.gap = max(s.gap+s.gap/2, time.Microsecond)
		if s.gap > 1<<60 { // the times are absurd, and widening further would overflow
			s.Points, s.gap = s.Points[:limit/2], 1<<60
		}
		kept := s.Points[:1]
		for _, p := range s.Points[1:] {
			if (p.At - kept[len(kept)-1].At).Abs() >= s.gap {
				kept = append(kept, p)
			}
		}
		s.Points = kept
	}
	s.Points = slices.Clone(s.Points)
}

// Bins count bytes in equal steps of time, which widen to keep their number down.
type Bins struct {
	Start, Width time.Duration
	Bytes        []uint64
}

func (b *Bins) add(at time.Duration, n uint64) {
	if b.Width == 0 {
		b.Start, b.Width = at, 50*time.Microsecond
	}
	since := max(at-b.Start, 0)
	for since/b.Width >= maxBins {
		for i, v := range b.Bytes {
			b.Bytes[i] = 0
			b.Bytes[i/2] += v
		}
		b.Bytes, b.Width = b.Bytes[:(len(b.Bytes)+1)/2], 2*b.Width
	}
	i := int(since / b.Width)
	for len(b.Bytes) <= i {
		b.Bytes = append(b.Bytes, 0)
	}
	b.Bytes[i] += n
}

// sending notes a packet number going by.
func (t *Trace) sending(at time.Duration, number uint64, resend bool, share int) {
	switch {
	case t == nil:
	case resend:
		t.Resent.add(at, float64(number), share)
	default:
		t.Sent.add(at, float64(number), share)
	}
}

func (t *Trace) acking(at time.Duration, number uint64, share int) {
	if t != nil {
		t.Acked.add(at, float64(number), share)
	}
}
