//go:build !windows

package layers

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// This file has what the two models share: the processes, the faults, and which
// of those excuse a failure.

var (
	firstSeed = flag.Uint64("first", 1, "the first seed of each model")
	seedCount = flag.Uint64("seeds", 100, "how many seeds each model runs")
	packets   = flag.Bool("packets", false, "add each packet to the trace of a seed that fails")
)

// A model is a random program for one package, and the check of what came of it.
type model interface {
	// open starts a process, and sets its service.
	open(p *process, cfg rxd.Config)
	// begin starts some work from one process to a node.
	begin(from *process, to *node)
	// check runs once all work has ended.
	check()
}

// A service is a transport or an rpc node.
type service interface {
	Endpoint() *rxd.Endpoint
	Shutdown(context.Context) error
	Close() error
}

// A node is a host on which one process after another has the same port.
type node struct {
	*host
	name    string
	current *process
	past    []*process // with the current one
}

// A process is one life of a service. The world's lock guards the fields after service.
type process struct {
	node *node
	service
	life        span // Its end is when it was closed.
	leftAt      time.Duration
	abrupt      bool // It was closed or killed, or its Shutdown ran out of time.
	shutdownErr error
}

// A span is a stretch of the run's time.
type span struct{ from, to time.Duration }

const forever = time.Duration(math.MaxInt64)

func (s span) overlaps(o span) bool { return s.from <= o.to && o.from <= s.to }

// An outage is a pause or a partition, and the time that recovery may take.
type outage struct {
	span
	nodes [2]*node // the same twice for a pause
	fatal bool     // Sessions may time out.
}

type world struct {
	*network
	dice
	model   model
	cfg     rxd.Config
	timeout time.Duration // the PeerTimeout in effect
	delay   time.Duration
	nodes   []*node
	work    sync.WaitGroup
	tap     tap
	// reliable says that only outages drop packets. Far less is excused then.
	reliable bool

	mu           sync.Mutex
	outages      []outage
	lossy        bool // Packets have been dropped at random.
	hadDeadRoute map[[2]*node]bool
	running      map[*string]bool
	trace        []string
	counts       map[string]int
}

// runModel runs the seeds, and wants them to have met each of some outcomes.
func runModel(t *testing.T, defaultTimeout time.Duration, newModel func(*world) model, outcomes ...string) {
	counts, ran := make(map[string]int), 0
	for seed := *firstSeed; seed < *firstSeed+*seedCount; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ran++
			simulate(t, seed, func(n *network) {
				w := &world{network: n, dice: dice{n.sim.Rand}, running: make(map[*string]bool), counts: counts}
				w.hadDeadRoute = make(map[[2]*node]bool)
				w.model = newModel(w)
				defer w.cleanUp()
				w.populate(defaultTimeout)
				w.play()
				w.finish()
			})
		})
	}
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%7d %s", counts[name], name)
	}
	for _, name := range outcomes {
		if ran >= 100 && counts[name] == 0 {
			t.Errorf("no seed came to %q", name)
		}
	}
}

func (w *world) populate(defaultTimeout time.Duration) {
	w.cfg = rxd.Config{Addr: fmt.Sprint(":", port), PeerTimeout: pick(w.dice, 0, 0, 20*time.Second)}
	w.timeout = w.cfg.PeerTimeout
	if w.timeout == 0 {
		w.timeout = defaultTimeout
	}
	switch w.IntN(6) {
	case 0:
		w.cfg.Secret = bytes.Repeat([]byte{7}, 32)
	case 1:
		w.cfg.TLS = testca.Group()
	}
	w.delay = pick(w.dice, 10*time.Microsecond, 200*time.Microsecond, 5*time.Millisecond)
	w.logf("timeout %v, secret %v, TLS %v", w.timeout, w.cfg.Secret != nil, w.cfg.TLS != nil)
	w.reliable = w.chance(0.25)
	w.changeFaults()
	w.tap.dice = w.fork()
	w.setHook(w.see)
	for i := range 2 + w.IntN(2) {
		n := &node{host: w.newHost(), name: string(rune('A' + i))}
		n.sim.ICMP = w.chance(0.7)
		n.sim.NoOffload = w.chance(0.2)
		n.sim.MTU = pick(w.dice, 1280, 1500, 9000)
		w.nodes = append(w.nodes, n)
		w.restart(n)
	}
}

