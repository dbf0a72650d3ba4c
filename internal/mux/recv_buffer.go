package mux

import (
	"math"
	"sync"

	"github.com/udpfab/udpfab/internal/container"
)

// A recvBuffer holds a stream's bytes from their arrival until they are read. They
// lie in pages by their offset, so those that come early need no second copy.
type recvBuffer struct {
	got  container.Coverage[uint64]
	read uint64
	end  uint64 // or unknownEnd

	limit       uint64 // the peer may send up to here
	window      uint64
	grown       uint64 // the part of window that is from the Budget
	peerBlocked bool

	pages     container.Ring[*page] // nil where nothing has arrived
	firstPage uint64

	room   []byte // what is left of the posted buffer
	posted int    // how many bytes that has got
}

const unknownEnd = math.MaxUint64

const pageSize = 8 << 10

type page [pageSize]byte

// sparePages leaves it to the garbage collector to take back what a burst needed.
var sparePages = sync.Pool{New: func() any { return new(page) }}

// Readable returns how many bytes Read has.
func (s *Stream) Readable() int { return int(s.in.got.Base - s.in.read) }

func (b *recvBuffer) hasUnread() bool { return b.got.Base > b.read || len(b.got.Above) > 0 }

func (b *recvBuffer) isComplete() bool { return b.got.Base == b.end }

// Put takes bytes that have been checked.
func (s *Stream) Put(data []byte, at uint64) {
	b := &s.in
	if at <= b.got.Base {
		s.Notify()
	}
	hi, before := at+uint64(len(data)), b.read
	if hi <= max(at, b.got.Base) {
		return
	}
	if at < b.got.Base {
		data = data[b.got.Base-at:]
		at = b.got.Base
	}
	b.got.Add(at, hi)
	if at == b.read && len(b.room) > 0 {
		n := copy(b.room, data)
		b.fill(n)
		data = data[n:]
	}
	b.store(data, hi-uint64(len(data)))
	if len(b.room) > 0 && s.Readable() > 0 { // A gap has been closed.
		b.fill(s.Peek(b.room))
	}
	if b.read != before {
		s.slideWindow()
	}
}

// fill notes that the next n bytes have been copied to the posted buffer.
func (b *recvBuffer) fill(n int) {
	b.room = b.room[n:]
	b.posted += n
	b.consume(n)
}

func (b *recvBuffer) store(data []byte, at uint64) {
	if b.pages.Len() == 0 {
		b.firstPage = b.read / pageSize
	}
	for len(data) > 0 {
		i := int(at/pageSize - b.firstPage)
		for b.pages.Len() <= i {
			b.pages.Push()
		}
		p := b.pages.At(i)
		if *p == nil {
			*p = sparePages.Get().(*page)
		}
		n := copy((*p)[at%pageSize:], data)
		data = data[n:]
		at += uint64(n)
	}
}

// Peek copies readable bytes to p and leaves them unread.
func (s *Stream) Peek(p []byte) (n int) {
	b := &s.in
	p = p[:min(len(p), s.Readable())]
	for n < len(p) {
		at := b.read + uint64(n)
		n += copy(p[n:], (*b.pages.At(int(at/pageSize - b.firstPage)))[at%pageSize:])
	}
	return n
}

// consume moves the reader on, and frees the pages that hold nothing more.
func (b *recvBuffer) consume(n int) {
	b.read += uint64(n)
	for b.pages.Len() > 0 && (b.firstPage < b.read/pageSize || !b.hasUnread()) {
		b.popPage()
	}
}

func (b *recvBuffer) popPage() {
	if p := *b.pages.At(0); p != nil {
		sparePages.Put(p)
	}
	b.pages.Pop()
	b.firstPage++
}

// release drops what is unread.
func (b *recvBuffer) release(budget *Budget) {
	for b.pages.Len() > 0 {
		b.popPage()
	}
	b.read = b.got.Base
	b.room = nil
	if b.grown > 0 {
		budget.used.Add(-int64(b.grown))
		b.grown = 0
	}
}
