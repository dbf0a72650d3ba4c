package rpc

import (
	"context"
	"errors"
	"fmt"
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
	headerReader seat
	accepted     bool
	sendClosed   bool
	stopWatching func() bool
}

// Stream starts a streaming call, and returns once the server has accepted it. Its errors are
// those of Call, so a call that was refused is safe to repeat before any message has been sent.
func (n *Node) Stream(ctx context.Context, to av.Addr, method string, options CallOptions) (*ClientStream, error) {
	s := new(ClientStream)
	c, err := n.place(ctx, to, &order{method: method, streaming: s}, &options)
	if err != nil {
		return nil, callError(method, err)
	}
	s.call = c // It is never released, since the stream's methods may be called at any time.
	e := c.session.engine
	stop := context.AfterFunc(ctx, func() {
		cause := ctx.Err()
		e.Lock()
		defer e.Unlock()
		c.giveUp(cause)
	})
	e.Lock()
	defer e.Unlock()
	s.stopWatching = stop
	if c.ended {
		stop()
	}
	return s, nil
}

func (s *ClientStream) onEnded() {
	s.wake()
	s.headerReader.wake()
	if s.stopWatching != nil {
		s.stopWatching()
	}
}

// Session returns the session that carries the call.
func (s *ClientStream) Session() *Session { return s.call.session }

// Send queues a copy of a message, and first waits while many bytes are queued. If the
// server takes no more, it returns io.EOF, and Recv has the reason.
func (s *ClientStream) Send(message []byte) error {
	c := s.call
	e := s.sender.enter(c.session.engine)
	defer s.sender.leave(e)
	for {
		switch {
		case s.sendClosed:
			return callError(c.method, errors.New("a message after CloseSend"))
		case c.ended || isAbandoned(c.stream):
			return io.EOF
		case c.stream.Unsent() < maxUnsent:
			c.session.crew.send(c.stream, c.session.crew.writing[:0], message)
			return nil
		}
		c.stream.WatchAcks()
		s.sender.wait(context.Background(), e)
	}
}

// CloseSend ends the caller's messages. The handler's Recv then returns io.EOF.
func (s *ClientStream) CloseSend() {
	c := s.call
	defer s.sender.leave(s.sender.enter(c.session.engine))
	if !c.ended && !s.sendClosed {
		c.stream.CloseWrite()
	}
	s.sendClosed = true
}

// Recv appends the next message to buf, which may be nil, and returns the result. After the
// last message it returns io.EOF if the handler has succeeded, and otherwise an error as Call does.
func (s *ClientStream) Recv(buf []byte) ([]byte, error) {
	c := s.call
	e := s.receiver.enter(c.session.engine)
	defer s.receiver.leave(e)
	for result := buf; !c.ended; {
		if c.in.kind == callwire.KindMessage {
			done, err := c.in.appendTo(c.stream, &result)
			if done {
				c.advance()
				return result, nil
			}
			if err != nil {
				c.fail(err)
				break
			}
		}
		s.receiver.wait(context.Background(), e)
	}
	if c.err == nil {
		return buf, io.EOF
	}
	return buf, callError(c.method, c.err)
}

// Header waits for the handler's header or its first message, and returns the header, which
// may be empty. It reports false if the call has ended with neither.
func (s *ClientStream) Header() (Metadata, bool) {
	c := s.call
	e := s.headerReader.enter(c.session.engine)
	defer s.headerReader.leave(e)
	for !c.hasHeader && !c.ended {
		s.headerReader.wait(context.Background(), e)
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
	e := s.sender.enter(c.session.engine)
	defer s.sender.leave(e)
	for c.ctx.Err() == nil {
		if c.stream.Unsent() < maxUnsent {
			crew := c.session.crew
			crew.send(c.stream, c.appendHeader(crew.writing[:0]), message)
			return nil
		}
		c.stream.WatchAcks()
		s.sender.wait(&c.ctx, e)
	}
	return c.ctx.Err()
}

// Recv appends the next message to buf, which may be nil, and returns the result. After the
// last it returns io.EOF. A message over MaxRequest gives ErrTooLarge, as does every later Recv.
func (s *ServerStream) Recv(buf []byte) ([]byte, error) {
	c := s.served
	e := s.receiver.enter(c.session.engine)
	defer s.receiver.leave(e)
	for result := buf; c.ctx.Err() == nil; {
		if s.failure != nil {
			return buf, s.failure
		}
		var done bool
		done, s.failure = s.tryRecv(&result)
		if done {
			return result, nil
		}
		if s.failure == nil {
			s.receiver.wait(&c.ctx, e)
		}
	}
	if c.stream != nil {
		c.stream.Unpost()
		c.unreserve()
	}
	return buf, c.ctx.Err()
}

func (s *ServerStream) tryRecv(buf *[]byte) (done bool, err error) {
	c := s.served
	kind, _, err := c.in.next(c.stream, &c.session.crew.reading)
	switch limit := c.session.node.limits.request; {
	case kind == 0:
		return false, err
	case kind != callwire.KindMessage:
		return false, misplaced(kind)
	case c.in.size > uint64(limit):
		return false, fmt.Errorf("%w: the message has %d bytes, and MaxRequest is %d", ErrTooLarge, c.in.size, limit)
	case !c.reserve():
		return false, nil
	}
	done, err = c.in.appendTo(c.stream, buf)
	if done || err != nil {
		c.unreserve()
	}
	return done, err
}
