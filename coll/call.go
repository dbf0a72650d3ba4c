package coll

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/bits"
	"reflect"
)

// A collective is a kind of call.
type collective uint8

const (
	barrier collective = iota
	split
	broadcast
	gather
	scatter
	allGather
	allToAll
	reduce // From here on they take an Op.
	allReduce
	reduceScatter
)

var collectiveNames = map[collective]string{
	barrier: "Barrier", split: "Split", broadcast: "Broadcast", gather: "Gather", scatter: "Scatter", allGather: "AllGather",
	allToAll: "AllToAll", reduce: "Reduce", allReduce: "AllReduce", reduceScatter: "ReduceScatter",
}

// A call is all that the ranks must agree on.
type call struct {
	collective collective
	op         Op
	kind       reflect.Kind
	width      int // bytes in an element
	root       int
	count      uint64 // elements in one rank's slice, or in its block of one
}

func callOf[T Number](c collective, op Op, root, count int) call {
	return call{c, op, reflect.TypeFor[T]().Kind(), sizeOf[T](), root, uint64(count)}
}

func (c call) String() string {
	s := collectiveNames[c.collective]
	if c.collective <= split {
		return s
	}
	s += fmt.Sprintf(" of %d %v", c.count, c.kind)
	if c.collective >= reduce {
		s += fmt.Sprintf(" by %v", c.op)
	}
	if c.collective == broadcast || c.collective == gather || c.collective == scatter || c.collective == reduce {
		s += fmt.Sprintf(" with root %d", c.root)
	}
	return s
}

// A header is a call as it is sent. It has the host's byte order, as the elements
// do, so hosts of different orders disagree rather than get a wrong result.
type header [16]byte

func (c call) header() (h header) {
	h[0], h[1], h[2], h[3] = byte(c.collective), byte(c.op), byte(c.kind), byte(c.width)
	binary.NativeEndian.PutUint32(h[4:], uint32(c.root))
	binary.NativeEndian.PutUint64(h[8:], c.count)
	return h
}

func (h header) call() call {
	root, count := binary.NativeEndian.Uint32(h[4:]), binary.NativeEndian.Uint64(h[8:])
	return call{collective(h[0]), Op(h[1]), reflect.Kind(h[2]), int(h[3]), int(root), count}
}

// combiner returns nil if the call's type lacks its Op. For a call that only moves
// data it adds bytes, so that ranks with nothing to give can give zeros.
func (c call) combiner() combiner {
	switch {
	case c.collective < reduce:
		return combiners[reflect.Uint8][Sum]
	case c.op > Max:
		return nil
	}
	return combiners[c.kind][c.op]
}

// begin starts a call, which end must follow. Once the group is broken, the steps
// between the two do nothing.
func (g *Group) begin(ctx context.Context, c call) {
	g.calling.Lock()
	g.ctx, g.call, g.combine = ctx, c, c.combiner()
	g.calls++
	g.wait(func() bool { return ctx.Err() == nil })
	switch {
	case c.root < 0 || c.root >= g.Size():
		g.giveUp(fmt.Errorf("%v: the group has only ranks 0 to %d", c, g.Size()-1))
	case g.combine == nil:
		g.giveUp(fmt.Errorf("%v: the type has no such operation", c))
	}
}

// end waits until the caller's slices are its own again.
func (g *Group) end() error {
	defer g.calling.Unlock()
	g.finishSteps()
	g.wait(func() bool { return g.sending == 0 })
	g.ctx = nil
	return g.err
}

// needBlocks gives up unless a slice of n elements has a block for each rank.
func (g *Group) needBlocks(name string, n int) {
	if uint64(n) != g.call.count*uint64(g.Size()) {
		g.giveUp(fmt.Errorf("%v: %s has %d elements, not %d for each of %d ranks", g.call, name, n, g.call.count, g.Size()))
	}
}

// maxSmall is the most data that travels with a header. Together they are the
// most that rxd copies, so that no rank waits for an ack.
const maxSmall = maxInject - len(header{})

// agree makes sure that all ranks are in the same call, by recursive doubling. On
// the way it combines their vectors of n bytes, at most maxSmall, and returns the
// result. This rank's vector has mine at the given offset, and is otherwise zero.
//
// Every call starts so, whatever its arguments, so ranks that disagree are sure to
// meet. Each passes on only what it has checked, so none finishes if two differ.
func (g *Group) agree(n, offset int, mine []byte) []byte {
	if g.err != nil {
		return nil
	}
	h := g.call.header()
	ours := g.small.sized(len(h) + n)
	vector := ours[copy(ours, h[:]):]
	clear(vector)
	copy(vector[offset:], mine)

	// The ranks past the greatest power of two act through a proxy below it.
	power := 1 << (bits.Len(uint(g.Size())) - 1)
	if g.rank >= power {
		copy(vector, g.swap(g.rank-power, ours, ours))
		return vector
	}
	extra := g.rank + power
	if extra < g.Size() {
		g.merge(vector, vector, g.swap(extra, nil, ours))
	}
	for bit := 1; bit < power; bit *= 2 {
		// Both partners put the operands in one order, which matters to NaNs.
		if theirs := g.swap(g.rank^bit, ours, ours); g.rank&bit == 0 {
			g.merge(vector, vector, theirs)
		} else {
			g.merge(vector, theirs, vector)
		}
	}
	if extra < g.Size() {
		g.transfer(nil, extra, ours, 0, nil)
	}
	return vector
}

// check is agree for a call whose data follows.
func (g *Group) check() { g.agree(0, 0, nil) }

func (g *Group) merge(dst, a, b []byte) {
	if g.err == nil {
		g.combine(dst, a, b)
	}
}

// swap sends out to a rank, unless it is nil, and returns the vector in that rank's
// message, which must have the header and the length of like.
func (g *Group) swap(rank int, out, like []byte) []byte {
	l := &g.lanes[0]
	in := l.scratch.sized(maxInject)
	g.transfer(l, rank, out, rank, in)
	if !g.wait(l.idle) {
		return nil
	}
	if theirs := header(in); theirs != header(like) || l.received != len(like) {
		g.fail(fault{rank: rank, cause: disagreed, err: fmt.Errorf("it called %v, and rank %d called %v", theirs.call(), g.rank, g.call)})
		return nil
	}
	return in[len(header{}):len(like)]
}