func (w *world) restart(n *node) {
	w.logf("%s starts", n.name)
	p := &process{node: n, life: span{w.elapsed(), forever}, leftAt: forever}
	cfg := w.cfg
	cfg.Driver = n.host
	w.model.open(p, cfg)
	w.note(func() {
		n.current = p
		n.past = append(n.past, p)
	})
}

// play starts work and faults, mostly a few round trips apart, so that they meet.
func (w *world) play() {
	for range 10 + w.IntN(30) {
		n, other := w.pair()
		var gone, leaving bool
		w.note(func() { gone, leaving = n.current.life.to != forever, n.current.leftAt != forever })
		switch roll := w.IntN(100); {
		case gone:
			w.restart(n)
		case leaving:
		case roll < 65:
			w.model.begin(n.current, other)
		case roll < 72:
			w.changeFaults()
		case roll < 76 && !w.reliable:
			w.disturb(n, other)
		case roll < 86:
			w.interrupt(n, pick(w.dice, n, other))
		case roll < 89:
			time.Sleep(w.between(time.Second, 8*w.timeout))
		case roll < 95:
			w.shutDown(n.current, pick(w.dice, time.Hour, time.Hour, w.moment()))
			w.model.begin(other.current, n) // It may cross the goodbye.
		default:
			w.end(n.current, w.chance(0.7))
		}
		if w.chance(0.7) {
			time.Sleep(w.moment())
		}
	}
}

func (w *world) pair() (a, b *node) {
	i := w.IntN(len(w.nodes))
	return w.nodes[i], w.nodes[(i+1+w.IntN(len(w.nodes)-1))%len(w.nodes)]
}

func (w *world) moment() time.Duration { return w.between(w.delay/4, 40*w.delay) }

func (w *world) changeFaults() {
	f := sim.Faults{
		Delay: w.delay, Jitter: pick(w.dice, 0, 0, w.delay),
		Loss: pick(w.dice, 0, 0, 0, 0.01, 0.05, 0.2), Duplicate: pick(w.dice, 0, 0, 0.02, 0.2),
		Reorder: pick(w.dice, 0, 0, 0.02, 0.3), ReorderDelay: w.between(w.delay, 20*w.delay),
	}
	if w.chance(0.15) {
		f.Limit = sim.Limit{Rate: pick(w.dice, 1e8, 1e9), Queue: pick(w.dice, 20<<10, 128<<10), Police: w.chance(0.2)}
	}
	if w.reliable {
		f = sim.Faults{Delay: w.delay}
	}
	w.logf("faults: %+v", f)
	w.note(func() { w.lossy = w.lossy || f.Loss > 0 || f.Limit.Rate > 0 })
	w.setFaults(f)
}

// A tap is what the network's hook remembers, under the network's lock.
type tap struct {
	dice
	recorded  []sim.Datagram
	deadRoute [2]netip.AddrPort
	damage    float64 // the share of datagrams that are cut short
}

func (w *world) see(d *sim.Datagram) (keep bool) {
	if *packets {
		w.logf("    %v > %v, %d bytes: %x", d.From, d.To, len(d.Data), d.Data[:min(len(d.Data), 56)])
	}
	t := &w.tap
	if len(t.recorded) < 200 && t.chance(0.3) {
		t.recorded = append(t.recorded, sim.Datagram{From: d.From, To: d.To, Data: bytes.Clone(d.Data)})
	}
	if t.chance(t.damage) {
		d.Data = d.Data[:t.IntN(len(d.Data))]
	}
	return t.deadRoute != [2]netip.AddrPort{d.From, d.To}
}

