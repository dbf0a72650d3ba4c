package flow

import (
	"slices"
	"sort"
	"time"
)

// A sent is a packet that awaits its ack.
type sent struct {
	number uint64
	at     time.Duration
	size   uint16
	tries  uint8 // on libfabric's wire, where a resend keeps its number
	probe  bool
	data   bool // it has operations or their bytes
	late   bool // already counted as reordered
	acked  bool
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
	i := len(*f)
	if i > 0 && (*f)[i-1].number > p.number {
		later := len(f.from(p.number))
		if later > maxShift {
			return
		}
		i -= later
	}
	*f = slices.Insert(*f, i, p)
	if len(*f) > limit {
		*f = (*f)[1:]
	}
}

func (f *flight) shrink(limit int) {
	*f = slices.Clone((*f)[max(len(*f)-limit, 0):])
}
