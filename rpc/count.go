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
	if at := s.inner.Streams().Arrived(); at != 0 {
		return at
	}
	return s.engine.Now()
}

func outcomeOf(o callwire.Outcome) observe.Outcome {
	switch o {
	case callwire.OK:
		return observe.OK
	case callwire.Failed:
		return observe.Failed
	case callwire.Panicked:
		return observe.Panicked
	case callwire.Expired:
		return observe.Expired
	}
	return observe.Refused
}

// count takes the caller's outcome.
func (c *call) count(err error) {
	s := c.session
	outcome, now := observe.OK, s.arrived()
	if err != nil {
		outcome, now = outcomeOfError(err), s.engine.Now()
	}
	s.engine.Counts().AddCall(observe.Client, c.counted, outcome, now.Sub(c.began))
}

func outcomeOfError(err error) observe.Outcome {
	_, failed := errors.AsType[*HandlerError](err)
	switch {
	case failed:
		return observe.Failed
	case errors.Is(err, ErrPanic):
		return observe.Panicked
	case errors.Is(err, context.DeadlineExceeded):
		return observe.Expired
	case errors.Is(err, context.Canceled):
		return observe.Canceled
	case errors.Is(err, ErrUnknownMethod), errors.Is(err, ErrTooLarge), errors.Is(err, ErrBusy), errors.Is(err, ErrShutdown):
		return observe.Refused
	}
	return observe.Lost
}

// count takes the server's outcome. Only a name that the program has given to Handle becomes a label.
func (s *served) count(outcome observe.Outcome, now clock.Instant) {
	counted := observe.OtherMethod
	if s.method != nil {
		counted = s.method.counted
	}
	s.session.engine.Counts().AddCall(observe.Server, counted, outcome, now.Sub(s.began))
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

var phaseNames = [...]string{
	opening: "receiving", lacksHandler: "queued", lacksRequest: "receiving",
	reading: "receiving", running: "running", answered: "sending",
}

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
