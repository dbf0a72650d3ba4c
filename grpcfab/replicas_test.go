package grpcfab

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rpc"
	"github.com/udpfab/udpfab/rxd"
)

// A member is one replica, through its restarts.
type member struct {
	*Server
	addr string
	ran  atomic.Int64
}

func (m *member) start(t *testing.T) {
	m.Server = serverOf(&scripted{
		unary: func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
			m.ran.Add(1)
			return nil, nil
		},
		feed: func(_ *pb.StreamingOutputCallRequest, s pb.TestService_StreamingOutputCallServer) error {
			m.ran.Add(1)
			return s.Send(nil)
		},
	})
	m.addr = serve(t, m.Server, rxd.Config{Addr: m.addr})
}

func startFleet(t *testing.T, size int) (fleet []*member, target string) {
	var addrs []string
	for range size {
		m := new(member)
		m.start(t)
		fleet = append(fleet, m)
		addrs = append(addrs, m.addr)
	}
	return fleet, strings.Join(addrs, ",")
}

func (c *Client) awaitUp(t *testing.T, replicas int) {
	t.Helper()
	rxdtest.Eventually(t, "the replicas are as wanted", func() bool { return len(c.replicas.up()) == replicas })
}

func (c *Client) try(ctx context.Context, options ...grpc.CallOption) error {
	_, err := pb.NewTestServiceClient(c).UnaryCall(ctx, nil, options...)
	return err
}

