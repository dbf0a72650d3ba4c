// Package model checks the guarantees of docs/guarantees.md on random scenarios.
//
// A seed chooses a few endpoints, their settings, a subset of the faults and
// of the operations, and then a sequence of those. They run on the simulator
// through rxd's public API, and each completion is compared with what the
// guarantees allow. At the end the faults heal, and all that is owed must arrive.
//
// Leaving features out matters: a fault that may fail an operation excuses that
// failure, so the seeds without it are the ones that check the most.
//
// The command in internal/cmd/simulate runs many seeds, traces one, and plants bugs.
package model

import (
	"crypto/tls"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/netip"
	"runtime/debug"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
)

// Counts says how often each fault, operation and outcome came up.
type Counts = map[string]uint64

// Run plays the scenario of one seed, and returns the first broken guarantee or
// panic. If trace is not nil it gets a line for each step, entry and packet.
func Run(seed uint64, trace io.Writer) (counts Counts, err error) {
	w := &world{net: sim.New(seed), trace: trace, counts: Counts{}, byLen: make(map[int][]*op)}
	w.byData, w.credit = make(map[uint64]*op), make(map[netip.AddrPort]int)
	w.rand, w.noExpress = w.net.Rand, seed%5 == 0
	defer func() {
		switch r := recover().(type) {
		case nil:
		case violation:
			err = fmt.Errorf("seed %d at %v: %s", seed, w.net.Elapsed(), r)
		default:
			err = fmt.Errorf("seed %d at %v: panic: %v\n%s", seed, w.net.Elapsed(), r, debug.Stack())
		}
		w.counts["packets"] = uint64(w.net.Stats.Sent)
		counts = w.counts
	}()
	w.build()
	w.play()
	w.finish()
	return
}

// A violation ends a run, by panic.
type violation string

// A world is one run.
type world struct {
	net    *sim.Network
	rand   *rand.Rand
	trace  io.Writer
	counts Counts

	timeout   time.Duration // the least PeerTimeout; the greatest is twice that
	delay     time.Duration // one way
	secret    []byte
	tls       *tls.Config
	rails     bool
	noExpress bool    // every operation takes the general path, which small ones otherwise seldom do
	twins     bool    // messages may be alike, so every receive must show their bytes
	unordered float64 // the share of operations that may have that flag
	largest   int     // bytes in an operation
	bytesLeft int     // for large operations, which keeps a run short

	nodes   []*node
	ops     []*op
	byLen   map[int][]*op // the messages without Data
	byData  map[uint64]*op
	silent  []*op // pending, and known to end only by their counters
	regions []*region
	order   int // stamps posts and completions
	faults  int // that have yet to heal
	events  int
	tap
}

// An action is something that a scenario can do on a node that is running.
type action struct {
	name   string
	weight int
	share  float64 // of the seeds that have it
	do     func(*world, *node)
}

var actions = []action{
	{"send", 60, 1, (*world).send},
	{"receive", 60, 0.9, (*world).receive},
	{"flood", 4, 0.3, (*world).flood},
	{"stream", 5, 0.5, (*world).stream},
	{"inject", 10, 0.4, (*world).inject},
	{"peek", 16, 0.4, (*world).peek},
	{"claim", 10, 0.6, (*world).claim},
	{"cancel", 14, 0.4, (*world).cancel},
	{"write", 24, 0.5, (*world).write},
	{"read", 24, 0.5, (*world).read},
	{"atomic", 16, 0.5, (*world).atomic},
	{"shared add", 20, 0.4, (*world).sharedAdd},
	{"bad access", 6, 0.3, (*world).badAccess},
	{"close region", 2, 0.2, (*world).replaceRegion},
	{"trigger", 10, 0.3, (*world).trigger},

	{"unread queue", 3, 0.4, (*world).neglectQueue},
	{"remove address", 3, 0.3, (*world).removeAddress},
	{"path change", 4, 0.4, (*world).changePath},
	{"mtu change", 4, 0.3, (*world).changeMTU},
	{"trains fail", 2, 0.15, (*world).failTrains},
	{"rail dies", 3, 0.7, (*world).killRail},
	{"route dies", 3, 0.4, (*world).killRoute},
	{"old packets", 6, 0.5, (*world).replay},
	{"spoofed packets", 4, 0.3, (*world).spoof},
	{"partition", 3, 0.3, (*world).partition},
	{"pause", 3, 0.25, (*world).pause},
	{"pings only", 2, 0.2, (*world).passOnlyPings},
	{"send errors", 2, 0.2, (*world).refuseSends},
	{"full link", 2, 0.2, (*world).stall},
	{"rebind", 4, 0.8, (*world).rebind},
	{"crash", 2, 0.25, (*world).crash},
	{"die in mid-message", 4, 0.25, (*world).dieInMidMessage},
	{"close", 2, 0.15, (*world).close},
	{"shutdown", 2, 0.25, (*world).shutdown},
	{"idle", 2, 0.3, (*world).idle},
}

// play takes the random steps.
func (w *world) play() {
	var menu []*action
	for i, a := range actions {
		if w.chance(a.share) {
			menu = append(menu, slices.Repeat([]*action{&actions[i]}, a.weight)...)
		}
	}
	pace := w.between(w.delay/4, 20*w.delay)
	for range 20 + w.rand.IntN(280) {
		a, n := pick(w, menu...), pick(w, w.nodes...)
		if n.running() {
			w.counts[a.name]++
			w.logf("%v: %s", n, a.name)
			a.do(w, n)
			w.observe()
			w.checkBudget(n)
			w.checkIsolation(n)
		}
		switch {
		case w.faults > 0 && w.chance(0.05):
			w.run(w.between(w.timeout/50, w.timeout))
		case w.chance(0.5):
			w.run(w.between(pace/16, pace))
		}
	}
}

// maxEvents is far more than any scenario needs unless an endpoint spins.
const maxEvents = 3_000_000

// await lets the network run until cond holds, and reports whether it did in time.
func (w *world) await(limit time.Duration, cond func() bool) bool {
	return w.net.RunUntil(func() bool {
		w.events++
		if w.events > maxEvents {
			w.failf("guarantee 6: still busy after %d events", maxEvents)
		}
		w.observe()
		return cond()
	}, limit)
}

func (w *world) run(d time.Duration) { w.await(d, func() bool { return false }) }

func (w *world) now() clock.Instant { return w.net.Now() }

func (w *world) stamp() int {
	w.order++
	return w.order
}

func (w *world) failf(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

func (w *world) logf(format string, args ...any) {
	if w.trace != nil {
		fmt.Fprintf(w.trace, "%14.6f ms  %s\n", w.net.Elapsed().Seconds()*1000, fmt.Sprintf(format, args...))
	}
}

func (w *world) chance(p float64) bool { return w.rand.Float64() < p }

func pick[T any](w *world, from ...T) T { return from[w.rand.IntN(len(from))] }

// between gives each order of magnitude from lo to hi the same chance.
func (w *world) between(lo, hi time.Duration) time.Duration {
	return time.Duration(float64(lo) * math.Pow(float64(hi)/float64(lo), w.rand.Float64()))
}
