package rxd

import (
	"errors"

	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// Errors, for errors.Is. A closed endpoint gives net.ErrClosed, and a handle
// that is not in the vector av.ErrUnknown.
var (
	// ErrAgain refuses a post because a depth is used up. Read completions,
	// or call WaitRoom.
	ErrAgain = udpx.ErrAgain
	// ErrTruncated ends a receive whose buffer was too short. The buffer has
	// the start of the message, and the entry its full length. It also ends the
	// send, if that was waiting for the receive.
	ErrTruncated = udpx.ErrTruncated
	// ErrTooLarge reports an operation beyond a limit in Info.
	ErrTooLarge = udpx.ErrTooLarge
	// ErrUnreachable reports a peer that was silent for PeerTimeout, refused
	// the session, or closed.
	ErrUnreachable = channel.ErrUnreachable
	// ErrPeerRestarted reports a peer that no longer has the session: it
	// restarted, or had given us up. New operations open a new one.
	ErrPeerRestarted = channel.ErrPeerRestarted
	// ErrAccess reports a wrong key, range, right or alignment.
	ErrAccess = channel.ErrAccess
	// ErrCanceled ends an operation by Cancel, or by the context given to Do.
	ErrCanceled = channel.ErrCanceled
	// ErrNoMessage ends a Peek that matched nothing.
	ErrNoMessage = errors.New("no matching message")
	// ErrNotSent joins the error of an operation that has had no effect at the
	// peer, and that is therefore safe to retry.
	ErrNotSent = errors.New("not sent")
	// ErrUnreceived is what Shutdown returns if the endpoint holds messages whose
	// sends have succeeded. Receives still get them, until Close.
	ErrUnreceived = errors.New("messages have not been received")
)
