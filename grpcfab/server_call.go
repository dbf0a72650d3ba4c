package grpcfab

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/udpfab/udpfab/rpc"
)

// A serverCall is one call at the server. It is the call's grpc.ServerTransportStream, and its context.
type serverCall struct {
	context.Context // that of package rpc
	server          *Server
	request         *rpc.Request
	exchange

	// Most handlers ask for no value, so those are made at the first use.
	makeValues sync.Once
	values     context.Context

	record *record // nil without stats handlers
}

// A record is what only stats handlers need of a call.
type record struct {
	began           time.Time
	mu              sync.Mutex
	header, trailer metadata.MD
	headerSent      bool
}

func (c *serverCall) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	c.makeValues.Do(func() {
		md := received(c.request.Metadata(), keyContentType, contentType, keyUserAgent, userAgent)
		delete(md, keyEncoding)
		conn := c.server.connOf(c.request.Session())
		c.values = grpc.NewContextWithServerTransportStream(metadata.NewIncomingContext(conn, md), c)
	})
	return c.values.Value(key)
}

// AfterFunc lets package context derive from c without starting a goroutine.
func (c *serverCall) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(c.Context, f) }

// serve runs the handler of a call, between the events that begin and end it.
func (s *Server) serve(ctx context.Context, r *rpc.Request, desc *grpc.StreamDesc, handle func(*serverCall) error) error {
	c := &serverCall{Context: ctx, server: s, request: r, exchange: s.base}
	c.ctx = c
	outcome := panicked
	if c.stats != nil {
		c.reportBegin(desc)
		defer func() { c.reportEnd(outcome) }()
	}
	err := c.chooseFormat()
	if err == nil {
		err = handle(c)
	}
	outcome, isStatus := status.FromError(err)
	if !isStatus {
		outcome = status.FromContextError(err)
	}
	return asHandlerError(outcome)
}

var panicked = status.New(codes.Internal, rpc.ErrPanic.Error())

// chooseFormat follows the caller. As in grpc-go, a codec that is not registered stands for the default.
func (c *serverCall) chooseFormat() error {
	if forced := c.server.forced; forced != nil {
		c.codec = codec{CodecV2: forced}
	} else if subtype, ok := strings.CutPrefix(c.request.MetadataValue(keyContentType), contentType+"+"); ok {
		c.setCodec(subtype)
	}
	if name := c.request.MetadataValue(keyEncoding); name != "" && !c.setCompressor(name) {
		return status.Errorf(codes.Unimplemented, "grpcfab: no compressor is registered as %q", name)
	}
	return nil
}

var unaryDesc = new(grpc.StreamDesc)

func (s *Server) unaryHandler(impl any, desc grpc.MethodDesc) rpc.Handler {
	var intercept grpc.UnaryServerInterceptor
	for _, outer := range slices.Backward(s.unary) {
		intercept = joinUnary(outer, intercept)
	}
	return func(ctx context.Context, r *rpc.Request) (reply []byte, err error) {
		err = s.serve(ctx, r, unaryDesc, func(c *serverCall) error {
			message, err := desc.Handler(impl, c.ctx, func(message any) error { return c.decode(r.Body, message) }, intercept)
			if err != nil {
				return err
			}
			buf := newBuffer(&replyBuffers)
			r.AfterReply(buf.free)
			if err = c.encode(buf, message); err == nil {
				reply = buf.bytes
				c.reportSent(buf, message)
			}
			return err
		})
		return reply, err
	}
}

// joinUnary returns an interceptor that runs outer round inner, which may be nil.
func joinUnary(outer, inner grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	if inner == nil {
		return outer
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return outer(ctx, request, info, func(ctx context.Context, request any) (any, error) { return inner(ctx, request, info, handler) })
	}
}

func (s *Server) streamHandler(impl any, desc grpc.StreamDesc) rpc.StreamHandler {
	return func(ctx context.Context, inner *rpc.ServerStream) error {
		handler := desc.Handler
		info := &grpc.StreamServerInfo{FullMethod: inner.Method, IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams}
		for _, intercept := range slices.Backward(s.streaming) {
			next := handler
			handler = func(impl any, stream grpc.ServerStream) error { return intercept(impl, stream, info, next) }
		}
		return s.serve(ctx, inner.Request, &desc, func(c *serverCall) error {
			stream := &serverStream{call: c, inner: inner, takesOne: !desc.ClientStreams}
			err := handler(impl, stream)
			if failure := stream.failure.Load(); failure != nil {
				return *failure
			}
			return err
		})
	}
}

func (s *Server) othersHandler(known map[string]grpc.ServiceInfo) rpc.StreamHandler {
	if s.unknown != nil {
		return s.streamHandler(nil, grpc.StreamDesc{Handler: s.unknown, ClientStreams: true, ServerStreams: true})
	}
	return func(_ context.Context, stream *rpc.ServerStream) error {
		service, method, _ := strings.Cut(strings.TrimPrefix(stream.Method, "/"), "/")
		if _, ok := known[service]; ok {
			return asHandlerError(status.Newf(codes.Unimplemented, "unknown method %s for service %s", method, service))
		}
		return asHandlerError(status.Newf(codes.Unimplemented, "unknown service %s", service))
	}
}

