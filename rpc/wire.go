package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

// This file is the codec of the format that docs/rpc.md describes.

const version = 1

const (
	prefixLen = 10 // the version, kind and id, which every version starts with
	headerLen = prefixLen + 11
	loanLen   = 16

	maxMethod = 255
	// maxInline is the longest body that travels in its frame. Every posted
	// receive needs room for one, and a longer body costs a round trip more.
	maxInline = 32 << 10
	maxFrame  = headerLen + maxMethod + maxInline
	// maxText is the longest text of an error.
	maxText = 4 << 10

	flagLent = 1
)

// A kind says what a frame is for.
type kind uint8

const (
	kindRequest kind = 1 + iota
	kindReply
	kindEnd   // the caller wants no more of the call
	kindQuery // the caller asks whether the server still has the call
)

// A status is how a call ended.
type status uint8

const (
	statusOK status = iota
	statusFailed
	statusPanicked
	statusExpired
	statusUnknownCall

	// With the rest, the handler has not run.

	statusUnknownMethod
	statusTooLarge
	statusBusy
	statusShutdown
	statusUnreadable
)

// A frame is the content of one rxd message.
type frame struct {
	kind    kind
	id      uint64 // of the call
	status  status
	timeout time.Duration // that is left of the call; zero: it has no deadline
	method  []byte
	body    []byte
	loan    loan // in place of body
}

// A loan is a body that stays in a region of its sender, for the receiver to
// read. The zero value is none.
type loan struct{ key, size uint64 }

func (f *frame) lent() bool { return f.loan.size > 0 }

// bodySize returns the length of the body, wherever that is.
func (f *frame) bodySize() uint64 { return uint64(len(f.body)) + f.loan.size }

// maxLen returns a bound on the bytes that append adds.
func (f *frame) maxLen() int { return headerLen + len(f.method) + max(len(f.body), loanLen) }

func (f *frame) append(b []byte) []byte {
	var flags byte
	if f.lent() {
		flags = flagLent
	}
	b = append(b, version, byte(f.kind))
	b = binary.LittleEndian.AppendUint64(b, f.id)
	b = append(b, byte(f.status), flags, byte(len(f.method)))
	b = binary.LittleEndian.AppendUint64(b, uint64(f.timeout))
	b = append(b, f.method...)
	if !f.lent() {
		return append(b, f.body...)
	}
	b = binary.LittleEndian.AppendUint64(b, f.loan.key)
	return binary.LittleEndian.AppendUint64(b, f.loan.size)
}

var errShortFrame = errors.New("the frame is cut short")

// parse sets f to the frame in b, whose bytes it goes on to refer to. After an
// error f has only the kind and id, if b is long enough for them, so that the
// call can be failed instead of being left to wait.
func (f *frame) parse(b []byte) error {
	*f = frame{}
	if len(b) < prefixLen {
		return errShortFrame
	}
	f.kind, f.id = kind(b[1]), binary.LittleEndian.Uint64(b[2:])
	if b[0] != version {
		return fmt.Errorf("the frame has version %d, and this node speaks version %d", b[0], version)
	}
	if len(b) < headerLen {
		return errShortFrame
	}
	outcome, flags, methodLen := status(b[10]), b[11], int(b[12])
	timeout := time.Duration(binary.LittleEndian.Uint64(b[13:]))
	rest := b[headerLen:]
	if len(rest) < methodLen {
		return errShortFrame
	}
	method, body := rest[:methodLen], rest[methodLen:]
	switch {
	case flags&^flagLent != 0:
		return fmt.Errorf("the frame has the unknown flags %#x", flags&^flagLent)
	case timeout < 0:
		return errors.New("the frame's timeout is 2^63 ns or more")
	case len(body) > maxInline:
		return fmt.Errorf("the frame's body is longer than %d bytes", maxInline)
	case flags == 0:
		f.body = body
	case len(body) != loanLen:
		return fmt.Errorf("the frame's loan has %d bytes instead of %d", len(body), loanLen)
	case binary.LittleEndian.Uint64(body[8:]) == 0:
		return errors.New("the frame lends an empty body")
	default:
		f.loan = loan{key: binary.LittleEndian.Uint64(body), size: binary.LittleEndian.Uint64(body[8:])}
	}
	f.status, f.timeout, f.method = outcome, timeout, method
	return nil
}
