package stream

import (
	"context"
	"errors"
	"net"
	"syscall"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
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
	errStillOwed   = &failure{syscall.ETIMEDOUT, errors.New("they are still being sent")}
	errNoAnswer    = &failure{syscall.ETIMEDOUT, errors.New("no listener has answered")}
	errDialExpired = &failure{syscall.ETIMEDOUT, context.DeadlineExceeded}
)

// isTimeout reports whether a session ended because nothing answered.
func isTimeout(err error) bool {
	var timeout interface{ Timeout() bool }
	return errors.As(err, &timeout) && timeout.Timeout()
}

// dialError returns what a dial reports when its stream or its session fails.
func dialError(err error) error {
	_, refused := errors.AsType[mux.Reset](err)
	switch {
	case errors.Is(err, net.ErrClosed):
		return net.ErrClosed
	case !refused && !errors.Is(err, rxd.ErrUnreachable) && !errors.Is(err, rxd.ErrPeerRestarted):
		return err
	}
	errno := syscall.ECONNREFUSED
	if own, ok := errors.AsType[syscall.Errno](err); ok {
		errno = own
	} else if said, ok := errors.AsType[*udpx.ICMPError](err); ok && said.Kind == udpx.NetUnreachable {
		errno = syscall.ENETUNREACH
	} else if ok && said.Kind != udpx.PortClosed {
		errno = syscall.EHOSTUNREACH
	}
	return &failure{errno, err}
}
