package coll

import "context"

// Barrier returns once every rank has called it.
func (g *Group) Barrier(ctx context.Context) error {
	g.begin(ctx, callOf[byte](barrier, 0, 0, 0))
	g.check()
	return g.end()
}

// AllReduce replaces each element of data, on every rank, with the result of op over
// that element of all ranks.
func AllReduce[T Number](ctx context.Context, g *Group, op Op, data []T) error {
	g.begin(ctx, callOf[T](allReduce, op, 0, len(data)))
	g.reduce(reducing|spreading, view[byte](data))
	return g.end()
}

// reduce runs phases on data. If that is small it has them both.
func (g *Group) reduce(p phases, data []byte) {
	if len(data) <= maxSmall {
		copy(data, g.agree(len(data), 0, data))
		return
	}
	g.check()
	g.circulate(p, data)
}

// Reduce is [AllReduce] that changes data only on the rank root.
func Reduce[T Number](ctx context.Context, g *Group, root int, op Op, data []T) error {
	g.begin(ctx, callOf[T](reduce, op, root, len(data)))
	b := view[byte](data)
	if g.rank != root {
		b = g.work.copyOf(b)
	}
	g.reduce(reducing, b)
	if len(b) > maxSmall {
		g.gather(b, g.cut(b).block(g.rank))
	}
	return g.end()
}

// ReduceScatter combines every rank's src as [AllReduce] does, and puts block i of
// the result in rank i's dst. So src is Size times as long as dst.
func ReduceScatter[T Number](ctx context.Context, g *Group, op Op, dst, src []T) error {
	g.begin(ctx, callOf[T](reduceScatter, op, 0, len(dst)))
	g.needBlocks("src", len(src))
	b := g.work.copyOf(view[byte](src))
	g.reduce(reducing, b)
	copy(view[byte](dst), g.cut(b).block(g.rank))
	return g.end()
}

// Broadcast copies the data of the rank root to that of every other.
func Broadcast[T Number](ctx context.Context, g *Group, root int, data []T) error {
	g.begin(ctx, callOf[T](broadcast, 0, root, len(data)))
	switch b := view[byte](data); {
	case len(b) > maxSmall:
		g.check()
		g.scatter(g.cut(b).block(g.rank), b)
		g.circulate(spreading, b)
	case g.rank == root:
		g.agree(len(b), 0, b)
	default:
		copy(b, g.agree(len(b), 0, nil))
	}
	return g.end()
}

// AllGather puts rank i's src in block i of every rank's dst. So dst is Size times as
// long as src.
func AllGather[T Number](ctx context.Context, g *Group, dst, src []T) error {
	g.begin(ctx, callOf[T](allGather, 0, 0, len(src)))
	g.needBlocks("dst", len(dst))
	g.allGather(view[byte](dst), view[byte](src))
	return g.end()
}

func (g *Group) allGather(all, mine []byte) {
	if len(all) <= maxSmall {
		copy(all, g.agree(len(all), g.rank*len(mine), mine))
		return
	}
	g.check()
	copy(g.cut(all).block(g.rank), mine)
	g.circulate(spreading, all)
}

// Gather is [AllGather] for the dst of the rank root alone. The others may pass nil.
func Gather[T Number](ctx context.Context, g *Group, root int, dst, src []T) error {
	g.begin(ctx, callOf[T](gather, 0, root, len(src)))
	all, mine := view[byte](dst), view[byte](src)
	if g.rank == root {
		g.needBlocks("dst", len(dst))
		copy(g.cut(all).block(root), mine)
	}
	g.check()
	g.gather(all, mine)
	return g.end()
}

// Scatter puts block i of the src of the rank root in rank i's dst. So that src is
// Size times as long as dst, and the other ranks may pass nil.
func Scatter[T Number](ctx context.Context, g *Group, root int, dst, src []T) error {
	g.begin(ctx, callOf[T](scatter, 0, root, len(dst)))
	mine, all := view[byte](dst), view[byte](src)
	if g.rank == root {
		g.needBlocks("src", len(src))
	}
	g.check()
	g.scatter(mine, all)
	if g.rank == root {
		copy(mine, g.cut(all).block(root))
	}
	return g.end()
}

// AllToAll puts block j of rank i's src in block i of rank j's dst. The two are equally
// long, and have a block for each rank.
func AllToAll[T Number](ctx context.Context, g *Group, dst, src []T) error {
	g.begin(ctx, callOf[T](allToAll, 0, 0, len(src)/g.Size()))
	g.needBlocks("src", len(src))
	g.needBlocks("dst", len(dst))
	g.check()
	in, out := g.cut(view[byte](dst)), g.cut(view[byte](src))
	if overlap(in.data, out.data) {
		out.data = g.work.copyOf(out.data)
	}
	for i := 1; i < g.Size(); i++ {
		g.step(i, g.rank+i, out.block(g.rank+i), g.rank-i, in.block(g.rank-i))
	}
	copy(in.block(g.rank), out.block(g.rank))
	return g.end()
}
