// Package fiwire encodes and decodes the packets of libfabric's "udp;ofi_rxd"
// provider, as sent by little-endian hosts. It keeps no state, and endpoints
// and capture tools share it.
//
// The format has no magic number, length or checksum: a payload is whatever
// follows the headers in a datagram. Fields that libfabric leaves
// uninitialised decode as zero and are sent as zero. Decoders never panic,
// never allocate, and return slices of their input. Given a prefix of the
// headers they fill in what they can and fail with wire.ErrShort.
package fiwire

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/udpfab/udpfab/internal/wire"
)

var le = binary.LittleEndian

// ErrForeign is the one error from decoding that is not package wire's.
var ErrForeign = errors.New("not a libfabric rxd packet")

const (
	// Version is the first byte of every packet.
	Version = 2

	// MaxPacket bounds a datagram, whatever the path's MTU.
	MaxPacket = 1472
	// SegmentSize is the payload of every data packet but a transfer's last.
	SegmentSize = MaxPacket - DataLen
	// MaxTargets bounds the remote spans of one operation.
	MaxTargets = 4
	// MaxAtomic bounds the payload of an atomic, values to compare included.
	MaxAtomic = 1256
	// Window is the number of packets that libfabric leaves unacknowledged.
	Window = 128
)

// The sizes of the headers.
const (
	BaseLen = 16
	RTSLen  = 88
	DataLen = 32 // of a CTS and an ack too

	sourceLen = RTSLen - BaseLen - 8
	sarLen    = 24
	targetLen = 24
	atomicLen = 8

	atomicRead = 10 // the one AtomicOp that has no operands
)

// A Type says what a packet is.
type Type uint8

// The packet types. Those up to TypeCompare start an operation.
const (
	TypeMsg      Type = 0
	TypeTagged   Type = 1
	TypeRead     Type = 2
	TypeWrite    Type = 4
	TypeAtomic   Type = 6
	TypeFetch    Type = 7
	TypeCompare  Type = 8
	TypeRTS      Type = 9  // opens a session
	TypeCTS      Type = 10 // answers an RTS
	TypeAck      Type = 11
	TypeData     Type = 12 // continues the latest message or write
	TypeDataRead Type = 13 // answers a read, fetch or compare
)

var typeNames = [...]string{
	TypeMsg: "msg", TypeTagged: "tagged", TypeRead: "read_req", TypeWrite: "write",
	TypeAtomic: "atomic", TypeFetch: "atomic_fetch", TypeCompare: "atomic_compare",
	TypeRTS: "rts", TypeCTS: "cts", TypeAck: "ack", TypeData: "data", TypeDataRead: "data_read",
}

func (t Type) known() bool { return int(t) < len(typeNames) && typeNames[t] != "" }

func (t Type) String() string { return wire.Name(typeNames[:], t) }

// IsOp reports whether a packet of this type starts an operation.
func (t Type) IsOp() bool { return t <= TypeCompare }

// IsAtomic reports whether t is one of the three classes of atomics.
func (t Type) IsAtomic() bool { return t >= TypeAtomic && t <= TypeCompare }

// HasTargets reports whether an operation of this type names remote memory.
func (t Type) HasTargets() bool { return t >= TypeRead && t <= TypeCompare }

// Sequenced reports whether a packet of this type takes a sequence number.
func (t Type) Sequenced() bool { return t.IsOp() || t == TypeData || t == TypeDataRead }

// Flags say which headers an operation has.
type Flags uint16

// The flags. Decoding drops all others, which are the sender's private state.
const (
	HasData Flags = 0x01 // remote completion data is present
	HasTag  Flags = 0x10 // a tag is present; this, not the type, selects tagged matching
	Inline  Flags = 0x20 // the operation is this one packet, and has no SAR header
)

// A Packet is one datagram. A field that its Type lacks is zero.
type Packet struct {
	Type  Type
	Flags Flags  // operations
	Peer  uint32 // the id that the receiver chose for the sender; not in RTS or CTS
	Seq   uint64 // the packet's number; in an ack, the next one expected

	RTSAddr uint64         // RTS, CTS: the id that the RTS's sender chose for its recipient
	CTSAddr uint64         // CTS: the id that its sender chose for its recipient
	Source  netip.AddrPort // RTS: where to answer, without a zone

	Window uint16 // ack: how many packets may be unacknowledged; 0 after a refusal

	TxID  uint32 // SAR header and data packets: names the operation
	RxID  uint32 // data packets: ignored by libfabric; in an extended session, a read's wire.Status
	SegNo uint64 // data packets: counts from 0

	Tag, Data uint64
	Size      uint64 // SAR header: the bytes of the whole transfer
	NumSegs   uint64 // SAR header: its packets; for a read, those of the reply

	NumTargets         int
	Targets            [MaxTargets]wire.Span
	Datatype, AtomicOp uint32

	// Payload is what follows the headers. In an RTS, CTS or ack it is a
	// trailer, which libfabric ignores and never sends.
	Payload []byte
}

