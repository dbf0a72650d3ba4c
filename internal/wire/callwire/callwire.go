// Package callwire is the codec of the frames that the two sides of a call write
// to its stream. docs/rpc.md describes the format.
package callwire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"time"
)

// A Kind says what a frame is for.
type Kind uint8

// The kinds. The caller writes an open frame and messages. The server writes at most
// one accept frame and one header, then messages, and last a status.
const (
	KindOpen Kind = 1 + iota
	KindAccept
	KindHeader
	KindMessage
	KindStatus
)

const (
	// MaxHead is the most that the kind and the length before a payload take.
	MaxHead = 1 + binary.MaxVarintLen64
	// MaxMethod is the longest name of a method.
	MaxMethod = 255
	// MaxText is the longest text of a status.
	MaxText = 4 << 10
	// MaxMetadata bounds the encoded metadata of a frame, and the details of a status. An open
	// frame then fits a stream's first window, which is all that a peer can have kept for it.
	MaxMetadata = 60 << 10

	// LabelExpired is the stream's label when its caller gives up because of the deadline.
	LabelExpired = 1
)

var maxPayload = [...]uint64{
	KindOpen: MaxMetadata + 2*MaxMethod, KindHeader: MaxMetadata, KindMessage: math.MaxUint64, KindStatus: 2*MaxMetadata + 2*MaxText,
}

var errShort = errors.New("a frame is cut short")

// AppendHead appends what precedes a payload of size bytes.
func AppendHead(b []byte, kind Kind, size int) []byte {
	return binary.AppendUvarint(append(b, byte(kind)), uint64(size))
}

// ParseHead returns the kind and the payload's size of the frame that b starts with, and
// where the payload starts. That is zero if b is too short to tell.
func ParseHead(b []byte) (kind Kind, size uint64, start int, err error) {
	if len(b) == 0 {
		return 0, 0, 0, nil
	}
	kind = Kind(b[0])
	size, n := binary.Uvarint(b[1:])
	switch {
	case kind < KindOpen || kind > KindStatus:
		return 0, 0, 0, fmt.Errorf("a frame has the unknown kind %d", kind)
	case n < 0 || n == 0 && len(b) >= MaxHead:
		return 0, 0, 0, errors.New("a frame's length has over 64 bits")
	case n == 0:
		return 0, 0, 0, nil
	case size > maxPayload[kind]:
		return 0, 0, 0, fmt.Errorf("a frame of kind %d has %d bytes, and at most %d are possible", kind, size, maxPayload[kind])
	}
	return kind, size, 1 + n, nil
}

// An Open starts a call.
type Open struct {
	AwaitsAccept bool          // the caller sends no message before the accept frame
	Timeout      time.Duration // that is left of the call; zero: it has no deadline
	Method       []byte
	Metadata     []byte // encoded
}

// Append appends the frame.
func (f *Open) Append(b []byte) []byte {
	b = AppendHead(b, KindOpen, 1+uvarintLen(uint64(f.Timeout))+fieldLen(len(f.Method))+len(f.Metadata))
	var flags byte
	if f.AwaitsAccept {
		flags = 1
	}
	b = binary.AppendUvarint(append(b, flags), uint64(f.Timeout))
	return append(appendField(b, f.Method), f.Metadata...)
}

// Parse sets f from a payload, whose bytes it goes on to refer to.
func (f *Open) Parse(b []byte) error {
	r := reader[[]byte]{rest: b}
	flags := r.uvarint()
	timeout := r.uvarint()
	method := r.field()
	switch {
	case r.failed:
		return errShort
	case flags > 1:
		return fmt.Errorf("the call has the unknown flags %#x", flags&^1)
	case timeout > math.MaxInt64:
		return errors.New("the call's timeout is 2^63 ns or more")
	case len(method) > MaxMethod:
		return fmt.Errorf("the method's name has %d bytes", len(method))
	}
	*f = Open{AwaitsAccept: flags == 1, Timeout: time.Duration(timeout), Method: method, Metadata: r.rest}
	return CheckMetadata(f.Metadata)
}

// An Outcome is how a call ended.
type Outcome uint8

// The outcomes. With those from UnknownMethod on, the handler has not run.
const (
	OK Outcome = iota
	Failed
	Panicked
	Expired
	UnknownMethod
	TooLarge
	Busy
	Unreadable
)

var outcomeNames = [...]string{"ok", "failed", "panicked", "expired", "unknown method", "too large", "busy", "unreadable"}

