package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file takes a peer's call from its first bytes to the start of its handler. All of it
// runs under the engine's lock.

// A served is a peer's call, from its first bytes until the node has no more need
// of its memory. It is not pooled, since a handler may keep its context.
type served struct {
	ctx        handlerContext
	request    Request
	metadata   string // encoded
	method     *method
	afterReply func()
	began      clock.Instant

	// The engine's lock guards the rest.
	session      *Session
	stream       *mux.Stream   // nil once it is done, or the caller has gone
	streaming    *ServerStream // nil unless the method is of that kind
	extras       *extras       // nil until needed
	buf          *buffer       // holds request.Body
	in           frameReader
	inUploads    container.Node[served]
	reserved     int // its part of Session.buffered
	phase        phase
	awaitsAccept bool
	headerSent   bool
	lent         bool // the stream reads the handler's reply
}

// A phase is how far a served call has got.
type phase uint8

const (
	opening      phase = iota // it lacks its open frame
	lacksHandler              // see awaitHandler
	lacksRequest              // the request has no buffer yet
	reading
	running
	answered // or refused, or given up
)

// replySlack allows for replies that have arrived and whose acks have not.
const replySlack = 1024

// Accept implements mux.Acceptor.
func (ev *sessionEvents) Accept(stream *mux.Stream) mux.Owner {
	peer := (*Session)(ev)
	switch n := peer.node; {
	case n.draining.Load():
		stream.Abort(wire.CloseDraining)
	case peer.serving >= n.limits.callsPerPeer:
		peer.refuse(stream, callwire.Busy, "this caller has reached its MaxCallsPerPeer")
	case peer.serving+peer.replying >= n.limits.callsPerPeer+replySlack:
		peer.refuse(stream, callwire.Busy, "this caller has not taken its earlier replies")
	default:
		s := &served{session: peer, stream: stream, began: peer.arrived()}
		s.ctx.node = n
		s.request = Request{Peer: peer.inner.Peer(), TLS: peer.inner.TLS(), served: s}
		peer.serving++
		return s
	}
	peer.engine.Counts().AddCall(observe.Server, observe.OtherMethod, observe.Refused, 0)
	return nil
}

func (s *Session) refuse(stream *mux.Stream, outcome callwire.Outcome, text string) {
	status := callwire.Status{Outcome: outcome, Text: text}
	stream.Write(status.Append(s.crew.writing[:0]))
	stream.Close()
}

// Changed implements mux.Owner.
func (s *served) Changed() {
	switch {
	case s.stream == nil:
	case s.stream.Done():
		s.onDelivered()
	case s.phase == answered:
	case isAbandoned(s.stream):
		s.abandon(wire.CloseReset)
	case s.streaming != nil:
		s.streaming.wakeIfReady(s.stream, &s.in)
	default:
		s.advance()
	}
}

// advance acts on the frames that have arrived, until the handler starts.
func (s *served) advance() {
	for {
		before := s.phase
		var err error
		switch s.phase {
		case opening:
			err = s.readOpen()
		case lacksRequest:
			err = s.readSize()
		case reading:
			err = s.readRequest()
		default:
		}
		if err == io.EOF { //nolint:errorlint // A stream does not wrap it.
			err = errors.New("the call has no request")
		}
		if err != nil {
			s.refuse(callwire.Unreadable, err.Error())
		}
		if s.phase == before {
			return
		}
	}
}

func (s *served) readOpen() error {
	peer := s.session
	kind, payload, err := s.in.next(s.stream, &peer.crew.reading)
	if kind == 0 {
		return err
	}
	if kind != callwire.KindOpen {
		return misplaced(kind)
	}
	var open callwire.Open
	if err := open.Parse(payload); err != nil {
		return err
	}
	if open.Timeout > 0 {
		s.ctx.deadline = time.Now().Add(open.Timeout - peer.inner.Streams().Age(peer.engine.Now()))
	}
	s.awaitsAccept = open.AwaitsAccept
	s.metadata = string(open.Metadata)
	m := peer.node.find(open.Method)
	if m != nil && m.name == string(open.Method) {
		s.request.Method = m.name
	} else {
		s.request.Method = string(open.Method)
	}
	if m == nil {
		if wait, _ := peer.node.startingFor(s.ctx.deadline); wait > 0 {
			s.phase = lacksHandler
			go s.awaitHandler()
			return nil
		}
	}
	s.route(m)
	return nil
}

