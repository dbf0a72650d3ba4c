package container

import (
	"cmp"
	"slices"
)

// A Heap is a priority queue whose least key comes first, and of equal keys the one that was
// set first. Unlike package container/heap it calls through no interface, and allocates
// only to grow. The zero value is empty.
type Heap[K cmp.Ordered, V any] struct {
	entries []heapEntry[K, V]
	serial  uint64 // of the entry set last
}

type heapEntry[K cmp.Ordered, V any] struct {
	key    K
	serial uint64
	value  V
	place  *HeapPlace // nil for an entry that Push added
}

func (e *heapEntry[K, V]) precedes(other *heapEntry[K, V]) bool {
	return e.key < other.key || e.key == other.key && e.serial < other.serial
}

// A HeapPlace follows one entry through a Heap, so that the entry's owner can
// move or remove it. The zero value is in no heap. It must not be copied or
// overwritten while it is in one.
type HeapPlace struct{ position int } // the entry's index plus one

// Queued reports whether the entry is in a heap.
func (p *HeapPlace) Queued() bool { return p.position != 0 }

// heapShrinkAbove keeps heaps of a working size from being copied in steady state.
const heapShrinkAbove = 1024

// Len returns the number of entries.
func (h *Heap[K, V]) Len() int { return len(h.entries) }

// Min returns the entry with the least key. The heap must not be empty.
func (h *Heap[K, V]) Min() (K, V) { return h.entries[0].key, h.entries[0].value }

// Key returns the key of the entry at place, which must be queued.
func (h *Heap[K, V]) Key(place *HeapPlace) K { return h.entries[place.position-1].key }

// Push adds an entry that only Pop can remove.
func (h *Heap[K, V]) Push(key K, value V) { h.Set(nil, key, value) }

// Set adds an entry that place follows, or replaces the one that it follows already.
func (h *Heap[K, V]) Set(place *HeapPlace, key K, value V) {
	h.serial++
	e := heapEntry[K, V]{key, h.serial, value, place}
	if place != nil && place.Queued() {
		h.sift(place.position-1, e)
		return
	}
	h.entries = append(h.entries, e)
	h.sift(len(h.entries)-1, e)
}

// Due reports whether there is an entry whose key is at most limit.
func (h *Heap[K, V]) Due(limit K) bool { return len(h.entries) > 0 && h.entries[0].key <= limit }

// Pop removes and returns the entry with the least key. The heap must not be empty.
func (h *Heap[K, V]) Pop() (K, V) {
	key, value := h.Min()
	h.removeAt(0)
	return key, value
}

// Remove removes the entry at place, if it is queued. The heap gives memory
// back as Remove empties it, so that a crowd of peers leaves no trace.
func (h *Heap[K, V]) Remove(place *HeapPlace) {
	if !place.Queued() {
		return
	}
	h.removeAt(place.position - 1)
	if cap(h.entries) > heapShrinkAbove && len(h.entries) < cap(h.entries)/8 {
		h.entries = slices.Clone(h.entries)
	}
}

// Values returns every value, in an order that depends only on the calls made so far.
func (h *Heap[K, V]) Values() []V {
	values := make([]V, len(h.entries))
	for i, e := range h.entries {
		values[i] = e.value
	}
	return values
}

// Visit calls f with each value whose key is at most limit, in an order that
// depends only on the calls made so far. The heap must not change meanwhile.
func (h *Heap[K, V]) Visit(limit K, f func(V)) { h.visitFrom(0, limit, f) }

func (h *Heap[K, V]) visitFrom(i int, limit K, f func(V)) {
	if i < len(h.entries) && h.entries[i].key <= limit {
		f(h.entries[i].value)
		h.visitFrom(2*i+1, limit, f)
		h.visitFrom(2*i+2, limit, f)
	}
}

func (h *Heap[K, V]) removeAt(i int) {
	if place := h.entries[i].place; place != nil {
		*place = HeapPlace{}
	}
	last := len(h.entries) - 1
	moved := h.entries[last]
	h.entries[last] = heapEntry[K, V]{}
	h.entries = h.entries[:last]
	if i != last {
		h.sift(i, moved)
	}
}

// sift treats index i as a hole, moves the hole to where e belongs, and puts e there.
func (h *Heap[K, V]) sift(i int, e heapEntry[K, V]) {
	s := h.entries
	for i > 0 && e.precedes(&s[(i-1)/2]) {
		h.put(i, s[(i-1)/2])
		i = (i - 1) / 2
	}
	for child := 2*i + 1; child < len(s); child = 2*i + 1 {
		if child+1 < len(s) && s[child+1].precedes(&s[child]) {
			child++
		}
		if e.precedes(&s[child]) {
			break
		}
		h.put(i, s[child])
		i = child
	}
	h.put(i, e)
}

func (h *Heap[K, V]) put(i int, e heapEntry[K, V]) {
	h.entries[i] = e
	if e.place != nil {
		e.place.position = i + 1
	}
}
