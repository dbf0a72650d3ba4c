package rxd

import "testing"

// Any long transfer holds a receive, so reviews are part of the steady state.
func TestReviewOfHoldsAllocatesNothing(t *testing.T) {
	e := new(Endpoint)
	holds := &e.inbound.holds
	sessions := []*session{{e: e, peer: new(peer)}, {e: e, peer: new(peer)}, {e: e, peer: new(peer)}}
	allocations := testing.AllocsPerRun(10, func() {
		for _, s := range sessions {
			holds.sessions.Add(&s.holder.inTable, s)
		}
		e.reviewHolds(1)
	})
	if allocations != 0 || !holds.sessions.Empty() {
		t.Errorf("%v allocations a review; the sessions that hold nothing have all left: %v", allocations, holds.sessions.Empty())
	}
}
