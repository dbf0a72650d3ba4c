package diag

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	loopback = "127.0.0.1:0"
	patience = 20 * time.Second // for what is sure to happen
)

type testServer struct {
	*Server
	served chan Served
	meshes chan MeshServed
	stop   func()
}

func (s *testServer) log(event any) {
	switch e := event.(type) {
	case Served:
		s.served <- e
	case MeshServed:
		s.meshes <- e
	}
}

func startServer(t *testing.T, cfg ServerConfig) *testServer {
	t.Helper()
	s := &testServer{served: make(chan Served, 1<<12), meshes: make(chan MeshServed, 1<<12)}
	if cfg.Endpoint.Addr == "" {
		cfg.Endpoint.Addr = loopback
	}
	cfg.Log = s.log
	var err error
	s.Server, err = Listen(cfg)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- s.Serve(ctx) }()
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Serve: %v", err)
		}
	})
	t.Cleanup(s.stop)
	return s
}

func (s *testServer) dial(t *testing.T, cfg ClientConfig) *Client {
	t.Helper()
	cfg.Server.Addr, cfg.Endpoint.Addr = s.ep.LocalAddr(), loopback
	if cfg.Timeout == 0 {
		cfg.Timeout = patience
	}
	c, err := Dial(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

func (s *testServer) nextServed(t *testing.T) Served {
	t.Helper()
	select {
	case test := <-s.served:
		return test
	case <-time.After(patience):
		t.Fatal("the server ended no test")
		return Served{}
	}
}

func wantPeerError(t *testing.T, err error, text string) {
	t.Helper()
	if !errors.As(err, new(PeerError)) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want a PeerError with %q", err, text)
	}
}

func sizesOf(op Op, sizes ...int) []int {
	if op == Atomic {
		return []int{AtomicSize}
	}
	return sizes
}

func floodOf(count uint64) PingOptions {
	return PingOptions{Count: count, Flood: true, Interval: Forever}
}

func flood(t *testing.T, c *Client, op Op, size int, count uint64) (Pings, error) {
	return c.Ping(t.Context(), Test{Op: op, Size: size, Window: 4, Verify: true}, floodOf(count))
}

func brief(mode Mode, op Op, size int) Test {
	return Test{Mode: mode, Op: op, Size: size, Window: 16, Verify: true, Duration: 15 * time.Millisecond}
}

func TestEveryTestUnderLoss(t *testing.T) {
	t.Parallel()
	for _, wire := range []rxd.Wire{rxd.Native, rxd.Libfabric} {
		t.Run(wire.String(), func(t *testing.T) {
			t.Parallel()
			ep := rxd.Config{Wire: wire, Driver: Lossy(nil, 0.03)}
			server := startServer(t, ServerConfig{Endpoint: ep})
			c := server.dial(t, ClientConfig{Endpoint: ep})
			for _, op := range Ops {
				for _, size := range sizesOf(op, 0, 100, 100<<10) {
					if p, err := flood(t, c, op, size, 10); err != nil || p.Sent != 10 || p.Received != 10 || p.Max == 0 {
						t.Fatalf("pings, %s of %d: %+v, %v", op, size, p, err)
					}
					server.nextServed(t)
					for _, mode := range []Mode{Forward, Reverse, Bidir} {
						s, err := c.Stream(t.Context(), brief(mode, op, size), 0, nil)
						byServer := server.nextServed(t).Sent
						rightEnds := (byServer > 0) == (mode != Forward) && (s.Sent > byServer) == (mode != Reverse)
						timed := s.Messages > 0 && (mode != Bidir || s.ForwardSeconds > 0 && s.ReverseSeconds > 0)
						if err != nil || s.Sent != s.Received || !rightEnds || !timed {
							t.Fatalf("%s, %s of %d: %+v, %v", mode, op, size, s, err)
						}
					}
				}
			}
			if r := c.Report(); r.Client.Retransmits == 0 || r.Server.Retransmits == 0 {
				t.Errorf("the loss does not show at both ends: client %+v, server %+v", r.Client, r.Server)
			}
		})
	}
}

// A damagingLink flips a bit near the end of each long datagram that it sends.
type damagingLink struct {
	udpx.Link
	room []byte
	size int
}

func (l *damagingLink) Reserve(r *udpx.Route, size int) []byte {
	l.room, l.size = l.Link.Reserve(r, size), size
	return l.room
}

func (l *damagingLink) Commit(t udpx.Train) {
	if t.Len >= damagedSize && t.Len <= l.size {
		l.room[t.Len-damagedSize/2] ^= 1
	}
	l.Link.Commit(t)
}

// damagedSize is more than a control message or an ack, and less than an opening.
const damagedSize = 800

func TestVerifyCatchesDamage(t *testing.T) {
	damaging := Wrapper{nil, func(l udpx.Link) udpx.Link { return &damagingLink{Link: l} }}
	for _, c := range []struct {
		mode     Mode
		op       Op
		dgram    bool
		byServer bool
	}{
		{RoundTrip, Send, false, false}, {RoundTrip, Tagged, false, true}, {RoundTrip, Send, true, false},
		{Forward, Send, false, false}, {Forward, Send, true, false}, {Forward, Write, false, false}, {Forward, Read, false, true},
		{Reverse, Tagged, false, true}, {Reverse, Read, false, false},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			var server, client rxd.Config
			client.Driver = damaging
			if c.byServer {
				server, client = client, server
			}
			cl := startServer(t, ServerConfig{Endpoint: server}).dial(t, ClientConfig{Endpoint: client, Datagram: c.dgram})
			var err error
			if o := brief(c.mode, c.op, damagedSize); c.mode == RoundTrip {
				_, err = flood(t, cl, c.op, damagedSize, 5)
			} else {
				o.Window = 1 // a packet for each
				_, err = cl.Stream(t.Context(), o, 0, nil)
			}
			wantPeerError(t, err, "did not verify")
		})
	}
}

