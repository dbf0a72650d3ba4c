package rpc

import (
	"cmp"
	"context"
	"log/slog"
	"runtime/debug"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file takes a peer's call from the start of its handler until the peer has the answer.

// onPanic answers for a handler that has not returned. The value goes only to the log, since it may hold secrets of the server.
func (s *served) onPanic(value any) {
	log := cmp.Or(s.session.node.logger, slog.Default())
	log.Error("rpc: handler panicked", "method", s.request.Method, "panic", value, "stack", string(debug.Stack()))
	s.answer(nil, &callwire.Status{Outcome: callwire.Panicked}, nil)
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
	case s.ctx.Err() != nil:
		// However the handler words it, this answer races the caller's own timer, so it gives the same error.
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
		s.writeAnswer(status, reply)
		s.count(observe.Server, s.method.counted, peer.node.countedAs(status.Outcome, status.Code), peer.engine.CallTime())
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
	peer.engine.Unlock()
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
