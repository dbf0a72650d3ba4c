package coll

import "math/bits"

// A vector is elements that are cut into blocks of nearly equal length.
type vector struct {
	data          []byte
	width, blocks int
}

// cut returns data as a vector of the call's elements, with a block for each rank.
func (g *Group) cut(data []byte) vector { return vector{data, g.call.width, g.Size()} }

// span returns the blocks from lo up to hi.
func (v vector) span(lo, hi int) []byte {
	count := int64(len(v.data) / v.width)
	start := func(block int) int { return int(count*int64(block)/int64(v.blocks)) * v.width }
	return v.data[start(lo):start(hi)]
}

// block counts round the vector.
func (v vector) block(i int) []byte {
	i = (i%v.blocks + v.blocks) % v.blocks
	return v.span(i, i+1)
}

// run returns n blocks from first on, as the part before the vector's end and the
// part that wraps round.
func (v vector) run(first, n int) [2][]byte {
	first %= v.blocks
	return [2][]byte{v.span(first, min(first+n, v.blocks)), v.span(0, max(first+n-v.blocks, 0))}
}

// The phases of an all-reduce, each of which is also of use alone.
type phases uint8

const (
	reducing  phases = 1 << iota // leaves each rank with the result for its own block
	spreading                    // gives each rank's block to all the others
)

const (
	minRingBlock = 64 << 10
	// A ring sends each block in pieces, so that one moves while another is summed.
	minPieces = 4
	// A piece of this size is one train of packets, and rxd sends it without first asking.
	maxPiece = 60 << 10
)

// circulate runs phases on data. Both algorithms send the least possible, for any
// number of ranks. Halving takes few steps, and a ring uses only the links between
// neighbours, which tend to be near each other.
func (g *Group) circulate(p phases, data []byte) {
	switch v := g.cut(data); {
	case g.err != nil:
	case len(data)/g.Size() >= minRingBlock:
		g.ring(p, v)
	default:
		g.halve(p, v)
	}
}

// ring takes a piece of each block for each lane through both phases before it starts
// on the next ones, so that they are still in the cache when they are sent on.
func (g *Group) ring(p phases, v vector) {
	size, left, right := g.Size(), g.rank-1, g.rank+1
	pieces := max(minPieces, len(v.data)/size/maxPiece+1)
	piece := func(block, i int) []byte { return vector{v.block(block), v.width, pieces}.block(i) }
	for first := 0; first < pieces; first += laneCount {
		end := min(first+laneCount, pieces)
		for t := 1; t < size && p&reducing != 0; t++ {
			for i := first; i < end; i++ {
				g.reduceStep(i, right, piece(g.rank-t, i), left, piece(left-t, i))
			}
		}
		for t := 0; t < size-1 && p&spreading != 0; t++ {
			for i := first; i < end; i++ {
				g.spreadStep(i, right, piece(g.rank-t, i), left, piece(left-t, i))
			}
		}
	}
	g.finishSteps()
}

// halve starts with each rank holding all blocks, counted from its own. In each
// round it hands the farther half of those that it holds to the rank that has the
// first of them as its own. Spreading runs the same rounds backwards.
func (g *Group) halve(p phases, v vector) {
	rounds := bits.Len(uint(g.Size() - 1))
	held := func(round int) int { return (g.Size()-1)>>round + 1 }
	halves := func(round int) (skip int, near, far [2][]byte) {
		skip = held(round + 1)
		n := held(round) - skip
		return skip, v.run(g.rank, n), v.run(g.rank+skip, n)
	}
	for round := 0; round < rounds && p&reducing != 0; round++ {
		skip, near, far := halves(round)
		for i := range near {
			g.reduceStep(i, g.rank+skip, far[i], g.rank-skip, near[i])
		}
		g.finishSteps()
	}
	for round := rounds - 1; round >= 0 && p&spreading != 0; round-- {
		skip, near, far := halves(round)
		for i := range near {
			g.spreadStep(i, g.rank-skip, near[i], g.rank+skip, far[i])
		}
		g.finishSteps()
	}
}

// spreadStep is step, but sends nothing to the root of a broadcast, which has it all.
func (g *Group) spreadStep(lane, to int, out []byte, from int, in []byte) {
	if g.call.collective == broadcast && g.wrap(to) == g.call.root {
		out = nil
	}
	if g.call.collective == broadcast && g.rank == g.call.root {
		in = nil
	}
	g.step(lane, to, out, from, in)
}

// gather sends mine to the root, which puts the other ranks' blocks in all.
func (g *Group) gather(all, mine []byte) {
	if g.rank != g.call.root {
		g.step(0, g.call.root, mine, 0, nil)
		return
	}
	for i := 1; i < g.Size(); i++ {
		g.step(i, 0, nil, g.rank+i, g.cut(all).block(g.rank+i))
	}
}

// scatter is the reverse of gather. It returns once the root has no more use for all.
func (g *Group) scatter(mine, all []byte) {
	if g.rank != g.call.root {
		g.step(0, 0, nil, g.call.root, mine)
		g.finishSteps()
		return
	}
	for i := 1; i < g.Size(); i++ {
		g.step(i, g.rank+i, g.cut(all).block(g.rank+i), 0, nil)
	}
	g.wait(func() bool { return g.sending == 0 })
}
