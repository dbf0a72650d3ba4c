package fiwire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/wire"
)

// A sample is the headers of a datagram that libfabric sent, junk included.
type sample struct {
	name    string
	headers string
	payload int
	want    Packet
}

func (s *sample) bytes(t testing.TB) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s.headers), ""))
	if err != nil {
		t.Fatal(err)
	}
	return append(b, make([]byte, s.payload)...)
}

func targets(spans ...wire.Span) (a [MaxTargets]wire.Span) {
	copy(a[:], spans)
	return a
}

var samples = []sample{
	{"RTS", "0209000000000000 0000000000000000 0100000000000000 02001b597f000001" + strings.Repeat("00", 56), 0,
		Packet{Type: TypeRTS, RTSAddr: 1, Source: netip.MustParseAddrPort("127.0.0.1:7001")}},
	{"RTS over IPv6", "0209000000000000 0000000000000000 0100000000000000 0a001b5900000000 0000000000000000 0000000000000001" +
		strings.Repeat("00", 40), 0,
		Packet{Type: TypeRTS, RTSAddr: 1, Source: netip.MustParseAddrPort("[::1]:7001")}},
	{"CTS", "020a000000000000 0000000000000000 0100000000000000 0100000000000000", 0,
		Packet{Type: TypeCTS, RTSAddr: 1, CTSAddr: 1}},
	{"ack", "020b000001000000 0100000000000000 0100000080000000 0100000000000000", 0,
		Packet{Type: TypeAck, Peer: 1, Seq: 1, Window: 128}},
	{"empty message", "0200200001000000 0100000000000000", 0,
		Packet{Type: TypeMsg, Flags: Inline, Peer: 1, Seq: 1}},
	{"injected message", "02002a0001000000 0200000000000000", 4,
		Packet{Type: TypeMsg, Flags: Inline, Peer: 1, Seq: 2}},
	{"tagged with data", `0201110001000000 0100000000000000 8877665544332211 efbe000000000000
		d007000000000000 0200000000000000 0000000000000000`, 1416,
		Packet{Type: TypeTagged, Flags: HasTag | HasData, Peer: 1, Seq: 1, Tag: 0x1122334455667788, Data: 0xbeef, Size: 2000, NumSegs: 2}},
	{"data", "020c000001000000 0300000000000000 0000000000000000 0100000000000000", 1160,
		Packet{Type: TypeData, Peer: 1, Seq: 3, SegNo: 1}},
	{"inline write", "0204200001000000 0000000000000000 0000080000000000 1000000000000000 3412000000000000", 16,
		Packet{Type: TypeWrite, Flags: Inline, Peer: 1, NumTargets: 1, Targets: targets(wire.Span{Key: 0x1234, Offset: 0x80000, Len: 16})}},
	{"write to two targets", `0204000001000000 0400000000000000 1000000000000000 0100000000000000 0000000002545556
		0000080000000000 0800000000000000 3412000000000000 0000090000000000 0800000000000000 3412000000000000`, 16,
		Packet{Type: TypeWrite, Peer: 1, Seq: 4, Size: 16, NumSegs: 1, NumTargets: 2,
			Targets: targets(wire.Span{Key: 0x1234, Offset: 0x80000, Len: 8}, wire.Span{Key: 0x1234, Offset: 0x90000, Len: 8})}},
	{"read", `0202000001000000 0500000000000000 1000000000000000 0100000000000000 0000000001545556
		0000000000000000 1000000000000000 3412000000000000`, 0,
		Packet{Type: TypeRead, Peer: 1, Seq: 5, Size: 16, NumSegs: 1, NumTargets: 1, Targets: targets(wire.Span{Key: 0x1234, Len: 16})}},
	{"reply", "020d000001000000 0000000000000000 0000000001000000 0000000000000000", 8,
		Packet{Type: TypeDataRead, Peer: 1, RxID: 1}},
	{"compare", `0208000001000000 0200000000000000 0800000000000000 0100000000000000 0000000001000000
		0000080000000000 0800000000000000 3412000000000000 070000000c000000`, 16,
		Packet{Type: TypeCompare, Peer: 1, Seq: 2, Size: 8, NumSegs: 1, Datatype: 7, AtomicOp: 12,
			NumTargets: 1, Targets: targets(wire.Span{Key: 0x1234, Offset: 0x80000, Len: 8})}},
	{"fetch with a stale count", `0207000001000000 0300000000000000 0800000000000000 0300000000000000 00000000015c5d5e
		0000090000000000 0800000000000000 3412000000000000 0700000002000000`, 8,
		Packet{Type: TypeFetch, Peer: 1, Seq: 3, Size: 8, NumSegs: 3, Datatype: 7, AtomicOp: 2,
			NumTargets: 1, Targets: targets(wire.Span{Key: 0x1234, Offset: 0x90000, Len: 8})}},
}

func TestParseLibfabricsPackets(t *testing.T) {
	for _, s := range samples {
		t.Run(s.name, func(t *testing.T) {
			b := s.bytes(t)
			var p Packet
			if err := errors.Join(p.Parse(b), p.Check(len(b))); err != nil {
				t.Fatal(err)
			}
			if len(p.Payload) != s.payload || p.HeaderLen() != len(b)-s.payload {
				t.Errorf("%d bytes of headers and %d of payload, want %d of payload", p.HeaderLen(), len(p.Payload), s.payload)
			}
			if p.Payload = nil; !reflect.DeepEqual(p, s.want) {
				t.Errorf("got  %+v\nwant %+v", p, s.want)
			}
			if n := testing.AllocsPerRun(10, func() { _ = p.Parse(b) }); n != 0 {
				t.Errorf("%v allocations", n)
			}
		})
	}
}

