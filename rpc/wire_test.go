package rpc

import (
	"bytes"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
)

// vectors pin version 1 of the format. Add to them, and never change one.
var vectors = []struct {
	hex   string
	frame frame
}{
	{
		"01 01 0807060504030201 00 00 03 00ca9a3b00000000 676574 6869",
		frame{kind: kindRequest, id: 0x0102030405060708, timeout: time.Second, method: []byte("get"), body: []byte("hi")},
	},
	{
		"01 02 0100000000000000 00 01 00 0000000000000000 ff00000000000000 0000100000000000",
		frame{kind: kindReply, id: 1, method: []byte{}, loan: loan{key: 0xff, size: 1 << 20}},
	},
	{
		"01 02 0100000000000000 09 00 00 0000000000000000 6e6f",
		frame{kind: kindReply, id: 1, status: statusUnreadable, method: []byte{}, body: []byte("no")},
	},
	{
		"01 03 0100000000000000 03 00 00 0000000000000000",
		frame{kind: kindEnd, id: 1, status: statusExpired, method: []byte{}, body: []byte{}},
	},
	{
		"01 04 0100000000000000 00 00 00 0000000000000000",
		frame{kind: kindQuery, id: 1, method: []byte{}, body: []byte{}},
	},
}

func fromHex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	rxdtest.Must(t, err)
	return b
}

func TestVectors(t *testing.T) {
	for _, v := range vectors {
		var got frame
		rxdtest.Must(t, got.parse(fromHex(t, v.hex)))
		if !reflect.DeepEqual(got, v.frame) {
			t.Errorf("%s: got %+v, want %+v", v.hex, got, v.frame)
		}
		rxdtest.Same(t, v.frame.append(nil), fromHex(t, v.hex))
	}
}

var malformedFrames = map[string]string{
	"01 01 01000000000000":                                                               "cut short",
	"02 01 0100000000000000":                                                             "version 2",
	"01 01 0100000000000000 00 00 02 0000000000000000 61":                                "cut short",
	"01 01 0100000000000000 00 02 00 0000000000000000":                                   "unknown flags",
	"01 01 0100000000000000 00 00 00 0000000000000080":                                   "timeout",
	"01 01 0100000000000000 00 01 00 0000000000000000 ff":                                "loan has 1 bytes",
	"01 01 0100000000000000 00 01 00 0000000000000000 ff00000000000000 0000000000000000": "empty body",
}

func TestMalformedFrames(t *testing.T) {
	for frameHex, want := range malformedFrames {
		if err := new(frame).parse(fromHex(t, frameHex)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got error %v, want one with %q", frameHex, err, want)
		}
	}
}

// FuzzFrame checks that whatever parses has one encoding, and that the rest
// leaves nothing in the frame to act on.
func FuzzFrame(f *testing.F) {
	for _, v := range vectors {
		f.Add(fromHex(f, v.hex))
	}
	for frameHex := range malformedFrames {
		f.Add(fromHex(f, frameHex))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var got frame
		if err := got.parse(b); err != nil {
			if !reflect.DeepEqual(got, frame{kind: got.kind, id: got.id}) {
				t.Fatalf("after the error %q the frame is %+v", err, got)
			}
			return
		}
		if again := got.append(nil); !bytes.Equal(again, b) || len(b) > min(got.maxLen(), maxFrame) {
			t.Fatalf("%x parsed as %+v, which encodes as %x in at most %d bytes", b, got, again, got.maxLen())
		}
	})
}
