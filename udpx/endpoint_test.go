package udpx_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func open(t testing.TB, cfg udpx.Config) *udpx.Endpoint {
	t.Helper()
	if cfg.Addr == "" {
		cfg.Addr = "127.0.0.1:0"
	}
	e, err := udpx.Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	return e
}

func insert(t testing.TB, e *udpx.Endpoint, addr netip.AddrPort) av.Addr {
	t.Helper()
	h, err := e.AV().Insert(addr)
	if err != nil {
		t.Fatal(err)
	}
	return h
}

func post(t testing.TB, call func(...udpx.Msg) (int, error), msgs ...udpx.Msg) {
	t.Helper()
	if n, err := call(msgs...); n != len(msgs) || err != nil {
		t.Fatalf("posted %d of %d: %v", n, len(msgs), err)
	}
}

func wait(t testing.TB, q *cq.Queue, n int) []cq.Entry {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	entries := make([]cq.Entry, n)
	for got := 0; got < n; {
		k, err := q.Wait(ctx, entries[got:])
		if got += k; err != nil {
			t.Fatalf("%d of %d entries: %v", got, n, err)
		}
	}
	return entries
}

func TestSendAndReceive(t *testing.T) {
	a, b := open(t, udpx.Config{}), open(t, udpx.Config{})
	toB := insert(t, a, b.LocalAddr())
	sender := av.Any
	for _, size := range []int{5, 0, 1472, a.Info().MaxDatagram} {
		data := linktest.Pattern(size, size)
		post(t, b.PostRecv, udpx.Msg{Buf: make([]byte, 1<<16), ID: 1, Context: "in"})
		post(t, a.PostSend, udpx.Msg{Peer: toB, Buf: data, ID: 2, Context: "out"})
		if e := wait(t, a.TxCQ(), 1)[0]; e.Err != nil || e.ID != 2 || e.Context != "out" || e.Flags != cq.Send || e.Len != size || e.Peer != toB {
			t.Errorf("send entry: %+v", e)
		}
		e := wait(t, b.RxCQ(), 1)[0]
		if e.Err != nil || e.ID != 1 || e.Context != "in" || e.Flags != cq.Recv || e.Len != size || !bytes.Equal(e.Buf, data) {
			t.Errorf("receive of %d bytes: ID %d, Len %d, %v", size, e.ID, e.Len, e.Err)
		}
		if e.From != a.LocalAddr() || e.Peer != sender {
			t.Errorf("from %v, handle %d; want %v, %d", e.From, e.Peer, a.LocalAddr(), sender)
		}
		sender = insert(t, b, e.From)
	}
}

func TestGatherScatterTruncate(t *testing.T) {
	e := open(t, udpx.Config{RxCQ: cq.New(4)})
	self := insert(t, e, e.LocalAddr())
	head, tail, short := make([]byte, 3), make([]byte, 4), make([]byte, 2)
	list := [][]byte{head, nil, tail}
	post(t, e.PostRecv, udpx.Msg{Bufs: list}, udpx.Msg{Buf: short}, udpx.Msg{})
	clear(list)
	gathered := udpx.Msg{Peer: self, Bufs: [][]byte{[]byte("a"), nil, []byte("bcdef")}}
	post(t, e.PostSend, gathered, gathered, gathered)
	got := wait(t, e.RxCQ(), 3)
	if string(head)+string(tail) != "abcdef\x00" || got[0].Err != nil || got[0].Len != 6 || got[0].Buf != nil {
		t.Errorf("scattered %q and %q: %+v", head, tail, got[0])
	}
	for i, want := range []string{"ab", ""} {
		if e := got[i+1]; !errors.Is(e.Err, udpx.ErrTruncated) || e.Len != 6 || string(e.Buf) != want {
			t.Errorf("truncated: %+v", e)
		}
	}
	if s := e.Stats(); s.Sent != 3 || s.Received != 3 || s.Truncated != 2 {
		t.Errorf("Stats = %+v", s)
	}
}

