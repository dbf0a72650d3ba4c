package container

import (
	"cmp"
	"slices"
)

// A Range is the half-open interval [Lo, Hi).
type Range[T ~uint64] struct{ Lo, Hi T }

// A RangeSet is a set of integers, as ascending ranges with gaps between.
type RangeSet[T ~uint64] []Range[T]

// Search returns the index of the first range that ends at or after v.
func (s RangeSet[T]) Search(v T) int {
	i, _ := slices.BinarySearchFunc(s, v, func(r Range[T], v T) int { return cmp.Compare(r.Hi, v) })
	return i
}

// Contains reports whether v is in the set.
func (s RangeSet[T]) Contains(v T) bool {
	i := s.Search(v + 1)
	return i < len(s) && s[i].Lo <= v
}

// Gaps calls f for each part of [lo, hi) that is not in the set, lowest first.
func (s RangeSet[T]) Gaps(lo, hi T, f func(lo, hi T)) {
	for _, r := range s[s.Search(lo):] {
		if r.Lo >= hi {
			break
		}
		if r.Lo > lo {
			f(lo, r.Lo)
		}
		lo = r.Hi
	}
	if lo < hi {
		f(lo, hi)
	}
}

// Add puts [lo, hi), which must not be empty, into the set.
func (s *RangeSet[T]) Add(lo, hi T) {
	r := *s
	if n := len(r); n > 0 && r[n-1].Hi == lo { // Most ranges come in order, and need no search.
		r[n-1].Hi = hi
		return
	}
	i := r.Search(lo)
	j := i
	for ; j < len(r) && r[j].Lo <= hi; j++ {
		lo, hi = min(lo, r[j].Lo), max(hi, r[j].Hi)
	}
	*s = slices.Replace(r, i, j, Range[T]{lo, hi})
}

// Remove takes [lo, hi), which must not be empty, out of the set.
func (s *RangeSet[T]) Remove(lo, hi T) {
	r := *s
	i := r.Search(lo + 1)
	j := i
	for j < len(r) && r[j].Lo < hi {
		j++
	}
	if i == j {
		return
	}
	keep := make([]Range[T], 0, 2)
	if r[i].Lo < lo {
		keep = append(keep, Range[T]{r[i].Lo, lo})
	}
	if r[j-1].Hi > hi {
		keep = append(keep, Range[T]{hi, r[j-1].Hi})
	}
	*s = slices.Replace(r, i, j, keep...)
}

// A Coverage is the set of offsets below Base, plus the ranges Above it.
type Coverage[T ~uint64] struct {
	Base  T
	Above RangeSet[T]
}

// Add puts [lo, hi) into the set.
func (c *Coverage[T]) Add(lo, hi T) {
	if lo > c.Base {
		c.Above.Add(lo, hi)
		return
	}
	c.Base = max(c.Base, hi)
	n := 0
	for ; n < len(c.Above) && c.Above[n].Lo <= c.Base; n++ {
		c.Base = max(c.Base, c.Above[n].Hi)
	}
	if n > 0 {
		c.Above = slices.Delete(c.Above, 0, n)
	}
}

// Contains reports whether v is in the set.
func (c *Coverage[T]) Contains(v T) bool { return v < c.Base || c.Above.Contains(v) }

// Reset empties c and keeps its memory.
func (c *Coverage[T]) Reset() { *c = Coverage[T]{Above: c.Above[:0]} }

// A Flow is the sender's view of a run of bytes: those below Next have been sent,
// and each of them is acked, lost or in flight.
type Flow[T ~uint64] struct {
	Next  T
	Acked Coverage[T]
	Lost  RangeSet[T]
}

// HasLost reports whether some bytes wait to be sent again.
func (f *Flow[T]) HasLost() bool { return len(f.Lost) > 0 }

// AwaitsAck reports whether some bytes have been sent and not acked.
func (f *Flow[T]) AwaitsAck() bool { return f.Acked.Base < f.Next }

// MarkAcked notes that a range has arrived.
func (f *Flow[T]) MarkAcked(lo, hi T) {
	f.Acked.Add(lo, hi)
	if f.HasLost() {
		f.Lost.Remove(lo, hi)
	}
}

// MarkLost queues for resending the part of a range that no other packet delivered.
func (f *Flow[T]) MarkLost(lo, hi T) { f.Acked.Above.Gaps(max(lo, f.Acked.Base), hi, f.Lost.Add) }

// Pending returns what to send next of bytes that stop at end.
func (f *Flow[T]) Pending(end T) (lo, hi T, resend bool) {
	if f.HasLost() {
		return f.Lost[0].Lo, f.Lost[0].Hi, true
	}
	return f.Next, end, false
}

// MarkSent notes that the start of what Pending returned has been sent.
func (f *Flow[T]) MarkSent(lo, hi T) {
	if lo == f.Next {
		f.Next = hi
	} else {
		f.Lost.Remove(lo, hi)
	}
}

// Reset empties f and keeps its memory.
func (f *Flow[T]) Reset() {
	f.Next = 0
	f.Lost = f.Lost[:0]
	f.Acked.Reset()
}
