package native

import (
	"math/bits"
	"math/rand/v2"
	"testing"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// This test keeps the same set of integers below 64 in a word.

func span(lo, hi unit.Offset) uint64 { return (1<<hi - 1) &^ (1<<lo - 1) }

func randomRange(r *rand.Rand) (lo, hi unit.Offset) {
	lo = unit.Offset(r.Uint64N(63))
	return lo, lo + 1 + unit.Offset(r.Uint64N(min(63-uint64(lo), 1<<r.IntN(5))))
}

func word(s container.RangeSet[unit.Offset]) (w uint64) {
	for _, r := range s {
		w |= span(r.Lo, r.Hi)
	}
	return w
}

func TestFlowResendsExactlyWhatIsLostAndUnacked(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var f flow
	for range 1000 {
		f.reset()
		var acked, lost uint64
		for range 60 {
			lo, hi := randomRange(r)
			switch action := r.IntN(3); {
			case action == 0:
				from, to, resend := f.pending(63)
				if resend != (lost != 0) || resend && (int(from) != bits.TrailingZeros64(lost) || span(from, to)&^lost != 0) {
					t.Fatalf("%+v offers [%d, %d) with %b lost", f, from, to, lost)
				}
				to = min(to, from+hi-lo)
				if from < to {
					f.markSent(from, to)
					lost &^= span(from, to)
				}
			case hi > f.next:
			case action == 1:
				f.markAcked(lo, hi)
				acked, lost = acked|span(lo, hi), lost&^span(lo, hi)
			default:
				f.markLost(lo, hi)
				lost |= span(lo, hi) &^ acked
			}
			base := unit.Offset(bits.TrailingZeros64(^acked))
			if word(f.lost) != lost || f.acked.base != base || word(f.acked.above) != acked&^span(0, base) {
				t.Fatalf("got %+v, want %b acked and %b lost", f, acked, lost)
			}
		}
	}
}
