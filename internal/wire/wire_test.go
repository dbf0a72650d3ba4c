package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func parseRecord(b []byte) error {
	_, err := new(Record).Parse(b)
	return err
}

func TestBadInput(t *testing.T) {
	const ids, place = " 0000000000000000 0000000000000000 ", " 0100000000000000 0000000000000000 "
	header, frames, params := new(Header).Parse, new(Frames).Parse, new(Params).Parse
	for name, c := range map[string]struct {
		parse func([]byte) error
		hex   string
		want  error
	}{
		"no bytes":            {header, "", ErrForeign},
		"libfabric":           {header, "0209 01 00 1800 0000" + ids, ErrForeign},
		"empty segment":       {frames, "18 00 00 0000", ErrMalformed},
		"version 3":           {header, "fa09 03 01 1800 0000" + ids, ErrVersion},
		"type 7":              {header, "fa09 01 07 1800 0000" + ids, ErrMalformed},
		"length 23":           {header, "fa09 01 00 1700 0000" + ids, ErrMalformed},
		"unpadded hello":      {new(Hello).Parse, strings.Repeat("00", MinHelloLen-HeaderLen-1), ErrShort},
		"MTU 1199":            {params, "00 00 00 00 af09 0000000000000000 00", ErrMalformed},
		"nine rails":          {params, "00 00 00 00 b009 0000000000000000 09", ErrMalformed},
		"later fields":        {params, "00 00 00 00 b009 0000000000000000 00 0000000000000000 00 0000 00 00 00 0000000000000000 ffff", nil},
		"unknown frame":       {frames, "0f", ErrMalformed},
		"two pings":           {frames, "01 01", ErrMalformed},
		"two bodies":          {frames, "12 00 00 0100 61  13 00 00 0100 61", ErrMalformed},
		"junk after padding":  {frames, "01 00 06", nil},
		"nine-byte integer":   {frames, "05 808080808080808000", ErrMalformed},
		"ack without ranges":  {frames, "02 05 00 00 00 00", ErrMalformed},
		"ack below zero":      {frames, "02 05 00 00 00 01 06", ErrMalformed},
		"ack gap below zero":  {frames, "02 05 00 00 00 02 00 04 00", ErrMalformed},
		"empty chunk":         {frames, "10 00 0000 0000", ErrMalformed},
		"skip beyond a chunk": {frames, "10 00 0200 0100 61", ErrMalformed},
		"kind 0":              {parseRecord, "00", ErrMalformed},
		"kind 15":             {parseRecord, "0f", ErrMalformed},
		"confirmed announce":  {parseRecord, "47 00", ErrMalformed},
		"message over 64 KiB": {parseRecord, "01 818004", ErrMalformed},
		"no spans":            {parseRecord, "03 00", ErrMalformed},
		"nine spans":          {parseRecord, "03 09", ErrMalformed},
		"spans over 2^56":     {parseRecord, "03 02" + place + "ffffffffffffff7f" + place + "01", ErrMalformed},
		"write beyond spans":  {parseRecord, "02 01" + place + "01 02", ErrMalformed},
		"atomic over 4 KiB":   {parseRecord, "04 00 00 01" + place + "8120 00", ErrMalformed},
		"surplus operands":    {parseRecord, "06 00 0c 01" + place + "01 03", ErrMalformed},
		"reply over 4 KiB":    {parseRecord, "0a 00 00 8120", ErrMalformed},
	} {
		b, err := hex.DecodeString(strings.ReplaceAll(c.hex, " ", ""))
		if err == nil {
			err = c.parse(b)
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

// anyInt gives each encoded length about the same chance.
func anyInt(r *rand.Rand, bits int) uint64 { return r.Uint64() >> (63 - r.IntN(bits)) }

func TestAckKeepsItsHighestRangesWithinALimit(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		var ack Ack
		for hi := uint64(MaxInt + 1); len(ack.Ranges) == 0 || r.IntN(150) > 0; {
			lo := hi - 1 - anyInt(r, 40)
			ack.Ranges, hi = append(ack.Ranges, Range{lo, hi}), lo-1-anyInt(r, 40)
		}
		limit := 50 + r.IntN(3000)
		b := ack.Append(nil, limit)
		var f Frames
		err := f.Parse(b)
		n := len(f.Ack.Ranges)
		whole := n == min(len(ack.Ranges), MaxAckRanges)
		if err != nil || len(b) > limit || !slices.Equal(f.Ack.Ranges, ack.Ranges[:n]) || !whole && len(b) <= limit-2*maxIntLen {
			t.Fatalf("%d ranges in %d bytes became %d in %d: %v", len(ack.Ranges), limit, n, len(b), err)
		}
	}
}

func TestRecordsRoundTrip(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var got Record // reused, as an endpoint does
	for range 5000 {
		var want Record
		want.Kind = Kind(1 + r.IntN(int(Blocked)))
		want.Flags = Flags(r.Uint32()) & allowedFlags[want.Kind]
		if want.Flags&Tagged != 0 {
			want.Tag = r.Uint64()
		}
		if want.Flags&HasData != 0 {
			want.Data = r.Uint64()
		}
		spans := func(bits int) {
			for range 1 + r.IntN(MaxSpans) {
				s := Span{r.Uint64(), r.Uint64(), anyInt(r, bits)}
				want.Spans, want.Len = append(want.Spans, s), want.Len+s.Len
			}
		}
		switch want.Kind {
		case Message:
			want.Len = anyInt(r, 16)
			want.Payload = want.Len
		case Write:
			spans(53)
			want.Payload = r.Uint64N(want.Len + 1)
		case Read:
			spans(53)
		case Atomic, Fetch, Compare:
			spans(9)
			want.Datatype, want.AtomicOp, want.Payload = uint8(r.Uint32()), uint8(r.Uint32()), 2*want.Len
		case Announce, Credit:
			want.Len = anyInt(r, 56)
		case More:
			want.Payload = anyInt(r, 56)
		case Abort:
			want.ID = anyInt(r, 56)
		case Reply:
			want.ID, want.Status, want.Payload = anyInt(r, 56), Status(r.Uint32()), anyInt(r, 12)
		case Grant:
			want.ID, want.Len = anyInt(r, 56), anyInt(r, 56)
		}
		b := encodeRecord(&want)
		if n, err := got.Parse(append(b, 0xff)); err != nil || n != len(b) || n > MaxRecordHeader || diff(want, got) != "" {
			t.Fatalf("%x: took %d bytes, error %v, difference %s", b, n, err, diff(want, got))
		}
	}
}

func TestMessageShortcutsAgreeWithRecords(t *testing.T) {
	buf := make([]byte, 3<<14+100)
	for _, flags := range []Flags{0, Tagged, HasData, Tagged | HasData} {
		for size := range 1<<14 - 1 {
			// Two messages of one size, and a longer one.
			op := Op{Kind: Message, Flags: flags, Len: uint64(size), Tag: first, Data: second}
			want := len(op.Append(buf[:0], 0, OK, 0))
			stride := want + size
			op.Tag++
			op.Append(buf[stride:stride], 0, OK, 0)
			op.Len++
			op.Append(buf[2*stride:2*stride], 0, OK, 0)

			if header, payload := MessageSize(buf); header != want || payload != size {
				t.Fatalf("%x measures %d and %d", buf[:want], header, payload)
			}
			header, payload, n := MessageRun(buf)
			if flags&HasData != 0 && n != 0 || flags&HasData == 0 && (header != want || payload != size || n != 2) {
				t.Fatalf("%x starts a run of %d, of %d and %d bytes", buf[:want], n, header, payload)
			}
		}
	}
}

func TestDecodersDoNotAllocate(t *testing.T) {
	all := vectors(t)
	var h Header
	var f Frames
	var rec Record
	allocs := testing.AllocsPerRun(10, func() {
		_, err := rec.Parse(all["read"])
		if err != nil || h.Parse(all["data"]) != nil || f.Parse(all["all-streams"]) != nil || f.Parse(all["ack-ranges"]) != nil {
			t.Error("an example did not parse")
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

// fuzzCodec checks that whatever parses is encoded to something that parses alike.
func fuzzCodec[T any](f *testing.F, parse func(*T, []byte) error, encode func(*T) []byte) {
	for _, b := range vectors(f) {
		f.Add(b)
		f.Add(b[min(len(b), HeaderLen):])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var once, twice T
		if parse(&once, b) != nil {
			return
		}
		again := encode(&once)
		if err := parse(&twice, again); err != nil || len(again) > len(b) || diff(once, twice) != "" {
			t.Errorf("%x became %x: error %v, difference %s", b, again, err, diff(once, twice))
		}
	})
}

func FuzzHeader(f *testing.F) {
	fuzzCodec(f, (*Header).Parse, func(h *Header) []byte {
		b := make([]byte, HeaderLen)
		h.Put(b)
		return b
	})
}

func FuzzHello(f *testing.F) {
	fuzzCodec(f, (*Hello).Parse, func(h *Hello) []byte { return h.Append(nil) })
}

func FuzzParams(f *testing.F) {
	fuzzCodec(f, (*Params).Parse, func(p *Params) []byte { return p.Append(nil) })
}

func FuzzFrames(f *testing.F) { fuzzCodec(f, (*Frames).Parse, encodeFrames) }

func FuzzRecord(f *testing.F) {
	fuzzCodec(f, func(rec *Record, b []byte) error {
		_, err := rec.Parse(b)
		return err
	}, encodeRecord)
}

func FuzzMessageRun(f *testing.F) {
	f.Add([]byte("\x01\x02ab\x01\x02cd\x01\x02e"))
	f.Add([]byte("\x01\x81\x00a\x01\x81\x01b"))
	tagged := Op{Kind: Message, Flags: Tagged, Tag: 7, Len: 1}
	f.Add(bytes.Repeat(append(tagged.Append(nil, 0, OK, 0), 'a'), 2))
	f.Fuzz(func(t *testing.T, b []byte) {
		header, payload, n := MessageRun(b)
		for ; n > 0; n, b = n-1, b[header+payload:] {
			var rec Record
			if size, err := rec.Parse(b); err != nil || size != header || rec.Kind != Message || rec.Flags&^Tagged != 0 || int(rec.Len) != payload {
				t.Fatalf("%x is %+v (error %v), not a message of %d and %d bytes", b, rec, err, header, payload)
			}
			if tag, tagged := MessageTag(b); tag != rec.Tag || tagged != (rec.Flags == Tagged) {
				t.Fatalf("%x is %+v, but its tag reads as %d, %v", b, rec, tag, tagged)
			}
		}
	})
}
