package wire

import (
	"bytes"
	"errors"
	"math"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/udpfab/udpfab/internal/wire/wiretest"
)

func vectors(t testing.TB) map[string][]byte { return wiretest.Vectors(t, "testdata/vectors.txt") }

func diff(want, got any) string {
	return cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.AddrPort{}))
}

const (
	first  = 0x0807060504030201
	second = 0x1817161514131211
	third  = 0x2827262524232221
)

var abc = []byte("abc")

// counting returns n bytes that count up.
func counting(from byte, n int) (b []byte) {
	for i := range byte(n) {
		b = append(b, from+i)
	}
	return b
}

// golden checks each value against the example of its name, in both directions,
// and that the example is found short when cut to one of the given lengths.
func golden[T any](t *testing.T, values map[string]T, encode func(*T) []byte, parse func(*T, []byte) error, cuts func(whole int) (from, to int)) {
	t.Helper()
	all := vectors(t)
	for name, want := range values {
		b := all[name]
		if got := encode(&want); !bytes.Equal(got, b) {
			t.Errorf("%s is encoded as\n%x, want\n%x", name, got, b)
		}
		var got T
		if err := parse(&got, b); err != nil || diff(want, got) != "" {
			t.Errorf("%s: error %v, difference %s", name, err, diff(want, got))
		}
		for n, to := cuts(len(b)); n < to; n++ {
			if err := parse(new(T), b[:n]); !errors.Is(err, ErrShort) {
				t.Errorf("%s cut to %d bytes: got %v", name, n, err)
			}
		}
	}
}

func anywhere(whole int) (from, to int) { return 1, whole }

func TestGoldenPackets(t *testing.T) {
	type packet struct {
		Header
		Body []byte
	}
	cookie := counting(0xa0, CookieLen)
	hello := Hello{Cookie: [CookieLen]byte(cookie), Message: abc}
	golden(t, map[string]packet{
		"hello":       {Header{Type: TypeHello, To: 3, From: 2, Number: first}, hello.Append(nil)},
		"hello-claim": {Header{Type: TypeHello, Number: first}, (&Hello{Claim: Claim{Port: 7000, Draw: 2, Cookie: hello.Cookie}}).Append(nil)},
		"retry":       {Header{Type: TypeRetry, To: 2, From: 3, Session: first}, cookie},
		"welcome":     {Header{Type: TypeWelcome, Sealed: true, To: 2, From: 3, Session: first, Number: second}, abc},
		"refuse":      {Header{Type: TypeRefuse, Session: first, Number: uint64(RefusedWrongSecret)}, nil},
		"reset":       {Header{Type: TypeReset, Number: second}, nil},
		"data":        {Header{Type: TypeData, Session: second, Number: 0x102}, AppendPing(nil)},

		"data-2":     {Header{Version: 2, Session: second, Number: 0x102}, AppendPing(nil)},
		"data-flags": {Header{Sealed: true, KeyPhase: true, Path: 5, To: 255, From: 1, Session: second, Number: MaxInt}, nil},
	}, func(p *packet) []byte {
		p.Version = max(p.Version, 1)
		return p.Append(nil, p.Body)
	}, func(p *packet, b []byte) error {
		p.Body = b[min(len(b), HeaderLen):]
		return p.Parse(b)
	}, func(int) (from, to int) { return 2, HeaderLen })

	var got Hello
	if err := got.Parse(vectors(t)["hello"][HeaderLen:]); err != nil || diff(hello, got) != "" {
		t.Errorf("the body of hello: error %v, difference %s", err, diff(hello, got))
	}
}

func TestGoldenParams(t *testing.T) {
	golden(t, map[string]Params{"params-2": {
		Features: FeatureECN, Lease: time.Millisecond, MaxMTU: BaseMTU, Rails: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7000")},
		Endpoint: second, Paths: 4, Port: 7000, Service: Calls, Private: true, Engines: 7, Parent: third,
	}}, func(p *Params) []byte { return p.Append(nil) }, (*Params).Parse, anywhere)
}

func TestParamsOfVersion1StayReadable(t *testing.T) {
	for name, want := range map[string]Params{
		"params":          {Lease: time.Minute, Credit: 192 << 10, Window: 1 << 20, MaxMTU: MaxMTU},
		"params-endpoint": {Features: 8, Lease: time.Millisecond, MaxMTU: BaseMTU, Endpoint: second},
		"params-routes":   {Features: 2, Lease: time.Millisecond, MaxMTU: BaseMTU, Paths: 4, Port: 7000},
		"params-rails": {Features: 5, Lease: time.Millisecond, MaxMTU: BaseMTU, Query: second, Rails: []netip.AddrPort{
			netip.MustParseAddrPort("192.0.2.1:7000"), netip.MustParseAddrPort("[2001:db8::1]:7001"),
		}},
	} {
		var got Params
		if err := got.ParseVersion(1, vectors(t)[name]); err != nil || diff(want, got) != "" {
			t.Errorf("%s: error %v, difference %s", name, err, diff(want, got))
		}
	}
}

