// Package wire encodes and decodes the native protocol, which docs/protocol.md
// specifies. It keeps no state, and endpoints and capture tools share it.
//
// A packet is a Header and a body. The body of a Data packet is frames; the
// Chunk frames of the two lanes carry records. Decoders never panic, never
// allocate once their destination has grown, and return slices of their input.
// Given a prefix of valid input they fill in what they can and fail with ErrShort.
package wire

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/bits"
	"time"
)

var le = binary.LittleEndian

// Errors from decoding.
var (
	ErrShort     = errors.New("cut short")
	ErrForeign   = errors.New("not a native rxd packet")
	ErrVersion   = errors.New("unknown version")
	ErrMalformed = errors.New("malformed")
)

const (
	// Version is the protocol version that endpoints speak. This package also
	// reads the earlier ones, which are in captures.
	Version = 2

	// Every packet starts with these two bytes. To libfabric they read as an
	// opening of an unknown version, the one thing that it drops unharmed.
	Magic0, Magic1 = 0xfa, 0x09

	HeaderLen     = 24
	ContextOffset = 6  // where a link finds the receiving context
	TagLen        = 16 // the authentication tag that ends a sealed Data packet
	MaxPaths      = 8

	// MinMTU is the packet size that every path must carry: an IPv4 MTU of 576.
	MinMTU = 548
	// BaseMTU is the packet size that a path starts with, and that every endpoint takes.
	BaseMTU = 1200
	// MaxMTU is the largest UDP payload over IPv4.
	MaxMTU = 65507
)

// A Type says what follows the header.
type Type uint8

// The packet types. Only Data has a Path and a KeyPhase; but see Header.AsksForTLS.
const (
	TypeData    Type = iota
	TypeHello        // opens a session; Number is the initiator's id
	TypeRetry        // carries a cookie, to be repeated in the Hello
	TypeWelcome      // accepts a Hello; Number is the responder's id
	TypeRefuse       // turns a Hello down; Number is a Refusal
	TypeReset        // answers Data for an unknown session; Number is that session's id
	TypeTLS          // carries a Fragment; Number is the sender's id
)

var typeNames = [...]string{"data", "hello", "retry", "welcome", "refuse", "reset", "tls"}

func (t Type) String() string { return Name(typeNames[:], t) }

// Name looks v up in a table of names.
func Name[T ~uint8](names []string, v T) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return "unknown"
}

// A Header starts every packet.
type Header struct {
	Version  uint8
	Type     Type
	Sealed   bool
	KeyPhase bool
	Path     uint8
	To, From uint8  // the receiving and the sending context
	Len      int    // of the whole packet
	Session  uint64 // the id that the receiver chose; zero in Hello and Reset
	Number   uint64 // in Data, counts up on each path and is never reused

	// In Data, these take the top byte of the number.
	AckWait AckWait
	Demand  Demand
}

// AsksForTLS reports whether h is that of a Hello which a TLS handshake is to
// follow. The key phase says so, and an endpoint without TLS refuses such a
// Hello as one with the wrong secret.
func (h *Header) AsksForTLS() bool { return h.Type == TypeHello && h.Sealed && h.KeyPhase }

const (
	typeMask    = 0x07
	sealedBit   = 0x08
	keyPhaseBit = 0x10
	pathShift   = 5

	ackWaitShift = 56
	demandShift  = 60
)

// Put writes h to the start of b. A Version of zero stands for the current one.
func (h *Header) Put(b []byte) {
	_ = b[HeaderLen-1]
	bits := uint8(h.Type) | h.Path<<pathShift | bit(h.Sealed, sealedBit) | bit(h.KeyPhase, keyPhaseBit)
	b[0], b[1], b[2], b[3] = Magic0, Magic1, cmp.Or(h.Version, Version), bits
	le.PutUint16(b[4:], uint16(h.Len))
	b[6], b[7] = h.To, h.From
	le.PutUint64(b[8:], h.Session)
	le.PutUint64(b[16:], h.lastWord())
}

// lastWord returns the number, with the fields that share its eight bytes.
func (h *Header) lastWord() uint64 {
	return h.Number | uint64(h.AckWait)<<ackWaitShift | uint64(h.Demand)<<demandShift
}

// Append appends a packet with this header and the given body, setting h.Len.
func (h *Header) Append(b, body []byte) []byte {
	var room [HeaderLen]byte
	h.Len = HeaderLen + len(body)
	h.Put(room[:])
	return append(append(b, room[:]...), body...)
}

