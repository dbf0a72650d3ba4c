package flow

import (
	"math"
	"math/bits"
	"slices"
	"time"
)

// A histogram has 2^subBits buckets to each doubling, which is within 2%.
const subBits = 5

// Durations below this share one bucket, where they would otherwise take 100.
// No real round trip is so short, but a tap's coarse times give many of zero.
const shortest = 100 * time.Nanosecond

// A histogram counts durations. It has buckets only across the range that it
// has seen, where an HdrHistogram would take tens of kilobytes for each of
// thousands of flows.
type histogram struct {
	counts   []uint32
	base     int // the bucket of counts[0]
	n        uint64
	min, max time.Duration
}

func bucket(d time.Duration) int {
	shift := max(bits.Len64(uint64(d))-subBits-1, 0)
	return shift<<subBits + int(d>>shift)
}

// middle returns the duration that stands for bucket b.
func middle(b int) time.Duration {
	shift := max(b>>subBits-1, 0)
	return time.Duration(b-shift<<subBits)<<shift + time.Duration(1)<<shift/2
}

// add counts d, which is not negative.
func (h *histogram) add(d time.Duration) {
	b := bucket(max(d, shortest))
	if h.n == 0 {
		h.base, h.min = b, d
	}
	if b < h.base {
		h.counts, h.base = slices.Insert(h.counts, 0, make([]uint32, h.base-b)...), b
	}
	if n := b - h.base + 1 - len(h.counts); n > 0 {
		h.counts = append(h.counts, make([]uint32, n)...)
	}
	h.counts[b-h.base]++
	h.n, h.min, h.max = h.n+1, min(h.min, d), max(h.max, d)
}

func (h *histogram) quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(h.n)))
	var sum uint64
	for i, n := range h.counts {
		sum += uint64(n)
		if sum < rank {
			continue
		}
		if h.base+i == bucket(shortest) {
			return h.min
		}
		return min(max(middle(h.base+i), h.min), h.max)
	}
	return h.max
}