func encodeFrames(f *Frames) (b []byte) {
	chunk := func(c *Chunk) []byte {
		b := append(AppendChunk(nil, c.Stream, c.Resend, c.ID, c.Offset), c.Data...)
		FinishChunk(b, c.Stream, c.Skip, c.Len)
		return b
	}
	for _, frame := range []struct {
		has    Has
		encode func() []byte
	}{
		{HasPing, func() []byte { return AppendPing(nil) }},
		{HasAck, func() []byte { return f.Ack.Append(nil, MaxMTU) }},
		{HasChallenge, func() []byte { return AppendChallenge(nil, f.Challenge) }},
		{HasResponse, func() []byte { return AppendResponse(nil, f.Response) }},
		{HasGoodbye, func() []byte { return AppendGoodbye(nil, f.Goodbye) }},
		{HasUnseen, func() []byte { return AppendUnseen(nil, f.Unseen) }},
		{HasDefer, func() []byte { return f.Defer.Append(nil) }},
		{HasDetour, func() []byte { return f.Detour.Append(nil) }},
		{HasControl, func() []byte { return chunk(&f.Control) }},
		{HasRequests, func() []byte { return chunk(&f.Requests) }},
		{HasBody, func() []byte { return chunk(&f.Body) }},
	} {
		if f.Has&frame.has != 0 {
			b = append(b, frame.encode()...)
		}
	}
	for _, s := range f.Statuses {
		b = s.Append(b)
	}
	for _, s := range f.Segments {
		header := s.AppendHeader(nil)
		s.Finish(header)
		b = slices.Concat(b, header, s.Data)
	}
	return b
}

func TestGoldenFrames(t *testing.T) {
	ack := Ack{Ranges: []Range{{0, 1}}}
	requests := Chunk{Stream: Requests, Offset: 128, Skip: 1, Len: 3, Data: abc}
	control := Chunk{Stream: Control, Resend: true, Len: 1, Data: []byte{0x0d}}
	body := Chunk{Stream: MessageBody, Offset: 1 << 14, ID: 5, Len: 3, Data: abc}
	golden(t, map[string]Frames{
		"ping": {Has: HasPing},
		"ack":  {Has: HasAck, Ack: ack},
		"ack-ranges": {Has: HasAck, Ack: Ack{
			Ranges: []Range{{290, 301}, {288, 289}, {0, 100}}, Hold: 20 * time.Microsecond, Window: 1 << 20, Marked: 7,
		}},
		"challenge":     {Has: HasChallenge, Challenge: first},
		"response":      {Has: HasResponse, Response: first},
		"goodbye":       {Has: HasGoodbye, Goodbye: MaxInt},
		"defer":         {Has: HasDefer, Defer: Defer{Packets: 16, Wait: MaxDeferWait}},
		"detour":        {Has: HasDetour, Detour: Detour{Kind: DetourCheck, Path: 3}},
		"unseen":        {Has: HasUnseen, Unseen: 300},
		"segment":       {Has: HasStreams, Segments: []Segment{{ID: 5, Offset: 128, Len: 3, Data: abc}}},
		"segment-fin":   {Has: HasStreams, Segments: []Segment{{ID: 4, Offset: 3, Fin: true, Resend: true}}},
		"status":        {Has: HasStreams, Statuses: []StreamStatus{{ID: 5, Limit: 256 << 10, Blocked: true, Label: 7}}},
		"status-closed": {Has: HasStreams, Statuses: []StreamStatus{{ID: 4, Limit: 3, Closed: true, Code: CloseReset, Size: 128}}},
		"requests":      {Has: HasRequests, Requests: requests},
		"control":       {Has: HasControl, Control: control},
		"message-body":  {Has: HasBody, Body: body},
		"read-body":     {Has: HasBody, Body: Chunk{Stream: ReadBody, Resend: true, Offset: 127, ID: 300, Len: 1, Data: abc[:1]}},
	}, encodeFrames, (*Frames).Parse, anywhere)
	golden(t, map[string]Frames{
		"all-streams": {Has: HasAck | HasControl | HasRequests | HasBody, Ack: ack, Control: control, Requests: requests, Body: body},
	}, encodeFrames, (*Frames).Parse, func(whole int) (from, to int) { return whole - 3, whole })
	golden(t, map[string]Frames{"padding": {Has: HasPing}},
		func(*Frames) []byte { return Pad(AppendPing([]byte{9, 9, 9, 9}[:0]), 4) },
		(*Frames).Parse, func(int) (from, to int) { return 0, 0 })
}

