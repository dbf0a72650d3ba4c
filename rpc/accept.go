package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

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

	// The engine's lock guards the rest. The stream is nil once it is done, or the caller has gone.
	half
	streaming    *ServerStream // nil unless the method is of that kind
	extras       *extras       // nil until needed
	buf          *buffer       // holds request.Body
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
	lacksHandler              // the node is starting
	reading
	running
	answered // or refused, or given up
)

// replySlack allows for replies that have arrived and whose acks have not.
const replySlack = 1024

// Accept implements mux.Acceptor.
func (ev *sessionEvents) Accept(stream *mux.Stream) mux.Owner {
	peer, n := (*Session)(ev), ev.node
	s := &served{half: half{session: peer, stream: stream, began: peer.arrived()}, method: noMethod}
	s.ctx.node = n
	s.request = Request{Peer: peer.inner.Peer(), TLS: peer.inner.TLS(), served: s}
	peer.serving++
	switch {
	case n.draining.Load():
		s.abandon(wire.CloseDraining)
	case peer.serving > n.limits.callsPerPeer:
		s.refuse(refusal{callwire.Busy, "this caller has reached its MaxCallsPerPeer"})
	case peer.serving+peer.replying > n.limits.callsPerPeer+replySlack:
		s.refuse(refusal{callwire.Busy, "this caller has not taken its earlier replies"})
	}
	return s
}

// Changed implements mux.Owner.
func (s *served) Changed() {
	switch {
	case s.stream == nil:
	case s.stream.Done():
		s.onDelivered()
	case s.phase == answered:
	case s.stream.Abandoned():
		s.abandon(wire.CloseReset)
	case s.streaming != nil:
		s.wakeIfReady(&s.streaming.duplex)
	case s.phase == opening:
		s.refuse(s.readOpen())
	case s.phase == reading:
		s.refuse(s.readRequest())
	}
}

func (s *served) readOpen() error {
	kind, payload, err := s.next()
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
		s.ctx.deadline = time.Now().Add(open.Timeout - max(s.session.engine.Now().Sub(s.session.arrived()), 0))
	}
	s.awaitsAccept = open.AwaitsAccept
	s.metadata = string(open.Metadata)
	return s.route(open.Method)
}

// route gives the call its method, and goes on from there.
func (s *served) route(name []byte) error {
	s.method = s.session.node.find(name)
	s.request.Method = s.method.name
	if s.method.name != string(name) {
		s.request.Method = string(name)
	}
	if s.method == noMethod {
		return s.awaitHandler()
	}
	if s.method.streaming != nil {
		if err := s.start(); err != nil {
			return err
		}
		s.streaming = &ServerStream{Request: &s.request}
	}
	if s.awaitsAccept {
		s.write(callwire.AppendHead(s.frames(), callwire.KindAccept, 0))
	}
	if s.phase == running {
		return nil
	}
	s.phase = reading
	return s.readRequest()
}

// admitMessage reports whether a message is next, and may have its buffer.
func (s *served) admitMessage() (bool, error) {
	kind, _, err := s.next()
	switch limit := s.session.node.limits.request; {
	case kind == 0:
		return false, err
	case kind != callwire.KindMessage:
		return false, misplaced(kind)
	case s.size > uint64(limit):
		return false, refusal{callwire.TooLarge, fmt.Sprintf("the message has %d bytes, and MaxRequest is %d", s.size, limit)}
	}
	return s.reserve(), nil
}

func (s *served) readRequest() error {
	if s.buf == nil {
		admitted, err := s.admitMessage()
		switch n := s.session.node; {
		case !admitted:
			return err
		case s.size > maxCopied && n.exceedsRunningBytes(n.runningBytes.Load(), int64(s.size)):
			return errRunningBytes
		}
		s.buf = newBuffer(int(s.size))
		s.request.Body = s.buf.bytes[:0:s.size] // The rest of the buffer has bytes of other calls.
	}
	if done, err := s.fill(&s.request.Body); !done {
		return err
	}
	return s.start()
}

// longBytes returns the size of the request's buffer, if that is long enough to be counted.
func (s *served) longBytes() int64 {
	if s.buf == nil || len(s.buf.bytes) <= maxCopied {
		return 0
	}
	return int64(len(s.buf.bytes))
}

var errRunningBytes = refusal{callwire.Busy, "the requests that it is running take its MaxRunningBytes"}

func (n *Node) exceedsRunningBytes(others, size int64) bool {
	return others > 0 && others+size > int64(n.limits.runningBytes)
}

// start has the handler run, if the node has room for it. A call counts against the node only
// from here on, so that slow uploads cannot use up what other peers need.
func (s *served) start() error {
	n, size := s.session.node, s.longBytes()
	handlers := n.running.Add(1)
	tooManyBytes := size > 0 && n.exceedsRunningBytes(n.runningBytes.Add(size)-size, size)
	switch {
	case handlers > int64(n.limits.handlers):
		n.uncount(size)
		return refusal{callwire.Busy, "it is running its MaxHandlers"}
	case tooManyBytes:
		n.uncount(size)
		return errRunningBytes
	}
	s.phase = running
	s.unreserve()
	*s.session.crew.ready.Push() = s
	s.session.crew.summon()
	return nil
}

// uncount takes back what start has counted against the node.
func (n *Node) uncount(size int64) {
	n.running.Add(-1)
	if size > 0 {
		n.runningBytes.Add(-size)
	}
}

// refuse answers a call whose handler has not started with err, unless that is nil.
func (s *served) refuse(err error) {
	if err == nil {
		return
	}
	status := callwire.Status{Outcome: callwire.Unreadable, Text: err.Error()}
	if r, ok := errors.AsType[refusal](err); ok {
		status = callwire.Status{Outcome: r.outcome, Text: r.text}
	} else if errors.Is(err, io.EOF) {
		status.Text = "the call has no request"
	}
	s.write(status.Append(s.frames()))
	s.stream.Close()
	s.drop(observe.Refused)
}

// abandon ends a call that will get no answer.
func (s *served) abandon(code wire.CloseCode) {
	outcome, cause := observe.Canceled, context.Canceled
	switch {
	case s.stream.PeerLabel == callwire.LabelExpired:
		outcome, cause = observe.Expired, context.DeadlineExceeded
	case s.stream.Err() != nil:
		outcome = observe.Lost
	case code == wire.CloseDraining:
		outcome = observe.Refused
	}
	_ = s.ctx.end(cause) // It may have ended.
	s.stream.Abort(code)
	s.drop(outcome)
}

// drop lets go of a stream that has been closed. A handler that runs still has to return.
func (s *served) drop(outcome observe.Outcome) {
	s.count(observe.Server, s.method.counted, outcome, s.session.engine.Now())
	s.stream = nil
	s.unreserve()
	if s.phase != running {
		s.phase = answered
		s.session.serving--
		s.freeRequest()
	} else if s.streaming != nil {
		s.streaming.wakeAll()
	}
}

func (s *served) freeRequest() {
	s.unreserve()
	s.buf.free()
	s.buf = nil
}
