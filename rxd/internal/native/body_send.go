package native

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A bodyKey names a body in one direction of a session.
type bodyKey struct {
	stream wire.Stream
	id     unit.Offset // of the Grant or the Read that asked for it
}

// An outBody is a large message or the answer to a large read, on its way out.
type outBody struct {
	flow
	bodyKey
	end    unit.Offset
	serial uint32 // changes when it is dropped, which voids every bodyRef

	// Its bytes come from buffers, which start at buffersAt, or else from source.
	buffers   *channel.Buffers // a message's, or frozen
	buffersAt unit.Offset
	source    channel.Source  // of a read
	frozen    channel.Buffers // a copy of the end of a read; see freezeLastRead

	sentInTurn unit.Bytes // since it came to the front
	inResends  bool
}

// recycle empties b for another use, and keeps its memory.
func (b *outBody) recycle() {
	b.frozen.Reset()
	b.reset()
	b.serial++
	b.buffers, b.buffersAt, b.source = nil, 0, nil
	b.sentInTurn, b.inResends = 0, false
}

// read fills data from an offset. It fails only for a read whose region has closed.
func (b *outBody) read(data []byte, at unit.Offset) wire.Status {
	if b.buffers == nil {
		return b.source.Get(data, uint64(at))
	}
	b.buffers.Get(data, uint64(at-b.buffersAt))
	return wire.OK
}

// A bodyRef points to an outBody that may since have been reused.
type bodyRef struct {
	body   *outBody
	serial uint32
}

// get returns the body, or nil if it has been dropped.
func (r bodyRef) get() *outBody {
	if r.body != nil && r.body.serial == r.serial {
		return r.body
	}
	return nil
}

type bodyQueue struct{ container.Ring[bodyRef] }

func (q *bodyQueue) push(b *outBody) { *q.Push() = bodyRef{b, b.serial} }

// front returns the first body that has not been dropped, or nil.
func (q *bodyQueue) front() *outBody {
	for ; q.Len() > 0; q.Pop() {
		if b := q.At(0).get(); b != nil {
			return b
		}
	}
	return nil
}

// compact removes the entries of dropped bodies.
func (q *bodyQueue) compact() {
	for range q.Len() {
		if live := q.At(0).get(); live != nil {
			q.push(live)
		}
		q.Pop()
	}
}

// A bodySchedule says whose bytes go next: lost ones first, then messages and
// reads by turns. Reads go in order. Messages do too, but a very long one
// gives way after each turn.
type bodySchedule struct {
	resends, messages, reads bodyQueue
	readsFirst               bool
	lastRead                 bodyRef // the latest to have been sent once in full
}

const bodyTurn = 4 << 20

// add queues b. The session has at most maxLive bodies that have not been dropped.
func (s *bodySchedule) add(b *outBody, maxLive int) {
	q := &s.messages
	if b.stream == wire.ReadBody {
		q = &s.reads
	}
	// A peer that starts and stops bodies behind one that is stuck must not grow the queue.
	if q.Len() >= 64 && q.Len() > 2*maxLive {
		q.compact()
	}
	q.push(b)
}

func (s *bodySchedule) next() *outBody {
	for b := s.resends.front(); b != nil; b = s.resends.front() {
		if b.hasLost() {
			return b
		}
		b.inResends = false
		s.resends.Pop()
	}
	message, read := s.messages.front(), s.reads.front()
	if message == nil || read != nil && s.readsFirst {
		return read
	}
	return message
}

// advance accounts for n new bytes of b, which is at the front of its queue.
func (s *bodySchedule) advance(b *outBody, n unit.Bytes) {
	b.sentInTurn += n
	if b.sentInTurn < bodyTurn && b.next < b.end {
		return
	}
	b.sentInTurn = 0
	s.readsFirst = b.stream == wire.MessageBody
	if b.stream == wire.MessageBody {
		s.messages.Pop()
		if b.next < b.end {
			s.messages.push(b)
		}
	} else if b.next == b.end {
		s.reads.Pop()
		s.lastRead = bodyRef{b, b.serial}
	}
}

func (s *bodySchedule) markLost(b *outBody, lo, hi unit.Offset) {
	b.markLost(lo, hi)
	if b.hasLost() && !b.inResends {
		b.inResends = true
		s.resends.push(b)
	}
}
