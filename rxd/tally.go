package rxd

import (
	"errors"
	"net"
)

// Operations counts the operations that have ended, with or without an error. A
// MultiRecv receive counts once for each message.
type Operations struct {
	Sends, Receives, Writes, Reads uint64
	Atomics                        uint64 // OpAtomic, OpFetch and OpCompare
}

// Errors counts the operations that have failed, by the error that they match.
// A Peek that finds nothing is not counted. Nor is a cancelled receive, since
// every server has spare ones to withdraw.
type Errors struct {
	Unreachable, PeerRestarted, Access uint64
	Canceled, Closed                   uint64 // Closed is net.ErrClosed
	Truncated, TooLarge                uint64
	Other                              uint64
}

// A tally keeps both counts.
type tally struct {
	operations Operations
	errors     Errors
}

// add counts n operations that have ended alike.
func (t *tally) add(kind Kind, n int, err error) {
	*t.operations.of(kind) += uint64(n)
	if err == nil {
		return
	}
	withdrawn := kind == OpRecv && errors.Is(err, ErrCanceled)
	if err != ErrNoMessage && !withdrawn { //nolint:errorlint // Wrapped, it reports a claim that has failed.
		*t.errors.of(err) += uint64(n)
	}
}

func (o *Operations) of(kind Kind) *uint64 {
	switch kind {
	case OpSend:
		return &o.Sends
	case OpRecv:
		return &o.Receives
	case OpWrite:
		return &o.Writes
	case OpRead:
		return &o.Reads
	}
	return &o.Atomics
}

func (e *Errors) of(err error) *uint64 {
	switch {
	case errors.Is(err, ErrCanceled):
		return &e.Canceled
	case errors.Is(err, ErrUnreachable):
		return &e.Unreachable
	case errors.Is(err, ErrPeerRestarted):
		return &e.PeerRestarted
	case errors.Is(err, ErrAccess):
		return &e.Access
	case errors.Is(err, net.ErrClosed):
		return &e.Closed
	case errors.Is(err, ErrTruncated):
		return &e.Truncated
	case errors.Is(err, ErrTooLarge):
		return &e.TooLarge
	}
	return &e.Other
}
