package decodetest

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// A Script is a conversation between two hosts, written packet by packet.
type Script struct {
	A, B      *Host
	Now       time.Duration
	Datagrams []Datagram
	KeyLog    bytes.Buffer
	ids       uint64
}

// A Host is one end of a Script.
type Host struct {
	Addr    netip.AddrPort
	Session uint64 // in the Data that it sends
	Next    uint64 // its next packet number
	Path    uint8
	Lanes   [2]uint64 // the next offset in each

	script *Script
	peer   *Host
	key    *wire.Key
	phase  bool
}

// NewScript returns an empty conversation between two addresses.
func NewScript(a, b string) *Script {
	s := &Script{ids: 0x1111_0000_0000_0000 + uint64(netip.MustParseAddrPort(a).Port())<<24}
	s.A, s.B = &Host{Addr: netip.MustParseAddrPort(a), script: s}, &Host{Addr: netip.MustParseAddrPort(b), script: s}
	s.A.peer, s.B.peer = s.B, s.A
	return s
}

// Wait lets time pass.
func (s *Script) Wait(d time.Duration) { s.Now += d }

// Lose takes back the last packet, as if it was lost before the capture point.
func (s *Script) Lose() { s.Datagrams = s.Datagrams[:len(s.Datagrams)-1] }

// Raw sends any bytes.
func (h *Host) Raw(b []byte) {
	h.script.Datagrams = append(h.script.Datagrams, Datagram{h.script.Now, h.Addr, h.peer.Addr, b})
}

// Packet sends a native packet as it is given.
func (h *Host) Packet(header wire.Header, body []byte) { h.Raw(header.Append(nil, body)) }

// Hello sends a Hello, and returns its id.
func (h *Host) Hello(query uint64) uint64 {
	h.script.ids++
	h.hello(h.script.ids, wire.Hello{Message: params(query)})
	return h.script.ids
}

func (h *Host) hello(id uint64, body wire.Hello) {
	h.Packet(wire.Header{Type: wire.TypeHello, Sealed: h.key != nil, Number: id}, body.Append(nil))
}

func params(query uint64) []byte {
	p := wire.Params{Lease: time.Minute, Credit: 300_000, Window: 1 << 20, MaxMTU: 9000, Query: query}
	if query != 0 {
		p.Endpoint = 1<<63 + 9
	}
	return p.Append(nil)
}

// Handshake plays the four packets of an opening or a query, 10 µs apart.
func (h *Host) Handshake(query, answer, responder uint64) {
	const step = 10 * time.Microsecond
	s, id, cookie := h.script, h.Hello(query), [wire.CookieLen]byte{1, 2, 3}
	s.Wait(step)
	h.peer.Packet(wire.Header{Type: wire.TypeRetry, Session: id}, cookie[:])
	s.Wait(step)
	h.hello(id, wire.Hello{Cookie: cookie, Message: params(query)})
	s.Wait(step)
	h.peer.Packet(wire.Header{Type: wire.TypeWelcome, Sealed: h.key != nil, Session: id, Number: responder}, params(answer))
	s.Wait(step)
}

// Open opens a session, in which each side has then sent its packet 0.
func (h *Host) Open(encrypted bool) {
	s := h.script
	s.ids++
	h.Session, h.peer.Session = s.ids, s.ids+1 // Handshake takes the next id.
	for _, e := range []*Host{h, h.peer} {
		*e = (Host{Addr: e.Addr, Session: e.Session, script: s, peer: e.peer})
		if key := [wire.KeyLen]byte{byte(e.Addr.Port())}; encrypted {
			e.key = wire.NewKey(key)
			fmt.Fprintf(&s.KeyLog, "RXD_TRAFFIC_KEY %016x %x\n", e.Session, key)
		}
	}
	h.Handshake(0, 0, h.Session)
	h.Send(Ping)
	s.Wait(10 * time.Microsecond)
	h.peer.Send(Ack(0, 1))
}

