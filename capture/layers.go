package capture

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/google/gopacket"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// The layer types. gopacket leaves the numbers from 2000 up to applications;
// these start from the number of rxdping's port.
var (
	LayerTypeNative    = register(7471, "RXD", func() layer { return new(Native) })
	LayerTypeLibfabric = register(7472, "LibfabricRXD", func() layer { return new(Libfabric) })
)

type layer interface {
	gopacket.Layer
	gopacket.DecodingLayer
}

func register(number int, name string, newLayer func() layer) gopacket.LayerType {
	decoder := func(data []byte, p gopacket.PacketBuilder) error {
		l := newLayer()
		if err := l.DecodeFromBytes(data, p); err != nil {
			return err
		}
		p.AddLayer(l)
		return p.NextDecoder(l.LayerType())
	}
	return gopacket.RegisterLayerType(number, gopacket.LayerTypeMetadata{Name: name, Decoder: gopacket.DecodeFunc(decoder)})
}

// A carriage is one packet of a train, together with the packets that follow it.
type carriage struct{ contents, rest []byte }

// LayerContents returns the bytes of the packet.
func (c *carriage) LayerContents() []byte { return c.contents }

// LayerPayload returns the packets that follow this one in its train.
func (c *carriage) LayerPayload() []byte { return c.rest }

// A Span is a range of a peer's registered memory.
type Span struct{ Key, Offset, Len uint64 }

func appendSpans(dst []Span, src []wire.Span) []Span {
	for _, s := range src {
		dst = append(dst, Span(s))
	}
	return dst
}

// Native is a packet of the native wire, as a [gopacket.DecodingLayer].
// docs/protocol.md explains its fields. It refers to the bytes that it was
// decoded from, and is not safe for concurrent use.
type Native struct {
	carriage

	Type     string // "data", "hello", "retry", "welcome", "refuse", "reset" or "tls"
	Sealed   bool   // the body is encrypted
	KeyPhase bool   // flips at each key update
	Path     uint8  // each path numbers its own packets
	From, To uint8  // contexts of a scalable endpoint
	Session  uint64 // the id that the receiver chose
	Number   uint64 // of a data packet; other types keep an id or a reason here

	// The rest is the body of a data packet that is not encrypted.
	Acked         [][2]uint64   // first and last packet numbers, highest first
	AckHold       time.Duration // how long the sender held the ack back
	Ping, Goodbye bool
	Chunks        []Chunk
	Records       []Record // those that start in Chunks

	parsed decode.NativePacket
}

// A Chunk is some bytes of one of a session's streams.
type Chunk struct {
	Stream string // "requests", "control", "message-body" or "read-body"
	Resend bool   // these bytes were sent before
	ID     uint64 // of a body: the Offset of its operation's record
	Offset uint64 // in the stream or body
	Data   []byte // as far as it was captured
}

// A Record is the header of an operation, or of what answers one.
type Record struct {
	Kind      string // "message", "write", "reply", "credit" and so on
	Offset    uint64 // in its stream
	ID        uint64 // the Offset of the record that it answers or aborts
	Len       uint64 // of the operation; in a grant or a credit, what is allowed
	Tag, Data uint64
	Spans     []Span
}

// LayerType returns [LayerTypeNative].
func (*Native) LayerType() gopacket.LayerType { return LayerTypeNative }

// CanDecode returns [LayerTypeNative].
func (*Native) CanDecode() gopacket.LayerClass { return LayerTypeNative }

// NextLayerType returns [LayerTypeNative], for the rest of a train.
func (*Native) NextLayerType() gopacket.LayerType { return LayerTypeNative }