// HeaderLen returns the size of p without its payload.
func (p *Packet) HeaderLen() int {
	switch {
	case p.Type == TypeRTS:
		return RTSLen
	case !p.Type.IsOp():
		return DataLen
	}
	n := BaseLen + p.NumTargets*targetLen
	if p.Flags&HasTag != 0 {
		n += 8
	}
	if p.Flags&HasData != 0 {
		n += 8
	}
	if p.Flags&Inline == 0 {
		n += sarLen
	}
	if p.Type.IsAtomic() {
		n += atomicLen
	}
	return n
}

// Numbers returns how many sequence numbers p takes. That is 1 for every
// sequenced packet, except for an atomic whose NumSegs libfabric left over
// from an earlier operation: its sender skips that many.
func (p *Packet) Numbers() uint64 {
	switch {
	case !p.Type.Sequenced():
		return 0
	case p.Type.IsAtomic():
		return max(p.NumSegs, 1)
	}
	return 1
}

// Segments returns the number of data packets that carry n bytes.
func Segments(n uint64) uint64 {
	return n/SegmentSize + min(n%SegmentSize, 1)
}

// Append appends p's headers and payload to b.
func (p *Packet) Append(b []byte) []byte {
	b = append(b, Version, byte(p.Type))
	b = le.AppendUint64(le.AppendUint32(le.AppendUint16(b, uint16(p.Flags)), p.Peer), p.Seq)
	switch p.Type {
	case TypeRTS:
		var source [sourceLen]byte
		AppendName(source[:0], p.Source)
		b = append(le.AppendUint64(b, p.RTSAddr), source[:]...)
	case TypeCTS:
		b = le.AppendUint64(le.AppendUint64(b, p.RTSAddr), p.CTSAddr)
	case TypeAck:
		b = le.AppendUint64(le.AppendUint64(b, uint64(p.Window)<<32), 0)
	case TypeData, TypeDataRead:
		b = le.AppendUint64(le.AppendUint32(le.AppendUint32(b, p.TxID), p.RxID), p.SegNo)
	default:
		b = p.appendOp(b)
	}
	return append(b, p.Payload...)
}

func (p *Packet) appendOp(b []byte) []byte {
	if p.Flags&HasTag != 0 {
		b = le.AppendUint64(b, p.Tag)
	}
	if p.Flags&HasData != 0 {
		b = le.AppendUint64(b, p.Data)
	}
	if p.Flags&Inline == 0 {
		b = le.AppendUint32(le.AppendUint64(le.AppendUint64(b, p.Size), p.NumSegs), p.TxID)
		b = le.AppendUint32(b, uint32(p.NumTargets))
	}
	for _, s := range p.Targets[:p.NumTargets] {
		b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, s.Offset), s.Len), s.Key)
	}
	if p.Type.IsAtomic() {
		b = le.AppendUint32(le.AppendUint32(b, p.Datatype), p.AtomicOp)
	}
	return b
}

// PutData writes the header of a data packet to the start of b. It is the
// quick form of Append for the packets that make up most of a transfer.
func PutData(b []byte, t Type, peer uint32, seq uint64, txID, rxID uint32, segNo uint64) {
	_ = b[DataLen-1]
	le.PutUint64(b, Version|uint64(t)<<8|uint64(peer)<<32)
	le.PutUint64(b[8:], seq)
	le.PutUint64(b[16:], uint64(txID)|uint64(rxID)<<32)
	le.PutUint64(b[24:], segNo)
}

// An endpoint's name is a Linux socket address.
const (
	familyInet, nameLen4  = 2, 16
	familyInet6, nameLen6 = 10, 28
)

// AppendName appends the name by which libfabric knows an endpoint at a. A zone
// means nothing to another host, and is left out.
func AppendName(b []byte, a netip.AddrPort) []byte {
	if ip := a.Addr().Unmap(); ip.Is4() {
		v := ip.As4()
		b = binary.BigEndian.AppendUint16(le.AppendUint16(b, familyInet), a.Port())
		return le.AppendUint64(append(b, v[:]...), 0)
	}
	v := a.Addr().As16()
	b = binary.BigEndian.AppendUint16(le.AppendUint16(b, familyInet6), a.Port())
	return le.AppendUint32(append(le.AppendUint32(b, 0), v[:]...), 0)
}

// ParseName reads the name at the start of b. Like libfabric, it refuses the
// wildcard address and port 0.
func ParseName(b []byte) (netip.AddrPort, error) {
	if len(b) < nameLen4 {
		return netip.AddrPort{}, wire.ErrShort
	}
	var ip netip.Addr
	switch family := le.Uint16(b); {
	case family == familyInet && le.Uint64(b[8:]) == 0:
		ip = netip.AddrFrom4([4]byte(b[4:]))
	case family == familyInet6 && len(b) < nameLen6:
		return netip.AddrPort{}, wire.ErrShort
	case family == familyInet6:
		ip = netip.AddrFrom16([16]byte(b[8:])).Unmap()
	}
	port := binary.BigEndian.Uint16(b[2:])
	if !ip.IsValid() || ip.IsUnspecified() || port == 0 {
		return netip.AddrPort{}, wire.ErrMalformed
	}
	return netip.AddrPortFrom(ip, port), nil
}
