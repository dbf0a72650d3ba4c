package grpcfab

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// This file runs each of programs_test.go's programs on grpc-go and on this package, and
// compares what the client, the server, their interceptors and their stats handlers have seen.

// A diary has what one party has seen, in order.
type diary struct {
	mu    sync.Mutex
	lines []string
	open  int // calls that have begun and not ended, if it is a stats handler
}

// note writes down values in a form that leaves out wording and product names.
func (d *diary) note(values ...any) {
	for i, value := range values {
		switch v := value.(type) {
		case metadata.MD:
			v = v.Copy()
			v.Delete(keyUserAgent)
			v.Delete(keyContentType)
			v.Delete("grpc-accept-encoding")
			v.Delete("grpc-status-details-bin")
			if v[keyAuthority] != nil {
				v[keyAuthority][0], _, _ = strings.Cut(v[keyAuthority][0], ":")
			}
			values[i] = fmt.Sprintf("%q", map[string][]string(v))
		case error:
			if s, ok := status.FromError(v); ok {
				values[i] = s.Code()
			}
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lines = append(d.lines, fmt.Sprintln(values...))
}

func (d *diary) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, connTag{}, "tagged")
}

type connTag struct{}

func (d *diary) HandleConn(context.Context, stats.ConnStats) {}

func (d *diary) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	d.note("tag", info.FullMethodName, info.FailFast, ctx.Value(connTag{}))
	return metadata.AppendToOutgoingContext(ctx, "from-stats", "1")
}

// HandleRPC leaves out a client's InHeader and InTrailer, which grpc-go reports from another goroutine.
func (d *diary) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch e := event.(type) {
	case *stats.Begin:
		d.note("begin", e.IsClientStream, e.IsServerStream)
		d.count(1)
	case *stats.InHeader:
		if !e.Client {
			d.note("in header", e.FullMethod, e.Header, e.Compression)
		}
	case *stats.OutHeader:
		d.note("out header", e.FullMethod, e.Header)
	case *stats.InPayload:
		d.note("in", e.Length, e.WireLength)
	case *stats.OutPayload:
		d.note("out", e.Length, e.WireLength)
	case *stats.End:
		d.note("end", e.Error, e.Trailer)
		d.count(-1)
	}
}

func (d *diary) count(calls int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open += calls
	return d.open
}

// A world is one program's client and server.
type world struct {
	scripted
	t                       *testing.T
	ctx                     context.Context
	conn                    grpc.ClientConnInterface
	client                  pb.TestServiceClient
	caller, handler         diary
	clientStats, serveStats diary
}

const maxMessage = 100_000

func (w *world) unaryServer(name string) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		w.handler.note(name, info.FullMethod, info.Server == &w.scripted)
		return handler(ctx, request)
	}
}

func (w *world) streamServer(name string) grpc.StreamServerInterceptor {
	return func(impl any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		w.handler.note(name, *info)
		return handler(impl, stream)
	}
}

func (w *world) unaryClient(name string) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
		w.caller.note(name, method, len(options), strings.HasPrefix(cc.Target(), "127.0.0.1:"))
		return next(ctx, method, request, reply, cc, options...)
	}
}

func (w *world) streamClient(name string) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		w.caller.note(name, method, len(options))
		return next(ctx, desc, cc, method, options...)
	}
}

func (w *world) onGRPC() {
	server := grpc.NewServer(grpc.MaxRecvMsgSize(maxMessage), grpc.MaxSendMsgSize(maxMessage), grpc.StatsHandler(&w.serveStats),
		grpc.ChainUnaryInterceptor(w.unaryServer("b"), w.unaryServer("c")), grpc.UnaryInterceptor(w.unaryServer("a")),
		grpc.ChainStreamInterceptor(w.streamServer("b"), w.streamServer("c")), grpc.StreamInterceptor(w.streamServer("a")))
	pb.RegisterTestServiceServer(server, &w.scripted)
	listener, err := net.Listen("tcp", loopback)
	rxdtest.Must(w.t, err)
	go func() { _ = server.Serve(listener) }()
	w.t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStatsHandler(&w.clientStats), grpc.WithDefaultCallOptions(grpc.MaxCallSendMsgSize(2*maxMessage)),
		grpc.WithChainUnaryInterceptor(w.unaryClient("b"), w.unaryClient("c")), grpc.WithUnaryInterceptor(w.unaryClient("a")),
		grpc.WithChainStreamInterceptor(w.streamClient("b"), w.streamClient("c")), grpc.WithStreamInterceptor(w.streamClient("a")))
	rxdtest.Must(w.t, err)
	w.t.Cleanup(func() { _ = conn.Close() })
	w.conn = conn
}

func (w *world) onGRPCFab() {
	server := serverOf(&w.scripted, MaxRecvMsgSize(maxMessage), MaxSendMsgSize(maxMessage), StatsHandler(&w.serveStats),
		ChainUnaryInterceptor(w.unaryServer("b"), w.unaryServer("c")), UnaryInterceptor(w.unaryServer("a")),
		ChainStreamInterceptor(w.streamServer("b"), w.streamServer("c")), StreamInterceptor(w.streamServer("a")))
	w.conn = dial(w.t, serve(w.t, server, rxd.Config{}), rxd.Config{},
		WithStatsHandler(&w.clientStats), WithDefaultCallOptions(grpc.MaxCallSendMsgSize(2*maxMessage)),
		WithChainUnaryInterceptor(w.unaryClient("b"), w.unaryClient("c")), WithUnaryInterceptor(w.unaryClient("a")),
		WithChainStreamInterceptor(w.streamClient("b"), w.streamClient("c")), WithStreamInterceptor(w.streamClient("a")))
}

func TestProgramsSeeWhatTheyDoOnGRPC(t *testing.T) {
	for name, p := range programs {
		t.Run(name, func(t *testing.T) {
			run := func(connect func(*world)) map[string][]string {
				w := &world{t: t, ctx: rxdtest.Context(t)}
				p.serve(w)
				connect(w)
				w.client = pb.NewTestServiceClient(w.conn)
				p.call(w)
				rxdtest.Eventually(t, "the calls have ended", func() bool { return w.serveStats.count(0) == 0 && w.clientStats.count(0) == 0 })
				seen := map[string][]string{"caller": w.caller.lines, "handler": w.handler.lines}
				if !p.statsDiffer {
					seen["client's stats"] = w.clientStats.lines
					seen["server's stats"] = w.serveStats.lines
				}
				return seen
			}
			if diff := cmp.Diff(run((*world).onGRPC), run((*world).onGRPCFab)); diff != "" {
				t.Errorf("-grpc-go +grpcfab:\n%s", diff)
			}
		})
	}
}
