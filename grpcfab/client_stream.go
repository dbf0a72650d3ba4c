package grpcfab

import (
	"cmp"
	"context"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/rpc"
)

// A clientStream is a grpc.ClientStream.
type clientStream struct {
	clientCall
	inner    *rpc.ClientStream
	cancel   context.CancelFunc
	header   func() metadata.MD // It waits, and returns nil if the call has ended with none.
	in       []byte
	out      buffer
	sentLast bool
	hasReply bool

	ending sync.Once
	err    error // the call's status, once ending is done
}

// callStreaming is the stand-in's innermost interceptor.
func (c *Client) callStreaming(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &clientStream{clientCall: clientCall{exchange: c.base, client: c, method: method, desc: desc}}
	ctx, s.cancel = context.WithCancel(ctx)
	err := s.place(ctx, options, func(options rpc.CallOptions) (err error) {
		s.inner, err = c.node.Stream(s.ctx, s.to.handle, method, options)
		return err
	})
	if err != nil {
		s.cancel()
		s.finish(nil, nil, err)
		return nil, err
	}
	s.ctx = peer.NewContext(s.ctx, s.to.peer)
	s.header = sync.OnceValue(func() metadata.MD {
		if md, ok := s.inner.Header(); ok {
			return s.takeHeader(md)
		}
		return nil
	})
	if s.isWatched() { // They hear of the end, even if the program no longer reads.
		context.AfterFunc(ctx, func() { _ = s.close(asStatusError(ctx.Err())) })
	}
	return s, nil
}

// close ends the call with a status, unless it has one, and returns that.
func (s *clientStream) close(err error) error {
	s.ending.Do(func() {
		s.err = err
		s.cancel()
		s.finish(s.header(), s.inner.Trailer(), err)
	})
	return s.err
}

func (s *clientStream) Context() context.Context { return s.ctx }

func (s *clientStream) Header() (metadata.MD, error) {
	if header := s.header(); header != nil {
		return header.Copy(), nil
	}
	return nil, nil //nolint:nilnil // As in grpc-go, RecvMsg has the error.
}

func (s *clientStream) Trailer() metadata.MD { return received(s.inner.Trailer()) }

func (s *clientStream) CloseSend() error {
	s.sentLast = true
	s.inner.CloseSend()
	return nil
}

func (s *clientStream) SendMsg(message any) error {
	s.out.bytes = reuse(s.out.bytes)
	err := s.encode(&s.out, message)
	if s.sentLast {
		err = status.Error(codes.Internal, "SendMsg called after CloseSend")
	}
	if err != nil {
		_ = s.close(err)
		return err
	}
	if err = s.inner.Send(s.out.bytes); err == nil {
		s.sent(&s.out, message)
	}
	if !s.desc.ClientStreams {
		return s.CloseSend() // Generated code would not go on to RecvMsg after io.EOF.
	}
	return err
}

func (s *clientStream) RecvMsg(message any) (err error) {
	s.in, err = s.inner.Recv(reuse(s.in))
	if s.stats != nil {
		s.header() // It has come, if there is one, and is reported first.
	}
	switch ended, givesOne := err == io.EOF, !s.desc.ServerStreams; { //nolint:errorlint // It is not wrapped.
	case ended && givesOne && !s.hasReply:
		return s.close(status.Error(codes.Internal, "cardinality violation: the call has no reply"))
	case ended:
		return cmp.Or(s.close(nil), io.EOF)
	case err != nil:
		return s.close(asStatusError(err))
	case givesOne && s.hasReply:
		return s.close(status.Error(codes.Internal, "cardinality violation: the call has more than one reply"))
	}
	s.hasReply = true
	if err := s.decode(s.in, message); err != nil {
		return s.close(err)
	}
	if !s.desc.ServerStreams { // Generated code reads no further, so the status comes with the reply.
		_ = s.RecvMsg(message)
		return s.err
	}
	return nil
}
