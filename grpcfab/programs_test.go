package grpcfab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/gzip"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
)

type program struct {
	serve, call func(*world)
	// statsDiffer is for calls that are refused before a handler, or whose two ends race.
	statsDiffer bool
}

type jsonCodec struct{}

func (jsonCodec) Name() string                    { return "json" }
func (jsonCodec) Marshal(v any) ([]byte, error)   { return json.Marshal(v) }
func (jsonCodec) Unmarshal(b []byte, v any) error { return json.Unmarshal(b, v) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

type token struct {
	secure bool
	err    error
}

func (t token) RequireTransportSecurity() bool { return t.secure }

func (t token) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	return map[string]string{"Authorization": info.Method + " " + uri[0][strings.LastIndex(uri[0], "/"):]}, t.err
}

func payload(size int) *pb.Payload { return &pb.Payload{Body: make([]byte, size)} }

// serveSizes has each method answer with as many bytes as it is asked for, and note its metadata.
func serveSizes(w *world) {
	w.unary = func(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		md, ok := metadata.FromIncomingContext(ctx)
		method, _ := grpc.Method(ctx)
		from, _ := peer.FromContext(ctx)
		_, hasDeadline := ctx.Deadline()
		w.handler.note(md, ok, fmt.Sprint(md[keyContentType]), method, fmt.Sprintf("%T", from.Addr), hasDeadline, len(r.GetPayload().GetBody()))
		return &pb.SimpleResponse{Payload: payload(int(r.GetResponseSize()))}, nil
	}
	w.duplex = func(s pb.TestService_FullDuplexCallServer) error {
		for {
			r, err := s.Recv()
			w.handler.note("recv", err)
			if err == nil {
				err = s.Send(&pb.StreamingOutputCallResponse{Payload: payload(2 * len(r.GetPayload().GetBody()))})
				w.handler.note("send", err)
			}
			if err != nil {
				return nil // A failure of the stream is the call's status all the same.
			}
		}
	}
}

func (w *world) callUnary(ctx context.Context, request *pb.SimpleRequest, options ...grpc.CallOption) error {
	var header, trailer metadata.MD
	var from peer.Peer
	options = append(options, grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&from))
	reply, err := w.client.UnaryCall(ctx, request, options...)
	w.caller.note(len(reply.GetPayload().GetBody()), err, header, trailer, err != nil || from.Addr != nil)
	return err
}

func (w *world) openDuplex(ctx context.Context, options ...grpc.CallOption) pb.TestService_FullDuplexCallClient {
	s, err := w.client.FullDuplexCall(ctx, options...)
	rxdtest.Must(w.t, err)
	return s
}

func (w *world) exchange(s pb.TestService_FullDuplexCallClient, size int) {
	w.caller.note("send", s.Send(&pb.StreamingOutputCallRequest{Payload: payload(size)}))
	reply, err := s.Recv()
	w.caller.note("recv", len(reply.GetPayload().GetBody()), err)
}

func (w *world) drain(s grpc.ClientStream) {
	for err := error(nil); err == nil; {
		var reply pb.StreamingOutputCallResponse
		err = s.RecvMsg(&reply)
		w.caller.note("recv", len(reply.GetPayload().GetBody()), err)
	}
	header, err := s.Header()
	w.caller.note(header == nil, header, err, s.Trailer(), s.RecvMsg(new(pb.Empty)), s.Context().Err())
}

func detailed() error {
	s, _ := status.New(codes.FailedPrecondition, "with details").WithDetails(payload(3), payload(4))
	return s.Err()
}

var failures = []error{
	status.Error(codes.NotFound, "\tplain ☺\r\n"), detailed(), fmt.Errorf("wrapped: %w", detailed()), errors.New("no status"), io.EOF,
	context.Canceled, context.DeadlineExceeded, status.Error(77, strings.Repeat("long", 1500)), status.Error(codes.Aborted, "\xff"),
}