func (c *serverCall) Method() string { return c.request.Method }

func (c *serverCall) SetHeader(md metadata.MD) error  { return c.add(md, c.request.SetHeader, false) }
func (c *serverCall) SetTrailer(md metadata.MD) error { return c.add(md, c.request.SetTrailer, true) }

func (c *serverCall) SendHeader(md metadata.MD) error {
	err := c.add(md, c.request.SendHeader, false)
	if err == nil {
		c.reportHeader(true)
	}
	return err
}

// add gives metadata to package rpc, and keeps it in the record.
func (c *serverCall) add(md metadata.MD, give func(rpc.Metadata) error, toTrailer bool) error {
	out, err := sendable(md)
	if err != nil {
		return err
	}
	if err := give(out); err != nil {
		return c.streamError(err)
	}
	if r := c.record; r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		if toTrailer {
			r.trailer = metadata.Join(r.trailer, md)
		} else {
			r.header = metadata.Join(r.header, md)
		}
	}
	return nil
}

// streamError returns the status for what package rpc has refused a handler.
func (c *serverCall) streamError(err error) error {
	if c.Err() == nil && !errors.Is(err, rpc.ErrTooLarge) {
		return status.Error(codes.Internal, err.Error())
	}
	return asStatusError(err)
}

func (c *serverCall) reportBegin(desc *grpc.StreamDesc) {
	c.record = &record{began: time.Now()}
	md, _ := metadata.FromIncomingContext(c)
	from, _ := peer.FromContext(c)
	c.tag(&stats.RPCTagInfo{FullMethodName: c.Method()})
	c.tell(&stats.InHeader{
		FullMethod: c.Method(), RemoteAddr: from.Addr, LocalAddr: from.LocalAddr, Header: md, Compression: c.request.MetadataValue(keyEncoding),
	})
	c.tell(&stats.Begin{BeginTime: c.record.began, IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams})
}

// reportHeader reports the header, unless its time has passed.
func (c *serverCall) reportHeader(evenIfEmpty bool) {
	if r := c.record; r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !r.headerSent && (evenIfEmpty || len(r.header) > 0) {
			c.tell(&stats.OutHeader{Header: r.header.Copy(), Compression: c.request.MetadataValue(keyEncoding)})
		}
		r.headerSent = true
	}
}

func (c *serverCall) reportSent(buf *buffer, message any) {
	c.reportHeader(true)
	c.sent(buf, message)
}

func (c *serverCall) reportEnd(outcome *status.Status) {
	c.reportHeader(false)
	c.record.mu.Lock()
	defer c.record.mu.Unlock()
	c.tell(&stats.OutTrailer{Trailer: c.record.trailer.Copy()})
	c.tell(&stats.End{BeginTime: c.record.began, EndTime: time.Now(), Error: outcome.Err()})
}

// A serverStream is a grpc.ServerStream.
type serverStream struct {
	call       *serverCall
	inner      *rpc.ServerStream
	takesOne   bool
	hasRequest bool
	in         []byte
	out        buffer
	failure    atomic.Pointer[error] // The first of SendMsg or RecvMsg is the call's status, whatever the handler returns.
}

func (s *serverStream) Context() context.Context        { return s.call.ctx }
func (s *serverStream) SendHeader(md metadata.MD) error { return s.call.SendHeader(md) }

func (s *serverStream) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	return s.call.SetHeader(md)
}

// SetTrailer cannot return an error, so metadata that cannot be sent fails the call.
func (s *serverStream) SetTrailer(md metadata.MD) {
	if err := s.call.SetTrailer(md); err != nil {
		_ = s.fail(err)
	}
}

func (s *serverStream) fail(err error) error {
	s.failure.CompareAndSwap(nil, &err)
	return err
}

func (s *serverStream) SendMsg(message any) error {
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	s.out.bytes = reuse(s.out.bytes)
	if err := s.call.encode(&s.out, message); err != nil {
		return s.fail(err)
	}
	if err := s.inner.Send(s.out.bytes); err != nil {
		return s.fail(s.call.streamError(err))
	}
	s.call.reportSent(&s.out, message)
	return nil
}

func (s *serverStream) RecvMsg(message any) (err error) {
	s.in, err = s.inner.Recv(reuse(s.in))
	switch ended := err == io.EOF; { //nolint:errorlint // It is not wrapped.
	case ended && s.takesOne && !s.hasRequest:
		return s.fail(status.Error(codes.Internal, "cardinality violation: the call has no request"))
	case ended:
		return io.EOF
	case err != nil:
		return s.fail(s.call.streamError(err))
	case s.takesOne && s.hasRequest:
		return s.fail(status.Error(codes.Internal, "cardinality violation: the call has more than one request"))
	}
	s.hasRequest = true
	if err := s.call.decode(s.in, message); err != nil {
		return s.fail(err)
	}
	return nil
}
