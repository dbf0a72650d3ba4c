package libfabric_test

import (
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
)

var seeds = flag.Int("seeds", 2, "runs of TestMixedTraffic on each network")

// A flow is what one node does to the other, and what must come of it.
type flow struct {
	from, to *node
	back     *flow
	shadow   []byte   // the other's region, once all that was posted has been applied
	count    uint64   // fetch-adds so far, on the region's last word
	messages [][]byte // sent, and without a receive so far
	badKeys  bool
	checks   []func()
}

// expect posts op at n, and later checks its error and, unless nil, its bytes.
func (f *flow) expect(n *node, op rxd.Op, err error, data []byte) {
	id := n.post(op)
	f.checks = append(f.checks, func() {
		if e := n.want(id, err); data != nil {
			rxdtest.Same(n.w.t, e.Buf, data)
		}
	})
}

func (f *flow) step() {
	rng := f.from.w.Rand
	size := []int{rng.IntN(3), 1390 + rng.IntN(80), 2830 + rng.IntN(80), rng.IntN(20_000), rng.IntN(200_000)}[rng.IntN(5)]
	data, offset := rxdtest.Pattern(rng.Int(), size), rng.IntN(regionSize-8-size)
	access := rxd.Op{Kind: rxd.OpWrite, Key: key, Offset: uint64(offset), Buf: data}
	switch rng.IntN(12) {
	case 0, 1, 2:
		f.expect(f.from, rxd.Op{Kind: rxd.OpSend, Buf: data}, nil, nil)
		f.messages = append(f.messages, data)
	case 3, 4:
		f.receive()
	case 5, 6:
		f.expect(f.from, access, nil, nil)
		copy(f.shadow[offset:], data)
	case 7, 8:
		access.Kind = rxd.OpRead
		f.expect(f.from, access, nil, slices.Clone(f.shadow[offset:][:size]))
	case 9, 10:
		id := f.from.post(rxd.Op{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 1, Key: key, Offset: regionSize - 8})
		want := f.count
		f.count++
		f.checks = append(f.checks, func() {
			if got := f.from.want(id, nil).Data; got != want {
				f.from.w.t.Fatalf("fetch-add %d found %d", want, got)
			}
		})
	case 11:
		access.Kind, access.Key = []rxd.Kind{rxd.OpWrite, rxd.OpRead}[rng.IntN(2)], key+1
		switch {
		case !f.badKeys:
		case access.Kind == rxd.OpRead:
			f.expect(f.from, access, rxd.ErrAccess, nil)
		default:
			f.failWrite(access)
		}
	}
}

// failWrite posts a bad write, and behind it operations that must have no effect.
func (f *flow) failWrite(bad rxd.Op) {
	for _, flow := range []*flow{f, f.back} {
		for len(flow.messages) > 0 {
			flow.receive() // The write, or a reply before it, would wait behind them.
		}
	}
	f.expect(f.from, bad, rxd.ErrAccess, nil)
	for _, op := range []rxd.Op{{Kind: rxd.OpSend}, {Kind: rxd.OpWrite, Key: key}, {Kind: rxd.OpRead, Key: key}} {
		op.Buf = rxdtest.Pattern(1, 1+f.from.w.Rand.IntN(5000))
		f.expect(f.from, op, rxd.ErrNotSent, nil)
	}
	f.from.await(f.from.posted)
}

func (f *flow) receive() {
	if len(f.messages) > 0 {
		f.expect(f.to, rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, len(f.messages[0])+1)}, nil, f.messages[0])
		f.messages = f.messages[1:]
	}
}

