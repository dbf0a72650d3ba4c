package native

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A coverage is the set of offsets below base, plus the ranges above it.
type coverage struct {
	base  unit.Offset
	above container.RangeSet[unit.Offset]
}

func (c *coverage) add(lo, hi unit.Offset) {
	if lo > c.base {
		c.above.Add(lo, hi)
		return
	}
	c.base = max(c.base, hi)
	n := 0
	for ; n < len(c.above) && c.above[n].Lo <= c.base; n++ {
		c.base = max(c.base, c.above[n].Hi)
	}
	if n > 0 {
		c.above = slices.Delete(c.above, 0, n)
	}
}

// reset empties c and keeps its memory.
func (c *coverage) reset() { *c = coverage{above: c.above[:0]} }

// A flow is the sender's view of a stream: bytes below next have been sent,
// and each of them is acked, lost or in flight.
type flow struct {
	next  unit.Offset
	acked coverage
	lost  container.RangeSet[unit.Offset]
}

func (f *flow) hasLost() bool { return len(f.lost) > 0 }

func (f *flow) awaitsAck() bool { return f.acked.base < f.next }

func (f *flow) markAcked(lo, hi unit.Offset) {
	f.acked.add(lo, hi)
	if f.hasLost() {
		f.lost.Remove(lo, hi)
	}
}

// markLost queues for resending the part of a range that no other packet delivered.
func (f *flow) markLost(lo, hi unit.Offset) {
	lo = max(lo, f.acked.base)
	if lo >= hi {
		return
	}
	f.lost.Add(lo, hi)
	for _, r := range f.acked.above[f.acked.above.Search(lo):] {
		if r.Lo >= hi {
			break
		}
		f.lost.Remove(r.Lo, r.Hi)
	}
}

// pending returns what to send next of a stream that stops at end.
func (f *flow) pending(end unit.Offset) (lo, hi unit.Offset, resend bool) {
	if f.hasLost() {
		return f.lost[0].Lo, f.lost[0].Hi, true
	}
	return f.next, end, false
}

// markSent notes that the start of what pending returned has been sent.
func (f *flow) markSent(lo, hi unit.Offset) {
	if lo == f.next {
		f.next = hi
	} else {
		f.lost.Remove(lo, hi)
	}
}

// reset empties f and keeps its memory.
func (f *flow) reset() {
	f.next, f.lost = 0, f.lost[:0]
	f.acked.reset()
}
