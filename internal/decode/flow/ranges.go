package flow

import (
	"slices"
	"sort"

	"github.com/udpfab/udpfab/internal/wire"
)

// A rangeSet is a set of numbers, as ranges in order with gaps between.
type rangeSet []wire.Range

// search returns the index of the first range that ends at or after v.
func (s rangeSet) search(v uint64) int {
	if n := len(s); n == 0 || v > s[n-1].Hi {
		return n
	} else if v >= s[n-1].Lo {
		return n - 1
	}
	return sort.Search(len(s), func(i int) bool { return s[i].Hi >= v })
}

// gaps calls f for each part of [lo, hi) that is not in the set, lowest first.
func (s rangeSet) gaps(lo, hi uint64, f func(lo, hi uint64)) {
	for _, r := range s[s.search(lo):] {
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
	set := *s
	fresh := set.lacks(lo, hi)
	if fresh == 0 {
		return 0
	}
	i := set.search(lo)
	j := i
	for ; j < len(set) && set[j].Lo <= hi; j++ {
		lo, hi = min(lo, set[j].Lo), max(hi, set[j].Hi)
	}
	set = slices.Replace(set, i, j, wire.Range{Lo: lo, Hi: hi})
	if extra := len(set) - limit; extra > 0 {
		set[extra].Lo = set[0].Lo
		set = slices.Delete(set, 0, extra)
	}
	*s = set
	return fresh
}

// end returns the number after the highest in the set, or 0.
func (s rangeSet) end() uint64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1].Hi
}
