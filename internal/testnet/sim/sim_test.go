package sim_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/udpx"
)

const µs = time.Microsecond

// A node is the least endpoint: it notes what arrives and when it is polled.
type node struct {
	udpx.Link
	addr     netip.AddrPort
	wake     func()
	deadline clock.Instant
	polls    []time.Duration
	got      []arrival
	failed   []error
}

type arrival struct {
	number int
	at     time.Duration
	route  udpx.Route
	ecn    udpx.ECN
}

func open(t *testing.T, h *sim.Host, cfg udpx.LinkConfig) *node {
	t.Helper()
	link, err := h.Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	n := &node{Link: link, addr: link.Info().LocalAddr, deadline: clock.Never}
	n.wake = h.Attach(func() clock.Instant {
		now := h.Now().Sub(sim.Start)
		n.polls = append(n.polls, now)
		var pkts [1]udpx.Packet
		for {
			if count, _ := link.Recv(pkts[:]); count == 0 {
				break
			}
			p := pkts[0]
			if p.Segment == 0 {
				p.Segment = len(p.Data)
			}
			for d := range slices.Chunk(p.Data, p.Segment) {
				n.got = append(n.got, arrival{int(binary.LittleEndian.Uint32(d)), now, p.Route, p.ECN})
			}
		}
		n.flush()
		if n.deadline <= h.Now() {
			n.deadline = clock.Never
		}
		return n.deadline
	})
	return n
}

func (n *node) flush() { n.Flush(func(f udpx.Failure) { n.failed = append(n.failed, f.Err) }) }

// train sends numbered datagrams in one piece.
func (n *node) train(r udpx.Route, size int, numbers ...int) {
	room := n.Reserve(&r, size)
	for i, number := range numbers {
		binary.LittleEndian.PutUint32(room[i*size:], uint32(number))
	}
	n.Commit(udpx.Train{Len: len(numbers) * size, ECN: udpx.ECT0})
	n.flush()
}

// send sends datagrams first to last singly. Each is 1000 bytes with its headers.
func (n *node) send(to netip.AddrPort, first, last int) {
	for i := first; i <= last; i++ {
		n.train(udpx.Route{Peer: to}, 972, i)
	}
}

func (n *node) numbers() (numbers []int) {
	for _, a := range n.got {
		numbers = append(numbers, a.number)
	}
	return numbers
}

// A world is two hosts with a node each.
type world struct {
	*sim.Network
	hostA, hostB *sim.Host
	a, b         *node
}

func newWorld(t *testing.T, seed uint64, f sim.Faults) world {
	w := world{Network: sim.New(seed)}
	w.Faults, w.hostA, w.hostB = f, w.NewHost(), w.NewHost()
	w.a, w.b = open(t, w.hostA, udpx.LinkConfig{DontFragment: true}), open(t, w.hostB, udpx.LinkConfig{})
	w.Run(0)
	return w
}

// want lets a second pass and checks what n has received since the last check.
func (w world) want(t *testing.T, n *node, numbers ...int) {
	t.Helper()
	w.Run(time.Second)
	if !slices.Equal(n.numbers(), numbers) {
		t.Errorf("received %v, want %v", n.numbers(), numbers)
	}
	n.got = nil
}

func TestSeedDecidesTheRun(t *testing.T) {
	run := func(seed uint64) []arrival {
		w := newWorld(t, seed, sim.Faults{Loss: 0.3, Duplicate: 0.1, Reorder: 0.2, Jitter: 5 * µs})
		w.a.send(w.b.addr, 1, 2000)
		w.Run(time.Second)
		distinct := len(slices.Compact(slices.Sorted(slices.Values(w.b.numbers()))))
		punctual := slices.IndexFunc(w.b.got, func(a arrival) bool { return a.at > sim.DefaultDelay+5*µs })
		for name, ratio := range map[string]float64{
			"lost":       float64(2000-distinct) / 600,
			"duplicated": float64(len(w.b.got)-distinct) / 140,
			"reordered":  float64(len(w.b.got)-punctual) / 308,
		} {
			if ratio < 0.75 || ratio > 1.25 {
				t.Errorf("%s %.2f times the expected number", name, ratio)
			}
		}
		if slices.IsSorted(w.b.numbers()) {
			t.Error("the arrivals are in order")
		}
		return w.b.got
	}
	if first := run(1); !slices.Equal(first, run(1)) || slices.Equal(first, run(2)) {
		t.Error("runs must be equal exactly if their seeds are")
	}
}

