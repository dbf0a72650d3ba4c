package container

import (
	"math/bits"
	"math/rand/v2"
	"testing"
)

// Like TestRangeSet, this keeps each set in a word too.
func TestFlowResendsExactlyWhatIsLostAndUnacked(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var f Flow[uint64]
	for range 1000 {
		f.Reset()
		var acked, lost uint64
		for range 60 {
			lo, hi := randomRange(r)
			switch action := r.IntN(3); {
			case action == 0:
				from, to, resend := f.Pending(63)
				if resend != (lost != 0) || resend && (int(from) != bits.TrailingZeros64(lost) || span(from, to)&^lost != 0) {
					t.Fatalf("%+v offers [%d, %d) with %b lost", f, from, to, lost)
				}
				to = min(to, from+hi-lo)
				if from < to {
					f.MarkSent(from, to)
					lost &^= span(from, to)
				}
			case hi > f.Next:
			case action == 1:
				f.MarkAcked(lo, hi)
				acked, lost = acked|span(lo, hi), lost&^span(lo, hi)
			default:
				f.MarkLost(lo, hi)
				lost |= span(lo, hi) &^ acked
			}
			base := uint64(bits.TrailingZeros64(^acked))
			if word(t, f.Lost) != lost || f.Acked.Base != base || word(t, f.Acked.Above) != acked&^span(0, base) {
				t.Fatalf("got %+v, want %b acked and %b lost", f, acked, lost)
			}
		}
	}
}
