package decodetest

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/callwire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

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
