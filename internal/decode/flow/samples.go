package flow

import (
	"maps"
	"math"
	"math/bits"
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

// A histogram keeps this many leading bits of a duration, which is within 2%.
const keptBits = 6

// A histogram counts durations. It has only the buckets that it has used, where
// an HdrHistogram would take tens of kilobytes for each of thousands of flows.
type histogram struct {
	counts   map[time.Duration]uint64 // by the middle of a bucket
	n        uint64
	min, max time.Duration
}

// add counts d, which is not negative.
func (h *histogram) add(d time.Duration) {
	width := time.Duration(1) << max(bits.Len64(uint64(d))-keptBits, 0)
	if h.n == 0 {
		h.counts, h.min = make(map[time.Duration]uint64), d
	}
	h.counts[d&-width+width/2]++
	h.n, h.min, h.max = h.n+1, min(h.min, d), max(h.max, d)
}

func (h *histogram) quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(h.n)))
	for _, middle := range slices.Sorted(maps.Keys(h.counts)) {
		if rank <= h.counts[middle] {
			return min(max(middle, h.min), h.max)
		}
		rank -= h.counts[middle]
	}
	return h.max
}
