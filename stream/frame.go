package stream

import (
	"encoding/binary"
	"fmt"
)

// This file is the wire format, which docs/stream.md describes.

const (
	version = 1

	// helloTag marks the empty message that opens a trunk. It spells "udpfabst".
	// The message's Data has the version above the trunk's id.
	helloTag = 0x7564706661627374
	idBits   = 56
	idMask   = 1<<idBits - 1

	// maxMessage is the most that rxd sends without first asking the receiver.
	maxMessage = 64 << 10

	messageHeaderLen = 4
	frameHeaderLen   = 9
)

// A frameKind says what a frame means, and what its value is.
type frameKind uint8

const (
	frameOpen       frameKind = 1 + iota
	frameAccept               // the connection is in the listener's queue
	frameRefuse               // the value is a refusal
	frameData                 // the value is the number of bytes that follow
	frameWindow               // the value is how many more bytes may be sent
	frameBlocked              // the sender has more than its window allows
	frameCloseWrite           // the sender writes no more
	frameClose                // the sender neither writes nor reads any more
	frameDrop                 // the listener has closed before the connection was accepted
	frameEnd                  // the dialler has no more use for the trunk
)

// A refusal says why a connection was not accepted.
type refusal uint32

const (
	refusedNoListener refusal = 1 + iota
	refusedBacklog
	refusedConns
)

func (r refusal) Error() string {
	switch r {
	case refusedNoListener:
		return "the peer is not listening"
	case refusedBacklog:
		return "the peer's accept queue is full"
	case refusedConns:
		return "the peer takes no more connections from this transport"
	}
	return fmt.Sprintf("the peer gave reason %d", uint32(r))
}

// A resetReason is the Data of the empty message that breaks off a trunk.
type resetReason uint64

const (
	resetUnknown resetReason = 1 + iota
	resetVersion
	resetTrunks
	resetViolation
)

func (r resetReason) Error() string {
	switch r {
	case resetUnknown:
		return "the peer no longer knows these connections"
	case resetVersion:
		return fmt.Sprintf("the peer does not speak version %d of the stream protocol", version)
	case resetTrunks:
		return "the peer takes no more trunks from this address"
	case resetViolation:
		return "the peer says that we broke the stream protocol"
	}
	return fmt.Sprintf("the peer gave reason %d", uint64(r))
}

// A violation is a rule that the peer has broken.
type violation string

func (v violation) Error() string { return "the peer broke the stream protocol: " + string(v) }

// A frame is one event of one connection.
type frame struct {
	kind  frameKind
	conn  uint32
	value uint32
	data  []byte // of frameData
}

func (f frame) appendTo(b []byte) []byte {
	b = append(b, byte(f.kind))
	b = binary.LittleEndian.AppendUint32(b, f.conn)
	b = binary.LittleEndian.AppendUint32(b, f.value)
	return append(b, f.data...)
}

// parseFrame returns the first frame of b, whose data stays in b.
func parseFrame(b []byte) (f frame, rest []byte, err error) {
	if len(b) < frameHeaderLen {
		return frame{}, nil, violation("a frame is cut short")
	}
	f = frame{kind: frameKind(b[0]), conn: binary.LittleEndian.Uint32(b[1:]), value: binary.LittleEndian.Uint32(b[5:])}
	rest = b[frameHeaderLen:]
	switch {
	case f.kind < frameOpen || f.kind > frameEnd:
		return frame{}, nil, violation(fmt.Sprintf("a frame of the unknown kind %d", f.kind))
	case f.kind != frameData:
		return f, rest, nil
	case f.value == 0 || uint64(f.value) > uint64(len(rest)):
		return frame{}, nil, violation(fmt.Sprintf("a data frame of %d bytes where %d are left", f.value, len(rest)))
	}
	f.data = rest[:f.value]
	return f, rest[f.value:], nil
}

func appendMessageHeader(b []byte, number uint32) []byte {
	return binary.LittleEndian.AppendUint32(b, number)
}

// parseMessageHeader returns a message's number within its trunk, and its frames.
func parseMessageHeader(b []byte) (number uint32, frames []byte, err error) {
	if len(b) < messageHeaderLen {
		return 0, nil, violation("a message is cut short")
	}
	return binary.LittleEndian.Uint32(b), b[messageHeaderLen:], nil
}
