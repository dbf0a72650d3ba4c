package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A backlog holds the operations that are not yet in the request lane. Only the
// first of a queue can start, so unordered operations are kept apart from the
// ordered ones, and from each other by what they could have to wait for.
type backlog struct {
	ordered   channel.List
	unordered *unorderedQueues // nil until the session has such an operation
}

// The queues of a backlog. A heavy operation puts many bytes in a lane, and a
// charged one needs credit.
const (
	lightQueue = iota
	lightChargedQueue
	orderedQueue
	heavyQueue
	heavyChargedQueue
)

type unorderedQueues struct {
	lists [maxFairQueues]channel.List // that of orderedQueue is unused
	n     int
	turns fairShare
}

// maxLight is about a packet, which is the least that anything waits for.
const maxLight = 1024

func (b *backlog) isEmpty() bool { return b.len() == 0 }

func (b *backlog) len() int {
	if b.unordered == nil {
		return b.ordered.Len()
	}
	return b.ordered.Len() + b.unordered.n
}

func (b *backlog) list(queue int) *channel.List {
	if queue == orderedQueue {
		return &b.ordered
	}
	return &b.unordered.lists[queue]
}

func (b *backlog) queueOf(op *wire.Op) int {
	if !op.IsUnordered() {
		return orderedQueue
	}
	isBody := op.Len > wire.MaxEager || isLargeRead(op)
	heavy := op.Len > maxLight && !isBody
	charged := op.Kind == wire.Message || op.Flags&wire.HasData != 0
	switch {
	case heavy && charged:
		return heavyChargedQueue
	case heavy:
		return heavyQueue
	case charged:
		return lightChargedQueue
	}
	return lightQueue
}

func (b *backlog) push(op *channel.Op) {
	if op.IsUnordered() {
		if b.unordered == nil {
			b.unordered = new(unorderedQueues)
		}
		b.unordered.n++
	}
	b.list(b.queueOf(&op.Op)).Push(op)
}

func (b *backlog) remove(op *channel.Op) {
	b.list(b.queueOf(&op.Op)).Remove(op)
	if op.IsUnordered() {
		b.unordered.n--
	}
}

// front returns the first ordered operation, or else any other, or nil.
func (b *backlog) front() *channel.Op {
	if b.ordered.Len() > 0 || b.isEmpty() {
		return b.ordered.Front()
	}
	for i := range b.unordered.lists {
		if op := b.unordered.lists[i].Front(); op != nil {
			return op
		}
	}
	return nil
}