// Both sides post every kind of operation at once, and each must take effect
// once and in order. Odd seeds use IPv6, and leave little room for messages.
func TestMixedTraffic(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		networks := map[string]sim.Faults{
			"clean":      {},
			"loss":       {Loss: 0.05},
			"duplicates": {Duplicate: 0.2},
			"reordering": {Reorder: 0.2},
			"all":        {Loss: 0.05, Duplicate: 0.1, Reorder: 0.2, Jitter: 50 * time.Microsecond},
		}
		if d == extended {
			networks["dire"] = sim.Faults{Loss: 0.3, Duplicate: 0.1, Reorder: 0.2}
			networks["far"] = sim.Faults{Loss: 0.01, Reorder: 0.01, Delay: 5 * time.Millisecond, Limit: sim.Limit{Rate: 100e6}}
		}
		for name, faults := range networks {
			for seed := range *seeds {
				t.Run(fmt.Sprint(name, "/", seed), func(t *testing.T) {
					w := newWorld(t, uint64(seed), d)
					w.Faults = faults
					mixedTraffic(w, d, seed%2 == 1)
				})
			}
		}
	})
}

func mixedTraffic(w *world, d dialect, odd bool) {
	var cfg rxd.Config
	var addrs []netip.Addr
	if odd {
		cfg.MaxUnexpected, addrs = 1, []netip.Addr{netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2")}
	}
	a, b := w.pair(cfg, addrs...)
	flows := []*flow{{from: a, to: b, shadow: make([]byte, regionSize)}, {from: b, to: a, shadow: make([]byte, regionSize)}}
	flows[0].back, flows[1].back = flows[1], flows[0]
	// A plain refusal takes long enough to raise doubt, which only one side may have.
	flows[0].badKeys, flows[1].badKeys = true, d == extended
	for range 150 {
		flows[w.Rand.IntN(2)].step()
		if w.Rand.IntN(8) == 0 {
			w.Run(time.Duration(w.Rand.IntN(2000)) * time.Microsecond)
		}
	}
	for _, f := range flows {
		for len(f.messages) > 0 {
			f.receive()
		}
	}
	for _, f := range flows {
		for _, check := range f.checks {
			check()
		}
		rxdtest.Same(w.t, f.to.mem[:regionSize-8], f.shadow[:regionSize-8])
	}

	// Then all falls silent, with nothing held and no message left over.
	w.Run(5 * time.Second)
	sent := w.Stats.Sent
	w.Run(time.Hour)
	if w.Stats.Sent != sent || !w.Idle() {
		w.t.Errorf("idle endpoints sent %d packets", w.Stats.Sent-sent)
	}
	for _, n := range []*node{a, b} {
		if s := n.Stats(); s.Unexpected != 0 || s.Peers != 0 || s.Drops["malformed"] != 0 {
			w.t.Errorf("at the end: %+v", s)
		}
	}
	clear(w.ids)
	exchange(a, b)
}

// An empty read ends with its ack, so operations follow it ahead of its reply.
func TestCrossedEmptyReads(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		a, b := newWorld(t, 1, d).pair(rxd.Config{})
		exchange(a, b)
		for _, n := range []*node{a, b} {
			n.post(rxd.Op{Kind: rxd.OpRead, Key: key})
			n.post(rxd.Op{Kind: rxd.OpWrite, Key: key, Buf: []byte{1}})
		}
		a.want(a.posted, nil)
		b.want(b.posted, nil)
	})
}

func TestServingReadsStarvesNothing(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		w := newWorld(t, 1, d)
		a, b := w.pair(rxd.Config{})
		exchange(a, b)
		for range 30 {
			a.post(rxd.Op{Kind: rxd.OpRead, Key: key, Buf: make([]byte, 100_000)})
		}
		w.Run(20 * time.Microsecond)
		if b.want(b.post(rxd.Op{Kind: rxd.OpSend}), nil); a.ended(a.posted - 10) {
			t.Error("the send waited for most of the replies")
		}
		a.want(a.posted, nil)
	})
}