// DecodeFromBytes decodes the first packet in data. Of one that a snap length
// cut after its header it decodes what is there, and tells df.
func (n *Native) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	p := &n.parsed
	if err := p.Parse(data); err != nil {
		if errors.Is(err, wire.ErrShort) {
			df.SetTruncated()
		}
		return fmt.Errorf("native rxd packet: %w", err)
	}
	if p.Len > len(data) {
		df.SetTruncated()
	}
	size, has := min(p.Len, len(data)), p.Frames.Has
	n.carriage = carriage{data[:size], data[size:]}
	n.Type, n.Sealed, n.KeyPhase, n.Path = p.Type.String(), p.Sealed, p.KeyPhase, p.Path
	n.From, n.To, n.Session, n.Number = p.From, p.To, p.Session, p.Number
	n.Ping, n.Goodbye = has&wire.HasPing != 0, has&wire.HasGoodbye != 0
	n.Acked, n.AckHold, n.Chunks, n.Records = n.Acked[:0], 0, n.Chunks[:0], n.Records[:0]
	if has&wire.HasAck != 0 {
		n.AckHold = p.Frames.Ack.Hold
		for _, r := range p.Frames.Ack.Ranges {
			n.Acked = append(n.Acked, [2]uint64{r.Lo, r.Hi - 1})
		}
	}
	for c := range p.Chunks {
		n.Chunks = append(n.Chunks, Chunk{c.Stream.String(), c.Resend, c.ID, c.Offset, c.Data})
	}
	for _, r := range p.Records {
		n.Records = append(n.Records, Record{r.Kind.String(), r.Offset, r.ID, r.Len, r.Tag, r.Data, appendSpans(nil, r.Spans)})
	}
	return nil
}

// Libfabric is a packet of libfabric's "udp;ofi_rxd" provider, as a
// [gopacket.DecodingLayer]. Fields that its Type lacks are zero. It refers to
// the bytes that it was decoded from, and is not safe for concurrent use.
type Libfabric struct {
	carriage

	Type string // "rts", "cts", "ack", "msg", "tagged", "write", "read_req", "data" and so on
	Peer uint32 // the id that the receiver chose for the sender
	Seq  uint64 // in an ack, the next one expected

	RTSAddr, CTSAddr uint64         // the ids that a handshake exchanges
	Source           netip.AddrPort // that an rts claims
	Window           uint16         // of an ack, in packets

	// These join the packets of one operation.
	TxID           uint32
	SegNo, NumSegs uint64

	Len                uint64 // of the whole operation that this packet starts
	Tag, Data          uint64
	Spans              []Span
	Datatype, AtomicOp uint32
	Payload            []byte
}

// LayerType returns [LayerTypeLibfabric].
func (*Libfabric) LayerType() gopacket.LayerType { return LayerTypeLibfabric }

// CanDecode returns [LayerTypeLibfabric].
func (*Libfabric) CanDecode() gopacket.LayerClass { return LayerTypeLibfabric }

// NextLayerType returns [LayerTypeLibfabric], for the rest of a train.
func (*Libfabric) NextLayerType() gopacket.LayerType { return LayerTypeLibfabric }

// DecodeFromBytes decodes the first packet in data. The format has no length
// field, so a payload that a snap length cut passes for a short one.
func (l *Libfabric) DecodeFromBytes(data []byte, df gopacket.DecodeFeedback) error {
	size := decode.LibfabricSize(data, len(data))
	var p fiwire.Packet
	if err := p.Parse(data[:size]); err != nil {
		if errors.Is(err, wire.ErrShort) {
			df.SetTruncated()
		}
		return fmt.Errorf("libfabric rxd packet: %w", err)
	}
	*l = Libfabric{
		carriage: carriage{data[:size], data[size:]},
		Type:     p.Type.String(), Peer: p.Peer, Seq: p.Seq,
		RTSAddr: p.RTSAddr, CTSAddr: p.CTSAddr, Source: p.Source, Window: p.Window,
		TxID: p.TxID, SegNo: p.SegNo, NumSegs: p.NumSegs,
		Len: p.Len(size), Tag: p.Tag, Data: p.Data, Spans: appendSpans(l.Spans[:0], p.Targets[:p.NumTargets]),
		Datatype: p.Datatype, AtomicOp: p.AtomicOp, Payload: p.Payload,
	}
	return nil
}
