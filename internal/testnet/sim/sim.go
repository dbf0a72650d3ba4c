// Package sim is a simulated network on a virtual clock. A run depends only on
// its seed, takes no longer than its computing does, and uses one goroutine.
//
// A [Host] is a udpx.Driver. An endpoint opened on it takes its time and
// randomness from the simulation, which also does its polling:
//
//	n := sim.New(seed)
//	n.Faults = sim.Faults{Loss: 0.3, Duplicate: 0.05, Reorder: 0.1}
//	a, b := n.NewHost(), n.NewHost()
//	client, _ := rxd.Open(rxd.Config{Driver: a})
//	server, _ := rxd.Open(rxd.Config{Driver: b})
//	// ... post operations ...
//	n.After(time.Millisecond, func() { n.Path(a.Addr(), b.Addr()).Loss = 1 })
//	ok := n.RunUntil(func() bool { return server.RxCQ().Read(entries) > 0 }, time.Minute)
//
// [Network.NewFabric] puts hosts behind switches, with several routes between them.
//
// Time passes only in Run, RunUntil and Step, so use the calls that never block:
// Post and Read, not Do and Wait; [Network.Go] runs Shutdown. Every exported field
// may be changed at any time, from After and the hook too. Nothing is safe for
// concurrent use, but separate networks may run in parallel.
package sim

import (
	"context"
	"iter"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
)

// Start is the time at which every simulation begins.
const Start = clock.Instant(time.Hour)

// tick is how soon an endpoint that declines to sleep is polled again. Time has
// to pass meanwhile, or what it waits for would never come.
const tick = time.Microsecond

// A Network is a set of hosts, the paths between them and a clock.
type Network struct {
	// Faults apply to each direction that Path has not singled out.
	Faults Faults
	// Hook, if set, sees each datagram as it leaves its host, before any
	// fault. It may alter it, and drops it by returning false. Data is lent
	// for the call.
	Hook func(*Datagram) (keep bool)
	// Rand is for the test's own choices. Drawing from it does not change
	// the network's.
	Rand *rand.Rand
	// Stats counts what has happened to datagrams.
	Stats Stats

	now       clock.Instant
	events    container.Heap[clock.Instant, *event]
	lastTrain uint64     // the id of the latest
	dice      *rand.Rand // for faults
	seeds     *rand.Rand // for endpoints

	hosts      container.Map[netip.Addr, *Host]
	paths      map[direction]*path
	partitions map[[2]*Host]bool
	lastAddr   netip.Addr
	seen       Datagram // Hook's argument, here so that it is not allocated
}

// Stats counts datagrams.
type Stats struct {
	Sent       int // with those injected
	Marked     int // with CE
	Congested  int // dropped at a full queue or a policer
	Overflowed int // dropped at a full receive buffer
}

// New returns an empty network without faults.
func New(seed uint64) *Network {
	stream := func(i uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, i*0x9e3779b97f4a7c15)) }
	return &Network{
		Rand: stream(1), dice: stream(2), seeds: stream(3),
		now:        Start,
		paths:      make(map[direction]*path),
		partitions: make(map[[2]*Host]bool),
		lastAddr:   netip.AddrFrom4([4]byte{10, 0, 0, 0}),
	}
}

// Now returns the virtual time.
func (n *Network) Now() clock.Instant { return n.now }

// Elapsed returns the virtual time since Start.
func (n *Network) Elapsed() time.Duration { return n.now.Sub(Start) }

// After calls f once d has passed. Calls for the same time keep their order.
func (n *Network) After(d time.Duration, f func()) { n.schedule(&event{action: call(f)}, n.now.Add(d)) }

// Run lets d pass.
func (n *Network) Run(d time.Duration) { n.RunUntil(func() bool { return false }, d) }

// RunUntil runs until cond holds or limit has passed, and reports whether it
// held. It asks at the start and then after every event but a datagram's arrival
// for an endpoint, whose poll comes next. cond may call the endpoints.
func (n *Network) RunUntil(cond func() bool, limit time.Duration) bool {
	end := n.now.Add(min(limit, clock.Never.Sub(n.now)))
	for visible := true; !visible || !cond(); visible = n.fire() {
		if n.Idle() || n.Next() > end {
			n.now = max(n.now, end)
			return cond()
		}
	}
	return true
}

// Step advances to the next event and runs it. It reports false if there is none.
func (n *Network) Step() bool {
	if n.Idle() {
		return false
	}
	n.fire()
	return true
}

// Idle reports whether nothing is in flight and no deadline or call is pending.
func (n *Network) Idle() bool { return n.events.Len() == 0 }

// Next returns the time of the next event, or clock.Never.
func (n *Network) Next() clock.Instant {
	if n.Idle() {
		return clock.Never
	}
	at, _ := n.events.Min()
	return at
}

func (n *Network) fire() (visible bool) {
	at, e := n.events.Pop()
	n.now = at
	return e.action.fire(n)
}

// An event is a place in the network's agenda. Datagrams and links embed theirs,
// so the steady state allocates none and a moved deadline leaves nothing behind.
type event struct {
	place  container.HeapPlace
	action interface {
		// fire reports whether an application could notice what it did.
		fire(*Network) (visible bool)
	}
}

type call func()

func (f call) fire(*Network) bool { f(); return true }

func (n *Network) schedule(e *event, t clock.Instant) { n.events.Set(&e.place, max(t, n.now), e) }

// Go runs f, which may block in an endpoint's Shutdown or WaitRoom, by turns
// with the network. Its context ends after timeout, in virtual time.
//
// Whenever f is about to sleep, the network runs for a while instead. Then it
// calls nudge, which must wake that sleep: the endpoint's Post, with no
// operations, does. f must have ended before the network is dropped.
func (n *Network) Go(timeout time.Duration, nudge func(), f func(context.Context)) {
	start := n.now
	ctx := &turnContext{Context: context.Background(), net: n, end: start.Add(timeout), nudge: nudge}
	resume, _ := iter.Pull(func(yield func(struct{}) bool) {
		ctx.yield = yield
		f(ctx)
	})
	var turn func()
	turn = func() {
		if _, blocked := resume(); blocked {
			n.After(max(DefaultDelay, n.now.Sub(start)/8), turn)
		}
	}
	turn()
}

// A turnContext hands over to the network when asked for its channel, which a
// call does just before it sleeps, and with no lock held.
type turnContext struct {
	context.Context
	net   *Network
	end   clock.Instant
	nudge func()
	yield func(struct{}) bool
}

func (c *turnContext) Done() <-chan struct{} {
	c.yield(struct{}{})
	c.nudge()
	return nil
}

func (c *turnContext) Err() error {
	if c.net.now >= c.end {
		return context.DeadlineExceeded
	}
	return nil
}
