package coll

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

func wantError(t testing.TB, err, kind error, texts ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Errorf("got %v, want %v", err, kind)
		return
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("%q lacks %q", err, text)
		}
	}
}

func wantBlame(t testing.TB, err error, rank int, kind error, texts ...string) {
	t.Helper()
	wantError(t, err, kind, texts...)
	if e, ok := errors.AsType[*RankError](err); !ok || e.Rank != rank {
		t.Errorf("%v does not blame rank %d", err, rank)
	}
}

func TestEveryRankLearnsOfADisagreement(t *testing.T) {
	type calls struct {
		usual, odd func(g *Group) error
		text       string
	}
	sum := func(n int) func(*Group) error {
		return func(g *Group) error { return AllReduce(background, g, Sum, make([]float32, n)) }
	}
	from := func(root int) func(*Group) error {
		return func(g *Group) error { return Broadcast(background, g, root, make([]byte, 10)) }
	}
	for name, c := range map[string]calls{
		"length":    {sum(3), sum(4), "AllReduce of 4 float32"},
		"empty":     {sum(3), sum(0), "AllReduce of 0 float32"},
		"algorithm": {sum(3), sum(200_000), "of 200000"},
		"long":      {sum(200_000), sum(200_001), "of 200001"},
		"type":      {sum(3), func(g *Group) error { return AllReduce(background, g, Sum, make([]int32, 3)) }, "int32"},
		"op":        {sum(3), func(g *Group) error { return AllReduce(background, g, Max, make([]float32, 3)) }, "by Max"},
		"call":      {from(0), func(g *Group) error { return g.Barrier(background) }, "Barrier"},
		"root":      {from(0), from(1), "with root 1"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, size := range []int{2, 6} {
				for odd := range size {
					w := newWorld(t, uint64(odd), size)
					w.Faults = rough
					w.runJob(func(_ *proc, g *Group) {
						call := c.usual
						if g.Rank() == odd {
							call = c.odd
						}
						wantError(t, call(g), ErrMismatch, c.text)
						wantError(t, g.Barrier(background), ErrMismatch)
					})
				}
			}
		})
	}
}

func TestBadArgumentsFailEveryRank(t *testing.T) {
	three, four := make([]int, 3), make([]int, 4)
	for text, call := range map[string]func(*Group) error{
		"only ranks 0 to 2":                   func(g *Group) error { return Reduce(background, g, 3, Sum, three) },
		"with root -1":                        func(g *Group) error { return Broadcast(background, g, -1, make([]int, 9000)) },
		"by Op(0)":                            func(g *Group) error { return AllReduce(background, g, 0, three) },
		"by Op(9)":                            func(g *Group) error { return AllReduce(background, g, 9, make([]int, 9000)) },
		"no such operation":                   func(g *Group) error { return AllReduce(background, g, Min, make([]complex64, 1)) },
		"dst has 4 elements, not 3 for each":  func(g *Group) error { return AllGather(background, g, four, three) },
		"dst has 0 elements":                  func(g *Group) error { return Gather(background, g, 1, nil, three) },
		"src has 0 elements":                  func(g *Group) error { return Scatter(background, g, 1, three, nil) },
		"src has 3 elements, not 4 for each":  func(g *Group) error { return ReduceScatter(background, g, Sum, four, three) },
		"src has 4 elements, not 1 for each ": func(g *Group) error { return AllToAll(background, g, four, four) },
	} {
		newWorld(t, 1, 3).runJob(func(_ *proc, g *Group) {
			if g.Rank() == 1 {
				wantBlame(t, call(g), 1, nil, text)
			} else {
				wantBlame(t, g.Barrier(background), 1, nil, text)
			}
		})
	}
}

// untilFailure makes calls until one fails.
func untilFailure(ctx context.Context, g *Group, n int) (err error) {
	for err == nil {
		err = everyCall(ctx, g, 0, n)
	}
	return err
}

