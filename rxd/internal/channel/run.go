package channel

import "github.com/udpfab/udpfab/internal/wire"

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
