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

// A Reader consumes fields and remembers its first error. After one, every
// field reads as zero.
type Reader struct {
	Data []byte
	at   int // an index, since moving a slice costs a write barrier
	Err  error
}

func (r *Reader) fail(err error) {
	if r.Err == nil {
		r.Err = err
	}
	r.at = len(r.Data)
}

// Rest returns the bytes that have not been read.
func (r *Reader) Rest() []byte { return r.Data[r.at:] }

// Bytes returns the next n bytes, or as many as there are.
func (r *Reader) Bytes(n int) []byte {
	b := r.Rest()
	if len(b) < n {
		r.fail(ErrShort)
		return b
	}
	r.at += n
	return b[:n:n]
}

func (r *Reader) U8() uint8 {
	if b := r.Bytes(1); len(b) == 1 {
		return b[0]
	}
	return 0
}

func (r *Reader) U16() int {
	if b := r.Bytes(2); len(b) == 2 {
		return int(le.Uint16(b))
	}
	return 0
}

func (r *Reader) U64() uint64 {
	if b := r.Bytes(8); len(b) == 8 {
		return le.Uint64(b)
	}
	return 0
}

// Int reads an unsigned LEB128 integer of at most maxIntLen bytes.
func (r *Reader) Int() (v uint64) {
	b, at := r.Data, r.at
	for shift := uint(0); uint(at) < uint(len(b)); shift += 7 {
		if shift >= 7*maxIntLen {
			r.fail(ErrMalformed)
			return 0
		}
		c := b[at]
		at++
		v |= uint64(c&0x7f) << shift
		if c < 0x80 {
			r.at = at
			return v
		}
	}
	r.fail(ErrShort)
	return 0
}

func appendInt(b []byte, v uint64) []byte { return binary.AppendUvarint(b, v) }

// intLen returns the size of v's encoding.
func intLen(v uint64) int { return (bits.Len64(v|1) + 6) / 7 }
