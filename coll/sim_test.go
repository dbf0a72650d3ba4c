package coll

import (
	"context"
	"iter"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cq"
	simclock "github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// A world is a simulated network whose processes take turns with it, so that a seed
// decides the whole run.
type world struct {
	*sim.Network
	t       testing.TB
	procs   []*proc
	running int
	killed  map[netip.Addr]bool
}

// A proc is a process on a host of its own.
type proc struct {
	*sim.Host
	w      *world
	cfg    Config
	ep     *rxd.Endpoint
	ready  <-chan struct{} // its queue's, while it waits for that
	yield  func(struct{}) bool
	resume func() (struct{}, bool)
}

// newWorld has a process for each rank. They start in run.
func newWorld(t testing.TB, seed uint64, size int) *world {
	if raceDetector {
		t.Skip("a simulation runs one goroutine at a time")
	}
	w := &world{Network: sim.New(seed), t: t, killed: make(map[netip.Addr]bool)}
	w.Hook = func(d *sim.Datagram) bool { return !w.killed[d.From.Addr()] }
	for rank := range size {
		w.add(rank, size)
	}
	return w
}

func (w *world) add(rank, size int) *proc {
	p := &proc{Host: w.NewHost(), w: w}
	p.ICMP = true
	w.procs = append(w.procs, p)
	p.cfg = Config{Rank: rank, Size: size, Root: w.procs[0].Addr().String() + ":7000", Endpoint: rxd.Config{Driver: p}}
	return p
}

// run runs main in every process, and fails the test if one hangs.
func (w *world) run(main func(p *proc)) {
	w.t.Helper()
	for _, p := range w.procs {
		w.running++
		p.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
			p.yield = yield
			main(p)
			w.running--
		})
		w.After(0, p.wake)
	}
	if !w.RunUntil(func() bool { return w.running == 0 }, 10*time.Minute) {
		w.t.Fatalf("%d processes hang", w.running)
	}
}

// runJob runs main in every process, between Join and Close.
func (w *world) runJob(main func(p *proc, g *Group)) {
	w.t.Helper()
	w.run(func(p *proc) {
		g, err := p.join(background)
		if err != nil {
			w.t.Fatal(err)
		}
		defer g.Close()
		main(p, g)
	})
}

var background = context.Background()

func (p *proc) join(ctx context.Context) (*Group, error) {
	return join(ctx, p.cfg, clock{p.wait, func(_ context.Context, d time.Duration) (context.Context, context.CancelFunc) {
		return p.within(d), func() {}
	}, func() time.Time { return time.Unix(0, int64(p.Now())) }})
}

func (p *proc) wake() { p.resume() }

// Attach wakes the process after each poll that leaves it an entry.
func (p *proc) Attach(step func() simclock.Instant) (wake func()) {
	return p.Host.Attach(func() simclock.Instant {
		next := step()
		if len(p.ready) > 0 {
			p.ready = nil
			p.w.After(0, p.wake)
		}
		return next
	})
}

func (p *proc) wait(ctx context.Context, ep *rxd.Endpoint, dst []cq.Entry) (int, error) {
	p.ep = ep
	for {
		if n := ep.RxCQ().Read(dst); n > 0 || ctx.Err() != nil {
			return n, nil
		}
		p.ready = ep.RxCQ().Ready()
		p.yield(struct{}{})
		p.ready = nil
	}
}

// sleep stands for computing: the endpoint works, and the process makes no call.
func (p *proc) sleep(d time.Duration) {
	for ctx := p.within(d); ctx.Err() == nil; {
		p.yield(struct{}{})
	}
}

// kill ends the endpoint with no goodbye. The process goes on to see its calls fail.
func (p *proc) kill() {
	p.w.killed[p.Addr()] = true
	p.ep.Close()
	p.w.After(0, p.wake)
}

// A deadline is a context that ends in simulated time.
type deadline struct {
	context.Context
	p          *proc
	start, end simclock.Instant
}

func (p *proc) within(d time.Duration) context.Context {
	p.w.After(d, p.wake)
	return &deadline{background, p, p.Now(), p.Now().Add(d)}
}

func (d *deadline) Err() error {
	if d.p.Now() >= d.end {
		return context.DeadlineExceeded
	}
	return nil
}

// Done lets the network run when Shutdown is about to sleep, as sim.Network.Go does.
func (d *deadline) Done() <-chan struct{} {
	d.p.sleep(max(sim.DefaultDelay, d.p.Now().Sub(d.start)/8))
	_, _ = d.p.ep.Post()
	return nil
}