func TestDepthCountsUntilRead(t *testing.T) {
	e := open(t, udpx.Config{TxDepth: 3, RxDepth: 3, TxCQ: cq.New(1)})
	self := insert(t, e, e.LocalAddr())
	recvs, sends := make([]udpx.Msg, 4), []udpx.Msg{{Peer: self}, {Peer: self}, {Peer: self}, {Peer: self}}
	for range 5 { // round the ring
		for _, n := range []int{3, 0} {
			if got, err := e.PostRecv(recvs...); got != n || !errors.Is(err, udpx.ErrAgain) {
				t.Fatalf("PostRecv = %d, %v; want %d, ErrAgain", got, err, n)
			}
			if got, err := e.PostSend(sends...); got != n || !errors.Is(err, udpx.ErrAgain) {
				t.Fatalf("PostSend = %d, %v; want %d, ErrAgain", got, err, n)
			}
		}
		wait(t, e.TxCQ(), 3)
		wait(t, e.RxCQ(), 3)
	}
}

func TestDatagramsWaitForReceives(t *testing.T) {
	for name, driver := range socketKinds {
		t.Run(name, func(t *testing.T) {
			a, b := open(t, udpx.Config{Driver: driver}), open(t, udpx.Config{Driver: driver})
			msgs := make([]udpx.Msg, 150)
			for i := range msgs {
				msgs[i] = udpx.Msg{Peer: insert(t, a, b.LocalAddr()), Buf: []byte{byte(i), 0}}
			}
			post(t, a.PostSend, msgs...)
			if s := a.Stats().Link; a.Info().GSO && s.TxCalls != 1 {
				t.Errorf("150 equal datagrams took %d system calls", s.TxCalls)
			}
			for i := range msgs {
				if i%50 == 1 {
					time.Sleep(3 * time.Millisecond) // it parks in the middle of a train
				}
				post(t, b.PostRecv, udpx.Msg{Buf: make([]byte, 8)})
				select {
				case <-b.RxCQ().Ready(): // so the background goroutine must do the work
				case <-time.After(10 * time.Second):
					t.Fatalf("datagram %d never came", i)
				}
				if e := wait(t, b.RxCQ(), 1)[0]; !bytes.Equal(e.Buf, msgs[i].Buf) {
					t.Fatalf("datagram %d is %v", i, e.Buf)
				}
			}
		})
	}
}

func TestTalksToPlainUDP(t *testing.T) {
	e := open(t, udpx.Config{})
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(e.LocalAddr()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	post(t, e.PostRecv, udpx.Msg{Buf: make([]byte, 8)})
	if _, err := conn.Write([]byte("hi")); err != nil {
		t.Fatal(err)
	}
	peer := insert(t, e, wait(t, e.RxCQ(), 1)[0].From)
	post(t, e.PostSend, udpx.Msg{Peer: peer, Buf: []byte("one")}, udpx.Msg{Peer: peer, Buf: []byte("two")})
	if err := e.Inject(peer, []byte("three")); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"one", "two", "three"} {
		buf := make([]byte, 100)
		if n, err := conn.Read(buf); string(buf[:n]) != want {
			t.Errorf("read %q, %v; want %q", buf[:n], err, want)
		}
	}
	if n := e.TxCQ().Read(make([]cq.Entry, 4)); n != 2 {
		t.Errorf("%d entries for two posts and an Inject", n)
	}
}

func wantError(t *testing.T, err error, text string, is error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || is != nil && !errors.Is(err, is) {
		t.Errorf("got %v, want an error with %q that is %v", err, text, is)
	}
}

