package callwire

import (
	"encoding/hex"
	"reflect"
	"testing"
	"time"
)

var (
	metadata = []byte("\x01k\x01a\x01k\x00")
	open     = Open{AwaitsAccept: true, Timeout: time.Millisecond, Method: []byte("get"), Metadata: metadata}
	status   = Status{Outcome: Failed, Code: 300, Text: "no", Details: "\xff", Trailer: metadata}
)

func TestVectors(t *testing.T) {
	encoded, _ := AppendMetadata(nil, map[string][]string{"k": {"a", ""}})
	for want, got := range map[string][]byte{
		"016b0161016b00":                     encoded,
		"010f01c0843d03676574016b0161016b00": open.Append(nil),
		"04808001":                           AppendHead(nil, KindMessage, 16<<10),
		"050100":                             new(Status).Append(nil),
		"050f01ac02026e6f01ff016b0161016b00": status.Append(nil),
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

// FuzzFrames checks that whatever can be read is read the same after it has been written again.
func FuzzFrames(f *testing.F) {
	f.Add(open.Append(nil))
	f.Add(status.Append(nil))
	f.Add([]byte("\x04\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, b []byte) {
		kind, size, start, err := ParseHead(b)
		if err != nil || start == 0 || size > uint64(len(b)-start) {
			return
		}
		payload := b[start:][:size]
		switch kind {
		case KindOpen:
			checkAgain(t, payload, new(Open), new(Open))
		case KindStatus:
			checkAgain(t, payload, new(Status), new(Status))
		default:
			if CheckMetadata(payload) != nil {
				return
			}
			md := ParseMetadata(string(payload))
			if again, err := AppendMetadata(nil, md); err != nil || !reflect.DeepEqual(ParseMetadata(string(again)), md) {
				t.Errorf("%q is written as %x: %v", md, again, err)
			}
		}
	})
}

type frame interface {
	Append([]byte) []byte
	Parse([]byte) error
}

func checkAgain(t *testing.T, payload []byte, first, second frame) {
	if first.Parse(payload) != nil {
		return
	}
	b := first.Append(nil)
	_, size, start, err := ParseHead(b)
	if err != nil || start+int(size) != len(b) || second.Parse(b[start:]) != nil || string(second.Append(nil)) != string(b) {
		t.Errorf("%+v is read back as %+v: %v", first, second, err)
	}
}
