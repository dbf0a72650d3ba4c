package coll

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
)

// input is a rank's data. Its values are such that no order of sums rounds them.
func input[T Number](rank, n int, from func(int) T) []T {
	s := make([]T, n)
	for i := range s {
		s[i] = from(int(uint32(i+1)*uint32(2*rank+1)*2654435761>>24) + 1)
	}
	return s
}

func ints(rank, n int) []int32 { return input(rank, n, func(x int) int32 { return int32(x) }) }

// plainLoop is what a reduction must give.
func plainLoop[T Number](size int, of func(rank int) []T, f func(a, b T) T) []T {
	want := of(0)
	for rank := 1; rank < size; rank++ {
		for i, x := range of(rank) {
			want[i] = f(want[i], x)
		}
	}
	return want
}

func plus[T Number](a, b T) T { return a + b }

// everyCall makes each call on blocks of n elements, and compares with plain loops.
func everyCall(ctx context.Context, g *Group, root, n int) (failure error) {
	rank, size := g.Rank(), g.Size()
	expect := func(name string, err error, got, want []int32) {
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("rank %d of %d has the wrong result", rank, size)
		}
		if err != nil && failure == nil {
			failure = fmt.Errorf("%s with blocks of %d: %w", name, n, err)
		}
	}
	atRoot := func(there, elsewhere []int32) []int32 {
		if rank == root {
			return there
		}
		return elsewhere
	}
	block := func(s []int32, i int) []int32 { return s[i*n:][:n] }
	// One more element makes the blocks uneven.
	whole := func(rank int) []int32 { return ints(rank, size*n+1) }
	sum, even := plainLoop(size, whole, plus), ints(rank, size*n)
	var gathered, transposed []int32
	for r := range size {
		gathered = append(gathered, ints(r, n)...)
		transposed = append(transposed, block(whole(r), rank)...)
	}

	data := whole(rank)
	expect("AllReduce", AllReduce(ctx, g, Sum, data), data, sum)
	data = whole(rank)
	expect("Reduce", Reduce(ctx, g, root, Sum, data), data, atRoot(sum, whole(rank)))
	data = whole(rank)
	expect("Broadcast", Broadcast(ctx, g, root, data), data, whole(root))
	data = make([]int32, n)
	expect("ReduceScatter", ReduceScatter(ctx, g, Sum, data, even), data, block(sum, rank))
	expect("Scatter", Scatter(ctx, g, root, data, atRoot(even, nil)), data, block(whole(root), rank))
	data = make([]int32, size*n)
	expect("AllGather", AllGather(ctx, g, data, ints(rank, n)), data, gathered)
	expect("AllToAll", AllToAll(ctx, g, data, even), data, transposed)
	data = atRoot(data, nil)
	expect("Gather", Gather(ctx, g, root, data, ints(rank, n)), data, atRoot(gathered, nil))
	expect("the source", g.Barrier(ctx), even, ints(rank, size*n))
	expect("AllToAll in place", AllToAll(ctx, g, even, even), even, transposed)
	copy(block(even, rank), ints(rank, n))
	expect("AllGather in place", AllGather(ctx, g, even, block(even, rank)), even, gathered)
	return failure
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var rough = sim.Faults{Loss: 0.05, Duplicate: 0.02, Reorder: 0.05, Jitter: 20 * time.Microsecond}

func TestEveryCallMatchesAPlainLoop(t *testing.T) {
	for size := 1; size <= 33; size++ {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, uint64(size), size)
			w.Faults = rough
			// Nothing, a little, and either side of each change of algorithm.
			blocks := []int{0, 1, (maxSmall/4 - 1) / size, maxSmall/4/size + 1}
			if size <= 7 {
				blocks = append(blocks, minRingBlock/4-1, minRingBlock/4)
			}
			if size == 3 {
				blocks = append(blocks, laneCount*maxPiece/4+7)
			}
			w.runJob(func(_ *proc, g *Group) {
				for i, n := range blocks {
					must(t, everyCall(background, g, (i*5+1)%size, n))
				}
			})
		})
	}
}

func TestRingOfManyRanks(t *testing.T) {
	const size, n = 33, 33*minRingBlock/4 + 5
	want := plainLoop(size, func(rank int) []int32 { return ints(rank, n) }, plus)
	w := newWorld(t, 1, size)
	w.Faults.Loss = 0.01
	w.runJob(func(_ *proc, g *Group) {
		data := ints(g.Rank(), n)
		must(t, AllReduce(background, g, Sum, data))
		if !slices.Equal(data, want) {
			t.Errorf("rank %d has the wrong sums", g.Rank())
		}
	})
}

func reduces[T Number](t *testing.T, g *Group, from func(int) T, loops map[Op]func(a, b T) T) {
	for op := Sum; op <= Max; op++ {
		for _, n := range []int{5, maxSmall + 1} {
			if loops[op] == nil {
				continue
			}
			of := func(rank int) []T { return input(rank, n, from) }
			data := of(g.Rank())
			must(t, AllReduce(background, g, op, data))
			if !slices.Equal(data, plainLoop(g.Size(), of, loops[op])) {
				t.Errorf("%v of %d %T is wrong", op, n, data[0])
			}
		}
	}
}

