package native

import (
	"slices"
	"testing"
)

func TestSizeClassServesTheNewestOnlyAfterTheOldestIsCancelled(t *testing.T) {
	for _, c := range []struct {
		name            string
		cancelled, want []int
	}{
		{"none", nil, []int{0, 1, 2, 3, 4}},
		{"the oldest two", []int{0, 1}, []int{4, 2, 3}},
		{"the oldest and the newest", []int{0, 4}, []int{3, 1, 2}},
		{"one behind a patient body", []int{1}, []int{0, 4, 2, 3}},
	} {
		var class sizeClass
		bodies := make([]*outBody, 5)
		for i := range bodies {
			bodies[i] = new(outBody)
			class.waiting.push(bodies[i])
		}
		for _, i := range c.cancelled {
			bodies[i].recycle()
		}
		var got []int
		for b := class.next(); b != nil; b = class.next() {
			got = append(got, slices.Index(bodies, b))
			class.endTurn(b)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("with %s cancelled, the bodies went in the order %v, want %v", c.name, got, c.want)
		}
	}
}
