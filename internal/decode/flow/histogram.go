package flow

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"time"
)

// A histogram keeps this many leading bits of a duration, which is within 2%.
const keptBits = 6

// A histogram counts durations. It has only the buckets that it has used, where
// an HdrHistogram would take tens of kilobytes for each of thousands of flows.
type histogram struct {
	buckets  []bucket // in order
	n        uint64
	min, max time.Duration
}

type bucket struct {
	middle time.Duration
	n      uint64
}

// add counts d, which is not negative.
func (h *histogram) add(d time.Duration) {
	width := time.Duration(1) << max(bits.Len64(uint64(d))-keptBits, 0)
	middle := d&-width + width/2
	i, found := slices.BinarySearchFunc(h.buckets, middle, func(b bucket, d time.Duration) int { return cmp.Compare(b.middle, d) })
	if !found {
		h.buckets = slices.Insert(h.buckets, i, bucket{middle: middle})
	}
	h.buckets[i].n++
	if h.n == 0 {
		h.min = d
	}
	h.n, h.min, h.max = h.n+1, min(h.min, d), max(h.max, d)
}

func (h *histogram) quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(h.n)))
	for _, b := range h.buckets {
		if rank <= b.n {
			return min(max(b.middle, h.min), h.max)
		}
		rank -= b.n
	}
	return h.max
}
