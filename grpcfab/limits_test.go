package grpcfab

import (
	"math"
	"net/netip"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rxd"
)

// A boaster answers a probe, and after that announces messages which no memory could hold.
type boaster struct{ probed bool }

func boast(frames []byte) []byte {
	return callwire.AppendHead(frames, callwire.KindMessage, math.MaxInt)
}

func (b *boaster) Accept(s *mux.Stream) mux.Owner {
	if b.probed {
		s.Write(boast(nil))
	} else {
		s.Write(new(callwire.Status).Append(callwire.AppendHead(nil, callwire.KindMessage, 0)))
	}
	b.probed = true
	return nil
}

func TestProgramsWithNoSizeLimitSurviveAHugeLength(t *testing.T) {
	if math.MaxInt == math.MaxInt32 {
		t.Skip("the longest message is the largest int")
	}
	layer := &session.Layer{
		Service: wire.Calls, Rules: mux.Rules{OpenerWindow: 64 << 10, AcceptorWindow: 64 << 10},
		Attach: func(session.Session) mux.Acceptor { return new(boaster) },
	}
	peer, ctx := rxdtest.Open(t, rxd.Config{Addr: loopback, Driver: layer}), rxdtest.Context(t)
	wantCode(t, dial(t, peer.LocalAddr().String(), rxd.Config{}).try(ctx, grpc.MaxCallRecvMsgSize(math.MaxInt)), codes.ResourceExhausted)

	addr := serve(t, serverOf(new(scripted), MaxRecvMsgSize(math.MaxInt)), rxd.Config{})
	over, err := layer.Host.Dial(ctx, netip.MustParseAddrPort(addr), "")
	rxdtest.Must(t, err)
	s := over.Streams().Open(nil)
	s.Write(boast((&callwire.Open{Method: []byte(pb.TestService_UnaryCall_FullMethodName)}).Append(nil)))
	over.Engine().UnlockNow()
	rxdtest.Eventually(t, "the server has refused the message", func() bool {
		over.Engine().Lock()
		defer over.Engine().Unlock()
		answer := make([]byte, s.Readable())
		s.Peek(answer)
		return strings.Contains(string(answer), "MaxRequest")
	})
}