func TestOpenErrors(t *testing.T) {
	testnet.CheckDescriptors(t)
	const here = "127.0.0.1:0"
	for want, cfg := range map[string]udpx.Config{
		`Config.Addr "127.0.0.1"`:  {Addr: "127.0.0.1"},
		"invalid port":             {Addr: "127.0.0.1:70000"},
		"bind":                     {Addr: open(t, udpx.Config{}).LocalAddr().String()},
		"Config.RxDepth is -1":     {RxDepth: -1},
		"Config.TxDepth is":        {TxDepth: 1 << 30},
		"Config.Burst excludes":    {Burst: &udpx.BurstConfig{}, RxDepth: 1},
		"Context is 2":             {Burst: &udpx.BurstConfig{Contexts: 2, Context: 2}},
		"needs the port":           {Burst: &udpx.BurstConfig{Contexts: 2, Context: 1}},
		"Sockets.SendBuffer is -1": {Driver: udpx.Sockets{SendBuffer: -1}},
		`interface "nonesuch"`:     {Addr: here, Driver: udpx.Sockets{Interface: "nonesuch"}},
		`interface "nor this"`:     {Addr: here, Driver: udpx.Sockets{Interface: "nor this", Portable: true}},
		"portable":                 {Addr: here, Driver: udpx.Sockets{Portable: true}, Burst: &udpx.BurstConfig{Contexts: 2}},
	} {
		_, err := udpx.Open(cfg)
		wantError(t, err, want, nil)
	}
}

func TestPostErrors(t *testing.T) {
	e := open(t, udpx.Config{})
	self := insert(t, e, e.LocalAddr())
	second := func(call func(...udpx.Msg) (int, error), good, bad udpx.Msg) error {
		n, err := call(good, bad, good)
		if n != 1 {
			t.Errorf("%d were accepted before %v, want 1", n, err)
		}
		return err
	}
	good, both := udpx.Msg{Peer: self}, udpx.Msg{Buf: []byte{1}, Bufs: [][]byte{{1}}}
	wantError(t, second(e.PostSend, good, udpx.Msg{}), "Msg.Peer is av.Any", nil)
	wantError(t, second(e.PostSend, good, udpx.Msg{Peer: 99}), "Msg.Peer 99", av.ErrUnknown)
	wantError(t, second(e.PostSend, good, udpx.Msg{Peer: self, Buf: make([]byte, 65508)}), "65508 bytes", udpx.ErrTooLarge)
	wantError(t, second(e.PostSend, good, both), "both set", nil)
	wait(t, e.TxCQ(), 4)
	wantError(t, second(e.PostRecv, udpx.Msg{}, both), "both set", nil)
	wantError(t, second(e.PostRecv, udpx.Msg{}, good), "Msg.Peer is set", nil)
	wantError(t, e.Inject(insert(t, e, netip.MustParseAddrPort("[::1]:9")), nil), "[::1]:9", nil)
	wantError(t, e.JoinGroup(netip.MustParseAddr("127.0.0.1"), ""), "not a multicast address", nil)
	wantError(t, e.JoinGroup(netip.MustParseAddr("239.1.1.1"), ""), "bind a wildcard", nil)
	_ = e.AV().Remove(self)
	wantError(t, e.Inject(self, nil), "Msg.Peer", av.ErrUnknown)
	_, err := e.RecvBurst(nil)
	wantError(t, err, "Config.Burst", nil)
}

func TestFailedTrainFailsOnlyItsSends(t *testing.T) {
	e := open(t, udpx.Config{})
	good := udpx.Msg{Peer: insert(t, e, e.LocalAddr()), Buf: []byte("x")}
	bad := udpx.Msg{Peer: insert(t, e, netip.MustParseAddrPort("[::1]:9")), Buf: []byte("x")}
	for range 2 {
		post(t, e.PostSend, good, bad, bad, good)
		for i, entry := range wait(t, e.TxCQ(), 4) {
			if (entry.Err != nil) != (i == 1 || i == 2) {
				t.Errorf("send %d: %v", i, entry.Err)
			}
		}
	}
}