func times[T Number](a, b T) T { return a * b }

func reducesOrdered[T orderedNumber](t *testing.T, g *Group) {
	reduces(t, g, func(x int) T { return T(x - 100) }, map[Op]func(a, b T) T{
		Sum: plus[T], Prod: times[T], Min: func(a, b T) T { return min(a, b) }, Max: func(a, b T) T { return max(a, b) },
	})
}

func TestEveryTypeAndOp(t *testing.T) {
	type celsius float32
	newWorld(t, 1, 3).runJob(func(_ *proc, g *Group) {
		for _, f := range []func(*testing.T, *Group){
			reducesOrdered[int], reducesOrdered[int8], reducesOrdered[int16], reducesOrdered[int32], reducesOrdered[int64],
			reducesOrdered[uint], reducesOrdered[uint8], reducesOrdered[uint16], reducesOrdered[uint32], reducesOrdered[uint64],
			reducesOrdered[uintptr], reducesOrdered[float32], reducesOrdered[float64], reducesOrdered[celsius],
		} {
			f(t, g)
		}
		reduces(t, g, func(x int) complex64 { return complex(float32(x%16), 2) },
			map[Op]func(a, b complex64) complex64{Sum: plus[complex64], Prod: times[complex64]})
		reduces(t, g, func(x int) complex128 { return complex(3, float64(x)) },
			map[Op]func(a, b complex128) complex128{Sum: plus[complex128], Prod: times[complex128]})
	})
}

// The sums round, and the NaNs differ, so that any change of order would show.
func TestResultsAreTheSameBitForBit(t *testing.T) {
	const size = 6
	for _, n := range []int{100, 10_000, size * minRingBlock / 4} {
		var first []byte
		for seed := range uint64(3) {
			w := newWorld(t, seed, size)
			w.Faults = rough
			w.runJob(func(p *proc, g *Group) {
				random := rand.New(rand.NewPCG(uint64(g.Rank()), 0))
				data := input(0, n, func(int) float32 { return float32(math.Exp(10 * random.NormFloat64())) })
				data[0] = math.Float32frombits(0x7fc00001 + uint32(g.Rank()))
				p.sleep(time.Duration(w.Rand.IntN(1000)) * time.Microsecond)
				must(t, AllReduce(background, g, Sum, data))
				if first == nil {
					first = view[byte](data)
				}
				if !slices.Equal(view[byte](data), first) {
					t.Errorf("%d elements, seed %d: rank %d has other bits", n, seed, g.Rank())
				}
			})
		}
	}
}

func TestBarrierWaitsForTheLast(t *testing.T) {
	const size = 7
	w, arrived := newWorld(t, 1, size), 0
	w.runJob(func(p *proc, g *Group) {
		for late := range size {
			if g.Rank() == late {
				p.sleep(70 * time.Second) // Idle sessions lapse meanwhile.
			}
			arrived++
			must(t, g.Barrier(background))
			if arrived < (late+1)*size {
				t.Errorf("rank %d did not wait for rank %d", g.Rank(), late)
			}
		}
	})
}

func TestSplit(t *testing.T) {
	w := newWorld(t, 1, 10)
	w.Faults = rough
	w.runJob(func(_ *proc, g *Group) {
		want := [][]int{{6, 3, 0}, {7, 4, 1}, {8, 5, 2}}[g.Rank()%3]
		color := g.Rank() % 3
		if g.Rank() == 9 {
			color = -1
		}
		sub, err := g.Split(background, color, -g.Rank())
		must(t, err)
		if (sub == nil) != (color < 0) {
			t.Fatalf("color %d gave the group %v", color, sub)
		}
		if sub != nil {
			got := make([]int, sub.Size())
			must(t, AllGather(background, sub, got, []int{g.Rank()}))
			if !slices.Equal(got, want) {
				t.Errorf("rank %d is with %v, want %v", g.Rank(), got, want)
			}
			must(t, everyCall(background, sub, 1, 1000*color))
		}
		must(t, sub.Close())
		must(t, everyCall(background, g, 0, 1))
	})
}

// A rank that closes at once must not fail one that still waits for a lost packet.
func TestCloseAfterTheLastCall(t *testing.T) {
	for seed := range uint64(40) {
		w := newWorld(t, seed, 5)
		w.runJob(func(p *proc, g *Group) {
			p.ICMP = seed%2 == 0
			sub, err := g.Split(background, 0, 0)
			must(t, err)
			defer sub.Close()
			w.Faults.Loss = 0.2
			must(t, AllReduce(background, sub, Sum, ints(0, 1<<(seed%15))))
		})
		if w.Elapsed() > 2*time.Second {
			t.Errorf("seed %d: the job took %v", seed, w.Elapsed())
		}
	}
}
