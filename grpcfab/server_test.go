package grpcfab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/stats"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
	"github.com/udpfab/udpfab/udpx"
)

func TestHealthAndReflection(t *testing.T) {
	server, checker := NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, checker)
	reflection.Register(server)
	c, ctx := dial(t, serve(t, server, rxd.Config{}), rxd.Config{}), rxdtest.Context(t)

	watch, err := healthpb.NewHealthClient(c).Watch(ctx, nil)
	rxdtest.Must(t, err)
	for _, want := range []healthpb.HealthCheckResponse_ServingStatus{healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING} {
		if got, err := watch.Recv(); got.GetStatus() != want {
			t.Errorf("got %v (%v), want %v", got, err, want)
		}
		checker.Shutdown()
	}

	s, err := reflectionpb.NewServerReflectionClient(c.ClientConn()).ServerReflectionInfo(ctx)
	rxdtest.Must(t, err)
	rxdtest.Must(t, s.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: new(reflectionpb.ServerReflectionRequest_ListServices)}))
	if reply, err := s.Recv(); !strings.Contains(reply.String(), "grpc.health.v1.Health") {
		t.Errorf("the list of services is %v: %v", reply, err)
	}
}

func commonName(p *peer.Peer) string {
	return p.AuthInfo.(credentials.TLSInfo).State.PeerCertificates[0].Subject.CommonName
}

func TestCertificatesAndCredentials(t *testing.T) {
	ca := testca.New("ours")
	server := serverOf(&scripted{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		from, _ := peer.FromContext(ctx)
		md, _ := metadata.FromIncomingContext(ctx)
		return &pb.SimpleResponse{Username: fmt.Sprint(commonName(from), len(md["authorization"]), md[keyUserAgent])}, nil
	}})
	addr, ctx := serve(t, server, rxd.Config{TLS: ca.Config("service.test")}), rxdtest.Context(t)
	var addrs atomic.Pointer[[]netip.Addr]
	addrs.Store(&[]netip.Addr{server.Addr().Addr()})
	dialAs := func(name string) *Client {
		return dial(t, fmt.Sprint(name, ":", server.Addr().Port()), rxd.Config{TLS: ca.Config("alice")},
			withNames(&addrs), WithPerRPCCredentials(token{secure: true}), WithUserAgent("app"))
	}

	var from peer.Peer
	c := dialAs("service.test")
	reply, err := pb.NewTestServiceClient(c).UnaryCall(ctx, nil, grpc.Peer(&from), grpc.CallAuthority("service.test"))
	rxdtest.Must(t, err)
	if got, want := commonName(&from)+" "+reply.GetUsername(), "service.test alice1 [app grpcfab]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	wantCode(t, c.try(ctx, grpc.CallAuthority("other.test")), codes.Unavailable)
	wantCode(t, dialAs("other.test").try(ctx), codes.Unavailable)

	if _, err := NewClient(addr, rxd.Config{Addr: loopback}, WithPerRPCCredentials(token{secure: true})); !errors.Is(err, errInsecure) {
		t.Errorf("secret credentials with no encryption gave %v", err)
	}
}

type interceptorsOption struct{ grpc.EmptyCallOption }

func TestOptionsAreHonouredOrRefused(t *testing.T) {
	_, target := startFleet(t, 1)
	c, ctx := dial(t, target, rxd.Config{}), rxdtest.Context(t)
	rxdtest.Must(t, c.try(ctx, interceptorsOption{}, new(interceptorsOption)))
	for _, option := range []grpc.CallOption{grpc.CustomCodecCallOption{}, struct{ grpc.CallOption }{grpc.WaitForReady(true)}, nil} {
		wantCode(t, c.try(ctx, option), codes.Internal)
		wantCode(t, c.tryFeed(ctx, option), codes.Internal)
		if _, err := NewClient(target, rxd.Config{Addr: loopback}, WithDefaultCallOptions(option)); err == nil {
			t.Errorf("the default option %T was taken", option)
		}
	}
	wantCode(t, c.try(metadata.AppendToOutgoingContext(ctx, "k", strings.Repeat("v", 1<<20))), codes.ResourceExhausted)
}

// A rawCodec keeps the bytes that it is given, as proxies' codecs do.
type rawCodec struct{}

func (rawCodec) Name() string                    { return "raw" }
func (rawCodec) Marshal(v any) ([]byte, error)   { return *v.(*[]byte), nil }
func (rawCodec) Unmarshal(b []byte, v any) error { *v.(*[]byte) = b; return nil }

