package container

import (
	"math/rand/v2"
	"testing"
)

func TestIndexAgreesWithMap(t *testing.T) {
	type element struct{ Entry[element] }
	var x Index[element]
	want, random, seq := map[uint64][]*element{}, rand.New(rand.NewPCG(1, 2)), uint64(0)
	const tags = 20_000
	// The table grows, churns, and drains.
	for _, inserts := range []float64{0.8, 0.5, 0} {
		for range 20 * tags {
			tag := random.Uint64N(tags) << 40
			if queue := want[tag]; random.Float64() < inserts && len(queue) < 3 {
				e := new(element)
				want[tag] = append(queue, e)
				seq++
				x.Insert(tag, &e.Entry, e, seq)
			} else if len(queue) > 0 {
				if x.First(tag).Element != queue[0] {
					t.Fatalf("tag %#x does not give its oldest element", tag)
				}
				x.Remove(&queue[0].Entry)
				want[tag] = queue[1:]
			} else if x.First(tag) != nil {
				t.Fatalf("tag %#x gives an element, and has none", tag)
			}
		}
	}
	if x.keys > 10 || len(x.buckets) > keptBuckets {
		t.Errorf("a drained table has %d tags in %d buckets", x.keys, len(x.buckets))
	}
}
