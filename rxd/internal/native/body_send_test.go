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
		var s bodySchedule
		bodies := make([]*outBody, 5)
		for i := range bodies {
			bodies[i] = s.addUnordered()
		}
		for _, i := range c.cancelled {
			s.remove(bodies[i])
		}
		var got []int
		for b := s.sendNext(); b != nil; b = s.sendNext() {
			got = append(got, slices.Index(bodies, b))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("with %s cancelled, the bodies went in the order %v, want %v", c.name, got, c.want)
		}
	}
}

func TestSizeClassDoesNotStarveAPatientBody(t *testing.T) {
	var s bodySchedule
	cancelled, patient := s.addUnordered(), s.addUnordered()
	s.remove(cancelled)
	for range passesAfterCancel + 1 {
		hurried := s.addUnordered()
		s.addUnordered()
		s.remove(hurried)
		if s.sendNext() == patient {
			return
		}
	}
	t.Error("newer bodies keep passing it")
}

func (s *bodySchedule) addUnordered() *outBody {
	b := &outBody{end: 1, unordered: true}
	s.add(b)
	return b
}

// sendNext sends the whole of the body whose turn it is, and returns it or nil.
func (s *bodySchedule) sendNext() *outBody {
	b := s.next(false)
	if b != nil {
		b.MarkSent(0, 1)
		s.advance(b, 1)
	}
	return b
}