func encodeRecord(r *Record) []byte { return r.Append(nil, r.ID, r.Status, r.Payload) }

func TestGoldenRecords(t *testing.T) {
	word := []Span{{third, 16, 8}}
	golden(t, map[string]Record{
		"message": {Op: Op{Kind: Message, Len: 3}, Payload: 3},
		"message-flags": {
			Op: Op{Kind: Message, Flags: Tagged | HasData | Confirm, Tag: first, Data: second, Len: MaxEager}, Payload: MaxEager,
		},
		"write": {
			Op: Op{Kind: Write, Flags: HasData, Data: second, Len: 1 << 20, Spans: []Span{{third, 16, 1 << 20}}}, Payload: 256 << 10,
		},
		"write-unordered": {Op: Op{Kind: Write, Flags: Unordered, Len: 1 << 20, Spans: []Span{{third, 16, 1 << 20}}}},
		"read":            {Op: Op{Kind: Read, Len: 5, Spans: []Span{{third, 16, 5}, {third, math.MaxUint64, 0}}}},
		"atomic":          {Op: Op{Kind: Atomic, Datatype: 7, AtomicOp: 2, Len: 8, Spans: word}, Payload: 8},
		"fetch":           {Op: Op{Kind: Fetch, Datatype: 9, AtomicOp: 10, Len: 8, Spans: word}},
		"compare":         {Op: Op{Kind: Compare, Datatype: 7, AtomicOp: 12, Len: 8, Spans: word}, Payload: 16},
		"announce":        {Op: Op{Kind: Announce, Flags: Tagged, Tag: first, Len: 1 << 32}},
		"more":            {Op: Op{Kind: More}, Payload: 256 << 10},
		"abort":           {Op: Op{Kind: Abort}, ID: 300},
		"reply":           {Op: Op{Kind: Reply}, ID: 300, Payload: 8},
		"reply-error":     {Op: Op{Kind: Reply}, ID: 300, Status: Aborted},
		"reply-truncated": {Op: Op{Kind: Reply}, ID: 300, Status: Truncated},
		"reply-skipped":   {Op: Op{Kind: Reply}, ID: 300, Status: Skipped},
		"grant":           {Op: Op{Kind: Grant, Len: 1 << 20}, ID: 300},
		"credit":          {Op: Op{Kind: Credit, Len: 192 << 10}},
		"credit-tight":    {Op: Op{Kind: Credit, Flags: Tight, Len: 192 << 10}},
		"vouch":           {Op: Op{Kind: Vouch}, ID: VouchID(first, second, netip.MustParseAddrPort("192.0.2.1:7000"))},
		"blocked":         {Op: Op{Kind: Blocked}},
	}, encodeRecord, func(r *Record, b []byte) error {
		n, err := r.Parse(b)
		if err == nil && n != len(b) {
			return errors.New("it left bytes over")
		}
		return err
	}, anywhere)
}

func TestGoldenNumbers(t *testing.T) {
	for i, r := range []Refusal{
		RefusedVersion, RefusedWire, RefusedByPolicy, RefusedFull, RefusedClosing,
		RefusedContext, RefusedNeedsSecret, RefusedHasNoSecret, RefusedWrongSecret,
	} {
		if int(r) != i+1 || r.String() == "unknown" {
			t.Errorf("reason %d is %d: %v", i+1, uint8(r), r)
		}
	}
	for i, s := range []Status{OK, BadKey, BadRange, BadRights, Misaligned, Unsupported, TooLarge, Aborted, Truncated, Skipped} {
		if int(s) != i || s.String() == "unknown" {
			t.Errorf("status %d is %d: %v", i, uint8(s), s)
		}
	}
}

func TestGoldenSealing(t *testing.T) {
	key := NewKey([KeyLen]byte(counting(0, KeyLen)))
	for i, name := range []string{"sealed", "sealed-next-key"} {
		want := vectors(t)[name]
		h := Header{Version: 1, Sealed: true, KeyPhase: i == 1, Path: 5, Session: second, Number: 0x102}
		packet := h.Append(nil, append(AppendPing(nil), make([]byte, TagLen)...))
		key.Seal(&h, packet)
		if !bytes.Equal(packet, want) {
			t.Errorf("%s is\n%x, want\n%x", name, packet, want)
		}
		if body, ok := key.Open(nil, &h, want); !ok || !bytes.Equal(body, AppendPing(nil)) {
			t.Errorf("%s opens as %x, %v", name, body, ok)
		}
		for bit := range 8 * len(want) {
			flipped := slices.Clone(want)
			flipped[bit/8] ^= 1 << (bit % 8)
			if _, ok := key.Open(nil, &h, flipped); ok {
				t.Errorf("%s opens with bit %d flipped", name, bit)
			}
		}
		key = key.Next()
	}
}