// Rekey moves to the next key.
func (h *Host) Rekey() { h.key, h.phase = h.key.Next(), !h.phase }

// Send sends a Data packet of some frames, and returns its number.
func (h *Host) Send(frames ...[]byte) uint64 {
	body := bytes.Join(frames, nil)
	header := wire.Header{Sealed: h.key != nil, KeyPhase: h.phase, Path: h.Path, Session: h.Session, Number: h.Next}
	if h.key == nil {
		h.Packet(header, body)
	} else {
		packet := header.Append(nil, append(body, make([]byte, wire.TagLen)...))
		h.key.Seal(&header, packet)
		h.Raw(packet)
	}
	h.Next++
	return header.Number
}

// AckAll acknowledges every packet that the peer has sent.
func (h *Host) AckAll(frames ...[]byte) { h.Send(append([][]byte{Ack(0, h.peer.Next)}, frames...)...) }

// Frames that have no arguments.
var Ping, Goodbye = wire.AppendPing(nil), wire.AppendGoodbye(nil, 0)

// Probe returns the frames of an MTU probe that makes a plain packet of size bytes.
func Probe(size int) []byte {
	return append(wire.AppendPing(nil), make([]byte, size-wire.HeaderLen-1)...)
}

// Ack returns an ack of half-open ranges, given as pairs, highest first.
func Ack(bounds ...uint64) []byte {
	a := wire.Ack{Window: 1 << 20}
	for i := 0; i < len(bounds); i += 2 {
		a.Ranges = append(a.Ranges, wire.Range{Lo: bounds[i], Hi: bounds[i+1]})
	}
	return a.Append(nil, 1000)
}

// Chunk returns a chunk frame.
func Chunk(s wire.Stream, resend bool, id, offset uint64, skip int, data []byte) []byte {
	b := append(wire.AppendChunk(nil, s, resend, id, offset), data...)
	wire.FinishChunk(b, s, skip, len(data))
	return b
}

// Body returns a chunk of n bytes of a message's body.
func Body(resend bool, id, offset uint64, n int) []byte {
	return Chunk(wire.MessageBody, resend, id, offset, 0, bytes.Repeat([]byte{0xb0}, n))
}

// Segment returns a frame with the bytes of s.Data.
func Segment(s wire.Segment) []byte {
	s.Len = len(s.Data)
	header := s.AppendHeader(nil)
	s.Finish(header)
	return append(header, s.Data...)
}

// Status returns a stream's status frame.
func Status(s wire.StreamStatus) []byte { return s.Append(nil) }

// Encode returns a record with its payload.
func Encode(r wire.Record) []byte {
	if r.Kind == wire.Message {
		r.Payload = r.Len
	}
	return append(r.Append(nil, r.ID, r.Status, r.Payload), bytes.Repeat([]byte{'m'}, int(r.Payload))...)
}

// Records returns the next chunk of the lane that these records belong to.
func (h *Host) Records(rs ...wire.Record) []byte {
	var data []byte
	for _, r := range rs {
		data = append(data, Encode(r)...)
	}
	lane := rs[0].Kind.Lane()
	h.Lanes[lane] += uint64(len(data))
	return Chunk(lane, false, 0, h.Lanes[lane]-uint64(len(data)), 0, data)
}

// Record returns a record that has only a kind and a length.
func Record(kind wire.Kind, n uint64) wire.Record {
	return wire.Record{Op: wire.Op{Kind: kind, Len: n}}
}

// Fabric sends a packet on libfabric's wire, filling in the peer's id.
func (h *Host) Fabric(p fiwire.Packet) {
	p.Peer, p.Source = 1, h.Addr
	h.Raw(p.Append(nil))
}

