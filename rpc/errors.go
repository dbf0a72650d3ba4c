package rpc

import (
	"context"
	"errors"
	"fmt"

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
	// ErrTooLarge reports a request beyond the server's MaxRequest, which comes
	// with ErrNotSent, or a reply beyond the caller's MaxReply, which does not.
	// It is the same value as rxd.ErrTooLarge.
	ErrTooLarge = rxd.ErrTooLarge
	// ErrBusy reports a server at its MaxHandlers or MaxCallsPerPeer.
	ErrBusy = errors.New("server busy")
	// ErrShutdown reports a server that is shutting down.
	ErrShutdown = errors.New("server shutting down")
	// ErrPanic reports a handler that panicked. The server carries on.
	ErrPanic = errors.New("handler panicked")
)

// A HandlerError is an error that a handler returned. Only its text travels, so
// it matches none of the errors that the original did.
type HandlerError struct {
	Message string // as the server sent it, cut to 4 KiB
}

// Error quotes the message, because it comes from another process.
func (e *HandlerError) Error() string { return fmt.Sprintf("handler failed: %q", e.Message) }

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

// statusError returns the error for a reply whose status is not statusOK.
func statusError(s status, text []byte) error {
	text = text[:min(len(text), maxText)]
	refused := func(kind error) error { return notSent(fmt.Errorf("%w: %q", kind, text)) }
	switch s {
	case statusFailed:
		return &HandlerError{Message: string(text)}
	case statusPanicked:
		return fmt.Errorf("%w: %q", ErrPanic, text)
	case statusExpired:
		return context.DeadlineExceeded
	case statusUnknownCall:
		return mayHaveRun{fmt.Errorf("%w: it no longer has this call", rxd.ErrPeerRestarted)}
	case statusUnknownMethod:
		return notSent(ErrUnknownMethod)
	case statusTooLarge:
		return refused(ErrTooLarge)
	case statusBusy:
		return refused(ErrBusy)
	case statusShutdown:
		return notSent(ErrShutdown)
	case statusUnreadable:
		return refused(errUnreadable)
	}
	return fmt.Errorf("the reply has the unknown status %d: %q", s, text)
}

var errUnreadable = errors.New("the server could not read the request")