// disturb starts a fault that, like loss, gives nothing the right to fail.
func (w *world) disturb(n, other *node) {
	kind, mtu, rolls := w.IntN(7), pick(w.dice, 1280, 1400), w.fork()
	w.logf("%s: disturbance %d", n.name, kind)
	w.note(func() {
		w.lossy = true
		if kind == 4 {
			w.hadDeadRoute[[2]*node{n, other}] = true
			w.hadDeadRoute[[2]*node{other, n}] = true
		}
	})
	w.change(func() {
		switch kind {
		case 0:
			w.sim.Path(n.sim.Addr(), other.sim.Addr()).MTU = mtu
		case 1:
			w.sim.Path(n.sim.Addr(), other.sim.Addr()).DropTrains = true
		case 2:
			n.sim.RecvBuffer = 16 << 10
		case 3:
			w.tap.damage = 0.05
		case 4:
			w.tap.deadRoute = [2]netip.AddrPort{n.addr(), other.addr()}
		case 5:
			for _, d := range w.tap.recorded {
				d.Delay = rolls.between(w.delay, 40*w.delay)
				w.sim.Inject(d)
			}
		default:
			n.sim.SendError = func(udpx.Route, int) error {
				if rolls.chance(0.1) {
					return syscall.ENOBUFS
				}
				return nil
			}
		}
	})
}

// interrupt pauses a, if b is the same, or else parts the two. Outages do not run
// into each other, so one of half the timeout must end nothing.
func (w *world) interrupt(a, b *node) {
	now := w.elapsed()
	if len(w.outages) > 0 && w.outages[len(w.outages)-1].to > now {
		return
	}
	length := pick(w.dice, w.moment(), w.between(time.Millisecond, w.timeout/2), w.timeout/2, w.between(w.timeout/2, 8*w.timeout))
	o := outage{span{now, now + length + min(4*length+time.Second, w.timeout)}, [2]*node{a, b}, length > w.timeout/2}
	w.logf("outage of %s and %s for %v", a.name, b.name, length)
	w.note(func() { w.outages = append(w.outages, o) })
	if a == b {
		a.pause(length)
	} else {
		time.AfterFunc(length, w.partition(a.host, b.host))
	}
}

func (w *world) shutDown(p *process, limit time.Duration) {
	w.logf("%s shuts down, within %v", p.node.name, limit)
	w.note(func() { p.leftAt = min(p.leftAt, w.elapsed()) })
	w.spawn("Shutdown of "+p.node.name, func() {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		err := p.Shutdown(ctx)
		w.logf("%s has shut down: %v", p.node.name, err)
		if ctx.Err() != nil && limit == time.Hour {
			w.failf("Shutdown of %s hung", p.node.name)
		}
		w.note(func() {
			p.life.to = w.elapsed()
			p.abrupt = ctx.Err() != nil
			p.shutdownErr = err
		})
	})
}

// end kills or closes a process, unless it is leaving.
func (w *world) end(p *process, kill bool) {
	var leaving bool
	w.note(func() {
		leaving = p.leftAt != forever
		if !leaving {
			p.leftAt = w.elapsed()
			p.abrupt = true
		}
	})
	if leaving {
		return
	}
	w.logf("%s ends, killed: %v", p.node.name, kill)
	if kill {
		p.node.kill(p.Close)
	} else if err := p.Close(); err != nil {
		w.failf("Close: %v", err)
	}
	w.note(func() { p.life.to = w.elapsed() })
}

// finish checks that all work ends, and that nothing is left of it.
func (w *world) finish() {
	if !w.awaitWork() {
		return
	}
	time.Sleep(30 * w.timeout) // That outlasts an outage and a session's lease.
	for _, n := range w.nodes {
		if p := n.current; p.leftAt == forever {
			if sessions := p.Endpoint().Stats().Peers; sessions > 0 {
				w.failf("%s is left with %d sessions", n.name, sessions)
			}
			w.shutDown(p, time.Hour)
		}
	}
	if w.awaitWork() {
		w.model.check()
	}
}

