package mux

import (
	"sort"

	"github.com/udpfab/udpfab/internal/container"
)

// A sendBuffer holds a stream's bytes until the peer has acked them. As in TCP,
// the end of the stream takes up one more offset, and so is resent like a byte.
type sendBuffer struct {
	container.Flow[uint64]
	end     uint64
	limit   uint64 // the peer's
	resends uint64 // segments
	fin     bool
	dropped bool // nothing more will be sent

	pieces container.Ring[piece] // They cover [Acked.Base, end), and the first perhaps more.
	cursor int                   // the piece that was read last
}

// A piece is some of the bytes, in a block of ours or in the owner's memory.
type piece struct {
	offset uint64
	data   []byte
	lent   bool
}

func (p *piece) end() uint64 { return p.offset + uint64(len(p.data)) }

// maxBlock is the largest block that a write is copied to.
const maxBlock = 64 << 10

// Write queues a copy of p, even beyond Room. Bytes that can no longer be
// delivered are only counted. The stream must be open for writing.
//
// A new block is as large as what is already waiting, so that small writes
// come to share blocks, and yet bytes take at most a few times their size.
func (s *Stream) Write(p []byte) {
	b := &s.out
	for len(p) > 0 && !b.dropped {
		tail := b.tailWithRoom()
		if tail == nil {
			size := min(max(uint64(len(p)), b.end-b.Acked.Base), maxBlock)
			tail = b.pieces.Push()
			*tail = piece{offset: b.end, data: s.set.engine.blocks.Get(int(size))[:0]}
		}
		n := min(len(p), cap(tail.data)-len(tail.data))
		tail.data = append(tail.data, p[:n]...)
		b.end += uint64(n)
		p = p[n:]
	}
	b.end += uint64(len(p))
	s.update()
}

func (b *sendBuffer) tailWithRoom() *piece {
	if n := b.pieces.Len(); n > 0 {
		if p := b.pieces.At(n - 1); !p.lent && len(p.data) < cap(p.data) {
			return p
		}
	}
	return nil
}

// Lend is Write with no copy. The stream reads p until Unacked is zero.
func (s *Stream) Lend(p []byte) {
	if len(p) > 0 && !s.out.dropped {
		*s.out.pieces.Push() = piece{offset: s.out.end, data: p, lent: true}
	}
	s.out.end += uint64(len(p))
	s.update()
}

// last returns the offset after all that is to be sent.
func (b *sendBuffer) last() uint64 {
	if b.fin {
		return b.end + 1
	}
	return b.end
}

// stop is last, as far as the peer's window allows.
func (b *sendBuffer) stop() uint64 {
	if b.end > b.limit {
		return b.limit
	}
	return b.last()
}

// ready returns how many new offsets may be sent now.
func (b *sendBuffer) ready() uint64 {
	if b.dropped {
		return 0
	}
	return b.stop() - b.Next
}

// isBlocked reports whether what has been sent fills the peer's window, and more may follow.
func (b *sendBuffer) isBlocked() bool {
	return !b.dropped && b.Next > 0 && b.Next == b.limit && (b.end > b.limit || !b.fin)
}

func (b *sendBuffer) isOwed() bool { return !b.dropped && b.Acked.Base < b.last() }

// CopyOut fills dst from an offset of the bytes that were written.
func (s *Stream) CopyOut(dst []byte, at uint64) {
	b := &s.out
	if len(dst) == 0 {
		return
	}
	if p := b.pieces.At(b.cursor); at < p.offset || at > p.end() {
		b.cursor = sort.Search(b.pieces.Len(), func(i int) bool { return b.pieces.At(i).end() > at })
	}
	for ; ; b.cursor++ {
		p := b.pieces.At(b.cursor)
		n := copy(dst, p.data[at-p.offset:])
		if n == len(dst) {
			return
		}
		dst = dst[n:]
		at += uint64(n)
	}
}

// freeUpTo frees the pieces that lie wholly before an offset.
func (s *Stream) freeUpTo(offset uint64) {
	for b := &s.out; b.pieces.Len() > 0 && b.pieces.At(0).end() <= offset; b.pieces.Pop() {
		if p := b.pieces.At(0); !p.lent {
			s.set.engine.blocks.Put(p.data)
		}
		b.cursor = max(b.cursor-1, 0)
	}
}

// dropOutput gives up what the peer has not acked.
func (s *Stream) dropOutput() {
	s.out.dropped = true
	s.out.Lost = nil
	s.freeUpTo(s.out.end)
}
