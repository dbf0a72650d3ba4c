package udpx

import (
	"errors"
	"syscall"
)

// winsockErrnos gives the constants of package syscall for the numbers in
// winerror.h. On Windows those constants are invented, and no call returns them.
var winsockErrnos = map[syscall.Errno]syscall.Errno{
	10022: syscall.EINVAL,
	10040: syscall.EMSGSIZE,
	10048: syscall.EADDRINUSE,
	10049: syscall.EADDRNOTAVAIL,
	10051: syscall.ENETUNREACH,
	10055: syscall.ENOBUFS,
	10065: syscall.EHOSTUNREACH,
}

// translateWinsock makes the error of a bind or a send match the same constants
// on every system. No other system has errors with these numbers.
func translateWinsock(err error) error {
	number, _ := errors.AsType[syscall.Errno](err)
	if errno, ok := winsockErrnos[number]; ok {
		return winsockError{err, errno}
	}
	return err
}

// A winsockError reads as the error that it wraps, and also matches errno.
type winsockError struct {
	error
	errno syscall.Errno
}

func (e winsockError) Unwrap() []error { return []error{e.error, e.errno} }
