package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A bodySchedule says whose bytes go next. Lost ones go first. Then the ordered
// bodies, taken together, share the path with each size class of unordered ones.
//
// Ordered messages and reads take turns. The reads go strictly in order. The
// messages do too, except that a very long one gives way after each turn.
type bodySchedule struct {
	resends, messages, reads bodyQueue
	readsFirst               bool
	lastRead                 bodyRef          // the latest ordered one to have been sent once in full
	unordered                *unorderedBodies // nil until the session has one
}

type unorderedBodies struct {
	bySize [len(classLimits) + 1]sizeClass
	turns  fairShare
}

// classLimits has the greatest size of each class but the last. A body waits
// only for those of its own class, so at most sixteen times its size for each.
var classLimits = [...]unit.Offset{64 << 10, 1 << 20}

const (
	// orderedClass stands for all ordered bodies in unorderedBodies.turns.
	orderedClass = len(classLimits) + 1

	bodyTurn = 4 << 20
)

func classOf(b *outBody) int {
	if !b.unordered {
		return orderedClass
	}
	for class, limit := range classLimits {
		if b.end <= limit {
			return class
		}
	}
	return len(classLimits)
}

// add queues b. The session has at most maxLive bodies that have not been dropped.
func (s *bodySchedule) add(b *outBody, maxLive int) {
	if b.unordered && s.unordered == nil {
		s.unordered = new(unorderedBodies)
	}
	switch {
	case b.unordered:
		s.unordered.bySize[classOf(b)].waiting.add(b, maxLive)
	case b.isOrderedRead():
		s.reads.add(b, maxLive)
	default:
		s.messages.add(b, maxLive)
	}
}

// isEmpty reports whether next is sure to find nothing.
func (s *bodySchedule) isEmpty() bool {
	return s.resends.Len()+s.messages.Len()+s.reads.Len() == 0 && s.unordered == nil
}

// next returns the body whose turn it is, or nil. With holdReads set, it passes
// over the ordered reads.
func (s *bodySchedule) next(holdReads bool) *outBody {
	for b := s.resends.front(); b != nil; b = s.resends.front() {
		if b.HasLost() {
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
		ready[class] = u.bySize[class].next() != nil
	}
	class, ok := u.turns.next(&ready)
	if !ok {
		return nil
	}
	u.turns.beginTurn(class)
	if class == orderedClass {
		return ordered
	}
	return u.bySize[class].next()
}

// advance accounts for n new bytes of b, whose turn it is.
func (s *bodySchedule) advance(b *outBody, n unit.Bytes) {
	if s.unordered != nil {
		s.unordered.turns.charge(classOf(b), n)
	}
	b.sentInTurn += n
	if b.sentInTurn < bodyTurn && b.Next < b.end {
		return
	}
	b.sentInTurn = 0
	if !b.unordered {
		s.readsFirst = b.stream == wire.MessageBody
	}
	switch {
	case b.unordered:
		s.unordered.bySize[classOf(b)].endTurn(b)
	case b.stream == wire.MessageBody:
		s.messages.Pop()
		if b.Next < b.end {
			s.messages.push(b)
		}
	case b.Next == b.end:
		s.reads.Pop()
		s.lastRead = bodyRef{b, b.serial}
	}
}

func (s *bodySchedule) markLost(b *outBody, lo, hi unit.Offset) {
	b.MarkLost(lo, hi)
	if b.HasLost() && !b.inResends {
		b.inResends = true
		s.resends.push(b)
	}
}