// route gives the call its method, which is nil if there is none.
func (s *served) route(m *method) {
	s.method = m
	switch {
	case m == nil && s.session.node.draining.Load():
		s.abandon(wire.CloseDraining)
		return
	case m == nil:
		s.refuse(callwire.UnknownMethod, "")
		return
	case m.streaming != nil:
		s.start()
	default:
		s.phase = lacksRequest
	}
	if s.awaitsAccept && s.phase != answered {
		s.stream.Write(callwire.AppendHead(s.session.crew.writing[:0], callwire.KindAccept, 0))
	}
}

func (s *served) readSize() error {
	peer := s.session
	kind, _, err := s.in.next(s.stream, &peer.crew.reading)
	switch limit := peer.node.limits.request; {
	case kind == 0:
		return err
	case kind != callwire.KindMessage:
		return misplaced(kind)
	case s.in.size > uint64(limit):
		s.refuse(callwire.TooLarge, fmt.Sprintf("the request has %d bytes, and MaxRequest is %d", s.in.size, limit))
	case s.in.size > maxCopied && peer.node.exceedsRunningBytes(peer.node.runningBytes.Load(), int(s.in.size)):
		s.refuse(callwire.Busy, textRunningBytes)
	case s.reserve():
		s.allocateBody()
	}
	return nil
}

func (s *served) allocateBody() {
	size := int(s.in.size)
	s.buf = newBuffer(size)
	s.request.Body = s.buf.bytes[:size:size] // The rest of the buffer has bytes of other calls.
	s.phase = reading
}

// longBytes returns the size of the request's buffer, if that is long enough to be counted.
func (s *served) longBytes() int {
	if s.buf == nil || len(s.buf.bytes) <= maxCopied {
		return 0
	}
	return len(s.buf.bytes)
}

func (s *served) readRequest() error {
	done, err := s.in.fill(s.stream, s.request.Body)
	if done {
		s.start()
	}
	return err
}

const textRunningBytes = "the requests that it is running take its MaxRunningBytes"

func (n *Node) exceedsRunningBytes(others int64, size int) bool {
	return others > 0 && others+int64(size) > int64(n.limits.runningBytes)
}

// start has the handler run, if the node has room for it. A call counts against the node only
// from here on, so that slow uploads cannot use up what other peers need.
func (s *served) start() {
	peer, n, size := s.session, s.session.node, s.longBytes()
	handlers := n.running.Add(1)
	tooManyBytes := size > 0 && n.exceedsRunningBytes(n.runningBytes.Add(int64(size))-int64(size), size)
	switch {
	case handlers > int64(n.limits.handlers):
		n.uncount(size)
		s.refuse(callwire.Busy, "it is running its MaxHandlers")
	case tooManyBytes:
		n.uncount(size)
		s.refuse(callwire.Busy, textRunningBytes)
	default:
		s.phase = running
		if s.method.streaming != nil {
			s.streaming = &ServerStream{Request: &s.request}
		}
		s.unreserve()
		peer.crew.run(s)
	}
}

// uncount takes back what start has counted against the node.
func (n *Node) uncount(size int) {
	n.running.Add(-1)
	if size > 0 {
		n.runningBytes.Add(-int64(size))
	}
}

// refuse answers a call whose handler has not started.
func (s *served) refuse(outcome callwire.Outcome, text string) {
	s.count(observe.Refused, s.session.engine.Now())
	s.session.refuse(s.stream, outcome, text)
	s.stream = nil
	s.drop()
}

// abandon ends a call that will get no answer. A handler that runs still has to return.
func (s *served) abandon(code wire.CloseCode) {
	outcome, cause := observe.Canceled, context.Canceled
	switch {
	case s.stream.PeerLabel() == callwire.LabelExpired:
		outcome, cause = observe.Expired, context.DeadlineExceeded
	case s.stream.Err() != nil:
		outcome = observe.Lost
	case code == wire.CloseDraining:
		outcome = observe.Refused
	}
	s.count(outcome, s.session.engine.Now())
	s.ctx.end(cause)
	s.stream.Abort(code)
	s.stream = nil
	s.unreserve()
	if s.streaming != nil {
		s.streaming.wake()
	}
	if s.phase != running {
		s.drop()
	}
}

// drop forgets a call whose handler has not started.
func (s *served) drop() {
	s.phase = answered
	s.session.serving--
	s.freeRequest()
	s.session.node.noteEnd()
}

func (s *served) freeRequest() {
	s.unreserve()
	s.buf.free()
	s.buf = nil
}
