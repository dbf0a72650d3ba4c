package fiwire

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
)

// Parse reads the datagram b, or as much of one as a capture kept. It checks
// what the headers alone can show; Check compares them with the length.
func (p *Packet) Parse(b []byte) error {
	*p = Packet{}
	if len(b) > 0 && b[0] != Version {
		return ErrForeign
	}
	if len(b) < 2 {
		return wire.ErrShort
	}
	p.Type = Type(b[1])
	if !p.Type.known() {
		return wire.ErrMalformed
	}
	r := wire.Reader{Data: b}
	first, seq := r.U64(), r.U64()
	if p.Type != TypeRTS && p.Type != TypeCTS {
		p.Peer, p.Seq = uint32(first>>32), seq
	}
	var err error
	switch p.Type {
	case TypeRTS:
		p.RTSAddr = r.U64()
		p.Source, err = ParseName(r.Bytes(sourceLen))
		if _, ok := ParseOffer(r.Rest()); ok {
			err = nil // only libfabric needs the name
		}
	case TypeCTS:
		p.RTSAddr, p.CTSAddr = r.U64(), r.U64()
	case TypeAck:
		p.Window = uint16(r.U64() >> 32)
		r.U64()
	case TypeData, TypeDataRead:
		ids := r.U64()
		p.TxID, p.RxID, p.SegNo = uint32(ids), uint32(ids>>32), r.U64()
	default:
		p.Flags = Flags(first>>16) & (HasData | HasTag | Inline)
		err = p.parseOp(&r)
	}
	if r.Err != nil {
		return r.Err
	}
	p.Payload = r.Rest()
	return err
}

func (p *Packet) parseOp(r *wire.Reader) error {
	if p.Flags&HasTag != 0 {
		p.Tag = r.U64()
	}
	if p.Flags&HasData != 0 {
		p.Data = r.U64()
	}
	targets := 1
	if p.Flags&Inline == 0 {
		p.Size, p.NumSegs = r.U64(), r.U64()
		v := r.U64()
		p.TxID, targets = uint32(v), int(uint8(v>>32))
	}
	if !p.Type.HasTargets() {
		return nil
	}
	if targets == 0 && p.Type != TypeWrite || targets > MaxTargets {
		return wire.ErrMalformed
	}
	p.NumTargets = targets
	for i := range targets {
		p.Targets[i] = wire.Span{Offset: r.U64(), Len: r.U64(), Key: r.U64()}
	}
	if p.Type.IsAtomic() {
		v := r.U64()
		p.Datatype, p.AtomicOp = uint32(v), uint32(v>>32)
	}
	return nil
}

// Len returns the bytes that an operation moves, given the length of its
// datagram. For an atomic they are those of the remote memory.
func (p *Packet) Len(datagram int) uint64 {
	switch {
	case p.Flags&Inline == 0:
		return p.Size
	case p.Type.IsAtomic():
		return p.Targets[0].Len
	}
	return uint64(max(datagram-p.HeaderLen(), 0))
}

// Check returns wire.ErrMalformed unless the headers, which Parse has accepted,
// agree with each other and with the length of the datagram.
func (p *Packet) Check(datagram int) error {
	payload := datagram - p.HeaderLen()
	ok := payload >= 0 && datagram <= MaxPacket
	switch {
	case !ok:
	case p.Type == TypeRTS:
		ok = uint32(p.RTSAddr) != 0
	case p.Type == TypeCTS:
		ok = uint32(p.RTSAddr) != 0 && uint32(p.CTSAddr) != 0
	case p.Type.IsOp():
		ok = p.Peer != 0 && p.checkOp(p.Len(datagram), uint64(payload))
	default:
		ok = p.Peer != 0
	}
	if !ok {
		return wire.ErrMalformed
	}
	return nil
}

func (p *Packet) checkOp(size, payload uint64) bool {
	var room uint64
	for _, s := range p.Targets[:p.NumTargets] {
		if s.Len > wire.MaxInt {
			return false
		}
		room += s.Len
	}
	if size > wire.MaxInt || p.NumTargets > 0 && room < size {
		return false
	}
	inline := p.Flags&Inline != 0
	switch p.Type {
	case TypeRead:
		return !inline && payload == 0 && p.NumSegs == Segments(size)
	case TypeAtomic:
		return payload == size && p.NumSegs <= wire.MaxInt
	case TypeFetch:
		return !inline && size <= SegmentSize && p.NumSegs <= wire.MaxInt &&
			(payload == size || payload == 0 && p.AtomicOp == atomicRead)
	case TypeCompare:
		return !inline && payload == 2*size && p.NumSegs <= wire.MaxInt
	}
	return inline || payload <= size && p.NumSegs == 1+Segments(size-payload)
}

// Recognize reports whether a datagram of the given length, of which b is the
// start, looks like this wire. The format has little redundancy, so only an RTS
// is near proof; for other packets, several in one flow should agree.
func Recognize(b []byte, datagram int) bool {
	var p Packet
	switch err := p.Parse(b); {
	case err == nil:
		return p.Check(datagram) == nil && plausible(&p, b)
	case errors.Is(err, wire.ErrShort):
		return len(b) >= BaseLen && len(b) < datagram && datagram >= p.HeaderLen() &&
			datagram <= MaxPacket && plausible(&p, b)
	}
	return false
}

// plausible applies what holds of real traffic, though no receiver insists on it.
func plausible(p *Packet, b []byte) bool {
	const maxSeq = 1 << 48
	switch flags := le.Uint16(b[2:]); {
	case p.Type.IsOp():
		return flags < 0x80 && p.Seq < maxSeq && (p.Type == TypeTagged) == (p.Flags&HasTag != 0)
	case p.IsProbe():
		return flags == 0
	case p.Type.Sequenced():
		return flags < 0x80 && p.Seq < maxSeq && p.SegNo <= p.Seq
	case p.Type == TypeAck:
		return p.Seq < maxSeq && !errors.Is(new(Report).Parse(p.Payload), wire.ErrMalformed)
	case p.Type == TypeCTS && (p.RTSAddr|p.CTSAddr)>>32 != 0:
		return false // No packet could carry such ids. The other fields are uninitialised, so only these tell it from noise.
	}
	// A trailer is an offer, or as much of one as was kept.
	n := min(len(p.Payload), len(offerMagic))
	return string(p.Payload[:n]) == offerMagic[:n]
}
