package flow

import (
	"github.com/udpfab/udpfab/internal/container"
)

// A rangeSet is a set of numbers that keeps to a limited number of ranges.
type rangeSet struct{ container.RangeSet[uint64] }

// gaps calls f for each part of [lo, hi) that is not in the set, lowest first.
func (s rangeSet) gaps(lo, hi uint64, f func(lo, hi uint64)) {
	for _, r := range s.RangeSet[s.Search(lo):] {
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

// lacks returns how many numbers of [lo, hi) are not in the set.
func (s rangeSet) lacks(lo, hi uint64) (n uint64) {
	s.gaps(lo, hi, func(lo, hi uint64) { n += hi - lo })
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
