package container

import (
	"math/rand/v2"
	"testing"
)

func TestIndexAgreesWithMap(t *testing.T) {
	type element struct{ Node[element] }
	var x Index[element]
	want, random, seq := map[uint64][]*element{}, rand.New(rand.NewPCG(1, 2)), uint64(0)
	const tags = 20_000
	// The table grows, churns, and drains.
	for _, inserts := range []float64{0.8, 0.5, 0} {
		for range 20 * tags {
			tag := random.Uint64N(tags) << 40
			if queue := want[tag]; random.Float64() < inserts && len(queue) < 3 {
				e := new(element)
				e.Owner, want[tag] = e, append(queue, e)
				seq++
				x.Insert(tag, &e.Node, seq)
			} else if len(queue) > 0 {
				if x.Get(tag).First() != queue[0] {
					t.Fatalf("tag %#x does not give its oldest element", tag)
				}
				x.Remove(tag, &queue[0].Node)
				want[tag] = queue[1:]
			} else if x.Get(tag).First() != nil {
				t.Fatalf("tag %#x gives an element, and has none", tag)
			}
		}
	}
	if x.used > 10 || len(x.slots) > keptIndexSlots {
		t.Errorf("a drained table has %d tags in %d slots", x.used, len(x.slots))
	}
}
