package rpc

import (
	"context"
	"errors"
	"runtime/debug"

	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file takes a peer's call from the start of its handler until the peer has the answer.

// serve runs the handler on a worker and answers, whichever way the handler ends. It returns the worker's next call, if any.
func (s *served) serve(w *worker) *served {
	returned := false
	defer func() {
		if !returned { // The handler has called runtime.Goexit, so the worker is lost.
			s.logPanic("runtime.Goexit")
			s.answer(nil, &callwire.Status{Outcome: callwire.Panicked}, nil)
		}
	}()
	status, reply := s.runHandler()
	returned = true
	return s.answer(w, &status, reply)
}

func (s *served) runHandler() (status callwire.Status, reply []byte) {
	if s.ctx.Err() != nil {
		return callwire.Status{Outcome: callwire.Expired}, nil
	}
	defer func() {
		if value := recover(); value != nil {
			s.logPanic(value)
			status = callwire.Status{Outcome: callwire.Panicked}
		}
	}()
	var err error
	if s.method.single != nil {
		reply, err = s.method.single(&s.ctx, &s.request)
	} else {
		err = s.method.streaming(&s.ctx, s.streaming)
	}
	switch {
	case err == nil:
		return callwire.Status{}, reply
	case errors.Is(err, context.DeadlineExceeded) && s.ctx.Err() != nil:
		// This answer races the caller's own timer, so it gives the same error.
		return callwire.Status{Outcome: callwire.Expired}, nil
	}
	return failure(err), nil
}

// logPanic is all that becomes of a panic's value, which may hold secrets of the server.
func (s *served) logPanic(value any) {
	s.session.node.log().Error("rpc: handler panicked", "method", s.request.Method, "panic", value, "stack", string(debug.Stack()))
}

// answer ends a call whose handler has returned, and returns the next call of its worker, which may be nil.
func (s *served) answer(w *worker, status *callwire.Status, reply []byte) (next *served) {
	s.ctx.end(context.Canceled)
	peer := s.session
	peer.engine.Lock()
	s.phase = answered
	peer.serving--
	peer.node.uncount(s.longBytes())
	if s.streaming != nil {
		s.streaming.wake()
	}
	if s.stream != nil {
		peer.replying++
		peer.joinBatch()
		s.writeAnswer(status, reply)
		s.count(outcomeOf(status.Outcome), peer.engine.CallTime())
	}
	isFree := !s.lent
	if isFree {
		s.freeRequest()
	} else {
		s.charge(s.longBytes()) // The reply may lie in the request's buffer.
	}
	if w != nil {
		next = peer.crew.next(w)
	}
	peer.node.noteEnd()
	peer.unlockBatch()
	if isFree && s.afterReply != nil {
		s.afterReply()
	}
	return next
}

func (s *served) writeAnswer(status *callwire.Status, reply []byte) {
	crew := s.session.crew
	frames := s.appendHeader(crew.writing[:0])
	if status.Outcome == callwire.OK && s.streaming == nil {
		s.lent = len(reply) > maxCopied
		frames = writeMessage(s.stream, frames, reply, s.lent)
	}
	if s.extras != nil {
		status.Trailer = s.extras.trailer
	}
	crew.writing = status.Append(frames)
	s.stream.Write(crew.writing)
	s.stream.Close()
}

// onDelivered follows the end of an answered call's stream, under the lock.
func (s *served) onDelivered() {
	s.stream = nil
	s.session.replying--
	if s.lent {
		s.freeRequest()
		if s.afterReply != nil {
			go s.afterReply()
		}
	}
	s.session.node.noteEnd()
}