// FabricOpen plays a handshake on libfabric's wire.
func (h *Host) FabricOpen() {
	h.Fabric(fiwire.Packet{Type: fiwire.TypeRTS, RTSAddr: 1})
	h.script.Wait(10 * time.Microsecond)
	h.peer.Fabric(fiwire.Packet{Type: fiwire.TypeCTS, RTSAddr: 1, CTSAddr: 1})
	h.Next = 0
}

// FabricSend sends a message of n bytes on libfabric's wire.
func (h *Host) FabricSend(n int) {
	p := fiwire.Packet{Type: fiwire.TypeMsg, Flags: fiwire.Inline}
	if n > fiwire.MaxPacket-fiwire.BaseLen {
		p.Flags, p.Size = 0, uint64(n)
		p.NumSegs = 1 + fiwire.Segments(uint64(n-(fiwire.MaxPacket-p.HeaderLen())))
	}
	for segment := uint64(0); ; segment++ {
		p.Seq, p.Payload = h.Next, bytes.Repeat([]byte{'f'}, min(n, fiwire.MaxPacket-p.HeaderLen()))
		h.Fabric(p)
		h.Next++
		n -= len(p.Payload)
		if n == 0 {
			return
		}
		p = fiwire.Packet{Type: fiwire.TypeData, SegNo: segment}
	}
}

// FabricAck says which packet the host expects next.
func (h *Host) FabricAck(next uint64) {
	h.Fabric(fiwire.Packet{Type: fiwire.TypeAck, Seq: next, Window: fiwire.Window})
}

// Sample returns a native conversation over IPv4 and then a libfabric one over
// IPv6, which between them have every kind of packet, frame and record.
func Sample() []Datagram {
	native := nativeSample()
	return append(native.Datagrams, fabricSample(native.Now).Datagrams...)
}

var spans = []wire.Span{{Key: 0xfedcba9876543210, Offset: 4096, Len: 8}, {Key: 2, Offset: 1 << 40, Len: 8}}

func nativeSample() *Script {
	s := NewScript("10.0.0.1:40000", "10.0.0.2:7471")
	a, b := s.A, s.B
	step := func() { s.Wait(50 * time.Microsecond) }
	b.Packet(wire.Header{Type: wire.TypeRefuse, Session: a.Hello(0), Number: uint64(wire.RefusedFull)}, nil)
	step()
	a.Open(false)
	op := func(kind wire.Kind, flags wire.Flags, n, payload uint64) wire.Record {
		return wire.Record{Op: wire.Op{Kind: kind, Flags: flags, Len: n, Tag: 1<<63 + 5, Data: 0xcafe, Datatype: 7, AtomicOp: 2, Spans: spans}, Payload: payload}
	}
	a.Send(a.Records(op(wire.Announce, wire.Tagged, 5000, 0), op(wire.Message, wire.Tagged|wire.HasData|wire.Confirm, 200, 0), Record(wire.Message, 0)))
	a.Send(a.Records(op(wire.Write, wire.HasData, 0, 10), op(wire.More, 0, 0, 6), op(wire.Read, wire.Unordered, 0, 0),
		op(wire.Atomic, 0, 0, 16), op(wire.Fetch, 0, 0, 16), op(wire.Compare, 0, 0, 32), wire.Record{Op: wire.Op{Kind: wire.Abort}, ID: 300}))
	step()
	b.AckAll(b.Records(Record(wire.Grant, 5000), op(wire.Credit, wire.Tight, 1<<55+1, 0),
		wire.Record{Op: wire.Op{Kind: wire.Reply}, ID: 321, Payload: 16}, wire.Record{Op: wire.Op{Kind: wire.Reply}, ID: 400, Status: wire.BadKey}))
	step()
	for i := range uint64(5) {
		a.Send(Body(false, 0, 200+i*1000, 1000-int(i/4)*200))
	}
	step()
	b.Send(Ack(7, 8, 5, 6, 0, 4))
	step()
	a.Send(wire.Detour{Kind: wire.DetourMove, Path: 1}.Append(nil), Body(true, 0, 1200, 1000))
	a.Send(wire.Defer{Packets: 4, Wait: wire.MaxDeferWait}.Append(nil), Body(true, 0, 3200, 1000))
	step()
	a.Send(Probe(1472))
	step()
	a.Send(wire.AppendChallenge(nil, 1<<63), a.Records(Record(wire.Blocked, 0), wire.Record{Op: wire.Op{Kind: wire.Vouch}, ID: 1<<55 + 3}))
	b.Send(Ack(7, a.Next), wire.AppendResponse(nil, 1<<63), Chunk(wire.ReadBody, false, 77, 0, 0, []byte("read")))
	step()
	open, failure := callwire.Open{Timeout: time.Second, Method: []byte("Get\x1b")}, callwire.Status{Outcome: callwire.Failed, Code: 5, Text: "no\nkey"}
	a.Send(Segment(wire.Segment{Fin: true, Data: open.Append(nil)}), Status(wire.StreamStatus{ID: 2, Limit: 9, Blocked: true}))
	b.Send(Segment(wire.Segment{ID: 1, Fin: true, Data: failure.Append(nil)}), Status(wire.StreamStatus{ID: 3, Label: 7, Closed: true, Code: wire.CloseReset, Size: 4}))
	a.AckAll(wire.AppendUnseen(nil, 3), Goodbye)
	b.Packet(wire.Header{Type: wire.TypeReset, Number: a.Session}, nil)
	step()
	return s
}

