package rpc

import (
	"context"
	"errors"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire/callwire"
)

// This file counts and describes calls for packages metrics and inspect, under the engine's lock.

// arrived returns when the bytes that are being acted on came. That mostly takes no look at the clock.
func (s *Session) arrived() clock.Instant {
	if at := s.inner.Streams().Arrived; at != 0 {
		return at
	}
	return s.engine.Now()
}

func (h *half) count(side observe.Side, m observe.Method, outcome observe.Outcome, now clock.Instant) {
	h.session.engine.Counts().AddCall(side, m, outcome, now.Sub(h.began))
}

// countedAs returns how a status is counted, on either side.
func (n *Node) countedAs(outcome callwire.Outcome, code uint32) observe.Outcome {
	if n.front != nil && code == n.front.UnknownCode {
		return observe.Refused
	}
	return outcomes[outcome].counted
}

// outcomeOf returns how a caller's error is counted.
func (n *Node) outcomeOf(err error) observe.Outcome {
	for _, o := range outcomes {
		if errors.Is(err, o.err) {
			return o.counted
		}
	}
	switch e, failed := errors.AsType[*HandlerError](err); {
	case failed:
		return n.countedAs(callwire.Failed, e.Code)
	case errors.Is(err, context.Canceled):
		return observe.Canceled
	case errors.Is(err, ErrShutdown):
		return observe.Refused
	}
	return observe.Lost
}

// Describe implements observe.Describer.
func (c *call) Describe(d *observe.Stream) {
	d.Kind, d.Method, d.Age = observe.KindCall, c.method, c.session.engine.Now().Sub(c.began).Seconds()
	switch {
	case c.ended:
		d.State = observe.Closing
	case c.streaming != nil:
		d.State = "streaming"
	case c.stream.Unacked() > 0:
		d.State = "sending"
	case c.hasHeader:
		d.State = "receiving"
	default:
		d.State, d.Limit = "waiting", observe.LimitHandler
	}
}

var phaseNames = [...]string{opening: "receiving", lacksHandler: "queued", reading: "receiving", running: "running", answered: "sending"}

// Describe implements observe.Describer.
func (s *served) Describe(d *observe.Stream) {
	d.Kind, d.Method, d.Age = observe.KindCall, s.request.Method, s.session.engine.Now().Sub(s.began).Seconds()
	d.State = phaseNames[s.phase]
	switch {
	case s.stream == nil || s.phase == answered && s.stream.Unsent() == 0:
		d.State = observe.Closing
	case s.inUploads.Listed():
		d.State = "queued"
	case s.phase == running && s.streaming != nil:
		d.State = "streaming"
	case s.phase == running:
		d.Limit = observe.LimitHandler
	}
}
