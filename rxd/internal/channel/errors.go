package channel

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// Package rxd exports and documents these.
var (
	ErrUnreachable   = errors.New("peer unreachable")
	ErrPeerRestarted = errors.New("peer restarted")
	ErrAccess        = errors.New("remote access refused")
	ErrCanceled      = errors.New("operation canceled")
)

// ErrBehindFailure ends an ordered operation that has had no effect, because a fence
// before it has failed. See wire.Op.IsFence.
var ErrBehindFailure = errors.New("an earlier write or atomic to that peer failed")

// ErrClosed ends the sessions of an endpoint that shuts down. It is here so that
// a channel need not import package net, with which it could open a socket.
var ErrClosed = net.ErrClosed

// ErrSuperseded ends a session, and its operations, none of which has started,
// when they should go on in another: the peer opened one at the same moment,
// or has forgotten this idle one.
var ErrSuperseded = errors.New("session superseded")

// ErrOwnAddress is ErrSuperseded for a peer that turns out to be the endpoint itself.
var ErrOwnAddress = fmt.Errorf("%w: the address is our own", ErrSuperseded)

// A PeerError says why a session ended.
type PeerError struct {
	Err      error // ErrUnreachable or ErrPeerRestarted
	Cause    error // from below, such as crypto/tls; may be nil
	Peer     Address
	Reason   string
	Orderly  bool          // nobody has died: one side has left, or the session was idle
	TimedOut bool          // nothing answered, and the network gave no reason
	Heard    bool          // whether the peer was ever heard
	Silent   time.Duration // since it was last heard
}

func (e *PeerError) Error() string {
	heard := "never heard from"
	if e.Heard {
		heard = fmt.Sprintf("last heard %v ago", e.Silent.Round(time.Millisecond))
	}
	return fmt.Sprintf("%v: %v: %s (%s)", e.Err, e.Peer, e.Reason, heard)
}

// Timeout reports whether the peer was given up only for its silence.
func (e *PeerError) Timeout() bool { return e.TimedOut }

func (e *PeerError) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Err}
	}
	return []error{e.Err, e.Cause}
}

func (a Address) String() string {
	if a.Context != 0 {
		return fmt.Sprintf("%v context %d", a.AddrPort, a.Context)
	}
	return a.AddrPort.String()
}

// StatusError returns the error for an outcome at the target, or nil.
func StatusError(s wire.Status) error {
	switch s {
	case wire.OK:
		return nil
	case wire.TooLarge:
		return fmt.Errorf("%w: %v", udpx.ErrTooLarge, s)
	case wire.Truncated:
		return fmt.Errorf("%w: %v", udpx.ErrTruncated, s)
	case wire.Aborted:
		return ErrCanceled
	}
	return fmt.Errorf("%w: %v", ErrAccess, s)
}