func (w *world) awaitWork() bool {
	done := make(chan struct{})
	go func() {
		w.work.Wait()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(2 * time.Hour):
	}
	var names []string
	w.note(func() {
		for name := range w.running {
			names = append(names, *name)
		}
	})
	w.failf("these hang: %s", strings.Join(names, "; "))
	return false
}

func (w *world) cleanUp() {
	if w.Failed() {
		w.note(func() { w.Log("the trace:\n" + strings.Join(w.trace, "\n")) })
	}
	for _, n := range w.nodes {
		_ = n.current.Close() // Unless the seed has failed, it is closed.
	}
	w.work.Wait()
}

// spawn runs f as work that must end.
func (w *world) spawn(name string, f func()) {
	w.note(func() { w.running[&name] = true })
	w.work.Go(func() {
		f()
		w.note(func() { delete(w.running, &name) })
	})
}

// note calls f under the world's lock.
func (w *world) note(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) count(outcome string) { w.note(func() { w.counts[outcome]++ }) }

func (w *world) logf(format string, args ...any) {
	line := fmt.Sprintf("%15.6f  ", w.elapsed().Seconds()) + fmt.Sprintf(format, args...)
	w.note(func() { w.trace = append(w.trace, line) })
}

func (w *world) failf(format string, args ...any) {
	w.logf("FAILED: "+format, args...)
	w.Errorf("%s: %s", w.Name(), fmt.Sprintf(format, args...))
}

// The methods below are for a model's check, when nothing else runs.

// hadOutage reports whether an outage between a and b falls in s. If fatal, only a long one counts.
func (w *world) hadOutage(a, b *node, s span, fatal bool) bool {
	return slices.ContainsFunc(w.outages, func(o outage) bool {
		pause := o.nodes[0] == o.nodes[1]
		hitsA, hitsB := slices.Contains(o.nodes[:], a), slices.Contains(o.nodes[:], b)
		if o.fatal { // One side may keep a session that the other has lost, until it next uses that.
			o.to += 6 * w.timeout
		}
		return (hitsA && hitsB || pause && (hitsA || hitsB)) && o.overlaps(s) && (o.fatal || !fatal)
	})
}

// mayLackRoute reports whether a had a reason to find no way round a dead route to b by some time. An opening
// that meets silence tries other routes less and less often, so an outage can use up its search. And
// only the side that opened a session searches, which a process that has gone does not.
func (w *world) mayLackRoute(a, b *node, at time.Duration) bool {
	hasLeftSession := slices.ContainsFunc(b.past, func(p *process) bool { return p.abrupt && p.leftAt < at })
	return w.hadDeadRoute[[2]*node{a, b}] && (hasLeftSession || w.hadOutage(a, b, span{at - w.timeout, at}, false))
}

// mayBeRefused reports whether a dial or a call of s had a reason to find no process at b. Those share an
// opening, whose refusal may be on its way, or wait for the end of a pause.
func (w *world) mayBeRefused(a, b *node, s span) bool {
	s.from -= 50 * w.delay
	return b.wasAway(s) || w.hadOutage(a, a, s, false) && b.wasAway(span{0, s.to})
}

// wasAway reports whether n had no process that takes new work at some time in s.
func (n *node) wasAway(s span) bool {
	return !slices.ContainsFunc(n.past, func(p *process) bool {
		return (p == n.past[0] || p.life.from < s.from) && s.to < p.leftAt
	})
}

// dice make the random choices of one goroutine.
type dice struct{ *rand.Rand }

func (d dice) fork() dice            { return dice{rand.New(rand.NewPCG(d.Uint64(), d.Uint64()))} }
func (d dice) chance(p float64) bool { return d.Float64() < p }

// between favours no order of magnitude.
func (d dice) between(lo, hi time.Duration) time.Duration {
	return time.Duration(float64(lo) * math.Pow(float64(hi)/float64(lo), d.Float64()))
}

// size returns a number of bytes from zero to most, which is mostly small.
func (d dice) size(most int) int { return int(math.Pow(float64(most+1), d.Float64())) - d.IntN(2) }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// noise is what all payloads are cut from.
var noise = func() []byte {
	b := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()