func fabricSample(start time.Duration) *Script {
	s := NewScript("[fd00::1]:40001", "[fd00::2]:40002")
	a, b := s.A, s.B
	s.Now = start
	step := func() { s.Wait(time.Millisecond) }
	a.FabricOpen()
	step()
	for range 3 {
		a.FabricSend(64)
	}
	a.Fabric(fiwire.Packet{Type: fiwire.TypeData, Seq: fiwire.ProbeSeq, SegNo: 3})
	step()
	report := fiwire.Report{Echo: 3, Held: []byte{6}}
	for i := range uint64(2) {
		b.Fabric(fiwire.Packet{Type: fiwire.TypeAck, Seq: i, Window: fiwire.Window, Payload: report.Append(nil)})
	}
	b.FabricAck(3)
	step()
	a.FabricSend(6000)
	step()
	a.Raw(slices.Clone(s.Datagrams[len(s.Datagrams)-1].Data)) // a resend
	b.FabricAck(a.Next)
	for _, p := range []fiwire.Packet{
		{Type: fiwire.TypeTagged, Flags: fiwire.Inline | fiwire.HasTag | fiwire.HasData, Tag: 1<<63 + 5, Data: 0xbeef, Payload: []byte("\x1b[2J")},
		{Type: fiwire.TypeWrite, Size: 16, NumSegs: 1, TxID: 3, NumTargets: 2, Payload: make([]byte, 16)},
		{Type: fiwire.TypeAtomic, Flags: fiwire.Inline, NumTargets: 1, Datatype: 7, AtomicOp: 2, Payload: make([]byte, 8)},
		{Type: fiwire.TypeFetch, Size: 8, NumSegs: 1, TxID: 4, NumTargets: 1, Datatype: 7, AtomicOp: 10},
		{Type: fiwire.TypeCompare, Size: 8, NumSegs: 1, TxID: 5, NumTargets: 1, Datatype: 7, AtomicOp: 12, Payload: make([]byte, 16)},
		{Type: fiwire.TypeRead, Size: 8, NumSegs: 1, TxID: 6, NumTargets: 1},
	} {
		step()
		copy(p.Targets[:], spans)
		p.Seq = a.Next
		a.Next++
		a.Fabric(p)
		b.FabricAck(a.Next)
	}
	step()
	b.Fabric(fiwire.Packet{Type: fiwire.TypeDataRead, TxID: 6, Payload: make([]byte, 8)})
	a.FabricAck(1)
	return s
}