func TestVerifyCatchesARepeatedAtomic(t *testing.T) {
	c := startServer(t, ServerConfig{}).dial(t, ClientConfig{})
	r := c.flows[0].transport.(*reliable)
	if err := r.begin(t.Context(), Test{Mode: RoundTrip, Op: Atomic, Size: AtomicSize, Window: 1, Verify: true}, nil); err != nil {
		t.Fatal(err)
	}
	if _, err := r.loop.ep.FetchAdd(t.Context(), r.peer, r.peerKey, 0, 1); err != nil {
		t.Fatal(err)
	}
	if _, err := r.send(time.Now()); err != nil {
		t.Fatal(err)
	}
	if _, err := c.end(t.Context(), c.flows); err != nil || r.Corrupt != 1 {
		t.Errorf("%d corrupt, %v; want 1", r.Corrupt, err)
	}
}

func TestManyClientsOfBothKinds(t *testing.T) {
	s := startServer(t, ServerConfig{})
	var wg sync.WaitGroup
	for i := range 24 {
		dgram := i%4 == 0
		c, op, size := s.dial(t, ClientConfig{Datagram: dgram}), Ops[i%len(Ops)], 100+i
		if dgram {
			op = Send
		}
		wg.Go(func() {
			o := brief(Forward, op, sizesOf(op, size)[0])
			o.Duration, o.Count = 0, 200 // Among so many, a client may not get to run within a brief time.
			if s, err := c.Stream(t.Context(), o, 0, nil); err != nil || s.Sent != o.Count || s.Received == 0 || s.Received > s.Sent {
				t.Errorf("client %d: %+v, %v", i, s, err)
			}
		})
	}
	wg.Wait()
}

func TestDatagramLossShows(t *testing.T) {
	c := startServer(t, ServerConfig{}).dial(t, ClientConfig{Datagram: true, Endpoint: rxd.Config{Driver: Lossy(nil, 0.25)}})
	var total Counts
	for o := brief(Forward, Send, 200); total.Sent < 2000; {
		o.Window = 64
		s, err := c.Stream(t.Context(), o, 0, nil)
		if err != nil {
			t.Fatal(err)
		}
		total.Sent, total.Received = total.Sent+s.Sent, total.Received+s.Received
	}
	if share := float64(total.Received) / float64(total.Sent); share < 0.68 || share > 0.82 {
		t.Errorf("%d of %d arrived, want about three quarters", total.Received, total.Sent)
	}

	o, settled := floodOf(100), map[uint64]int{}
	o.Interval, o.OnReply = time.Millisecond, func(r Reply) { settled[r.Seq]++ }
	p, err := c.Ping(t.Context(), Test{Op: Send, Size: 200, Window: 4, Verify: true}, o)
	if err != nil || p.Sent != 100 || p.Received == 100 || len(settled) != 100 {
		t.Errorf("%+v, %v, %d settled; want some of 100 lost, and each settled", p, err, len(settled))
	}
}

func TestInterruptKeepsTheResult(t *testing.T) {
	c := startServer(t, ServerConfig{}).dial(t, ClientConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	o := brief(Bidir, Send, 1000)
	o.Duration = time.Hour
	interrupt := func(s Span) {
		if s.ForwardBytes > 0 {
			cancel()
		}
	}
	if s, err := c.Stream(ctx, o, 10*time.Millisecond, interrupt); err != nil || s.ForwardBytes == 0 {
		t.Errorf("%+v, %v", s, err)
	}
}

func TestPingOutlastsARestart(t *testing.T) {
	s := startServer(t, ServerConfig{})
	addr := s.ep.LocalAddr().String()
	c := s.dial(t, ClientConfig{Timeout: time.Second})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var answered, lost int
	var o PingOptions
	o.Flood, o.Interval, o.Persist, o.OnReply = false, 5*time.Millisecond, true, func(r Reply) {
		if r.Err != nil {
			lost++
			if lost == 1 {
				startServer(t, ServerConfig{Endpoint: rxd.Config{Addr: addr}})
			}
			return
		}
		answered++
		if answered == 1 {
			s.stop()
		} else if lost > 0 {
			cancel()
		}
	}
	if p, err := c.Ping(ctx, Test{Op: Send, Size: 64, Window: 4, Verify: true}, o); err != nil || lost == 0 || p.Received < 2 || p.Sent != uint64(answered+lost) {
		t.Errorf("%+v, %v, with %d answered and %d lost", p, err, answered, lost)
	}
}

func TestStreamFailsWhenTheServerStops(t *testing.T) {
	for _, op := range []Op{Send, Write} {
		s := startServer(t, ServerConfig{})
		o := brief(Reverse, op, 1000)
		o.Duration = time.Hour
		_, err := s.dial(t, ClientConfig{Timeout: 2 * time.Second}).Stream(t.Context(), o, 5*time.Millisecond, func(Span) { s.stop() })
		wantPeerError(t, err, "")
	}
}

func TestAnotherProgramsEndpoint(t *testing.T) {
	t.Parallel()
	other, err := rxd.Listen(loopback)
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	c, err := Dial(ClientConfig{Server: Target{Addr: other.LocalAddr()}, Endpoint: rxd.Config{Addr: loopback}, Timeout: 500 * time.Millisecond})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	_, err = flood(t, c, Send, 64, 1)
	wantPeerError(t, err, "is it rxdping serve?")
}