var programs = map[string]program{
	"metadata": {serve: serveSizes, call: func(w *world) {
		ctx := metadata.NewOutgoingContext(w.ctx, metadata.Pairs("k", "1", "k-bin", "\x00\xff", "te", "dropped", "empty", ""))
		_ = w.callUnary(metadata.AppendToOutgoingContext(ctx, "K", "2"), nil)
		_ = w.callUnary(context.Background(), nil, grpc.OnFinish(func(err error) { w.caller.note("finished", err) }))
	}},
	"bad metadata": {statsDiffer: true, serve: serveSizes, call: func(w *world) {
		_ = w.callUnary(metadata.AppendToOutgoingContext(w.ctx, "k", "\n"), nil)
		_ = w.callUnary(metadata.AppendToOutgoingContext(w.ctx, "a k", "v"), nil)
	}},
	"credentials": {statsDiffer: true, serve: serveSizes, call: func(w *world) {
		for _, t := range []token{{}, {secure: true}, {err: status.Error(codes.PermissionDenied, "")}} {
			_ = w.callUnary(w.ctx, nil, grpc.PerRPCCredentials(t))
		}
	}},
	"codecs and compressors": {serve: serveSizes, call: func(w *world) {
		for _, option := range []grpc.CallOption{grpc.CallContentSubtype("JSON"), grpc.ForceCodec(jsonCodec{}), grpc.UseCompressor(gzip.Name)} {
			_ = w.callUnary(w.ctx, &pb.SimpleRequest{Payload: payload(5000), ResponseSize: 6000}, option)
		}
	}},
	"codecs that fail": {statsDiffer: true, serve: serveSizes, call: func(w *world) {
		_ = w.callUnary(w.ctx, nil, grpc.CallContentSubtype("absent"))
		_ = w.callUnary(w.ctx, nil, grpc.UseCompressor("absent"))
		_ = w.callUnary(w.ctx, nil, grpc.ForceCodec(jsonCodec{}), grpc.CallContentSubtype("proto"))
		w.caller.note(w.conn.Invoke(w.ctx, pb.TestService_UnaryCall_FullMethodName, "no message", new(pb.Empty)))
	}},
	"size limits": {statsDiffer: true, serve: serveSizes, call: func(w *world) {
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{Payload: payload(maxMessage - 8), ResponseSize: maxMessage - 8})
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{Payload: payload(maxMessage - 7)})
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{Payload: payload(2 * maxMessage)})
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{Payload: payload(maxMessage)}, grpc.UseCompressor(gzip.Name))
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{ResponseSize: maxMessage})
		_ = w.callUnary(w.ctx, &pb.SimpleRequest{ResponseSize: 100}, grpc.MaxCallRecvMsgSize(100))
		for _, size := range []int{maxMessage / 2, maxMessage} {
			w.exchange(w.openDuplex(w.ctx), size)
			rxdtest.Eventually(w.t, "the handler has ended", func() bool { return w.serveStats.count(0) == 0 })
		}
	}},
	"statuses": {
		serve: func(w *world) {
			w.unary = func(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
				if r.GetResponseSize()%2 == 0 {
					w.handler.note(grpc.SetHeader(ctx, metadata.Pairs("h", "1")), grpc.SetHeader(ctx, metadata.Pairs("h", "2")))
				}
				w.handler.note(grpc.SetTrailer(ctx, metadata.Pairs("t-bin", "\x00")))
				return nil, failures[r.GetResponseSize()]
			}
		},
		call: func(w *world) {
			for i := range failures {
				s := status.Convert(w.callUnary(w.ctx, &pb.SimpleRequest{ResponseSize: int32(i)}))
				w.caller.note(s.Message(), s.Details())
			}
		},
	},
	"unknown methods": {statsDiffer: true, serve: serveSizes, call: func(w *world) {
		for _, method := range []string{"/grpc.testing.TestService/Absent", "/absent/Method"} {
			w.caller.note(fmt.Sprint(w.conn.Invoke(w.ctx, method, new(pb.Empty), new(pb.Empty))))
			s, err := w.conn.NewStream(w.ctx, &grpc.StreamDesc{ServerStreams: true}, method)
			rxdtest.Must(w.t, err)
			w.drain(s)
		}
	}},
	"ping-pong": {serve: serveSizes, call: func(w *world) {
		s := w.openDuplex(w.ctx, grpc.UseCompressor(gzip.Name))
		for _, size := range []int{0, 10, 40_000} {
			w.exchange(s, size)
		}
		w.caller.note(s.CloseSend(), s.CloseSend())
		w.drain(s)
		w.caller.note(s.Send(nil))
	}},
	"upload": {
		serve: func(w *world) {
			w.upload = func(s pb.TestService_StreamingInputCallServer) error {
				total := 0
				for r, err := s.Recv(); err == nil; r, err = s.Recv() {
					total += len(r.GetPayload().GetBody())
				}
				if total == 0 {
					return nil
				}
				s.SetTrailer(metadata.Pairs("t", "1"))
				return s.SendAndClose(&pb.StreamingInputCallResponse{AggregatedPayloadSize: int32(total)})
			}
		},
		call: func(w *world) {
			s, err := w.client.StreamingInputCall(w.ctx)
			rxdtest.Must(w.t, err)
			for i := range 20 {
				w.caller.note(s.Send(&pb.StreamingInputCallRequest{Payload: payload(i * 4000)}))
			}
			reply, err := s.CloseAndRecv()
			w.caller.note(reply.GetAggregatedPayloadSize(), err, s.Trailer())
		},
	},
	"upload with no reply": {
		statsDiffer: true,
		serve:       func(w *world) { w.upload = func(pb.TestService_StreamingInputCallServer) error { return nil } },
		call: func(w *world) {
			s, err := w.client.StreamingInputCall(w.ctx)
			rxdtest.Must(w.t, err)
			_, err = s.CloseAndRecv()
			w.caller.note(err)
		},
	},
	"feed that fails": {
		serve: func(w *world) {
			w.feed = func(_ *pb.StreamingOutputCallRequest, s pb.TestService_StreamingOutputCallServer) error {
				w.handler.note(s.SetHeader(metadata.Pairs("h", "1")), s.SetHeader(metadata.Pairs("bad key", "")))
				for i := range 3 {
					w.handler.note(s.Send(&pb.StreamingOutputCallResponse{Payload: payload(i)}))
				}
				w.handler.note(s.SetHeader(metadata.Pairs("h", "late")), s.SendHeader(nil), s.SetHeader(nil))
				s.SetTrailer(metadata.Pairs("t", "1"))
				return detailed()
			}
		},
		call: func(w *world) {
			s, err := w.client.StreamingOutputCall(w.ctx, nil)
			rxdtest.Must(w.t, err)
			w.drain(s)
		},
	},
	"early end": {
		statsDiffer: true,
		serve: func(w *world) {
			w.duplex = func(s pb.TestService_FullDuplexCallServer) error {
				s.SetTrailer(metadata.Pairs("t", "1"))
				return status.Error(codes.PermissionDenied, "")
			}
		},
		call: func(w *world) {
			s, err := w.openDuplex(w.ctx), error(nil)
			for err == nil {
				err = s.Send(&pb.StreamingOutputCallRequest{Payload: payload(1000)})
			}
			w.caller.note(err)
			w.drain(s)
		},
	},
	"cancellation": {
		serve: func(w *world) {
			w.duplex = func(s pb.TestService_FullDuplexCallServer) error {
				w.handler.note(s.SendHeader(metadata.Pairs("h", "1")))
				_, err := s.Recv()
				<-s.Context().Done()
				w.handler.note(err, s.Context().Err())
				return err
			}
		},
		call: func(w *world) {
			ctx, cancel := context.WithCancel(w.ctx)
			s := w.openDuplex(ctx)
			w.caller.note(s.Header())
			cancel()
			rxdtest.Eventually(w.t, "the end is reported with no Recv", func() bool { return w.clientStats.count(0) == 0 })
			w.drain(s)
		},
	},
	"deadline": {
		statsDiffer: true,
		serve: func(w *world) {
			w.unary = func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
				derived, cancel := context.WithCancel(ctx)
				defer cancel()
				<-derived.Done()
				return nil, status.Error(codes.DeadlineExceeded, "")
			}
		},
		call: func(w *world) {
			ctx, cancel := context.WithTimeout(w.ctx, time.Second)
			defer cancel()
			_ = w.callUnary(ctx, nil)
			_ = w.callUnary(ctx, nil)
		},
	},
}
