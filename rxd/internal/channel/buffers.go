package channel

import "github.com/udpfab/udpfab/internal/wire"

// Buffers is a run of bytes in one slice or spread over many. The zero value is empty.
type Buffers struct {
	One  []byte
	Many [][]byte // instead of One, if not empty

	// Transfers are mostly sequential, so the last position is kept:
	// Many[index] starts at offset start.
	index int
	start uint64
}

// Len returns the number of bytes.
func (v *Buffers) Len() uint64 {
	n := uint64(len(v.One))
	for _, b := range v.Many {
		n += uint64(len(b))
	}
	return n
}

// At returns the bytes from offset to the end of the slice that holds it,
// and nothing past the end.
func (v *Buffers) At(offset uint64) []byte {
	if len(v.Many) == 0 {
		return v.One[min(offset, uint64(len(v.One))):]
	}
	for offset < v.start {
		v.index--
		v.start -= uint64(len(v.Many[v.index]))
	}
	for ; v.index < len(v.Many); v.index++ {
		b := v.Many[v.index]
		if offset-v.start < uint64(len(b)) {
			return b[offset-v.start:]
		}
		v.start += uint64(len(b))
	}
	return nil
}

// Get copies the bytes at offset into b, as far as both go.
func (v *Buffers) Get(b []byte, offset uint64) {
	for len(b) > 0 {
		n := copy(b, v.At(offset))
		if n == 0 {
			return
		}
		b, offset = b[n:], offset+uint64(n)
	}
}

// Put copies b to offset, and drops what does not fit.
func (v *Buffers) Put(b []byte, offset uint64) {
	for len(b) > 0 {
		n := copy(v.At(offset), b)
		if n == 0 {
			return
		}
		b, offset = b[n:], offset+uint64(n)
	}
}

// Reset lets go of the bytes, and keeps the room in Many for reuse.
func (v *Buffers) Reset() {
	v.One = nil
	if len(v.Many) > 0 {
		clear(v.Many)
		v.Many, v.index, v.start = v.Many[:0], 0, 0
	}
}

// Detach replaces the bytes with a private copy.
func (v *Buffers) Detach() {
	b := make([]byte, v.Len())
	v.Get(b, 0)
	v.Reset()
	v.One = b
}

// A Run is N messages of one size, evenly spaced. Bytes starts at the first one's
// payload, and each later one has its header before it.
type Run struct {
	Bytes           []byte
	N, Size, Stride int

	// These are set in a run that is delivered.
	Tagged   bool
	FirstTag uint64
}

// At returns the payload of message i.
func (r *Run) At(i int) []byte { return r.Bytes[i*r.Stride:][:r.Size] }

// Tag returns the tag of message i in a run that is delivered, or zero if it has none.
func (r *Run) Tag(i int) uint64 {
	if i == 0 || !r.Tagged {
		return r.FirstTag
	}
	tag, _ := wire.MessageTag(r.header(i))
	return tag
}

// Retag changes the tag of message i, which is not the first, in a run of tagged
// messages that Append returned.
func (r *Run) Retag(i int, tag uint64) { wire.SetMessageTag(r.header(i), tag) }

func (r *Run) header(i int) []byte { return r.Bytes[(i-1)*r.Stride+r.Size:] }
