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

// An outBody is a large message, a large unordered write or the answer to a large read, on its way out.
type outBody struct {
	container.Flow[unit.Offset]
	bodyKey
	end    unit.Offset
	serial uint32 // changes when it is dropped, so that sent packets no longer refer to it

	// Its bytes come from buffers, which start at buffersAt, or else from source.
	buffers   *channel.Buffers // a message's, or frozen
	buffersAt unit.Offset
	source    channel.Source  // of a read
	frozen    channel.Buffers // a copy of the end of a read; see freezeLastRead

	inQueue, inResends container.Node[outBody]
	sentInTurn         unit.Bytes // since it came to the front
	unordered          bool
	behindCancel       bool // the body before it in its sizeClass was cancelled while it waited
}

func (b *outBody) isOrderedRead() bool { return b.stream == wire.ReadBody && !b.unordered }

// read fills data from an offset. It fails only for a read whose region has closed.
func (b *outBody) read(data []byte, at unit.Offset) wire.Status {
	if b.buffers == nil {
		return b.source.Get(data, uint64(at))
	}
	b.buffers.Get(data, uint64(at-b.buffersAt))
	return wire.OK
}

// A bodySchedule says whose bytes go next. Lost ones go first. Then the ordered
// bodies, taken together, share the path with each size class of unordered ones.
//
// Ordered messages and reads take turns. The reads go strictly in order. The
// messages do too, except that a very long one gives way after each turn.
type bodySchedule struct {
	resends, messages, reads container.List[outBody]
	readsFirst               bool
	lastRead                 *outBody         // the latest ordered one to have been sent once in full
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

// queueOf returns where b waits while it has new bytes to send.
func (s *bodySchedule) queueOf(b *outBody) *container.List[outBody] {
	switch {
	case b.unordered:
		return &s.unordered.bySize[classOf(b)].List
	case b.isOrderedRead():
		return &s.reads
	}
	return &s.messages
}

func (s *bodySchedule) add(b *outBody) {
	if b.unordered && s.unordered == nil {
		s.unordered = new(unorderedBodies)
	}
	s.queueOf(b).Add(&b.inQueue, b)
}

// remove forgets b, wherever it stands.
func (s *bodySchedule) remove(b *outBody) {
	if s.lastRead == b {
		s.lastRead = nil
	}
	if b.inResends.Listed() {
		s.resends.Remove(&b.inResends)
	}
	if b.inQueue.Listed() {
		if b.unordered {
			s.unordered.bySize[classOf(b)].onCancel(b)
		}
		s.queueOf(b).Remove(&b.inQueue)
	}
}

// isEmpty reports whether next is sure to find nothing.
func (s *bodySchedule) isEmpty() bool {
	return s.resends.Empty() && s.messages.Empty() && s.reads.Empty() && s.unordered == nil
}

// next returns the body whose turn it is, or nil. With holdReads set, it passes
// over the ordered reads.
func (s *bodySchedule) next(holdReads bool) *outBody {
	for b := s.resends.First(); b != nil; b = s.resends.First() {
		if b.HasLost() {
			return b
		}
		s.resends.Remove(&b.inResends)
	}
	ordered := s.messages.First()
	if read := s.reads.First(); read != nil && !holdReads && (ordered == nil || s.readsFirst) {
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
		s.unordered.turns[classOf(b)] += n
	}
	b.sentInTurn += n
	if b.sentInTurn < bodyTurn && b.Next < b.end {
		return
	}
	b.sentInTurn = 0
	if b.unordered {
		s.unordered.bySize[classOf(b)].current, b.behindCancel = nil, false
	} else {
		s.readsFirst = b.stream == wire.MessageBody
	}
	switch queue := s.queueOf(b); {
	case !b.isOrderedRead():
		queue.Remove(&b.inQueue)
		if b.Next < b.end {
			queue.Add(&b.inQueue, b)
		}
	case b.Next == b.end:
		queue.Remove(&b.inQueue)
		s.lastRead = b
	}
}

// A sizeClass sends unordered bodies one at a time, normally the oldest first.
//
// Under overload with deadlines, the oldest has no time left, and its bytes would
// be wasted. So if the oldest that waited has been cancelled, the newest go first
// for some turns. None starves: while it is the oldest, no cancel renews those.
type sizeClass struct {
	container.List[outBody]
	current *outBody // nil between turns
	passes  int      // how many more turns go to the newest
}

// passesAfterCancel outlasts the time between two cancels under overload.
const passesAfterCancel = 16

// next returns the body whose turn it is, or nil.
func (c *sizeClass) next() *outBody {
	switch oldest := c.First(); {
	case c.current != nil:
	case oldest == nil:
		c.passes = 0
	case oldest.behindCancel:
		c.current, c.passes, oldest.behindCancel = c.Last(), passesAfterCancel-1, false
	case c.passes > 0:
		c.current = c.Last()
		c.passes--
	default:
		c.current = oldest
	}
	return c.current
}

// onCancel takes a body that is about to leave with bytes unsent.
func (c *sizeClass) onCancel(b *outBody) {
	if b == c.current {
		c.current = nil
	} else if next := c.After(&b.inQueue); next != nil {
		next.Owner.behindCancel = true
	}
}
