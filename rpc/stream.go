package rpc

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// A ClientStream is the caller's side of a call with any number of messages in each
// direction. The call lasts until Recv has returned an error or its context has ended, so see
// to one of those. All methods are safe for concurrent use.
type ClientStream struct {
	call *call

	// The engine's lock guards the rest.
	duplex
	sendClosed   bool
	stopWatching func() bool
}

// Stream starts a streaming call, and returns once the server has accepted it. Its errors are
// those of Call, so a call that was refused is safe to repeat before any message has been sent.
func (n *Node) Stream(ctx context.Context, to av.Addr, method string, options CallOptions) (*ClientStream, error) {
	s := &ClientStream{stopWatching: func() bool { return false }}
	if _, err := n.place(ctx, to, &order{method: method, streaming: s}, &options); err != nil {
		return nil, callError(method, err)
	}
	stop := context.AfterFunc(ctx, func() { s.call.giveUp(ctx.Err()) })
	defer s.call.leave(s.call.enter(&s.sender))
	s.stopWatching = stop
	if s.call.ended {
		stop()
	}
	return s, nil
}

// Send queues a copy of a message, and first waits while many bytes are queued. If the
// server takes no more, it returns io.EOF, and Recv has the reason.
func (s *ClientStream) Send(message []byte) error {
	c := s.call
	defer c.leave(c.enter(&s.sender))
	for {
		switch {
		case s.sendClosed:
			return callError(c.method, errors.New("a message after CloseSend"))
		case c.ended || c.stream.Abandoned():
			return io.EOF
		case !c.isBacklogged():
			c.write(c.appendMessage(c.frames(), message, false))
			return nil
		}
		s.sender.Wait(context.Background(), c.session.engine)
	}
}

// CloseSend ends the caller's messages. The handler's Recv then returns io.EOF.
func (s *ClientStream) CloseSend() {
	c := s.call
	defer c.leave(c.enter(&s.sender))
	if !c.ended {
		c.stream.CloseWrite()
	}
	s.sendClosed = true
}

// Recv appends the next message to buf, which may be nil, and returns the result. After the
// last message it returns io.EOF if the handler has succeeded, and otherwise an error as Call does.
func (s *ClientStream) Recv(buf []byte) ([]byte, error) {
	c := s.call
	defer c.leave(c.enter(&s.receiver))
	for result := buf; !c.ended; {
		if c.kind == callwire.KindMessage {
			done, err := c.fill(&result)
			if done {
				c.advance()
				return result, nil
			}
			if err != nil {
				c.fail(err)
				break
			}
		}
		s.receiver.Wait(context.Background(), c.session.engine)
	}
	return buf, cmp.Or(callError(c.method, c.err), io.EOF)
}

// Header waits for the handler's header or its first message, and returns the header, which
// may be empty. It reports false if the call has ended with neither.
func (s *ClientStream) Header() (Metadata, bool) {
	c := s.call
	defer c.leave(c.enter(&s.headerReader))
	for !c.hasHeader && !c.ended {
		s.headerReader.Wait(context.Background(), c.session.engine)
	}
	return c.header, c.hasHeader
}

// Trailer returns the handler's trailer, once Recv has returned an error.
func (s *ClientStream) Trailer() Metadata {
	e := s.call.session.engine
	e.Lock()
	defer e.Unlock()
	return s.call.trailer
}

// A StreamHandler serves a streaming call, and its error ends that. It starts before any
// message has arrived, and its context is as a Handler's.
type StreamHandler func(ctx context.Context, s *ServerStream) error

// A ServerStream is the handler's side of a streaming call. Its Request has no Body. All
// methods are safe for concurrent use, and fail once the handler's context has ended.
type ServerStream struct {
	*Request
	duplex
	failure error // of Recv, after which no frame can be read
}

// Send queues a copy of a message, and first waits while many bytes are queued.
func (s *ServerStream) Send(message []byte) error {
	c := s.served
	defer c.leave(c.enter(&s.sender))
	for c.ctx.Err() == nil {
		if !c.isBacklogged() {
			c.write(c.appendMessage(c.appendHeader(c.frames(), false), message, false))
			return nil
		}
		s.sender.Wait(&c.ctx, c.session.engine)
	}
	return c.ctx.Err()
}

// Recv appends the next message to buf, which may be nil, and returns the result. After the
// last it returns io.EOF. A message over MaxRequest gives ErrTooLarge, as does every later Recv.
func (s *ServerStream) Recv(buf []byte) ([]byte, error) {
	c := s.served
	defer c.leave(c.enter(&s.receiver))
	defer c.unreserve()
	for result := buf; c.ctx.Err() == nil && s.failure == nil; {
		var ready bool
		if ready, s.failure = c.admitMessage(); ready {
			ready, s.failure = c.fill(&result)
		}
		if ready {
			return result, nil
		}
		if s.failure == nil {
			s.receiver.Wait(&c.ctx, c.session.engine)
		}
	}
	if c.stream != nil {
		c.stream.Unpost()
	}
	return buf, cmp.Or(c.ctx.Err(), s.failure)
}