func TestBurstEndpoint(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	e := open(t, udpx.Config{Burst: &udpx.BurstConfig{}})
	route := udpx.Route{Peer: e.LocalAddr()}
	e.Commit(udpx.Train{Len: copy(e.Reserve(&route, 4), "echo")})
	e.Flush(func(f udpx.Failure) { t.Error(f.Err) })
	var pkts [1]udpx.Packet
	linktest.Until(t, "the echo", func() bool {
		n, _ := e.RecvBurst(pkts[:])
		return n == 1 && string(pkts[0].Data) == "echo"
	})
	_, err := e.PostSend(udpx.Msg{})
	wantError(t, err, "Config.Burst", nil)
	_, err = e.PostRecv(udpx.Msg{})
	wantError(t, err, "Config.Burst", nil)
	wantError(t, e.Inject(1, nil), "Config.Burst", nil)
	e.Close()
	if _, err := e.RecvBurst(pkts[:]); !errors.Is(err, net.ErrClosed) || e.Reserve(&route, 4) != nil {
		t.Errorf("after Close: %v", err)
	}
}

func TestCloseEndsEverything(t *testing.T) {
	testnet.CheckDescriptors(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for _, driver := range socketKinds {
		e := open(t, udpx.Config{Driver: driver})
		post(t, e.PostRecv, udpx.Msg{ID: 1}, udpx.Msg{ID: 2})
		time.AfterFunc(2*time.Millisecond, func() { e.Close() })
		for i, entry := range wait(t, e.RxCQ(), 2) {
			if entry.ID != uint64(i+1) || !errors.Is(entry.Err, net.ErrClosed) {
				t.Errorf("entry: %+v", entry)
			}
		}
		_, err := e.RxCQ().Wait(t.Context(), make([]cq.Entry, 1))
		wantError(t, err, "closed", net.ErrClosed)
		_, err = e.PostRecv(udpx.Msg{})
		wantError(t, err, "receive", net.ErrClosed)
		_, err = e.PostSend(udpx.Msg{})
		wantError(t, err, "send", net.ErrClosed)
		wantError(t, e.Inject(1, nil), "inject", net.ErrClosed)
	}
}

func TestConcurrentUseOfSharedQueue(t *testing.T) {
	const workers, rounds = 8, 300
	shared, peers := cq.New(1), av.New()
	var ends [2]*udpx.Endpoint
	for i := range ends {
		ends[i] = open(t, udpx.Config{AV: peers, RxCQ: shared})
	}
	var wg sync.WaitGroup
	for w := range workers {
		from, to := ends[w%2], ends[1-w%2]
		peer := insert(t, from, to.LocalAddr())
		wg.Go(func() {
			entries := make([]cq.Entry, 1)
			for range rounds {
				_, err := to.PostRecv(udpx.Msg{Buf: make([]byte, 1)})
				err = errors.Join(err, from.Inject(peer, []byte{1}))
				_, waitErr := shared.Wait(t.Context(), entries)
				if err = errors.Join(err, waitErr, entries[0].Err); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	if n := ends[0].Stats().Received + ends[1].Stats().Received; n != workers*rounds {
		t.Errorf("%d datagrams arrived, want %d", n, workers*rounds)
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	a, b := open(t, udpx.Config{}), open(t, udpx.Config{})
	toB, buf, entries := insert(t, a, b.LocalAddr()), make([]byte, 64), make([]cq.Entry, 2)
	out, list := make([]byte, 64), [][]byte{buf[:8], buf[8:]}
	round := func() {
		var onStack [64]byte
		_, _ = b.PostRecv(udpx.Msg{Buf: buf}, udpx.Msg{Bufs: list})
		_, _ = a.PostSend(udpx.Msg{Peer: toB, Buf: out})
		_ = a.Inject(toB, onStack[:])
		for n := 0; n < 3; {
			n += a.TxCQ().Read(entries) + b.RxCQ().Read(entries)
		}
	}
	if n := testing.AllocsPerRun(500, round); n != 0 {
		t.Errorf("%v allocations a round", n)
	}
}