func (c *Client) tryFeed(ctx context.Context, options ...grpc.CallOption) error {
	s, err := pb.NewTestServiceClient(c).StreamingOutputCall(ctx, nil, options...)
	for err == nil {
		_, err = s.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func TestCallsSpreadOverThoseThatAreUp(t *testing.T) {
	fleet, target := startFleet(t, 3)
	fleet[2].Stop()
	c, ctx := dial(t, "dns:///"+target, rxd.Config{}), rxdtest.Context(t)
	c.awaitUp(t, 2)
	for range 100 {
		rxdtest.Must(t, c.try(ctx))
	}
	if a, b := fleet[0].ran.Load(), fleet[1].ran.Load(); a != 50 || b != 50 {
		t.Errorf("the replicas ran %d and %d calls, want 50 each", a, b)
	}
	fleet[2].start(t)
	c.awaitUp(t, 3)
}

func TestRollingRestartFailsNoCall(t *testing.T) {
	fleet, target := startFleet(t, 3)
	c, ctx := dial(t, target, rxd.Config{}), rxdtest.Context(t)
	var succeeded atomic.Int64
	var stop atomic.Bool
	var callers sync.WaitGroup
	for i := range 16 {
		call := []func(context.Context, ...grpc.CallOption) error{c.try, c.tryFeed}[i%2]
		callers.Go(func() {
			for !stop.Load() {
				if err := call(ctx); err != nil {
					t.Error(err)
					return
				}
				succeeded.Add(1)
			}
		})
	}
	for round := range 30 {
		before := succeeded.Load()
		rxdtest.Eventually(t, "calls succeed", func() bool { return succeeded.Load() > before+100 || t.Failed() })
		fleet[round%3].GracefulStop()
		fleet[round%3].start(t)
	}
	stop.Store(true)
	callers.Wait()
	if ran := fleet[0].ran.Load() + fleet[1].ran.Load() + fleet[2].ran.Load(); ran != succeeded.Load() {
		t.Errorf("%d calls ran, and %d succeeded", ran, succeeded.Load())
	}
	if counted := callsAt(c.Endpoint(), observe.Client); len(counted) != 2 || counted["UnaryCall ok"]+counted["StreamingOutputCall ok"] != uint64(succeeded.Load()) {
		t.Errorf("%d calls succeeded, and the client has counted %v", succeeded.Load(), counted)
	}
}

func TestCallThatMayHaveRunIsNotRepeated(t *testing.T) {
	fleet, other := startFleet(t, 1)
	var server *Server
	server = serverOf(&scripted{unary: func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		server.Stop()
		return nil, nil
	}})
	c, ctx := dial(t, other+","+serve(t, server, rxd.Config{}), rxd.Config{}), rxdtest.Context(t)
	c.awaitUp(t, 2)
	wantCode(t, errors.Join(c.try(ctx, grpc.WaitForReady(true)), c.try(ctx, grpc.WaitForReady(true))), codes.Unavailable)
	if ran := fleet[0].ran.Load(); ran != 1 {
		t.Errorf("the other replica ran %d calls, want its own one", ran)
	}
}

func TestBusyReplicaPassesItsCallOn(t *testing.T) {
	fleet, other := startFleet(t, 1)
	busy := serverOf(&scripted{duplex: func(s pb.TestService_FullDuplexCallServer) error {
		_, err := s.Recv()
		return err
	}}, Limits(rpc.MaxHandlers(1)))
	addr, ctx := serve(t, busy, rxd.Config{}), rxdtest.Context(t)
	both := dial(t, other+","+addr, rxd.Config{})
	both.awaitUp(t, 2)
	alone := dial(t, addr, rxd.Config{})
	_, err := pb.NewTestServiceClient(alone).FullDuplexCall(ctx)
	rxdtest.Must(t, err)
	wantCode(t, alone.try(ctx), codes.ResourceExhausted)
	for range 4 {
		rxdtest.Must(t, both.try(ctx))
	}
	if ran := fleet[0].ran.Load(); ran != 4 {
		t.Errorf("the other replica ran %d calls, want 4", ran)
	}
	dial(t, addr, rxd.Config{}).awaitUp(t, 1)
}

func TestSilentReplicaKeepsItsStreamsAndGetsNoCalls(t *testing.T) {
	fleet, other := startFleet(t, 1)
	// The endpoint does nothing else while it asks Accept.
	var pauses atomic.Bool
	paused, onPaused := context.WithCancel(t.Context())
	defer onPaused()
	resumed, resume := context.WithCancel(t.Context())
	defer resume()
	slow := serverOf(&scripted{duplex: func(s pb.TestService_FullDuplexCallServer) error {
		_, err := s.Recv()
		return errors.Join(err, s.Send(nil))
	}})
	addr := serve(t, slow, rxd.Config{Accept: func(netip.AddrPort) bool {
		if pauses.Load() {
			onPaused()
			<-resumed.Done()
		}
		return true
	}})
	both, alone, ctx := dial(t, other+","+addr, rxd.Config{}), dial(t, addr, rxd.Config{}), rxdtest.Context(t)
	if both.cfg.PeerTimeout != 2*time.Minute || slow.cfg.PeerTimeout != 2*time.Minute {
		t.Errorf("PeerTimeout is %v at the client and %v at the server", both.cfg.PeerTimeout, slow.cfg.PeerTimeout)
	}
	both.awaitUp(t, 2)
	s, err := pb.NewTestServiceClient(alone).FullDuplexCall(ctx)
	rxdtest.Must(t, err)

	pauses.Store(true)
	dial(t, addr, rxd.Config{})
	<-paused.Done()
	time.Sleep(time.Second) // After this much silence, a request waits for an answer to a ping.
	rxdtest.Must(t, s.Send(nil))
	results := make(chan error, 4)
	for range 4 { // The last still waits when the first has cost the replica its turn.
		go func() { results <- both.try(ctx) }()
		time.Sleep(100 * time.Millisecond)
	}
	rxdtest.Must(t, errors.Join(<-results, <-results, <-results, <-results))
	if ran := fleet[0].ran.Load(); ran != 4 {
		t.Errorf("the other replica ran %d calls, want 4", ran)
	}
	resume()
	_, err = s.Recv()
	rxdtest.Must(t, err)
	both.awaitUp(t, 2)
}

// dialStopped returns a client of one replica, which is down.
func dialStopped(t *testing.T) ([]*member, *Client) {
	fleet, target := startFleet(t, 1)
	fleet[0].Stop()
	var cfg rxd.Config
	if runtime.GOOS != "linux" { // Only there does a link hear that a port is closed.
		cfg.PeerTimeout = time.Second
	}
	return fleet, dial(t, target, cfg)
}

func TestWaitForReady(t *testing.T) {
	fleet, c := dialStopped(t)
	ctx := rxdtest.Context(t)
	wantCode(t, c.try(ctx), codes.Unavailable)
	wantCode(t, c.tryFeed(ctx), codes.Unavailable)
	brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	wantCode(t, c.try(brief, grpc.WaitForReady(true)), codes.DeadlineExceeded)

	results := make(chan error, 2)
	go func() { results <- c.try(ctx, grpc.WaitForReady(true)) }()
	go func() { results <- c.tryFeed(ctx, grpc.WaitForReady(true)) }()
	fleet[0].start(t)
	rxdtest.Must(t, errors.Join(<-results, <-results))

	fleet[0].GracefulStop()
	go func() { results <- c.try(ctx, grpc.WaitForReady(true)) }()
	rxdtest.Must(t, c.Close())
	wantCode(t, <-results, codes.Canceled)
}

// withNames has a client look every name up in one place.
func withNames(addrs *atomic.Pointer[[]netip.Addr]) ClientOption {
	return func(c *Client) {
		c.lookUp = func(context.Context, string, string) ([]netip.Addr, error) {
			if found := addrs.Load(); found != nil {
				return *found, nil
			}
			return nil, errors.New("no such host")
		}
	}
}

func TestNameIsLookedUpAgain(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs a second loopback address")
	}
	fleet, target := startFleet(t, 1)
	first := netip.MustParseAddrPort(target)
	second := &member{addr: netip.AddrPortFrom(first.Addr().Next(), first.Port()).String()}
	second.start(t)

	var addrs atomic.Pointer[[]netip.Addr]
	c := dial(t, strings.Replace(target, first.Addr().String(), "service.test", 1), rxd.Config{}, withNames(&addrs))
	ctx := rxdtest.Context(t)
	if err := c.try(ctx); err == nil || !strings.Contains(err.Error(), "no such host") {
		t.Errorf("got error %v, want the lookup's", err)
	}
	addrs.Store(&[]netip.Addr{first.Addr()})
	rxdtest.Must(t, c.try(ctx, grpc.WaitForReady(true)))
	addrs.Store(&[]netip.Addr{first.Addr().Next()})
	fleet[0].GracefulStop()
	rxdtest.Must(t, c.try(ctx, grpc.WaitForReady(true)))
	if ran, handles := second.ran.Load(), c.Endpoint().AV().Len(); ran != 1 || handles != 1 {
		t.Errorf("the new replica ran %d calls and the client has %d handles, want 1 of each", ran, handles)
	}
}

func TestTargets(t *testing.T) {
	for target, want := range map[string]int{
		"a:1": 1, "a": 1, ":1": 1, "[::1]": 1, "passthrough:///[::1]:1": 1, "a:1, 127.0.0.1:2": 2,
		"": 0, "a:0": 0, "a:65536": 0, "a:1,": 0, "::1": 0, "unix:///a": 0, "dns://resolver/a:1": 0, "xds:///a": 0,
	} {
		if hosts, _, err := parseTarget(target); len(hosts) != want || (err == nil) != (want > 0) {
			t.Errorf("the target %q has %d hosts, want %d: %v", target, len(hosts), want, err)
		}
	}
}
