package fiwire

import "github.com/udpfab/udpfab/internal/wire"

// ProbeSeq is a sequence number that no session reaches. A data packet with it
// is a probe: any receiver discards it and answers with an ack.
const ProbeSeq = 1 << 63

// IsProbe reports whether p only asks for an ack. A Report echoes its SegNo.
func (p *Packet) IsProbe() bool { return p.Type == TypeData && p.Seq == ProbeSeq }

// IsFiller reports whether p starts a write to no target at all, which uses up
// the sequence numbers of an operation that the receiver refused.
func (p *Packet) IsFiller() bool { return p.Type == TypeWrite && p.NumTargets == 0 }

// An Offer is the trailer of an RTS or CTS from an endpoint that has the
// extension. A session is extended if both sides make one.
type Offer struct {
	Window uint16 // the packets that its sender can take at once
	Known  uint32 // in an RTS that checks on an open session, the recipient's id; else 0
}

const (
	offerMagic = "udpfab\x00\x01"
	// OfferLen is the size of an Offer.
	OfferLen = 16
)

// Append appends the trailer.
func (o Offer) Append(b []byte) []byte {
	return le.AppendUint32(le.AppendUint32(append(b, offerMagic...), uint32(o.Window)), o.Known)
}

// ParseOffer reads the Payload of an RTS or CTS and reports whether it is an offer.
func ParseOffer(b []byte) (Offer, bool) {
	if len(b) < OfferLen || string(b[:len(offerMagic)]) != offerMagic {
		return Offer{}, false
	}
	return Offer{Window: le.Uint16(b[8:]), Known: le.Uint32(b[12:])}, true
}

// A State is what a Report says of its sender.
type State uint8

// The states.
const (
	Ready   State = iota
	Busy          // it holds the next packet, and has no room to act on it yet
	Refused       // it turns the next packet's operation down, and waits for a filler
	Closed        // it has closed
	Unknown       // it has no such session
)

// A Report is the trailer of an ack in an extended session. An ack without one
// has the zero Report.
type Report struct {
	State  State
	Status wire.Status // why it Refused
	Echo   uint64      // the SegNo of the probe that this answers, or 0
	Held   []byte      // bit i%8 of byte i/8 is set if it holds packet Seq+i
}

// ReportLen is the size of a Report without Held.
const ReportLen = 16

// Append appends the trailer, which is empty for the zero Report.
func (r *Report) Append(b []byte) []byte {
	if r.State == Ready && r.Echo == 0 && len(r.Held) == 0 {
		return b
	}
	b = le.AppendUint64(b, uint64(r.State)|uint64(r.Status)<<8)
	return append(le.AppendUint64(b, r.Echo), r.Held...)
}

// Parse reads the Payload of an ack.
func (r *Report) Parse(b []byte) error {
	*r = Report{}
	switch {
	case len(b) == 0:
		return nil
	case len(b) < ReportLen:
		return wire.ErrShort
	case State(b[0]) > Unknown || State(b[0]) == Refused && wire.Status(b[1]) == wire.OK:
		return wire.ErrMalformed
	}
	*r = Report{State: State(b[0]), Status: wire.Status(b[1]), Echo: le.Uint64(b[8:]), Held: b[ReportLen:]}
	return nil
}
