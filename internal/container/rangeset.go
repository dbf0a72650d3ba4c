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