func TestCodecMayKeepItsBytes(t *testing.T) {
	server := NewServer(ForceServerCodec(rawCodec{}), UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		var request []byte
		return errors.Join(s.RecvMsg(&request), s.SendMsg(&request))
	}))
	c := dial(t, serve(t, server, rxd.Config{}), rxd.Config{}, WithDefaultCallOptions(grpc.ForceCodec(rawCodec{})))
	replies := make([][]byte, 5)
	for i := range replies {
		rxdtest.Must(t, c.Invoke(rxdtest.Context(t), "/any/Method", new(rxdtest.Pattern(i, 100)), &replies[i]))
	}
	for i, reply := range replies {
		rxdtest.Same(t, reply, rxdtest.Pattern(i, 100))
	}
}

func TestGracefulStopWaitsAndStopDoesNot(t *testing.T) {
	for _, graceful := range []bool{true, false} {
		server := serverOf(&scripted{duplex: func(s pb.TestService_FullDuplexCallServer) error {
			_, _ = s.Recv()
			return nil
		}})
		c, ctx := dial(t, serve(t, server, rxd.Config{}), rxd.Config{}), rxdtest.Context(t)
		s, err := pb.NewTestServiceClient(c).FullDuplexCall(ctx)
		rxdtest.Must(t, err)
		stopped := make(chan struct{})
		go func() {
			server.GracefulStop()
			close(stopped)
		}()
		for err = nil; len(c.replicas.up()) > 0; {
			_, err = pb.NewTestServiceClient(c).EmptyCall(ctx, nil)
		}
		wantCode(t, err, codes.Unavailable)
		if graceful {
			rxdtest.Must(t, s.CloseSend())
		} else {
			server.Stop()
		}
		<-stopped
		if _, err := s.Recv(); !graceful {
			wantCode(t, err, codes.Unavailable)
		} else if !errors.Is(err, io.EOF) {
			t.Errorf("the call in progress ended with %v", err)
		}
		if err := server.Serve(rxd.Config{Addr: loopback}); !errors.Is(err, grpc.ErrServerStopped) {
			t.Errorf("a later Serve gave %v", err)
		}
	}
}

type connDiary struct{ diary }

func (d *connDiary) HandleConn(_ context.Context, event stats.ConnStats) {
	d.note(fmt.Sprintf("%T", event))
}

func (d *connDiary) has(lines ...string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !slices.ContainsFunc(lines, func(line string) bool { return !slices.Contains(d.lines, line+"\n") })
}

func TestPanicAndConnectionsAreReported(t *testing.T) {
	var atServer, atClient connDiary
	server := serverOf(&scripted{unary: func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) { panic("secret") }}, StatsHandler(&atServer))
	c := dial(t, serve(t, server, rxd.Config{Logger: slog.New(slog.DiscardHandler)}), rxd.Config{}, WithStatsHandler(&atClient))
	err := c.try(rxdtest.Context(t))
	wantCode(t, err, codes.Internal)
	if strings.Contains(err.Error(), "secret") {
		t.Errorf("the caller got %v", err)
	}
	rxdtest.Must(t, c.Close())
	for _, d := range []*connDiary{&atServer, &atClient} {
		rxdtest.Eventually(t, "all is reported", func() bool { return d.has("*stats.ConnBegin", "end Internal map[]", "*stats.ConnEnd") })
	}
}

// A breakable is a link that fails at its first poll after broken is set.
type breakable struct {
	udpx.Link
	broken atomic.Bool
}

var errBroken = errors.New("the link was broken on purpose")

func (b *breakable) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	b.Link, err = udpx.Sockets{}.Open(cfg)
	return b, err
}

func (b *breakable) Recv(packets []udpx.Packet) (int, error) {
	if b.broken.Load() {
		return 0, errBroken
	}
	return b.Link.Recv(packets)
}

func TestServeAndAcceptReturnWhenTheLinkFails(t *testing.T) {
	link, results := new(breakable), make(chan error)
	cfg := rxd.Config{Addr: loopback, Driver: link, Logger: slog.New(slog.DiscardHandler)}
	wantFailure := func(at netip.AddrPort) {
		t.Helper()
		link.broken.Store(true)
		dial(t, at.String(), rxd.Config{}) // Its probe draws a poll.
		select {
		case err := <-results:
			if !errors.Is(err, errBroken) {
				t.Errorf("got error %v, want the link's", err)
			}
		case <-rxdtest.Context(t).Done():
			t.Fatal("it has not returned")
		}
	}
	server := NewServer()
	go func() { results <- server.Serve(cfg) }()
	wantFailure(server.Addr())

	link = new(breakable)
	cfg.Driver = link
	transport, err := stream.Open(cfg)
	rxdtest.Must(t, err)
	defer transport.Close()
	ln, err := transport.Listen()
	rxdtest.Must(t, err)
	go func() {
		_, err := ln.Accept()
		results <- err
	}()
	wantFailure(transport.Endpoint().LocalAddr())
}
