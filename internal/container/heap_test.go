package container

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestHeapAgainstMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var h Heap[int, int]
	places, keys := make([]HeapPlace, 50), map[int]int{}
	var setAt [50]int
	for now := range 10_000 {
		id, key := random.IntN(len(places)), random.IntN(100)
		switch step := random.IntN(8); {
		case step == 0:
			h.Remove(&places[id])
			delete(keys, id)
		case step == 1 && h.Len() > 0:
			got, popped := h.Pop()
			if want := slices.Min(slices.Collect(maps.Values(keys))); got != want || keys[popped] != want {
				t.Fatalf("Pop gave entry %d with key %d, want key %d", popped, got, want)
			}
			delete(keys, popped)
			for other, key := range keys {
				if key == got && setAt[other] < setAt[popped] {
					t.Fatalf("Pop gave entry %d before entry %d, which had the key first", popped, other)
				}
			}
		default:
			h.Set(&places[id], key, id)
			keys[id], setAt[id] = key, now
		}

		var visited, due []int
		for id := range places {
			want, queued := keys[id]
			if places[id].Queued() != queued || queued && h.Key(&places[id]) != want {
				t.Fatalf("the place of entry %d is wrong: want queued %v with key %d", id, queued, want)
			}
			if queued && want <= key {
				due = append(due, id)
			}
		}
		h.Visit(key, func(id int) { visited = append(visited, id) })
		slices.Sort(visited)
		if !slices.Equal(visited, due) || h.Due(key) != (len(due) > 0) {
			t.Fatalf("Visit(%d) gave %v and Due %v, want %v", key, visited, h.Due(key), due)
		}
	}
}

func TestHeapSortsWithoutAllocating(t *testing.T) {
	var h Heap[int, string]
	keys := rand.New(rand.NewPCG(2, 2)).Perm(2 * heapShrinkAbove)
	allocs := testing.AllocsPerRun(3, func() {
		for _, key := range keys {
			h.Push(key, "")
		}
		for want := range keys {
			if got, _ := h.Pop(); got != want {
				t.Fatalf("Pop gave %d, want %d", got, want)
			}
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations once it has grown, want none", allocs)
	}
}

func TestHeapGivesMemoryBack(t *testing.T) {
	var h Heap[int, int]
	places := make([]HeapPlace, 16*heapShrinkAbove)
	for i := range places {
		h.Set(&places[i], i, i)
	}
	for i := range places[1:] {
		h.Remove(&places[i])
	}
	if key, _ := h.Min(); key != len(places)-1 || cap(h.entries) > heapShrinkAbove {
		t.Errorf("key %d is left, in room for %d", key, cap(h.entries))
	}
}
