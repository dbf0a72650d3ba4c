package native

import (
	"sort"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A sendLane is an ordered stream of records. Its bytes exist only as pieces,
// which point into the user's buffers until they are acked.
type sendLane struct {
	container.Flow[unit.Offset]
	end    unit.Offset
	pieces container.Ring[piece] // cover [acked.base, end), the first perhaps more
	cursor int                   // the piece that holds Flow.Next
}

// laneWindow is how far a sender runs ahead of the first unacked byte of its
// request lane, and so how much a receiver may have to hold.
const laneWindow = 16 << 20

// unsent returns how many bytes have never been sent.
func (l *sendLane) unsent() unit.Bytes { return unit.Bytes(l.end - l.Next) }

// backlog returns how many bytes there are from the first unacked one on.
func (l *sendLane) backlog() unit.Bytes { return unit.Bytes(l.end - l.Acked.Base) }

// push appends a record with this header, and room in its own for extra bytes of payload.
func (l *sendLane) push(pool *container.Bytes, header []byte, extra int) *piece {
	p := l.pieces.Push()
	p.offset, p.headerLen = l.end, uint16(len(header))
	if extra > 0 || len(header) > len(p.inline) {
		p.own = pool.Get(len(header) + extra)
	}
	copy(p.head(), header)
	l.end += unit.Offset(len(header) + extra)
	return p
}

// runSize is the room in one run of express messages. A run that spans packets
// may have to be searched from its start, so it is kept short.
const runSize = 8 * channel.MaxExpress

// openRun returns a run at the end of the lane with room for a record of this
// size. A run that has begun to be sent takes no more.
func (l *sendLane) openRun(pool *container.Bytes, size int) (p *piece, isNew bool) {
	if n := l.pieces.Len(); n > 0 {
		if p := l.pieces.At(n - 1); p.isRun && p.offset >= l.Next && cap(p.own)-len(p.own) >= size {
			if int(p.stride) != size {
				p.stride = 0
			}
			return p, false
		}
	}
	p = l.pieces.Push()
	p.offset, p.own, p.isRun, p.stride = l.end, pool.Get(runSize)[:0], true, uint16(size)
	return p, true
}

// find returns the index of the piece that holds an offset.
func (l *sendLane) find(offset unit.Offset) int {
	return max(0, sort.Search(l.pieces.Len(), func(i int) bool { return l.pieces.At(i).offset > offset })-1)
}

// appendChunk appends as much as fits in b's capacity of what is to be sent
// next, and notes it in k.
func (l *sendLane) appendChunk(b []byte, stream wire.Stream, k *sentRanges) []byte {
	lo, hi, resend := l.Pending(l.end)
	i := l.cursor
	if resend {
		i = l.find(lo)
	}
	out := wire.AppendChunk(b, stream, resend, 0, uint64(lo))
	start, skip := len(out), -1
	for at := lo; at < hi; i++ {
		p := l.pieces.At(i)
		size, beforeHeader := p.clip(int(at-p.offset), int(min(unit.Offset(cap(out)-len(out)), hi-at, p.end()-at)))
		if skip < 0 && beforeHeader < size {
			skip = len(out) - start + beforeHeader
		}
		p.read(out[len(out):len(out)+size], uint64(at-p.offset))
		out = out[:len(out)+size]
		at += unit.Offset(size)
		if at < p.end() {
			break
		}
	}
	n := len(out) - start
	if n == 0 {
		return b
	}
	if skip < 0 {
		skip = n
	}
	if !resend {
		l.cursor = i
	}
	wire.FinishChunk(out, stream, skip, n)
	l.MarkSent(lo, lo+unit.Offset(n))
	k.laneAt[stream], k.laneLen[stream] = lo, uint16(n)
	return out
}

// firstAcked returns the first piece if the peer has all of it.
func (l *sendLane) firstAcked() *piece {
	if l.pieces.Len() > 0 {
		if p := l.pieces.At(0); p.end() <= l.Acked.Base {
			return p
		}
	}
	return nil
}

// pop drops the first piece.
func (l *sendLane) pop(pool *container.Bytes) {
	if own := l.pieces.At(0).own; own != nil {
		pool.Put(own)
	}
	l.pieces.Pop()
	l.cursor--
}

// detach copies what op's pieces borrow, so that the lane can go on without op.
func (l *sendLane) detach(pool *container.Bytes, op *channel.Op) {
	for i := l.find(startOf(op)); i < l.pieces.Len() && l.pieces.At(i).offset < endOf(op); i++ {
		if p := l.pieces.At(i); p.op == op {
			own := pool.Get(int(p.end() - p.offset))
			p.read(own, 0)
			pool.Put(p.own)
			p.own, p.op, p.borrowed, p.completes = own, nil, 0, false
		}
	}
}

// A piece is one record: its head, and then some bytes borrowed from op.Src. Or
// it is a run of express messages, all in own.
type piece struct {
	offset     unit.Offset
	op         *channel.Op
	borrowedAt uint64 // in op.Src
	own        []byte // the head, if it is not inline; may include the payload
	borrowed   uint32
	headerLen  uint16
	replyCost  uint16 // of a Reply, against the peer's replyWindow
	stride     uint16 // the size of every record in a run, if they agree
	completes  bool   // op is done once this is acked
	isRun      bool
	inline     [20]byte
}

func (p *piece) head() []byte {
	if p.own != nil {
		return p.own
	}
	return p.inline[:p.headerLen]
}

func (p *piece) end() unit.Offset {
	return p.offset + unit.Offset(max(len(p.own), int(p.headerLen))) + unit.Offset(p.borrowed)
}

// read fills b with the piece's bytes from an offset within it.
func (p *piece) read(b []byte, at uint64) {
	head := p.head()
	if at < uint64(len(head)) {
		b, at = b[copy(b, head[at:]):], uint64(len(head))
	}
	if len(b) > 0 {
		p.op.Src.Get(b, p.borrowedAt+at-uint64(len(head)))
	}
}

// clip shortens the n bytes at an offset within the piece so that they split no
// header. It also returns how many of them come before the first header.
func (p *piece) clip(from, n int) (size, beforeHeader int) {
	switch {
	case p.isRun && n == len(p.own):
		return n, 0
	case p.isRun:
		return p.clipRun(from, n)
	case from > 0:
		return n, n
	case n < int(p.headerLen):
		return 0, 0
	}
	return n, 0
}

// clipRun splits no message either, where padding can take its place. The peer
// would have to gather such a message, which costs as much as several whole ones.
func (p *piece) clipRun(from, n int) (size, beforeHeader int) {
	end := from + n
	start, header, next := p.recordAt(end - 1)
	splitsSmallMessage := from < start && end < next && end-start <= maxPadding
	if start+header > end || splitsSmallMessage {
		end = max(start, from)
	}
	if start, _, next := p.recordAt(from); start < from {
		return end - from, next - from
	}
	return end - from, 0
}

// recordAt finds the record of a run that holds the byte at an offset.
func (p *piece) recordAt(offset int) (start, header, end int) {
	if stride := int(p.stride); stride > 0 {
		end = max(offset, 0) / stride * stride
	}
	for {
		header, payload := wire.MessageSize(p.own[end:])
		start, end = end, end+header+payload
		if end > offset {
			return start, header, end
		}
	}
}
