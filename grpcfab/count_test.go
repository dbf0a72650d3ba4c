package grpcfab

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// callsAt returns how many calls but probes an endpoint has counted, by the last part of their method and their outcome.
func callsAt(e *rxd.Endpoint, side observe.Side) map[string]uint64 {
	got, counts := make(map[string]uint64), observe.CountEndpoint(e)
	for name, method := range observe.Methods(side) {
		for outcome, n := range counts.Of(side, method).Outcomes {
			if n > 0 && name != session.ProbeMethod {
				got[name[strings.LastIndex(name, "/")+1:]+" "+observe.Outcomes[outcome]] = n
			}
		}
	}
	return got
}

func wantCalls(t *testing.T, e *rxd.Endpoint, side observe.Side, want map[string]uint64) {
	t.Helper()
	if diff := cmp.Diff(want, callsAt(e, side)); diff != "" {
		t.Errorf("the %s's calls, -want +got:\n%s", observe.Sides[side], diff)
	}
}

func TestCallsThatReachNoServerCountOnce(t *testing.T) {
	_, c := dialStopped(t)
	ctx := rxdtest.Context(t)
	wantCode(t, c.try(ctx), codes.Unavailable)
	wantCode(t, c.tryFeed(ctx), codes.Unavailable)
	brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	wantCode(t, c.try(brief, grpc.WaitForReady(true)), codes.DeadlineExceeded)
	wantCode(t, c.try(ctx, nil), codes.Internal)
	wantCalls(t, c.Endpoint(), observe.Client, map[string]uint64{
		"UnaryCall lost": 1, "StreamingOutputCall lost": 1, "UnaryCall expired": 1, "UnaryCall refused": 1,
	})
	rxdtest.Eventually(t, "a probe counts as a failed dial", func() bool { return observe.CountEndpoint(c.Endpoint()).FailedDials > 0 })
}

func TestBothSidesCountTheSameOutcome(t *testing.T) {
	cancellable, cancel := context.WithCancel(rxdtest.Context(t))
	defer cancel()
	server := serverOf(&scripted{unary: func(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		if r.GetFillUsername() {
			cancel()
		}
		<-ctx.Done()
		return nil, status.FromContextError(ctx.Err()).Err()
	}})
	c, ctx := dial(t, serve(t, server, rxd.Config{}), rxd.Config{}), rxdtest.Context(t)
	wantCode(t, c.Invoke(ctx, "/absent/Absent", nil, nil), codes.Unimplemented)
	_, err := pb.NewTestServiceClient(c).UnaryCall(cancellable, &pb.SimpleRequest{FillUsername: true})
	wantCode(t, err, codes.Canceled)
	// This context never ends, so the server's answer wins the race with the caller's timer.
	wantCode(t, c.try(lateContext{ctx, time.Now().Add(50 * time.Millisecond)}), codes.DeadlineExceeded)
	wantCalls(t, c.Endpoint(), observe.Client, map[string]uint64{"Absent refused": 1, "UnaryCall canceled": 1, "UnaryCall expired": 1})
	wantCalls(t, server.Endpoint(), observe.Server, map[string]uint64{"(other) refused": 1, "UnaryCall canceled": 1, "UnaryCall expired": 1})
}

// A lateContext has a deadline whose timer has yet to fire.
type lateContext struct {
	context.Context
	deadline time.Time
}

func (c lateContext) Deadline() (time.Time, bool) { return c.deadline, true }
