package rpc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime/debug"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file takes a peer's call from the start of its handler until the peer has the answer.

// serve runs the handler on a worker and answers, whichever way the handler ends. It returns the worker's next call, if any.
func (s *served) serve(w *worker) *served {
	returned := false
	defer func() {
		if !returned { // The handler has panicked or called runtime.Goexit, which is the end of its worker.
			// The value goes only to the log, since it may hold secrets of the server.
			value, log := cmp.Or(recover(), any("runtime.Goexit")), cmp.Or(s.session.node.logger, slog.Default())
			log.Error("rpc: handler panicked", "method", s.request.Method, "panic", value, "stack", string(debug.Stack()))
			s.answer(nil, &callwire.Status{Outcome: callwire.Panicked}, nil)
			w.dismissed = true
			w.waiter.Finish()
		}
	}()
	status, reply := s.runHandler()
	returned = true
	return s.answer(w, &status, reply)
}

func (s *served) runHandler() (status callwire.Status, reply []byte) {
	var err error
	switch {
	case s.ctx.Err() != nil:
		err = context.DeadlineExceeded
	case s.streaming != nil:
		err = s.method.streaming(&s.ctx, s.streaming)
	default:
		reply, err = s.method.single(&s.ctx, &s.request)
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

// answer ends a call whose handler has returned, and returns the next call of its worker, which may be nil.
func (s *served) answer(w *worker, status *callwire.Status, reply []byte) (next *served) {
	_ = s.ctx.end(context.Canceled) // It may have ended.
	peer := s.session
	peer.engine.Lock()
	s.phase = answered
	peer.serving--
	peer.node.uncount(s.longBytes())
	if s.streaming != nil {
		s.streaming.wakeAll()
	}
	if s.stream != nil {
		peer.replying++
		peer.joinBatch()
		s.writeAnswer(status, reply)
		s.count(observe.Server, s.method.counted, outcomes[status.Outcome].counted, peer.engine.CallTime())
	}
	isFree := !s.lent
	if isFree {
		s.freeRequest()
	} else {
		s.charge(int(s.longBytes())) // The reply may lie in the request's buffer.
	}
	if w != nil {
		next = peer.crew.next(w)
	}
	peer.unlockBatch()
	if isFree && s.afterReply != nil {
		s.afterReply()
	}
	return next
}

func (s *served) writeAnswer(status *callwire.Status, reply []byte) {
	frames := s.appendHeader(s.frames(), false)
	if status.Outcome == callwire.OK && s.streaming == nil {
		s.lent = len(reply) > maxCopied
		frames = s.appendMessage(frames, reply, s.lent)
	}
	if s.extras != nil {
		status.Trailer = s.extras.trailer
	}
	s.write(status.Append(frames))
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
}
