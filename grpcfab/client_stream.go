package grpcfab

import (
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
	call     clientCall
	inner    *rpc.ClientStream
	cancel   context.CancelFunc
	header   func() metadata.MD // It waits, and returns nil if the call has ended with none.
	in, out  []byte
	sentLast bool
	hasReply bool

	ending sync.Once
	err    error // the call's status, once ending is done
}

func (c *Client) callStreaming(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	call, err := c.newCall(desc, method, options)
	if err != nil {
		call.report(nil, nil, nil, err)
		return nil, err
	}
	s := &clientStream{call: call}
	ctx, s.cancel = context.WithCancel(ctx)
	err = s.call.place(ctx, func(options rpc.CallOptions) (err error) {
		s.inner, err = c.node.Stream(s.call.ctx, s.call.to.handle, method, options)
		return err
	})
	if err != nil {
		s.cancel()
		s.call.finish(nil, nil, err)
		return nil, err
	}
	s.call.ctx = peer.NewContext(s.call.ctx, s.call.to.peer)
	s.header = sync.OnceValue(func() metadata.MD {
		if md, ok := s.inner.Header(); ok {
			return s.call.takeHeader(md)
		}
		return nil
	})
	if c.stats != nil || call.results != nil { // They hear of the end, even if the program no longer reads.
		context.AfterFunc(ctx, func() { _ = s.end(asStatusError(ctx.Err())) })
	}
	return s, nil
}

// end ends the call with a status, unless it has one, and returns that.
func (s *clientStream) end(err error) error {
	s.ending.Do(func() {
		s.err = err
		s.cancel()
		s.call.finish(s.header(), s.inner.Trailer(), err)
	})
	return s.err
}

func (s *clientStream) Context() context.Context { return s.call.ctx }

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
	s.out = reuse(s.out)
	n, err := s.call.format.encode(&s.out, message)
	if s.sentLast {
		err = status.Error(codes.Internal, "SendMsg called after CloseSend")
	}
	if err != nil {
		_ = s.end(err)
		return err
	}
	if err = s.inner.Send(s.out); err == nil {
		s.call.client.stats.sent(s.call.ctx, true, message, n)
	}
	if !s.call.desc.ClientStreams {
		return s.CloseSend() // Generated code would not go on to RecvMsg after io.EOF.
	}
	return err
}

func (s *clientStream) RecvMsg(message any) error {
	err := s.recv()
	if err == nil {
		err = s.call.decode(s.in, message)
	}
	givesOne := !s.call.desc.ServerStreams
	if err == nil && givesOne {
		s.hasReply = true
		if err = s.recv(); err == nil {
			err = status.Error(codes.Internal, "cardinality violation: the call has more than one reply")
		} else if err == io.EOF { //nolint:errorlint // It is not wrapped.
			return s.end(nil)
		}
	}
	if err == nil {
		return nil
	}
	if err == io.EOF { //nolint:errorlint // It is not wrapped.
		err = nil
		if givesOne && !s.hasReply {
			err = status.Error(codes.Internal, "cardinality violation: the call has no reply")
		}
	}
	if err := s.end(err); err != nil {
		return err
	}
	return io.EOF
}

// recv reads the next message's bytes. Its error is io.EOF or a status.
func (s *clientStream) recv() (err error) {
	s.in, err = s.inner.Recv(reuse(s.in))
	if s.call.client.stats != nil {
		s.header() // It has come, if there is one, and is reported first.
	}
	if err == io.EOF { //nolint:errorlint // It is not wrapped.
		return err
	}
	return asStatusError(err)
}
