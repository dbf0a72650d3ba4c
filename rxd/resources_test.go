package rxd_test

import (
	"math"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"
	"weak"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func builtWithRace() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// skipUnlessPoolsKeep is for tests that count allocations.
func skipUnlessPoolsKeep(t *testing.T) {
	t.Helper()
	if builtWithRace() {
		t.Skip("the race detector makes sync.Pool drop what it is given")
	}
}

func TestOpenAndCloseLeakNothing(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	testnet.CheckDescriptors(t)
	vector, queue := av.New(), cq.New(0)
	for _, cfg := range []rxd.Config{
		{},
		{Driver: udpx.Sockets{Portable: true}},
		{Secret: []byte(strings.Repeat("s", rxd.SecretLen)), OnPeer: func(rxd.PeerEvent) {}},
		{AV: vector, RxCQ: queue, TxCQ: queue},
	} {
		cfg.Addr = anyLoopbackPort
		a, b := rxdtest.Open(t, cfg), rxdtest.Open(t, cfg)
		ctx, to := rxdtest.Context(t), rxdtest.Handle(t, a, b)
		rxdtest.Must(t, a.Send(ctx, to, nil))
		rxdtest.Must(t, a.AV().Remove(to))

		cfg.Addr = a.LocalAddr().String()
		if _, err := rxd.Open(cfg); err == nil {
			t.Fatal("two endpoints have one address")
		}
		rxdtest.Must(t, a.Shutdown(ctx))
		rxdtest.Must(t, b.Close())
	}
	if n := vector.Len(); n != 0 {
		t.Errorf("the vector still has %d handles", n)
	}
}

func TestCompletedOperationsHoldNoBuffer(t *testing.T) {
	p := rxdtest.Loopback(t, rxd.Config{})
	var given []weak.Pointer[byte]
	buffer := func(n int) []byte {
		b := make([]byte, n)
		given = append(given, weak.Make(&b[0]))
		return b
	}
	for _, n := range []int{100, 20_000, 300_000} {
		r := p.B.Expose(buffer(n), rxd.RemoteRead|rxd.RemoteWrite)
		p.B.Start(rxd.Op{Kind: rxd.OpRecv, Bufs: [][]byte{buffer(n)}, Context: buffer(n)})
		p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: buffer(n), Context: buffer(n)})
		p.A.Run(rxd.Op{Kind: rxd.OpWrite, Key: r.Key(), Bufs: [][]byte{buffer(n)}})
		p.A.Run(rxd.Op{Kind: rxd.OpRead, Key: r.Key(), Buf: buffer(n)})
		p.B.Want(0, nil)
		rxdtest.Must(t, r.Close())
	}
	runtime.GC()
	for i, b := range given {
		if b.Value() != nil {
			t.Errorf("buffer %d is still referred to", i)
		}
	}
}

// wantNoAllocations runs f until it is warm, and then wants under one
// allocation in ten runs: a resend or a timer may still grow something. Slow runs
// may have more, though never one each, since a late tick of a watchdog takes a timer.
func wantNoAllocations(t *testing.T, name string, f func()) {
	t.Helper()
	ten := func() {
		for range 10 {
			f()
		}
	}
	testing.AllocsPerRun(10, ten)
	start := time.Now()
	n := testing.AllocsPerRun(20, ten)
	if lateTicks := time.Since(start) / 20 / (4 * time.Millisecond); int(n) > min(int(lateTicks), 9) {
		t.Errorf("%s: %v allocations in ten runs", name, n)
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	skipUnlessPoolsKeep(t)
	for _, mode := range rxdtest.Modes {
		t.Run(mode.Name, func(t *testing.T) {
			p := rxdtest.Loopback(t, mode.Config)
			a, b, ctx, to := p.A.Endpoint, p.B.Endpoint, p.A.Ctx, p.A.Peer
			out, in := make([]byte, 200_000), make([]byte, 200_000)
			key := p.B.Expose(make([]byte, len(out)), rxd.RemoteRead|rxd.RemoteWrite).Key()
			must := func(_ any, err error) {
				if err != nil {
					t.Fatal(err)
				}
			}
			entries := make([]cq.Entry, 1)
			collect := func(q *cq.Queue) {
				for a.TxCQ().Read(nil); q.Read(entries) == 0; a.TxCQ().Read(nil) {
					b.RxCQ().Read(nil)
					must(nil, ctx.Err())
				}
				must(nil, entries[0].Err)
			}
			for name, n := range map[string]int{"small": 64, "eager": 20_000, "large": len(out)} {
				send := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: to, Buf: out[:n]}
				recv := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Buf: in}
				wantNoAllocations(t, name+" expected message", func() {
					send.Tag++
					recv.Tag++
					must(b.Post(recv))
					must(a.Post(send))
					collect(b.RxCQ())
					collect(a.TxCQ())
				})
				for _, kind := range []rxd.Kind{rxd.OpWrite, rxd.OpRead} {
					wantNoAllocations(t, name+" "+kind.String(), func() {
						must(a.Post(rxd.Op{Kind: kind, Peer: to, Key: key, Buf: in[:n]}))
						collect(a.TxCQ())
					})
				}
			}
			wantNoAllocations(t, "Send and Recv", func() {
				must(nil, a.Send(ctx, to, out[:64]))
				_, _, err := b.Recv(ctx, in)
				must(nil, err)
			})
			wantNoAllocations(t, "Inject", func() {
				var onStack [64]byte
				must(nil, a.Inject(to, onStack[:]))
				a.TxCQ().Read(nil) // for the acks
				_, _, err := b.Recv(ctx, in)
				must(nil, err)
			})
			wantNoAllocations(t, "FetchAdd and CompareSwap", func() {
				old, err := a.FetchAdd(ctx, to, key, 0, 1)
				must(nil, err)
				_, err = a.CompareSwap(ctx, to, key, 0, old+1, old+2)
				must(nil, err)
			})
		})
	}
}

// The message is gathered from overlapping windows of one small buffer. Most of
// it is scattered onto one scratch buffer, and the pieces where an offset of 31
// or 32 bits would wrap are kept.
func TestMessageOver4GiB(t *testing.T) {
	if testing.Short() || builtWithRace() || math.MaxInt == math.MaxInt32 {
		t.Skip("it moves 4 GiB")
	}
	const piece, pieces = 1 << 20, 4<<10 + 2
	source, scratch := rxdtest.Pattern(1, piece+pieces), make([]byte, piece)
	var out, in [][]byte
	for i := range pieces {
		out, in = append(out, source[i:][:piece]), append(in, scratch)
	}
	kept := []int{0, 1, 2<<10 - 1, 2 << 10, 4<<10 - 1, 4 << 10, pieces - 1}
	for _, i := range kept {
		in[i] = make([]byte, piece)
	}
	p := rxdtest.Loopback(t, rxd.Config{})
	p.A.Ctx, p.B.Ctx = t.Context(), t.Context() // on a loaded machine this outlasts Patience
	p.A.Start(rxd.Op{Kind: rxd.OpSend, Bufs: out})
	if e := p.B.Run(rxd.Op{Kind: rxd.OpRecv, Bufs: in}); int64(e.Len) != piece*pieces {
		t.Fatalf("Len is %d", e.Len)
	}
	p.A.Want(0, nil)
	for _, i := range kept {
		rxdtest.Same(t, in[i], out[i])
	}
}