func TestJitterKeepsOrder(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{Delay: time.Millisecond, Jitter: time.Millisecond})
	w.a.send(w.b.addr, 1, 6)
	w.Run(time.Millisecond)
	if len(w.b.got) > 0 {
		t.Error("a datagram beat the delay")
	}
	w.want(t, w.b, 1, 2, 3, 4, 5, 6)
}

func TestPolls(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	w.After(50*µs, func() { w.b.deadline = w.Now().Add(100 * µs); w.b.wake() })
	w.After(70*µs, func() { w.a.send(w.b.addr, 1, 3) })
	w.After(200*µs, func() { w.hostB.Pause(); w.a.send(w.b.addr, 4, 4) })
	w.After(900*µs, w.hostB.Resume)
	w.want(t, w.b, 1, 2, 3, 4)
	if want := []time.Duration{0, 50 * µs, 80 * µs, 150 * µs, 900 * µs}; !slices.Equal(w.b.polls, want) || !w.Idle() {
		t.Errorf("polled at %v, want %v and then nothing", w.b.polls, want)
	}

	start := w.Now()
	if w.RunUntil(func() bool { w.b.wake(); return false }, time.Millisecond) || w.Now().Sub(start) != time.Millisecond {
		t.Error("a condition that never holds must use up the limit")
	}
	w.a.send(w.b.addr, 5, 5)
	if !w.RunUntil(func() bool { return len(w.b.got) > 0 }, time.Hour) || w.Now().Sub(start) != 1010*µs {
		t.Errorf("RunUntil ended after %v, want at the arrival", w.Now().Sub(start))
	}
}

func TestBottlenecks(t *testing.T) {
	limit := sim.Limit{Rate: 8e6, Queue: 3000, MarkAbove: 1500} // a packet a millisecond
	w := newWorld(t, 1, sim.Faults{Limit: limit})
	w.a.send(w.b.addr, 1, 5)
	w.b.send(w.a.addr, 6, 6)
	w.Run(time.Second)
	for i, a := range w.b.got {
		if a.at != time.Duration(i+1)*time.Millisecond+sim.DefaultDelay || (a.ecn == udpx.CE) != (i == 2) {
			t.Errorf("arrival %d: %+v", i, a)
		}
	}
	w.want(t, w.b, 1, 2, 3)
	w.want(t, w.a, 6)

	limit.Police = true
	w = newWorld(t, 1, sim.Faults{Shared: &sim.Bottleneck{Limit: limit}})
	open(t, w.NewHost(), udpx.LinkConfig{}).send(w.b.addr, 1, 2)
	w.a.send(w.b.addr, 3, 4)
	if w.Run(sim.DefaultDelay); len(w.b.got) != 3 {
		t.Error("a policer must not delay")
	}
	w.want(t, w.b, 1, 2, 3)
}

func TestPathFaults(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	toB := udpx.Route{Peer: w.b.addr}
	*w.Path(w.hostA.Addr(), w.hostB.Addr()) = sim.Faults{MTU: 1000, DropTrains: true}
	w.a.train(toB, 973, 1)
	w.a.train(toB, 972, 2)
	w.a.train(toB, 100, 3, 4)
	w.want(t, w.b, 2)
	w.b.train(udpx.Route{Peer: w.a.addr}, 1400, 5, 6)
	w.want(t, w.a, 5, 6)

	w.Partition(w.hostB, w.hostA)
	w.a.send(w.b.addr, 7, 7)
	w.Inject(sim.Datagram{From: w.a.addr, To: w.b.addr, Data: []byte{8, 0, 0, 0}})
	w.Heal(w.hostA, w.hostB)
	w.Hook = func(d *sim.Datagram) bool {
		d.Data = bytes.Clone(d.Data)
		d.Data[0] *= 2
		return d.Data[0] != 18
	}
	w.a.send(w.b.addr, 9, 10)
	w.want(t, w.b, 8, 20)
}