// Each survivor closes as soon as it knows, which must not draw the blame.
func TestEveryRankNamesTheDead(t *testing.T) {
	for seed := range uint64(40) {
		size := []int{2, 3, 5, 8, 13}[seed%5]
		w := newWorld(t, seed, size)
		w.Faults = rough
		victim, silent := w.Rand.IntN(size), seed%2 == 0
		var died time.Duration
		var ends []time.Duration
		w.runJob(func(p *proc, g *Group) {
			if g.Rank() == victim {
				p.ICMP = !silent
				w.After(20*time.Millisecond+time.Duration(w.Rand.IntN(3e6)), func() { died = w.Elapsed(); p.kill() })
			}
			p.sleep(20 * time.Millisecond)
			if err := untilFailure(background, g, int(seed%3)*1500); g.Rank() != victim {
				wantBlame(t, err, victim, rxd.ErrUnreachable)
				ends = append(ends, w.Elapsed()-died)
			}
		})
		if first, last := ends[0], ends[len(ends)-1]; last-first > time.Second || !silent && last > 2*time.Second {
			t.Errorf("seed %d: the calls ended from %v to %v after the death", seed, first, last)
		}
	}
}

// Rank 3 waits only for ranks that are computing, and rank 5 exits as soon as it returns.
func TestGivingUpReachesPastBusyRanks(t *testing.T) {
	w := newWorld(t, 1, 8)
	w.runJob(func(p *proc, g *Group) {
		switch g.Rank() {
		case 5:
			wantBlame(t, g.Barrier(p.within(time.Second)), 5, context.DeadlineExceeded)
			p.kill()
		case 3:
			wantBlame(t, g.Barrier(background), 5, nil, "gave up", "deadline exceeded")
			if w.Elapsed() > 2*time.Second {
				t.Errorf("the call ended after %v", w.Elapsed())
			}
		default:
			p.sleep(time.Minute)
			wantBlame(t, g.Barrier(background), 5, nil, "gave up")
		}
	})
}

func TestGivingUpSparesEarlierCalls(t *testing.T) {
	for seed := range uint64(20) {
		w := newWorld(t, seed, 6)
		w.Faults.Loss = 0.2
		w.runJob(func(p *proc, g *Group) {
			must(t, g.Barrier(background))
			ctx := background
			if g.Rank() == 2 {
				ctx = p.within(0)
			}
			wantBlame(t, g.Barrier(ctx), 2, nil, "gave up")
		})
	}
}

func TestClosingOneGroupLeavesTheOthers(t *testing.T) {
	newWorld(t, 1, 5).runJob(func(_ *proc, g *Group) {
		sub, err := g.Split(background, 0, -g.Rank())
		must(t, err)
		if g.Rank() == 1 {
			must(t, sub.Close())
		}
		wantBlame(t, sub.Barrier(background), 3, net.ErrClosed)
		rest, err := sub.Shrink(background)
		if g.Rank() == 1 {
			wantError(t, err, net.ErrClosed)
		} else {
			must(t, err)
			wantMembers(t, rest, g.Rank(), []int{4, 3, 2, 0})
			must(t, rest.Close())
		}
		must(t, everyCall(background, g, 0, 1))
	})
}

func wantMembers(t *testing.T, g *Group, name int, want []int) {
	t.Helper()
	got := make([]int, g.Size())
	must(t, AllGather(background, g, got, []int{name}))
	if !slices.Equal(got, want) {
		t.Errorf("the group has %v, want %v", got, want)
	}
}

// A second rank dies about when the others shrink, and often while they do.
func TestSurvivorsAgree(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			size := 3 + int(seed%7)
			w := newWorld(t, seed, size)
			w.Faults = rough
			order := w.Rand.Perm(size)
			first, second, survivors := order[0], order[1], slices.Sorted(slices.Values(order[2:]))
			w.runJob(func(p *proc, g *Group) {
				name := g.Rank()
				p.ICMP = seed%3 > 0
				if name == first {
					w.After(time.Duration(w.Rand.IntN(3e6))+20*time.Millisecond, p.kill)
				}
				p.sleep(20 * time.Millisecond)
				for g.Size() > len(survivors) {
					_ = untilFailure(background, g, 1000)
					if name == second && g.Size() == size {
						w.After(time.Duration(w.Rand.IntN(1e6)), p.kill)
					}
					if w.killed[p.Addr()] {
						return
					}
					var err error
					if g, err = g.Shrink(background); w.killed[p.Addr()] {
						return
					}
					must(t, err)
				}
				defer g.Close()
				wantMembers(t, g, name, survivors)
				must(t, everyCall(background, g, 0, 10))
			})
		})
	}
}

