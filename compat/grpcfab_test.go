package compat

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/interop"
	"google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/grpcfab"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestGRPCFabInterop(t *testing.T) {
	for name, share := range map[string]float64{"clean": 0, "loss": 0.05} {
		t.Run(name, func(t *testing.T) {
			p := testnet.NewPair(t, testnet.Config{PerPacket: share > 0})
			if share > 0 {
				defer wantHits(t, p.Loss(share))
			}
			server := grpcfab.NewServer()
			grpc_testing.RegisterTestServiceServer(server, interop.NewTestServer())
			served := make(chan error, 1)
			go p.B.Do(func() { served <- server.Serve(rxd.Config{Addr: netip.AddrPortFrom(p.B.IPv4, 0).String()}) })

			var client *grpcfab.Client
			var err error
			p.A.Do(func() { client, err = grpcfab.NewClient(server.Addr().String(), rxd.Config{}) })
			check(t, err)
			runInteropCases(t, client.ClientConn())

			server.GracefulStop()
			check(t, <-served)
			check(t, client.Close())
		})
	}
}

// join serves a service on loopback until the test ends, and returns its client.
func join(t *testing.T, server *grpcfab.Server, service grpc_testing.TestServiceServer, options ...grpcfab.ClientOption) grpc_testing.TestServiceClient {
	grpc_testing.RegisterTestServiceServer(server, service)
	cfg := rxd.Config{Addr: "127.0.0.1:0"}
	go func() { _ = server.Serve(cfg) }() // If that fails, so does NewClient.
	t.Cleanup(server.Stop)
	client, err := grpcfab.NewClient(server.Addr().String(), cfg, options...)
	check(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return grpc_testing.NewTestServiceClient(client)
}

func TestGRPCFabWithOpenTelemetry(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	options := []otelgrpc.Option{
		otelgrpc.WithTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(spans))), otelgrpc.WithPropagators(propagation.TraceContext{}),
	}
	client := join(t, grpcfab.NewServer(grpcfab.StatsHandler(otelgrpc.NewServerHandler(options...))), interop.NewTestServer(),
		grpcfab.WithStatsHandler(otelgrpc.NewClientHandler(options...)))

	interop.DoPingPong(patient(t), client)
	_, err := client.UnaryCall(patient(t), &grpc_testing.SimpleRequest{ResponseStatus: &grpc_testing.EchoStatus{Code: int32(codes.Internal)}})
	if status.Code(err) != codes.Internal {
		t.Fatal(err)
	}

	rxdtest.Eventually(t, "both sides have ended both spans", func() bool { return len(spans.Ended()) == 4 })
	var got []string
	for _, span := range spans.Ended() {
		isChild := slices.ContainsFunc(spans.Ended(), func(other trace.ReadOnlySpan) bool {
			return other.SpanContext().SpanID() == span.Parent().SpanID() && other.Name() == span.Name()
		})
		got = append(got, fmt.Sprintln(span.SpanKind(), strings.TrimPrefix(span.Name(), "grpc.testing.TestService/"), span.Status().Code, isChild))
	}
	slices.Sort(got)
	const want = "client FullDuplexCall Unset false\nclient UnaryCall Error false\nserver FullDuplexCall Unset true\nserver UnaryCall Error true\n"
	if got := strings.Join(got, ""); got != want {
		t.Errorf("the spans are\n%swant\n%s", got, want)
	}
}

// A shakyService panics in its first two calls.
type shakyService struct {
	grpc_testing.TestServiceServer
	calls atomic.Int64
}

func (s *shakyService) EmptyCall(context.Context, *grpc_testing.Empty) (*grpc_testing.Empty, error) {
	if s.calls.Add(1) <= 2 {
		panic("not yet")
	}
	return nil, nil
}

func TestGRPCFabWithMiddleware(t *testing.T) {
	var mu sync.Mutex
	var log []string
	logger := logging.LoggerFunc(func(_ context.Context, _ logging.Level, message string, fields ...any) {
		mu.Lock()
		defer mu.Unlock()
		log = append(log, fmt.Sprintln(message, fields))
	})
	admit := func(ctx context.Context) (context.Context, error) {
		_, err := auth.AuthFromMD(ctx, "bearer")
		return ctx, err
	}
	recovers := recovery.WithRecoveryHandler(func(any) error { return status.Error(codes.Aborted, "recovered") })
	service := &shakyService{TestServiceServer: interop.NewTestServer()}
	client := join(t,
		grpcfab.NewServer(
			grpcfab.ChainUnaryInterceptor(logging.UnaryServerInterceptor(logger), auth.UnaryServerInterceptor(admit), recovery.UnaryServerInterceptor(recovers)),
			grpcfab.ChainStreamInterceptor(logging.StreamServerInterceptor(logger), auth.StreamServerInterceptor(admit))),
		service,
		grpcfab.WithChainUnaryInterceptor(logging.UnaryClientInterceptor(logger), retry.UnaryClientInterceptor(retry.WithCodes(codes.Aborted))),
		grpcfab.WithChainStreamInterceptor(logging.StreamClientInterceptor(logger), retry.StreamClientInterceptor()))

	if _, err := client.EmptyCall(patient(t), nil); status.Code(err) != codes.Unauthenticated {
		t.Errorf("a call with no token got %v", err)
	}
	ctx := metadata.AppendToOutgoingContext(patient(t), "authorization", "bearer token")
	if _, err := client.EmptyCall(ctx, nil, retry.WithMax(3)); err != nil || service.calls.Load() != 3 {
		t.Errorf("after %d attempts the error is %v", service.calls.Load(), err)
	}
	interop.DoServerStreaming(ctx, client, retry.WithMax(2))

	mu.Lock()
	defer mu.Unlock()
	for _, want := range [][]string{
		{"component server", "EmptyCall", "peer.address 127.0.0.1:", "code Aborted"},
		{"component client", "EmptyCall", "code Unauthenticated"},
		{"component server", "server_stream", "code OK"},
		{"component client", "server_stream", "code OK"},
	} {
		hasAll := func(line string) bool {
			return !slices.ContainsFunc(want, func(word string) bool { return !strings.Contains(line, word) })
		}
		if !slices.ContainsFunc(log, hasAll) {
			t.Errorf("no line has %q in\n%s", want, log)
		}
	}
}