// Parse reads the header at the start of b. It does not compare h.Len with
// len(b). With ErrVersion the fields are set all the same: every version keeps
// this layout, so that it can be refused.
func (h *Header) Parse(b []byte) error {
	if len(b) < 2 || b[0] != Magic0 || b[1] != Magic1 {
		return ErrForeign
	}
	if len(b) < HeaderLen {
		return ErrShort
	}
	bits := b[3]
	h.Version, h.Type = b[2], Type(bits&typeMask)
	h.Sealed, h.KeyPhase, h.Path = bits&sealedBit != 0, bits&keyPhaseBit != 0, bits>>pathShift
	h.Len, h.To, h.From = int(le.Uint16(b[4:])), b[6], b[7]
	h.Session, h.Number = le.Uint64(b[8:]), le.Uint64(b[16:])
	h.AckWait, h.Demand = 0, 0
	if h.Type == TypeData {
		h.AckWait, h.Demand = AckWait(h.Number>>ackWaitShift&maxCode), Demand(h.Number>>demandShift)
		h.Number &= MaxInt
	}
	switch {
	case h.Version == 0 || h.Version > Version:
		return ErrVersion
	case h.Type > TypeTLS || h.Len < HeaderLen:
		return ErrMalformed
	}
	return nil
}

// A Refusal is the reason in a Refuse packet.
type Refusal uint8

// The reasons. RefusedWire answers a packet of another protocol, and so has no session.
const (
	NotRefused Refusal = iota
	RefusedVersion
	RefusedWire
	RefusedByPolicy
	RefusedFull
	RefusedClosing
	RefusedContext
	RefusedNeedsSecret
	RefusedHasNoSecret
	RefusedWrongSecret
	RefusedNeedsCertificate
	RefusedHasNoCertificate
	RefusedUsesSecret
	RefusedUnexpectedPeer
)

var refusalNames = [...]string{
	RefusedVersion:     "it speaks another version of the protocol, so one side needs an upgrade of udpfab",
	RefusedWire:        "it speaks the other wire format (one side is Native, the other Libfabric)",
	RefusedByPolicy:    "its Accept function turned this address down",
	RefusedFull:        "it has reached its MaxPeers",
	RefusedClosing:     "it is shutting down",
	RefusedContext:     "it has no such context",
	RefusedNeedsSecret: "it requires a secret, and this endpoint has none",
	RefusedHasNoSecret: "it has no secret, and this endpoint requires one",
	RefusedWrongSecret: "the two secrets most likely differ",

	RefusedNeedsCertificate: "it requires a certificate, and this endpoint does not use TLS",
	RefusedHasNoCertificate: "it has no certificate or secret, and this endpoint requires a certificate",
	RefusedUsesSecret:       "it uses a secret, and this endpoint requires a certificate",
	RefusedUnexpectedPeer:   "it has inserted this endpoint's address, and the certificate does not pass for the name that it expects there",
}

func (r Refusal) String() string { return Name(refusalNames[:], r) }

// An AckWait is how long the sender of a Data packet can wait for its ack. It
// is a power of two of microseconds, up to about 33 ms. The zero value is AckNow.
type AckWait uint8

// AckNow asks for the ack at once.
const AckNow AckWait = 0

// maxCode is the largest AckWait and the largest Demand, which share a byte.
const maxCode = 15

// AckWaitOf returns the longest wait that does not pass d.
func AckWaitOf(d time.Duration) AckWait {
	return AckWait(min(bits.Len64(uint64(max(0, d.Microseconds()))>>1), maxCode))
}

// Duration returns the wait.
func (w AckWait) Duration() time.Duration {
	if w == AckNow {
		return 0
	}
	return time.Microsecond << w
}

// A Demand is the window that the sender of a Data packet could fill with the
// bytes that wait behind it. It is a power of two of KiB, up to 16 MiB, or zero.
type Demand uint8

// DemandOf returns the least demand that covers so many bytes, or else the largest.
func DemandOf(bytes uint64) Demand {
	if bytes == 0 {
		return 0
	}
	return Demand(min(1+bits.Len64((bytes-1)/WindowUnit), maxCode))
}

// Bytes returns the window.
func (d Demand) Bytes() uint64 {
	if d == 0 {
		return 0
	}
	return WindowUnit << (d - 1)
}