func TestHostFaults(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	w.a.train(udpx.Route{Peer: w.b.addr}, 1473, 1)
	w.hostA.SendError = func(udpx.Route, int) error { return syscall.EPERM }
	w.a.send(w.b.addr, 2, 2)
	w.hostA.SendError = nil
	if f := w.a.failed; len(f) != 2 || !errors.Is(f[0], syscall.EMSGSIZE) || !errors.Is(f[1], syscall.EPERM) {
		t.Errorf("failures: %v, want EMSGSIZE and EPERM", f)
	}

	w.hostB.RecvBuffer = 2000
	w.hostA.Stall(1500 * time.Millisecond)
	w.a.send(w.b.addr, 3, 6)
	w.want(t, w.b)
	w.want(t, w.b, 3, 4)
	if dropped := w.b.Stats().RxDropped; dropped != 2 {
		t.Errorf("RxDropped is %d, want 2", dropped)
	}
}

func TestRebind(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	old := w.a.addr
	for range 2 {
		public := netip.AddrPortFrom(old.Addr(), w.hostA.Rebind(w.a.addr.Port()))
		w.a.send(w.b.addr, 1, 1)
		w.b.send(old, 2, 2)
		w.b.send(public, 3, 3)
		w.want(t, w.a, 3)
		if from := w.b.got[len(w.b.got)-1].route.Peer; from != public {
			t.Errorf("the datagram came from %v, want %v", from, public)
		}
		old = public
	}
}

func TestReopen(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	if _, err := w.hostB.Open(udpx.LinkConfig{Addr: w.b.addr}); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second bind: %v", err)
	}
	w.a.send(w.b.addr, 1, 1)
	w.b.Close()
	w.want(t, open(t, w.hostB, udpx.LinkConfig{Addr: w.b.addr}), 1)
}

func TestRailsAndContexts(t *testing.T) {
	w := newWorld(t, 1, sim.Faults{})
	second := netip.MustParseAddr("10.1.0.1")
	h := w.NewHost(netip.MustParseAddr("10.2.0.1"), second)
	h.Rails = true
	cfg := udpx.LinkConfig{Addr: netip.AddrPortFrom(netip.Addr{}, 7), Contexts: 2}
	zero := open(t, h, cfg)
	cfg.Context = 1
	one := open(t, h, cfg)

	to := zero.Info().Rails[1]
	w.a.send(to, 0, 2)
	w.a.train(udpx.Route{Peer: to}, 8, 1, 0)
	zero.train(udpx.Route{Peer: w.b.addr, Rail: 1}, 8, 9)
	w.Run(time.Second)
	if got, want := one.got[0].route, (udpx.Route{Peer: w.a.addr, Local: second, Rail: 1}); got != want {
		t.Errorf("arrived by %+v, want %+v", got, want)
	}
	if from := w.b.got[0].route.Peer; from != to {
		t.Errorf("rail 1 sent from %v, want %v", from, to)
	}
	w.want(t, zero, 0, 2)
	w.want(t, one, 1, 1, 0)
}

func TestIdleHostsAreSmall(t *testing.T) {
	heap := func() int {
		runtime.GC()
		runtime.GC() // the second empties the pools
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	const hosts = 20_000
	before := heap()
	w := newWorld(t, 1, sim.Faults{})
	for i := range hosts {
		open(t, w.NewHost(), udpx.LinkConfig{}).send(w.b.addr, i, i)
		w.Run(µs)
	}
	w.Run(time.Second)
	if each := (heap() - before) / hosts; each > 1500 || len(w.b.got) != hosts {
		t.Errorf("%d bytes a host, with its node; %d arrivals", each, len(w.b.got))
	}
}
