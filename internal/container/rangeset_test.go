package container

import (
	"math/rand/v2"
	"testing"
)

// This test keeps the same set of integers below 64 in a word.

func span(lo, hi uint64) uint64 { return (1<<hi - 1) &^ (1<<lo - 1) }

func randomRange(r *rand.Rand) (lo, hi uint64) {
	lo = r.Uint64N(63)
	return lo, lo + 1 + r.Uint64N(min(63-lo, 1<<r.IntN(5)))
}

// word returns the members of s, and checks its form.
func word(t *testing.T, s RangeSet[uint64]) (w uint64) {
	t.Helper()
	for i, r := range s {
		if r.Lo >= r.Hi || i > 0 && s[i-1].Hi >= r.Lo {
			t.Fatalf("%v has a range that is empty, out of order or not apart", s)
		}
		w |= span(r.Lo, r.Hi)
	}
	return w
}

func TestRangeSet(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var s RangeSet[uint64]
	var want uint64
	for range 20_000 {
		if lo, hi := randomRange(r); r.IntN(2) == 0 {
			s.Add(lo, hi)
			want |= span(lo, hi)
		} else {
			s.Remove(lo, hi)
			want &^= span(lo, hi)
		}
		if v := r.Uint64N(64); word(t, s) != want || s.Contains(v) != (want>>v&1 == 1) {
			t.Fatalf("got %v, want %b; or Contains(%d) is wrong", s, want, v)
		}
	}
}
