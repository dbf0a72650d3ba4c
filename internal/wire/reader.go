package wire

import (
	"encoding/binary"
	"math/bits"
)

// MaxInt is the largest value of a variable-length integer, low enough that
// sums of a few of them cannot overflow.
const MaxInt = 1<<56 - 1

// maxIntLen is the size of MaxInt's encoding.
const maxIntLen = 8

// A reader consumes fields and remembers its first error. After one, every
// field reads as zero.
type reader struct {
	b   []byte
	err error
}

func (r *reader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
	r.b = nil
}

// bytes returns the next n bytes, or as many as there are.
func (r *reader) bytes(n int) []byte {
	b := r.b
	if len(b) < n {
		r.fail(ErrShort)
		return b
	}
	r.b = b[n:]
	return b[:n:n]
}

func (r *reader) u8() uint8 {
	if len(r.b) == 0 {
		r.fail(ErrShort)
		return 0
	}
	v := r.b[0]
	r.b = r.b[1:]
	return v
}

func (r *reader) u16() int {
	if len(r.b) < 2 {
		r.fail(ErrShort)
		return 0
	}
	v := le.Uint16(r.b)
	r.b = r.b[2:]
	return int(v)
}

func (r *reader) u64() uint64 {
	if len(r.b) < 8 {
		r.fail(ErrShort)
		return 0
	}
	v := le.Uint64(r.b)
	r.b = r.b[8:]
	return v
}

// int reads an unsigned LEB128 integer of at most maxIntLen bytes.
func (r *reader) int() uint64 {
	var v uint64
	for i, c := range r.b {
		if i == maxIntLen {
			r.fail(ErrMalformed)
			return 0
		}
		v |= uint64(c&0x7f) << (7 * uint(i) & 63)
		if c < 0x80 {
			r.b = r.b[i+1:]
			return v
		}
	}
	r.fail(ErrShort)
	return 0
}

func appendInt(b []byte, v uint64) []byte { return binary.AppendUvarint(b, v) }

// intLen returns the size of v's encoding.
func intLen(v uint64) int { return (bits.Len64(v|1) + 6) / 7 }
