package coll

import (
	"context"
	"encoding/binary"
	"fmt"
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

// combine adds bytes in a call that only moves data, so that ranks with nothing to give can give zeros.
func (c *call) combine(dst, src []byte) {
	if c.collective < reduce {
		add(dst, src)
	} else {
		combiners[c.kind](c.op, dst, src)
	}
}

// begin starts a call, which end must follow. Once the group is broken, the steps
// between the two do nothing.
func (g *Group) begin(ctx context.Context, c call) {
	g.calling.Lock()
	g.ctx, g.call = ctx, c
	g.calls++
	g.wait(func() bool { return ctx.Err() == nil })
	switch {
	case c.root < 0 || c.root >= g.Size():
		g.giveUp(fmt.Errorf("%v: the group has only ranks 0 to %d", c, g.Size()-1))
	case c.collective >= reduce && (c.op < Sum || c.op > Max || c.op > Prod && c.kind >= reflect.Complex64):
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

// fanOut is how many children a rank has in the tree. With four, the way up and down
// takes as many hops as recursive doubling would, and far fewer messages.
const fanOut = 4

// agree makes sure that all ranks are in the same call. On the way it combines their
// vectors of n bytes, at most maxSmall, and returns the result. This rank's vector has
// mine at the given offset, and is otherwise zero.
//
// Every call starts so, whatever its arguments, so ranks that disagree are sure to meet.
// Each passes up the tree only what it has checked, and rank 0 sends the result down.
func (g *Group) agree(n, offset int, mine []byte) []byte {
	if g.err != nil {
		return nil
	}
	h := g.call.header()
	message := g.small.sized(len(h) + n)
	vector := message[copy(message, h[:]):]
	clear(vector)
	copy(vector[offset:], mine)

	first := g.rank*fanOut + 1
	children := g.lanes[:max(0, min(fanOut, g.Size()-first))]
	if g.mayBeLeftOut() {
		g.ask(&g.members[max(0, g.rank-1)/fanOut])
		for i := range children {
			g.ask(&g.members[first+i])
		}
	}
	for i := range children {
		g.transfer(&children[i], 0, nil, first+i, children[i].scratch.sized(maxInject))
	}
	for i := range children {
		if theirs := g.checked(&children[i], message); g.err == nil {
			g.call.combine(vector, theirs)
		}
	}
	if l, parent := &g.lanes[0], (g.rank-1)/fanOut; g.rank > 0 {
		g.transfer(l, parent, message, parent, l.scratch.sized(maxInject))
		copy(vector, g.checked(l, message))
	}
	for i := range children {
		g.transfer(nil, first+i, message, 0, nil)
	}
	return vector
}

// check is agree for a call whose data follows.
func (g *Group) check() { g.agree(0, 0, nil) }

// checked waits for a lane's message, which must have the header and the length of
// ours, and returns its vector.
func (g *Group) checked(l *lane, ours []byte) []byte {
	if !g.wait(l.idle) {
		return nil
	}
	theirs := l.scratch.sized(len(ours))
	if h := header(theirs); h != header(ours) || l.received != len(ours) {
		g.fail(l.from.fault(disagreed, fmt.Errorf("it called %v, and rank %d called %v", h.call(), g.rank, g.call)))
		return nil
	}
	return theirs[len(header{}):]
}
