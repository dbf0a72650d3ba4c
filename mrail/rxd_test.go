package mrail_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// The rails differ in delay and both lose packets, so that much arrives out of order.
// The quicker one is narrow, or its window would hold nearly every message whole.
func TestSuite(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Rails: 2, Middle: true, PerPacket: true, StaticNeighbours: true})
	p.Shape(testnet.Shape{Rate: 100e6, Queue: 32 << 10})
	p.Rail(1).Shape(testnet.Shape{Rate: 500e6, Delay: 200 * time.Microsecond})
	p.Loss(0.01)
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Driver = railsOf(p.A)
		p.A.Do(func() { a = rxdtest.Open(t, cfg) })
		cfg.Driver = railsOf(p.B)
		p.B.Do(func() { b = rxdtest.Open(t, cfg) })
		t.Cleanup(func() {
			if s := b.Stats().Link.Extra; min(s["rail0_rx_bytes"], s["rail1_rx_bytes"]) < 100<<10 {
				t.Errorf("a rail was hardly used: %v", s)
			}
		})
		return a, b
	})
}

// railed is two endpoints with two rails between them. Each rail is slower than
// the processor, so a transfer has reason to use both.
type railed struct {
	*testnet.Pair
	ctx  context.Context
	a, b *rxd.Endpoint
	toB  av.Addr
}

func newRailed(t *testing.T) *railed {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	r := &railed{Pair: testnet.NewPair(t, testnet.Config{Rails: 2, Middle: true, StaticNeighbours: true}), ctx: ctx}
	r.Shape(testnet.Shape{Rate: 200e6})
	open := func(h *testnet.Host) (ep *rxd.Endpoint) {
		var err error
		if h.Do(func() { ep, err = rxd.Open(rxd.Config{Driver: railsOf(h)}) }); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { ep.Close() })
		return ep
	}
	r.a, r.b = open(r.A), open(r.B)
	r.toB, _ = r.a.AV().Insert(r.b.LocalAddr())
	return r
}

// carries waits until a rail has delivered another megabyte.
func (r *railed) carries(t *testing.T, rail int, when string) {
	t.Helper()
	delivered := func() uint64 { return r.b.Stats().Link.Extra[fmt.Sprintf("rail%d_rx_bytes", rail)] }
	before := delivered()
	linktest.Until(t, fmt.Sprintf("traffic on rail %d %s", rail, when), func() bool {
		time.Sleep(time.Millisecond)
		return delivered() > before+1<<20
	})
}

// stream sends numbered messages, and checks them, until stop is called.
func (r *railed) stream(t *testing.T) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	source := linktest.Pattern(1, 2<<20)
	message := func(i int) []byte { return source[i%1000:][:[]int{1 << 20, 100, 30000}[i%3]] }
	wg.Go(func() {
		var err error
		for i := 0; err == nil && !stopped.Load(); i++ {
			err = r.a.Send(r.ctx, r.toB, message(i))
		}
		if err = errors.Join(err, r.a.Send(r.ctx, r.toB, nil)); err != nil {
			t.Error(err)
		}
	})
	wg.Go(func() {
		buf := make([]byte, 1<<20)
		for i := 0; ; i++ {
			n, _, err := r.b.Recv(r.ctx, buf)
			if err != nil || n > 0 && !bytes.Equal(buf[:n], message(i)) {
				t.Errorf("message %d has %d bytes, or the wrong ones: %v", i, n, err)
			}
			if n == 0 {
				return
			}
		}
	})
	return func() {
		stopped.Store(true)
		wg.Wait()
	}
}

func TestRailCutAndRestoredMidTransfer(t *testing.T) {
	for name, cut := range map[string]func(r *railed, rail int) (restore func()){
		"silently": func(r *railed, rail int) func() { return r.Rail(rail).Partition().Remove },
		"at the interface": func(r *railed, rail int) func() {
			r.A.NICs[rail].SetUp(false)
			return func() { r.A.NICs[rail].SetUp(true) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRailed(t)
			defer r.stream(t)()
			r.carries(t, 1, "at first")
			for rail := range 2 { // the first is the one that the session opened on
				restore := cut(r, rail)
				r.carries(t, 1-rail, "while the other is cut")
				r.carries(t, 1-rail, "while the other stays cut")
				restore()
				r.carries(t, rail, "once it is back")
			}
		})
	}
}

func TestRemoteMemoryKeepsOrderAcrossRails(t *testing.T) {
	r := newRailed(t)
	const size = 2 << 20
	region, err := r.b.Register(make([]byte, size), rxd.RemoteRead|rxd.RemoteWrite)
	if err != nil {
		t.Fatal(err)
	}
	isStriped := func() bool {
		s := r.b.Stats().Link.Extra
		return s["rail0_rx_bytes"] >= size/2 && s["rail1_rx_bytes"] >= size/2
	}
	for round := 0; round < 3 || !isStriped(); round++ {
		if round == 100 {
			t.Fatalf("the writes were not striped: %v", r.b.Stats().Link.Extra)
		}
		out, in := linktest.Pattern(round, size), make([]byte, size)
		_, err := r.a.Post(
			rxd.Op{Kind: rxd.OpWrite, Peer: r.toB, Key: region.Key(), Buf: out},
			rxd.Op{Kind: rxd.OpAtomic, Peer: r.toB, Key: region.Key(), Offset: size - 8, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 1},
		)
		_, readErr := r.a.Do(r.ctx, rxd.Op{Kind: rxd.OpRead, Peer: r.toB, Key: region.Key(), Buf: in})
		if err = errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		last := binary.LittleEndian.Uint64
		if !bytes.Equal(in[:size-8], out[:size-8]) || last(in[size-8:]) != last(out[size-8:])+1 {
			t.Fatalf("round %d: the read does not show the write and then the atomic", round)
		}
	}
}
