package container

import (
	"math/bits"
	"math/rand/v2"
)

// An Index keeps a List for each 64-bit key. The zero value is empty.
//
// It is a hash table with linear probing. Among many keys it costs one cache
// miss where a built-in map costs three, and keys that come and go leave no
// tombstones that would make it allocate.
type Index[T any] struct {
	slots []indexSlot[T] // its length is zero or a power of two
	used  int
}

// An indexSlot is free if its list is empty.
type indexSlot[T any] struct {
	key  uint64
	list List[T]
}

const (
	minIndexSlots = 4
	// keptIndexSlots keeps a table of a working size from shrinking in steady state.
	keptIndexSlots = 8192
)

// indexSeed keeps a peer from choosing keys that collide.
var indexSeed = [2]uint64{rand.Uint64(), rand.Uint64() | 1}

func (x *Index[T]) home(key uint64) int {
	hi, lo := bits.Mul64(key^indexSeed[0], indexSeed[1])
	return int((hi^lo)*0x9e3779b97f4a7c15>>33) & (len(x.slots) - 1)
}

// find returns the slot that has the key, or else the free one that would.
func (x *Index[T]) find(key uint64) int {
	i := x.home(key)
	for !x.slots[i].list.Empty() && x.slots[i].key != key {
		i = (i + 1) & (len(x.slots) - 1)
	}
	return i
}

// Empty reports whether the index has no element.
func (x *Index[T]) Empty() bool { return x.used == 0 }

// Get returns the list of a key, which is good until the index next changes.
func (x *Index[T]) Get(key uint64) List[T] {
	if x.used == 0 {
		return List[T]{}
	}
	return x.slots[x.find(key)].list
}

// Insert adds n to the list of a key.
func (x *Index[T]) Insert(key uint64, n *Node[T], seq uint64) {
	if 2*x.used >= len(x.slots) {
		x.resize(max(minIndexSlots, 2*len(x.slots)))
	}
	s := &x.slots[x.find(key)]
	if s.list.Empty() {
		s.key = key
		x.used++
	}
	s.list.Insert(n, seq)
}

// Remove takes n out of the list of a key.
func (x *Index[T]) Remove(key uint64, n *Node[T]) {
	i := x.find(key)
	x.slots[i].list.Remove(n)
	if !x.slots[i].list.Empty() {
		return
	}
	// Whatever had to probe past the slot that is now free must move up, or it
	// could not be found.
	mask := len(x.slots) - 1
	for j := (i + 1) & mask; !x.slots[j].list.Empty(); j = (j + 1) & mask {
		if (j-x.home(x.slots[j].key))&mask >= (j-i)&mask {
			x.slots[i], x.slots[j] = x.slots[j], indexSlot[T]{}
			i = j
		}
	}
	x.used--
	if len(x.slots) > keptIndexSlots && x.used < len(x.slots)/16 {
		x.resize(len(x.slots) / 4)
	}
}

func (x *Index[T]) resize(size int) {
	old := x.slots
	x.slots = make([]indexSlot[T], size)
	for _, s := range old {
		if !s.list.Empty() {
			x.slots[x.find(s.key)] = s
		}
	}
}

// Trim gives up the memory of an empty index.
func (x *Index[T]) Trim() {
	if x.used == 0 {
		x.slots = nil
	}
}
