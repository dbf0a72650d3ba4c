package container

import (
	"math/bits"
	"math/rand/v2"
)

// An Entry is an element's place in an Index.
type Entry[T any] struct {
	Node[Entry[T]] // among the entries with its key
	key            uint64
	chain          *Entry[T] // if it is the oldest of those, the oldest of the bucket's next key
	Element        *T
}

// An Index keeps a List for each 64-bit key. The zero value is empty.
//
// It is a hash table whose chains run through the entries. For keys that come and
// go, that is about three times as fast as a built-in map or linear probing.
type Index[T any] struct {
	buckets []*Entry[T] // its length is zero or a power of two
	keys    int
}

const (
	minBuckets = 4
	// keptBuckets keeps a table of a working size from shrinking in steady state.
	keptBuckets = 8192
)

// indexSeed keeps a peer from choosing keys that collide.
var indexSeed = [2]uint64{rand.Uint64(), rand.Uint64() | 1}

// find returns the link to the oldest entry of a key, or else the nil that ends its chain.
func (x *Index[T]) find(key uint64) **Entry[T] {
	hi, lo := bits.Mul64(key^indexSeed[0], indexSeed[1])
	link := &x.buckets[int((hi^lo)*0x9e3779b97f4a7c15>>33)&(len(x.buckets)-1)]
	for *link != nil && (*link).key != key {
		link = &(*link).chain
	}
	return link
}

// Empty reports whether the index has no element.
func (x *Index[T]) Empty() bool { return x.keys == 0 }

// First returns the oldest entry of a key, or nil.
func (x *Index[T]) First(key uint64) *Entry[T] {
	if x.keys == 0 {
		return nil
	}
	return *x.find(key)
}

// Insert adds an element, by its entry e, to the list of a key.
func (x *Index[T]) Insert(key uint64, e *Entry[T], element *T, seq uint64) {
	if 2*x.keys >= len(x.buckets) {
		x.resize(max(minBuckets, 2*len(x.buckets)))
	}
	link := x.find(key)
	var list List[Entry[T]]
	if first := *link; first != nil {
		list.head, e.chain = &first.Node, first.chain
	} else {
		x.keys++
	}
	e.key, e.Element = key, element
	list.Insert(&e.Node, e, seq)
	*link = list.First()
}

// Remove takes e out.
func (x *Index[T]) Remove(e *Entry[T]) {
	link := x.find(e.key)
	list, rest := List[Entry[T]]{&(*link).Node}, (*link).chain
	list.Remove(&e.Node)
	e.chain = nil
	if first := list.First(); first != nil {
		*link, first.chain = first, rest
		return
	}
	*link = rest
	x.keys--
	if len(x.buckets) > keptBuckets && x.keys < len(x.buckets)/16 {
		x.resize(len(x.buckets) / 4)
	}
}

func (x *Index[T]) resize(size int) {
	old := x.buckets
	x.buckets = make([]*Entry[T], size)
	for _, rest := range old {
		for e := rest; e != nil; e = rest {
			rest, e.chain = e.chain, nil
			*x.find(e.key) = e
		}
	}
}

// Trim gives up the memory of an empty index.
func (x *Index[T]) Trim() {
	if x.keys == 0 {
		x.buckets = nil
	}
}
