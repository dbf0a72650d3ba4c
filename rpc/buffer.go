package rpc

import (
	"math/bits"
	"sync"
)

// This file has the memory of requests. It bounds what one session can have set aside for bytes that it
// has only announced, or for replies that it does not take. All of it runs under the engine's lock.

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

// maxBuffered bounds Session.buffered. A single message may be larger.
const maxBuffered = 16 << 20

// reserve reports whether the message that is next in the call's stream may have its buffer.
// If not, the call takes its turn, and its stream changes when that has come.
func (s *served) reserve() bool {
	peer := s.session
	switch {
	case s.size <= maxCopied || s.reserved > 0:
		return true
	case peer.uploads.Empty() && peer.hasRoomFor(s):
		s.charge(int(s.size))
		return true
	}
	peer.uploads.Add(&s.inUploads, s)
	return false
}

func (s *Session) hasRoomFor(upload *served) bool {
	return s.buffered == 0 || uint64(s.buffered)+upload.size <= maxBuffered
}

func (s *served) charge(size int) {
	s.reserved = size
	s.session.buffered += size
}

// unreserve gives up what the call has or waits for, and lets the next ones have it.
func (s *served) unreserve() {
	peer := s.session
	if s.inUploads.Listed() {
		peer.uploads.Remove(&s.inUploads)
	}
	peer.buffered -= s.reserved
	s.reserved = 0
	for next := peer.uploads.First(); next != nil && peer.hasRoomFor(next); next = peer.uploads.First() {
		peer.uploads.Remove(&next.inUploads)
		next.charge(int(next.size))
		next.stream.Notify()
	}
}
