package native

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A bodySchedule says whose bytes go next. Lost ones go first. Then the ordered
// bodies, taken together, share the path with each size class of unordered ones.
//
// Ordered messages and reads take turns. The reads go strictly in order. Every
// other queue does too, except that a very long body gives way after each turn.
type bodySchedule struct {
	resends, messages, reads bodyQueue
	readsFirst               bool
	lastRead                 bodyRef          // the latest ordered one to have been sent once in full
	unordered                *unorderedBodies // nil until the session has one
}

type unorderedBodies struct {
	bySize [len(sizeClasses) + 1]bodyQueue
	turns  fairShare
}

// sizeClasses has the greatest size of each class but the last. A body waits
// only for those of its own class, so at most sixteen times its size for each.
var sizeClasses = [...]unit.Offset{64 << 10, 1 << 20}

const (
	// orderedClass stands for all ordered bodies in unorderedBodies.turns.
	orderedClass = len(sizeClasses) + 1

	bodyTurn = 4 << 20
)

func classOf(b *outBody) int {
	if !b.unordered {
		return orderedClass
	}
	for class, limit := range sizeClasses {
		if b.end <= limit {
			return class
		}
	}
	return len(sizeClasses)
}

func (s *bodySchedule) queueOf(b *outBody) *bodyQueue {
	switch {
	case b.unordered:
		return &s.unordered.bySize[classOf(b)]
	case b.stream == wire.ReadBody:
		return &s.reads
	}
	return &s.messages
}

// add queues b. The session has at most maxLive bodies that have not been dropped.
func (s *bodySchedule) add(b *outBody, maxLive int) {
	if b.unordered && s.unordered == nil {
		s.unordered = new(unorderedBodies)
	}
	q := s.queueOf(b)
	// A peer that starts and stops bodies behind one that is stuck must not grow the queue.
	if q.Len() >= 64 && q.Len() > 2*maxLive {
		q.compact()
	}
	q.push(b)
}

// next returns the body whose turn it is, or nil. With holdReads set, it passes
// over the ordered reads.
func (s *bodySchedule) next(holdReads bool) *outBody {
	for b := s.resends.front(); b != nil; b = s.resends.front() {
		if b.hasLost() {
			return b
		}
		b.inResends = false
		s.resends.Pop()
	}
	ordered := s.messages.front()
	if read := s.reads.front(); read != nil && !holdReads && (ordered == nil || s.readsFirst) {
		ordered = read
	}
	if s.unordered == nil {
		return ordered
	}
	return s.unordered.next(ordered)
}

// next chooses between its own bodies and an ordered one, which may be nil.
func (u *unorderedBodies) next(ordered *outBody) *outBody {
	ready := queueSet{orderedClass: ordered != nil}
	for class := range u.bySize {
		ready[class] = u.bySize[class].front() != nil
	}
	class, ok := u.turns.next(&ready)
	if !ok {
		return nil
	}
	u.turns.beginTurn(class)
	if class == orderedClass {
		return ordered
	}
	return u.bySize[class].front()
}

// advance accounts for n new bytes of b, which is at the front of its queue.
func (s *bodySchedule) advance(b *outBody, n unit.Bytes) {
	if s.unordered != nil {
		s.unordered.turns.charge(classOf(b), n)
	}
	b.sentInTurn += n
	if b.sentInTurn < bodyTurn && b.next < b.end {
		return
	}
	b.sentInTurn = 0
	if !b.unordered {
		s.readsFirst = b.stream == wire.MessageBody
	}
	switch q := s.queueOf(b); {
	case !b.isOrderedRead():
		q.Pop()
		if b.next < b.end {
			q.push(b)
		}
	case b.next == b.end:
		q.Pop()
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
