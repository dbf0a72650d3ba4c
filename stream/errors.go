package stream

import (
	"context"
	"errors"
	"net"
	"syscall"
)

// network is the Net of every net.OpError.
const network = "stream"

// A failure has the errno that TCP would report, for programs that test for it,
// and the real cause.
type failure struct {
	errno syscall.Errno
	cause error
}

func (f *failure) Error() string   { return f.errno.Error() + ": " + f.cause.Error() }
func (f *failure) Unwrap() []error { return []error{f.errno, f.cause} }

// Timeout is what net.OpError asks.
func (f *failure) Timeout() bool { return f.errno == syscall.ETIMEDOUT }

var (
	errWriteClosed = &failure{syscall.EPIPE, errors.New("the connection is closed for writing")}
	errPeerClosed  = &failure{syscall.EPIPE, errors.New("the peer has closed the connection")}

	errPortClosed = errors.New("the peer's host says that the port is closed")
	errNoAnswer   = errors.New("no stream transport has answered")
	errDropped    = errors.New("the peer closed its listener before it accepted the connection")
	errTrunkEnded = errors.New("the peer has ended all its connections")
)

// connError returns what a connection reports when its trunk ends for a cause.
func connError(cause error) error {
	if errors.Is(cause, net.ErrClosed) {
		return net.ErrClosed
	}
	return &failure{syscall.ECONNRESET, cause}
}

// contextError returns what a dial reports when its context ends.
func contextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return &failure{syscall.ETIMEDOUT, context.DeadlineExceeded}
}
