package container

import "slices"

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
func (f *Flow[T]) MarkLost(lo, hi T) {
	lo = max(lo, f.Acked.Base)
	if lo >= hi {
		return
	}
	f.Lost.Add(lo, hi)
	for _, r := range f.Acked.Above[f.Acked.Above.Search(lo):] {
		if r.Lo >= hi {
			break
		}
		f.Lost.Remove(r.Lo, r.Hi)
	}
}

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