func (o Outcome) String() string {
	if int(o) < len(outcomeNames) {
		return outcomeNames[o]
	}
	return fmt.Sprintf("outcome %d", o)
}

// A Status ends a call.
type Status struct {
	Outcome       Outcome
	Code          uint32
	Text, Details string
	Trailer       []byte // encoded
}

// Append appends the frame.
func (f *Status) Append(b []byte) []byte {
	if f.Code == 0 && len(f.Text)+len(f.Details)+len(f.Trailer) == 0 {
		return append(AppendHead(b, KindStatus, 1), byte(f.Outcome))
	}
	b = AppendHead(b, KindStatus, 1+uvarintLen(uint64(f.Code))+fieldLen(len(f.Text))+fieldLen(len(f.Details))+len(f.Trailer))
	b = binary.AppendUvarint(append(b, byte(f.Outcome)), uint64(f.Code))
	return append(appendField(appendField(b, f.Text), f.Details), f.Trailer...)
}

// Parse sets f from a payload, to whose bytes Trailer goes on to refer. If that is cut
// short in the details or later, the fields before those are set all the same.
func (f *Status) Parse(b []byte) error {
	if len(b) == 0 {
		return errShort
	}
	*f = Status{Outcome: Outcome(b[0])}
	if len(b) == 1 {
		return nil
	}
	r := reader[[]byte]{rest: b[1:]}
	code := r.uvarint()
	text := r.field()
	f.Code = uint32(code)
	f.Text = string(text[:min(len(text), MaxText)])
	details := r.field()
	switch {
	case r.failed:
		return errShort
	case code > math.MaxUint32:
		return errors.New("the status's code has over 32 bits")
	}
	f.Details = string(details)
	f.Trailer = r.rest
	return CheckMetadata(f.Trailer)
}

// AppendMetadata appends each value of md, with its key. The encodings of two maps
// can be joined. If the result would be over MaxMetadata, it returns b and an error.
func AppendMetadata(b []byte, md map[string][]string) ([]byte, error) {
	out := b
	for key, values := range md {
		for _, value := range values {
			if len(out)+fieldLen(len(key))+fieldLen(len(value)) > MaxMetadata {
				return b, errLongMetadata
			}
			out = appendField(appendField(out, key), value)
		}
	}
	return out, nil
}

var errLongMetadata = fmt.Errorf("the metadata has over %d bytes", MaxMetadata)

// CheckMetadata returns an error unless b is what AppendMetadata may write.
func CheckMetadata(b []byte) error {
	if len(b) > MaxMetadata {
		return errLongMetadata
	}
	r := reader[[]byte]{rest: b}
	for len(r.rest) > 0 {
		r.field()
		r.field()
	}
	if r.failed {
		return errShort
	}
	return nil
}

// ParseMetadata decodes metadata that has been checked. It returns nil if there is none.
func ParseMetadata(encoded string) map[string][]string {
	if encoded == "" {
		return nil
	}
	md := make(map[string][]string)
	for r := (reader[string]{rest: encoded}); len(r.rest) > 0; {
		key := r.field()
		md[key] = append(md[key], r.field())
	}
	return md
}

// FirstValue returns the first value of a key in metadata that has been checked, or "".
func FirstValue(encoded, key string) string {
	for r := (reader[string]{rest: encoded}); len(r.rest) > 0; {
		found := r.field() == key
		if value := r.field(); found {
			return value
		}
	}
	return ""
}

func uvarintLen(v uint64) int { return (bits.Len64(v|1) + 6) / 7 }

func fieldLen(size int) int { return uvarintLen(uint64(size)) + size }

func appendField[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(field))), field...)
}

// A reader takes a payload apart. Once it has failed, it has nothing left.
type reader[T string | []byte] struct {
	rest   T
	failed bool
}

func (r *reader[T]) uvarint() uint64 {
	v, n := binary.Uvarint([]byte(r.rest[:min(len(r.rest), binary.MaxVarintLen64)]))
	if n <= 0 {
		r.failed = true
		n = len(r.rest)
	}
	r.rest = r.rest[n:]
	return v
}

func (r *reader[T]) field() T {
	size := r.uvarint()
	field := r.rest[:min(size, uint64(len(r.rest)))]
	r.failed = r.failed || uint64(len(field)) < size
	r.rest = r.rest[len(field):]
	return field
}
