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

// A Series keeps one point in each step of time, and doubles the step when it is
// full. Lone points therefore survive, where keeping every nth would lose them.
type Series struct {
	Points []Point
	shift  uint8 // the step is 1<<shift nanoseconds
}

func (s *Series) sameStep(a, b Point) bool { return uint64(a.At^b.At)>>s.shift == 0 }

// add does nothing if the limit is zero.
func (s *Series) add(at time.Duration, v float64, limit int) {
	p, n := Point{at, v}, len(s.Points)
	if limit > 0 && (n == 0 || !s.sameStep(s.Points[n-1], p)) {
		s.Points = append(s.Points, p)
		s.thin(limit)
	}
}

func (s *Series) thin(limit int) {
	for len(s.Points) > limit {
		s.shift++
		s.Points = slices.Clone(slices.CompactFunc(s.Points, s.sameStep))
	}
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