func TestCutPackets(t *testing.T) {
	for _, s := range samples {
		b := s.bytes(t)
		for n := range len(b) + 1 {
			var p Packet
			if err := p.Parse(b[:n]); errors.Is(err, wire.ErrShort) != (n < len(b)-s.payload) {
				t.Fatalf("%s cut to %d bytes: %v", s.name, n, err)
			}
			if n >= BaseLen && (p.Type != s.want.Type || p.Seq != s.want.Seq) {
				t.Fatalf("%s cut to %d bytes: got %v number %d", s.name, n, p.Type, p.Seq)
			}
			if got := Recognize(b[:n], len(b)); got != (n >= BaseLen) {
				t.Fatalf("%s cut to %d bytes: Recognize = %v", s.name, n, got)
			}
		}
	}
}

func TestRecognizeRejectsOtherTraffic(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	b := make([]byte, 200)
	for i := range 50000 {
		_, _ = random.Read(b)
		b[0], b[1] = Version, byte(i%14)
		if Recognize(b, len(b)) {
			t.Fatalf("recognised %x", b)
		}
	}
	if hello := (&wire.Header{Type: wire.TypeHello}).Append(nil, b); Recognize(hello, len(hello)) {
		t.Error("recognised a native packet")
	}
}

func TestCheckRejectsContradictions(t *testing.T) {
	one := targets(wire.Span{Len: 8})
	for name, p := range map[string]Packet{
		"no id":                    {Type: TypeMsg, Flags: Inline},
		"RTS without an id":        {Type: TypeRTS, RTSAddr: 1 << 32, Source: netip.MustParseAddrPort("10.0.0.1:1")},
		"RTS from the wildcard":    {Type: TypeRTS, RTSAddr: 1, Source: netip.MustParseAddrPort("0.0.0.0:1")},
		"RTS from port 0":          {Type: TypeRTS, RTSAddr: 1, Source: netip.MustParseAddrPort("[::1]:0")},
		"CTS without an id":        {Type: TypeCTS, RTSAddr: 1},
		"unused type":              {Type: 3, Peer: 1, Flags: Inline},
		"oversized":                {Type: TypeData, Peer: 1, Payload: make([]byte, SegmentSize+1)},
		"wrong segment count":      {Type: TypeMsg, Peer: 1, Size: 5000, NumSegs: 2},
		"more payload than size":   {Type: TypeMsg, Peer: 1, Size: 1, NumSegs: 1, Payload: make([]byte, 2)},
		"absurd size":              {Type: TypeMsg, Peer: 1, Size: 1 << 63, NumSegs: 1 + Segments(1<<63)},
		"write beyond its targets": {Type: TypeWrite, Peer: 1, Flags: Inline, NumTargets: 1, Targets: one, Payload: make([]byte, 9)},
		"read of no target":        {Type: TypeRead, Peer: 1},
		"inline read":              {Type: TypeRead, Peer: 1, Flags: Inline, NumTargets: 1, Targets: one},
		"fetch without operands":   {Type: TypeFetch, Peer: 1, Size: 8, NumTargets: 1, Targets: one, AtomicOp: 2},
		"compare without values":   {Type: TypeCompare, Peer: 1, Size: 8, NumTargets: 1, Targets: one, Payload: make([]byte, 8)},
		"spans that overflow": {
			Type: TypeRead, Peer: 1, NumTargets: 2, Targets: targets(wire.Span{Len: 1 << 63}, wire.Span{Len: 1 << 63}),
		},
	} {
		b := p.Append(nil)
		err := p.Parse(b)
		if err == nil {
			err = p.Check(len(b))
		}
		if !errors.Is(err, wire.ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestPutDataAgreesWithAppend(t *testing.T) {
	got := make([]byte, DataLen)
	PutData(got, TypeDataRead, 0x80000001, 2, 3, 4, 5)
	want := (&Packet{Type: TypeDataRead, Peer: 0x80000001, Seq: 2, TxID: 3, RxID: 4, SegNo: 5}).Append(nil)
	if !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

func TestExtensionLayout(t *testing.T) {
	offer := Offer{Window: 0x400, Known: 0x11223344}
	b := offer.Append(nil)
	if got, ok := ParseOffer(b); !ok || got != offer || string(b) != "udpfab\x00\x01\x00\x04\x00\x00\x44\x33\x22\x11" {
		t.Errorf("offer %q parsed as %+v, %v", b, got, ok)
	}
	if _, ok := ParseOffer(make([]byte, OfferLen)); ok {
		t.Error("zeros passed for an offer")
	}

	report := Report{State: Refused, Status: wire.BadRange, Echo: 7, Held: []byte{6}}
	b = report.Append(nil)
	var got Report
	if err := got.Parse(b); err != nil || !reflect.DeepEqual(got, report) ||
		hex.EncodeToString(b) != "0202000000000000070000000000000006" {
		t.Errorf("report %x parsed as %+v, %v", b, got, err)
	}
	if b := new(Report).Append(nil); len(b) != 0 {
		t.Errorf("the zero report takes %d bytes", len(b))
	}
}

func FuzzPacket(f *testing.F) {
	for _, s := range samples {
		f.Add(s.bytes(f))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		Recognize(b, len(b))
		Recognize(b, MaxPacket)
		var p, again Packet
		if p.Parse(b) != nil || p.Check(len(b)) != nil {
			return
		}
		_ = new(Report).Parse(p.Payload)
		out := p.Append(nil)
		if err := again.Parse(out); err != nil || len(out) != len(b) || !reflect.DeepEqual(p, again) {
			t.Fatalf("%+v\nwas encoded as %x and came back as\n%+v, %v", p, out, again, err)
		}
	})
}
