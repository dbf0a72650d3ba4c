package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/rxd"
)

// Errors of Call, for errors.Is. A call may also fail with a [*HandlerError],
// with its context's error, with rxd.ErrUnreachable or rxd.ErrPeerRestarted if
// its server has gone, and with net.ErrClosed if its own node has.
var (
	// ErrNotSent joins the error of a call that has not run and never will, and
	// that is therefore safe to repeat. It is the same value as rxd.ErrNotSent.
	ErrNotSent = rxd.ErrNotSent
	// ErrUnknownMethod reports a method for which the server has no handler.
	ErrUnknownMethod = errors.New("unknown method")
	// ErrTooLarge reports a request beyond the server's MaxRequest or a limit of the
	// wire, which comes with ErrNotSent, or a reply beyond the caller's MaxReply,
	// which does not. It is the same value as rxd.ErrTooLarge.
	ErrTooLarge = rxd.ErrTooLarge
	// ErrBusy reports a server at its MaxHandlers, MaxCallsPerPeer or MaxRunningBytes.
	ErrBusy = errors.New("server busy")
	// ErrShutdown reports a server that is shutting down.
	ErrShutdown = errors.New("server shutting down")
	// ErrPanic reports a handler that panicked. The server logs why, and carries on.
	ErrPanic = errors.New("handler panicked")
)

// A HandlerError is an error that a handler returned. Only these fields travel, so it
// matches none of the errors that the original did. To set Code and Details, a handler
// returns a *HandlerError, or an error that wraps one.
type HandlerError struct {
	Message string // as the server sent it, cut to 4 KiB
	Code    uint32 // a status code of the program's own
	Details string // any bytes, up to 60 KiB
}

// Error quotes the message, because it comes from another process.
func (e *HandlerError) Error() string {
	if e.Code != 0 {
		return fmt.Sprintf("handler failed with code %d: %q", e.Code, e.Message)
	}
	return fmt.Sprintf("handler failed: %q", e.Message)
}

// notSent marks the error of a call that cannot have run.
func notSent(err error) error {
	if errors.Is(err, ErrNotSent) {
		return err
	}
	return fmt.Errorf("%w; %w", err, ErrNotSent)
}

// A mayHaveRun is an error of the endpoint that befell a call after its request
// had left. It hides any ErrNotSent, which speaks of some later operation and
// would invite the caller to run the call twice.
type mayHaveRun struct{ cause error }

func (e mayHaveRun) Error() string { return "it may have run: " + e.cause.Error() }

func (e mayHaveRun) Is(target error) bool { return target != ErrNotSent && errors.Is(e.cause, target) }

// failure returns the status for a handler's error.
func failure(err error) callwire.Status {
	status := callwire.Status{Outcome: callwire.Failed, Text: err.Error()}
	if e, ok := errors.AsType[*HandlerError](err); ok {
		status.Code = e.Code
		status.Details = e.Details
		if error(e) == err { //nolint:errorlint // A wrapper has a text of its own.
			status.Text = e.Message
		}
	}
	if len(status.Details) > callwire.MaxMetadata {
		status.Text = fmt.Sprintf("(its details of %d bytes are too long to send) %s", len(status.Details), status.Text)
		status.Details = ""
	}
	status.Text = status.Text[:min(len(status.Text), callwire.MaxText)]
	return status
}

// A refusal is why a server does not take a request or a message.
type refusal struct {
	outcome callwire.Outcome
	text    string
}

func (r refusal) Unwrap() error { return outcomes[r.outcome].err }

// Error quotes the text, because it may come from another process.
func (r refusal) Error() string {
	if r.text == "" {
		return r.Unwrap().Error()
	}
	return fmt.Sprintf("%v: %q", r.Unwrap(), r.text)
}

// outcomes has the error that each outcome of the wire stands for, and how metrics count it.
var outcomes = [...]struct {
	err     error
	counted observe.Outcome
}{
	callwire.OK:            {nil, observe.OK},
	callwire.Failed:        {nil, observe.Failed},
	callwire.Panicked:      {ErrPanic, observe.Panicked},
	callwire.Expired:       {context.DeadlineExceeded, observe.Expired},
	callwire.UnknownMethod: {ErrUnknownMethod, observe.Refused},
	callwire.TooLarge:      {ErrTooLarge, observe.Refused},
	callwire.Busy:          {ErrBusy, observe.Refused},
	callwire.Unreadable:    {errors.New("the server could not read the request"), observe.Refused},
}

// statusError returns the error that a status stands for, if any.
func statusError(s *callwire.Status) error {
	switch {
	case s.Outcome == callwire.Failed:
		return &HandlerError{Message: s.Text, Code: s.Code, Details: s.Details}
	case s.Outcome < callwire.UnknownMethod:
		return outcomes[s.Outcome].err
	case int(s.Outcome) < len(outcomes):
		return notSent(refusal{s.Outcome, s.Text})
	}
	return fmt.Errorf("the reply has the unknown status %d: %q", s.Outcome, s.Text)
}
