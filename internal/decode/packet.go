// Package decode finds the rxd packets among the datagrams of a capture, on
// either wire and any port, and describes them. Package flow draws conclusions
// from them, and package chart draws those.
package decode

import (
	"cmp"
	"errors"
	"slices"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// A Wire is one of rxd's two packet formats.
type Wire string

// The formats.
const (
	Native    Wire = "native"
	Libfabric Wire = "libfabric"
)

// A Packet is one sighting of an rxd packet in a capture, or of an ICMP error about one.
type Packet struct {
	// The Datagram is this packet alone, also of a train. Of the packet that an
	// ICMP error quotes, only a native header is decoded.
	pcap.Datagram
	Wire Wire

	// Copy says that the packet has been yielded before, as seen at another
	// Place. It was sent only once, so a copy is not to be shown or counted.
	Copy bool
	// Cut says that the snap length took some of the packet. Inferred says
	// that it took the header too, which is then worked out from the packet
	// before it in the train.
	Cut, Inferred bool
	// Err says why an endpoint would drop the packet.
	Err error

	Native    NativePacket
	Libfabric fiwire.Packet
}

// Marked reports whether the packet has ECN's "congestion experienced".
func (p *Packet) Marked() bool { return p.ECN == pcap.ECNMarked }

// A NativePacket is a packet of the native wire, as far as it can be read.
type NativePacket struct {
	wire.Header

	// Opaque says that the body is hidden: encrypted with a key that we lack, or not captured.
	Opaque  bool
	Frames  wire.Frames // of Data; a chunk whose header was cut has Len 0
	Records []Record    // that start in those frames
	Resend  bool        // a chunk or a segment was sent before
	Placed  bool        // enough was captured to tell which bytes the packet carries

	Cookie    bool // whether a Hello has one
	HasParams bool // whether Params could be read from a Hello or Welcome
	Params    wire.Params
}

// A Record is a record's header and its place.
type Record struct {
	wire.Record
	Lane   wire.Stream
	Offset uint64 // in the lane, which makes it the record's id
	Size   int    // of the header
}

// Chunks yields the chunks of a Data packet.
func (n *NativePacket) Chunks(yield func(*wire.Chunk) bool) {
	f := &n.Frames
	_ = (f.Has&wire.HasControl == 0 || yield(&f.Control)) &&
		(f.Has&wire.HasRequests == 0 || yield(&f.Requests)) &&
		(f.Has&wire.HasBody == 0 || yield(&f.Body))
}

// Probe reports whether the packet is a ping padded to test the path's MTU.
func (n *NativePacket) Probe() bool {
	return n.Frames.Has&^wire.HasAck == wire.HasPing && n.Len > wire.BaseMTU
}

// Parse reads b, which is the packet or else what was captured of it. The
// body of an encrypted packet stays Opaque.
func (n *NativePacket) Parse(b []byte) error {
	n.reset()
	if err := n.Header.Parse(b); err != nil {
		return err
	}
	body, cut := b[wire.HeaderLen:min(n.Len, len(b))], len(b) < n.Len
	var err error
	switch {
	case n.Type == wire.TypeHello:
		var h wire.Hello
		err = h.Parse(body)
		n.Cookie = h.Cookie != [wire.CookieLen]byte{}
		isScout := err == nil && len(h.Message) == 0 // It only tries a route.
		if !n.Sealed && !isScout && (err == nil || cut) {
			err = n.parseParams(h.Message)
		}
	case n.Type == wire.TypeWelcome && !n.Sealed:
		err = n.parseParams(body)
	case n.Type != wire.TypeData:
	case n.Sealed && n.Len < wire.HeaderLen+wire.TagLen:
		err = wire.ErrShort
	case n.Sealed || cut && len(body) == 0:
		n.Opaque = true
	default:
		err = n.parseFrames(body)
	}
	if cut && errors.Is(err, wire.ErrShort) {
		return nil
	}
	return err
}

func (n *NativePacket) reset() {
	n.Frames.Has, n.Records = 0, n.Records[:0]
	n.Frames.Segments, n.Frames.Statuses = n.Frames.Segments[:0], n.Frames.Statuses[:0]
	n.Opaque, n.Resend, n.Placed, n.Cookie, n.HasParams = false, false, false, false, false
}

func (n *NativePacket) parseParams(b []byte) error {
	err := n.Params.ParseVersion(n.Version, b)
	n.HasParams = err == nil
	return err
}

func (n *NativePacket) parseFrames(body []byte) error {
	n.Opaque = false
	n.Frames.Ack.Ranges = n.Frames.Ack.Ranges[:0]
	err := n.Frames.Parse(body)
	if len(n.Frames.Ack.Ranges) == 0 {
		n.Frames.Has &^= wire.HasAck
	}
	if errors.Is(err, wire.ErrMalformed) {
		n.reset()
		return err
	}
	if err != nil {
		dropCutFrame(&n.Frames)
	}
	n.Resend = slices.ContainsFunc(n.Frames.Segments, func(s wire.Segment) bool { return s.Resend })
	n.Placed = len(n.Frames.Segments) > 0
	for c := range n.Chunks {
		n.Resend, n.Placed = n.Resend || c.Resend, n.Placed || c.Len > 0
		if c.Stream < wire.MessageBody {
			err = cmp.Or(n.parseRecords(c), err)
		}
	}
	return err
}

func (n *NativePacket) parseRecords(c *wire.Chunk) error {
	for at := uint64(c.Skip); at < uint64(len(c.Data)); {
		r := Record{Lane: c.Stream, Offset: c.Offset + at}
		if spare := n.Records[len(n.Records):cap(n.Records)]; len(spare) > 0 {
			r.Spans = spare[0].Spans // reusing its memory saves an allocation
		}
		var err error
		r.Size, err = r.Parse(c.Data[at:])
		if err != nil || r.Kind.Lane() != c.Stream {
			return cmp.Or(err, wire.ErrMalformed)
		}
		n.Records = append(n.Records, r)
		at += uint64(r.Size) + r.Payload
	}
	return nil
}

// dropCutFrame forgets a frame of a stream whose fields the snap length may have cut.
func dropCutFrame(f *wire.Frames) {
	if last := len(f.Segments) - 1; last >= 0 && f.Segments[last].Len == 0 {
		f.Segments = f.Segments[:last]
	} else if last < 0 || len(f.Segments[last].Data) == f.Segments[last].Len {
		f.Statuses = f.Statuses[:max(len(f.Statuses)-1, 0)]
	}
}

// CallIn returns the open frame or the status of a call, if a segment starts the caller's
// bytes or has all of the server's. Other segments cannot be told from a connection's.
func CallIn(s *wire.Segment) (*callwire.Open, *callwire.Status) {
	for rest := s.Data; s.Offset == 0; {
		kind, size, start, _ := callwire.ParseHead(rest)
		if start == 0 || size > uint64(len(rest)-start) {
			break
		}
		payload := rest[start:][:size]
		rest = rest[start+len(payload):]
		if s.ID.OpenedBySender() {
			if open := new(callwire.Open); kind == callwire.KindOpen && open.Parse(payload) == nil {
				return open, nil
			}
			break
		}
		if status := new(callwire.Status); kind == callwire.KindStatus && s.Fin && len(rest) == 0 && status.Parse(payload) == nil {
			return nil, status
		}
	}
	return nil, nil
}
