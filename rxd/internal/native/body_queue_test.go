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
		{"the oldest two", []int{0, 1}, []int{4, 3, 2}},
		{"the oldest and the newest", []int{0, 4}, []int{3, 2, 1}},
		{"one behind a patient body", []int{1}, []int{0, 4, 3, 2}},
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

func TestSizeClassDoesNotStarveAPatientBody(t *testing.T) {
	var class sizeClass
	cancelled, patient := new(outBody), new(outBody)
	class.waiting.push(cancelled)
	class.waiting.push(patient)
	cancelled.recycle()
	for range passesAfterCancel + 1 {
		hurried := new(outBody)
		class.waiting.push(hurried)
		class.waiting.push(new(outBody))
		hurried.recycle()
		b := class.next()
		if b == patient {
			return
		}
		class.endTurn(b)
	}
	t.Error("newer bodies keep passing it")
}
