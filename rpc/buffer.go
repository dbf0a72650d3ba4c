package rpc

import (
	"math/bits"
	"sync"
)

// A buffer is a byte slice that can go into a pool without an allocation.
type buffer struct{ bytes []byte }

// Pooled buffers have a capacity of 1<<class bytes. Larger ones are left to the
// collector, since rounding their size up would waste too much.
const (
	minClass = 7
	maxClass = 24
)

var bufferPools [maxClass + 1]sync.Pool

func classOf(size int) int { return max(bits.Len(uint(max(size, 1)-1)), minClass) }

// newBuffer returns size bytes with arbitrary contents.
func newBuffer(size int) *buffer {
	class := classOf(size)
	if class > maxClass {
		return &buffer{make([]byte, size)}
	}
	b, ok := bufferPools[class].Get().(*buffer)
	if !ok {
		b = &buffer{make([]byte, 1<<class)}
	}
	b.bytes = b.bytes[:size]
	return b
}

// free does nothing to a nil buffer.
func (b *buffer) free() {
	if b != nil && cap(b.bytes) <= 1<<maxClass {
		bufferPools[classOf(cap(b.bytes))].Put(b)
	}
}