func TestShrinkAfterGivingUpKeepsAllAndLeaksNothing(t *testing.T) {
	w := newWorld(t, 1, 5)
	w.runJob(func(p *proc, g *Group) {
		for round := range 20 {
			ctx := background
			if g.Rank() == round%5 {
				ctx = p.within(time.Duration(round) * 37 * time.Microsecond)
			}
			wantBlame(t, untilFailure(ctx, g, 20_000), round%5, nil, "gave up")
			var err error
			g, err = g.Shrink(background)
			must(t, err)
			wantMembers(t, g, p.cfg.Rank, []int{0, 1, 2, 3, 4})
		}
		defer g.Close()
		p.sleep(time.Second)
		must(t, g.Barrier(background))
		p.sleep(time.Second)
		if held := p.ep.Stats().Unexpected; held > 0 || len(g.node.groups) != 1 {
			t.Errorf("rank %d holds %d bytes of messages, and %d groups", g.Rank(), held, len(g.node.groups))
		}
	})
}

func TestShrinkNamesTheRankThatItWaitsFor(t *testing.T) {
	newWorld(t, 1, 3).runJob(func(p *proc, g *Group) {
		if g.Rank() == 1 {
			p.sleep(time.Minute)
			return
		}
		_, err := g.Shrink(p.within(time.Second))
		if g.Rank() == 0 {
			wantError(t, err, context.DeadlineExceeded, "waiting for rank 1")
		}
	})
}

// Two ranks lose each other, and the rest reach both. The groups that form may differ,
// but none may hang or give a wrong result.
func TestShrinkingRoundABrokenPath(t *testing.T) {
	for seed := range uint64(30) {
		w := newWorld(t, seed, 5)
		pair := w.Rand.Perm(5)
		w.After(10*time.Millisecond, func() { w.Partition(w.procs[pair[0]].Host, w.procs[pair[1]].Host) })
		w.runJob(func(p *proc, g *Group) {
			p.sleep(20 * time.Millisecond)
			for err := everyCall(background, g, 0, 1); err != nil; err = everyCall(background, g, 0, 1) {
				if _, ok := errors.AsType[*RankError](err); !ok {
					t.Fatal(err)
				}
				if g, err = g.Shrink(background); err != nil {
					wantError(t, err, rxd.ErrUnreachable, "gone on without")
					return
				}
			}
			if g.Size() == 5 {
				t.Errorf("seed %d: the group is whole", seed)
			}
			must(t, g.Close())
		})
	}
}

// The others give a paused rank up, and what they last sent it is still in its socket when it wakes.
func TestAPausedRankGetsNoGroupWithThoseWhoHaveGoneOn(t *testing.T) {
	for seed := range uint64(24) {
		w := newWorld(t, seed, 4)
		paused, pause := int(seed%4), time.Duration(11+seed/4*4)*time.Second
		start := w.Now()
		w.After(10*time.Millisecond, w.procs[paused].Pause)
		w.After(pause, w.procs[paused].Resume)
		w.runJob(func(p *proc, g *Group) {
			isPaused := g.Rank() == paused
			p.sleep(20 * time.Millisecond)
			if isPaused {
				p.sleep(pause)
			}
			_ = untilFailure(background, g, 1)
			g, err := g.Shrink(background)
			switch {
			case !isPaused:
				must(t, err)
				for range 120 {
					wantMembers(t, g, p.cfg.Rank, slices.Delete([]int{0, 1, 2, 3}, paused, paused+1))
					p.sleep(time.Second)
				}
			case err != nil:
				wantError(t, err, rxd.ErrUnreachable, "gone on without")
			case g.Size() != 1 || p.Now().Sub(start) > time.Minute:
				t.Errorf("seed %d: the paused rank got a group of %d after %v", seed, g.Size(), p.Now().Sub(start))
			}
			must(t, g.Close())
		})
	}
}
