package coll

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// onLoopback runs main on a goroutine for each rank of a job.
func onLoopback(t *testing.T, cfg Config, main func(ctx context.Context, g *Group) error) {
	ctx := rxdtest.Context(t)
	var ranks sync.WaitGroup
	for rank := range cfg.Size {
		cfg := cfg
		cfg.Rank = rank
		ranks.Go(func() {
			g, err := Join(ctx, cfg)
			if err == nil {
				err = errors.Join(main(ctx, g), g.Close())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	ranks.Wait()
}

func TestGroupsWorkSideBySide(t *testing.T) {
	testnet.CheckDescriptors(t)
	for _, mode := range rxdtest.Modes {
		onLoopback(t, Config{Size: 4, Root: freeRoot(t), Endpoint: mode.Config}, func(ctx context.Context, g *Group) error {
			groups := []*Group{g}
			for _, color := range []int{g.Rank() / 2, g.Rank() % 2, 0} {
				sub, err := g.Split(ctx, color, 0)
				if err != nil {
					return err
				}
				defer sub.Close()
				groups = append(groups, sub)
			}
			errs := make([]error, len(groups))
			var calls sync.WaitGroup
			for i, sub := range groups {
				calls.Go(func() { errs[i] = errors.Join(everyCall(ctx, sub, 1, 1), everyCall(ctx, sub, 0, 6000*i)) })
			}
			calls.Wait()
			return errors.Join(errs...)
		})
	}
}

func TestCertificatesForHostNames(t *testing.T) {
	_, port, _ := net.SplitHostPort(freeRoot(t))
	endpoint := rxd.Config{Addr: "localhost:0", TLS: testca.New("job").Config("localhost")}
	onLoopback(t, Config{Size: 3, Root: "localhost:" + port, Endpoint: endpoint}, func(ctx context.Context, g *Group) error {
		return everyCall(ctx, g, 0, 1)
	})
}

func TestCloseEndsACall(t *testing.T) {
	ended := make(chan struct{})
	onLoopback(t, Config{Size: 2, Root: freeRoot(t)}, func(ctx context.Context, g *Group) error {
		if g.Rank() == 0 {
			time.AfterFunc(20*time.Millisecond, func() { g.Close() })
			wantBlame(t, g.Barrier(ctx), 0, net.ErrClosed)
			close(ended)
		}
		<-ended
		return nil
	})
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector empties pools")
	}
	const calls = 300
	for _, n := range []int{16, 5000, 3 * minRingBlock / 4} {
		onLoopback(t, Config{Size: 3, Root: freeRoot(t)}, func(ctx context.Context, g *Group) error {
			data := make([]float32, n)
			var before, after runtime.MemStats
			for i := range 2 * calls {
				if i == calls {
					runtime.ReadMemStats(&before)
				}
				if err := AllReduce(ctx, g, Sum, data); err != nil {
					return err
				}
			}
			runtime.ReadMemStats(&after)
			// Pools and rings grow now and then. One in each call of each rank would make 900.
			if made := after.Mallocs - before.Mallocs; made >= calls {
				t.Errorf("%d calls with %d elements made %d allocations", calls, n, made)
			}
			return g.Barrier(ctx)
		})
	}
}

// The rank makes calls until one fails, says whom it blames, and goes on with the survivors.
var survivor = testnet.Register("survivor", func([]string) error {
	cfg, err := FromEnv()
	if err != nil {
		return err
	}
	g, err := Join(background, cfg)
	if err != nil {
		return err
	}
	fmt.Println("joined")
	err = untilFailure(background, g, 20_000)
	blame, ok := errors.AsType[*RankError](err)
	if !ok || !errors.Is(err, rxd.ErrUnreachable) {
		return err
	}
	if g, err = g.Shrink(background); err != nil {
		return err
	}
	defer g.Close()
	fmt.Printf("lost %d, now %d of %d: %v\n", blame.Rank, g.Rank(), g.Size(), everyCall(background, g, 0, 20_000))
	return nil
})

func TestProcessesSurviveAKilledRank(t *testing.T) {
	for _, victim := range []int{0, 3} {
		pair := testnet.NewPair(t, testnet.Config{PerPacket: true})
		pair.Loss(0.01)
		var ranks []*testnet.Process
		for rank := range 5 {
			host, master := pair.B, pair.A.IPv4.String()
			if rank%2 == 0 {
				host = pair.A
			}
			cmd := survivor.Command()
			cmd.Env = append(cmd.Environ(), "RANK="+strconv.Itoa(rank), "WORLD_SIZE=5", "MASTER_ADDR="+master)
			ranks = append(ranks, host.Start(cmd))
		}
		for _, p := range ranks {
			p.ReadLine()
		}
		time.Sleep(50 * time.Millisecond)
		ranks[victim].Kill()
		for rank, p := range append(ranks[:victim], ranks[victim+1:]...) {
			if got, want := p.ReadLine(), fmt.Sprintf("lost %d, now %d of 4: <nil>", victim, rank); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
			must(t, p.Wait())
		}
	}
}
