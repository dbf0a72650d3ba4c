package stream

import (
	"math/bits"
	"sync"
)

// A buffer is pooled memory for a message, or for bytes that wait for Read.
type buffer struct {
	bytes []byte // the filled part of its memory
	read  int    // how many of them have been used up
	next  *buffer

	// These describe a message while rxd has it.
	trunk   *trunk
	closes  []uint32 // the connections whose last frame it has
	cost    int      // what its arrival takes off the bytes in flight
	arrived bool
}

// Buffers come in powers of two, from minBuffer to maxMessage.
const minBuffer = 512

var bufferPools [8]sync.Pool

func bufferClass(size int) int { return bits.Len(uint(max(size, 1)-1) / minBuffer) }

// newBuffer returns an empty buffer with room for size bytes or more.
func newBuffer(size int) *buffer {
	class := bufferClass(size)
	if b, ok := bufferPools[class].Get().(*buffer); ok {
		return b
	}
	return &buffer{bytes: make([]byte, 0, minBuffer<<class)}
}

func (b *buffer) free() {
	*b = buffer{bytes: b.bytes[:0], closes: b.closes[:0]}
	bufferPools[bufferClass(cap(b.bytes))].Put(b)
}

func (b *buffer) room() int { return cap(b.bytes) - len(b.bytes) }

// A bufferQueue is a first-in, first-out list of buffers.
type bufferQueue struct{ head, tail *buffer }

func (q *bufferQueue) push(b *buffer) {
	if q.tail == nil {
		q.head = b
	} else {
		q.tail.next = b
	}
	q.tail = b
}

func (q *bufferQueue) pop() *buffer {
	b := q.head
	q.head, b.next = b.next, nil
	if q.head == nil {
		q.tail = nil
	}
	return b
}

// An inbox holds the bytes of a connection that wait for Read. An empty one
// holds no memory.
type inbox struct {
	buffers bufferQueue
	size    int
}

// add appends a copy of p, which is no longer than a message.
func (in *inbox) add(p []byte) {
	in.size += len(p)
	if b := in.buffers.tail; b != nil {
		n := min(len(p), b.room())
		b.bytes = append(b.bytes, p[:n]...)
		p = p[n:]
	}
	if len(p) > 0 {
		b := newBuffer(min(in.size, maxMessage))
		b.bytes = append(b.bytes, p...)
		in.buffers.push(b)
	}
}

// adopt appends the last n bytes of b without a copy, and takes b over.
func (in *inbox) adopt(b *buffer, n int) {
	in.size += n
	b.read = len(b.bytes) - n
	in.buffers.push(b)
}

// take moves bytes into p and returns how many.
func (in *inbox) take(p []byte) (n int) {
	for n < len(p) && in.size > 0 {
		b := in.buffers.head
		k := copy(p[n:], b.bytes[b.read:])
		n += k
		b.read += k
		in.size -= k
		if b.read == len(b.bytes) {
			in.buffers.pop().free()
		}
	}
	return n
}