// One loss is repaired from the acks alone, before any timer, and an extended
// sender repeats only that packet.
func TestOneLoss(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		w := newWorld(t, 1, d)
		a, b := w.pair(rxd.Config{})
		exchange(a, b)
		dropped := false
		w.tap = func(_ *sim.Datagram, p *fiwire.Packet) bool {
			drop := !dropped && p.Type == fiwire.TypeData && p.SegNo == 3
			dropped = dropped || drop
			return !drop
		}
		// Each packet draws an ack of its own, as it does from libfabric.
		w.Faults.Limit.Rate = 5e9
		start, data := w.Elapsed(), rxdtest.Pattern(1, 20*fiwire.SegmentSize)
		a.want(a.post(rxd.Op{Kind: rxd.OpWrite, Key: key, Buf: data}), nil)
		rxdtest.Same(t, b.mem[:len(data)], data)
		if took, resent := w.Elapsed()-start, a.Stats().Retransmits; took > 200*time.Microsecond || resent == 0 || d == extended && resent != 1 {
			t.Errorf("it took %v and %d resends", took, resent)
		}
	})
}

func TestFullReceiverHoldsItsSenderBack(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		const count, size, budget = 100, 50_000, 1 << 20
		w := newWorld(t, 1, d)
		a, b := w.pair(rxd.Config{MaxUnexpected: budget, PeerTimeout: time.Second})
		for i := range count {
			a.post(rxd.Op{Kind: rxd.OpSend, Buf: rxdtest.Pattern(i, size)})
		}
		w.Run(10 * time.Second)
		if a.ended(count) || b.Stats().Unexpected > budget+share {
			t.Fatalf("the receiver took too much: %+v", b.Stats())
		}
		for i := range count {
			rxdtest.Same(t, b.want(b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}), nil).Buf, rxdtest.Pattern(i, size))
			a.want(uint64(i+1), nil)
		}
	})
}

func TestCancelledSendGoesOnFromACopy(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		w := newWorld(t, 1, d)
		a, b := w.pair(rxd.Config{})
		exchange(a, b)
		data := rxdtest.Pattern(1, 1<<20)
		started := a.post(rxd.Op{Kind: rxd.OpSend, Buf: data})
		queued := a.post(rxd.Op{Kind: rxd.OpSend, Buf: []byte("never")})
		a.Cancel(queued)
		a.Cancel(started)
		clear(data)
		a.want(started, rxd.ErrCanceled)
		a.want(queued, rxd.ErrNotSent)
		rxdtest.Same(t, b.want(b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}), nil).Buf, rxdtest.Pattern(1, 1<<20))
		exchange(a, b)
	})
}

func TestOutage(t *testing.T) {
	w := newWorld(t, 1, extended)
	a, b := w.pair(rxd.Config{PeerTimeout: time.Second})
	exchange(a, b)

	w.Partition(a.host, b.host)
	id := a.post(rxd.Op{Kind: rxd.OpWrite, Key: key, Buf: []byte("short")})
	w.After(500*time.Millisecond, func() { w.Heal(a.host, b.host) })
	a.want(id, nil)

	w.Partition(a.host, b.host)
	start := w.Elapsed()
	err := a.await(a.post(rxd.Op{Kind: rxd.OpSend, Buf: []byte("lost")})).Err
	wantError(t, err, rxd.ErrUnreachable, b.LocalAddr().String())
	if took := w.Elapsed() - start; took < time.Second || took > 1100*time.Millisecond {
		t.Errorf("it failed after %v", took)
	}
	w.Heal(a.host, b.host)
	exchange(a, b)
}

// With the extension, a restart on the same port is always noticed.
func TestRestartReplaysNothing(t *testing.T) {
	w := newWorld(t, 1, extended)
	a, b := w.pair(rxd.Config{})
	exchange(a, b)
	w.Partition(a.host, b.host) // it hides the goodbye
	id := a.post(rxd.Op{Kind: rxd.OpSend, Buf: []byte("for the old one")})
	b.Close()
	w.Run(time.Millisecond)
	b = w.open(b.host, rxd.Config{Wire: rxd.Libfabric, Addr: b.LocalAddr().String()})
	b.meet(a.LocalAddr())
	w.Heal(a.host, b.host)
	a.want(id, rxd.ErrPeerRestarted)
	exchange(a, b)

	named := a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.peer})
	b.Close()
	wantError(t, a.await(named).Err, rxd.ErrUnreachable, "it closed its endpoint")
}
