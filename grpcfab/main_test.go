package grpcfab

import (
	"cmp"
	"context"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const loopback = "127.0.0.1:0"

// serve runs a server until the test ends, on loopback unless cfg has an address. It returns that.
func serve(t *testing.T, s *Server, cfg rxd.Config) string {
	t.Helper()
	cfg.Addr = cmp.Or(cfg.Addr, loopback)
	served := make(chan error, 1)
	go func() { served <- s.Serve(cfg) }()
	if s.Endpoint() == nil {
		t.Fatal(<-served)
	}
	t.Cleanup(func() {
		s.Stop()
		rxdtest.Must(t, <-served)
	})
	return s.Addr().String()
}

func dial(t *testing.T, target string, cfg rxd.Config, options ...ClientOption) *Client {
	t.Helper()
	cfg.Addr = loopback
	c, err := NewClient(target, cfg, options...)
	rxdtest.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if s, ok := status.FromError(err); !ok || s.Code() != want {
		t.Fatalf("got error %v, want the code %v", err, want)
	}
}

// A scripted service runs whatever a test gives it.
type scripted struct {
	pb.UnimplementedTestServiceServer
	unary  func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error)
	upload func(pb.TestService_StreamingInputCallServer) error
	feed   func(*pb.StreamingOutputCallRequest, pb.TestService_StreamingOutputCallServer) error
	duplex func(pb.TestService_FullDuplexCallServer) error
}

func (s *scripted) UnaryCall(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return s.unary(ctx, r)
}

func (s *scripted) StreamingInputCall(stream pb.TestService_StreamingInputCallServer) error {
	return s.upload(stream)
}

func (s *scripted) StreamingOutputCall(r *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	return s.feed(r, stream)
}

func (s *scripted) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	return s.duplex(stream)
}

func serverOf(service *scripted, options ...ServerOption) *Server {
	s := NewServer(options...)
	pb.RegisterTestServiceServer(s, service)
	return s
}
