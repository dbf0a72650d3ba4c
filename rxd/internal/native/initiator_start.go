package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// This file has the backlog, and moves operations from it into the request lane.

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
	queue := b.queueOf(&op.Op)
	if queue != orderedQueue {
		if b.unordered == nil {
			b.unordered = new(unorderedQueues)
		}
		b.unordered.n++
	}
	b.list(queue).Push(op)
}

func (b *backlog) remove(op *channel.Op) {
	queue := b.queueOf(&op.Op)
	if queue != orderedQueue {
		b.unordered.n--
	}
	b.list(queue).Remove(op)
}

// front returns the first ordered operation, or else any other, or nil.
func (b *backlog) front() *channel.Op {
	op := b.ordered.Front()
	for queue := 0; op == nil && !b.isEmpty(); queue++ {
		op = b.list(queue).Front()
	}
	return op
}

const (
	// A write's records hold a quarter of the congestion window, within these bounds.
	// Only between them can it be cut short, or be passed by an unordered operation.
	minWriteRecord = 16 << 10
	maxWriteRecord = 256 << 10
)

// fillLane moves operations into the request lane until it has want bytes to
// send. The rest stay queued, where they can still be cancelled without a trace.
func (in *initiator) fillLane(want unit.Bytes) {
	l := in.lane()
	for more := true; more && l.unsent() < want && l.backlog() < laneWindow; {
		if in.queue.unordered == nil {
			more = in.advance(orderedQueue)
		} else {
			more = in.advanceAny()
		}
	}
}

// advanceAny advances the first queue in turn that can, and reports whether there was one.
func (in *initiator) advanceAny() bool {
	turns, end := &in.queue.unordered.turns, in.lane().end
	var ready queueSet
	for queue := range ready {
		ready[queue] = in.queue.list(queue).Len() > 0 || queue == orderedQueue && in.writing != nil
	}
	for queue, ok := turns.next(&ready); ok; queue, ok = turns.next(&ready) {
		ready[queue] = in.advance(queue)
		if ready[queue] {
			turns.beginTurn(queue)
			turns[queue] += unit.Bytes(in.lane().end - end)
			return true
		}
	}
	return false
}

// advance adds a queue's next record to the lane, and reports false if it has none or must wait.
func (in *initiator) advance(queue int) bool {
	op := in.queue.list(queue).Front()
	switch {
	case queue != orderedQueue:
	case in.writing != nil:
		in.pushWrite(&wire.Op{Kind: wire.More})
		return true
	case op == nil:
		return false
	case in.largeReads > 0 && !isLargeRead(&op.Op):
		// A large read takes effect as it is sent, so nothing but another
		// one may reach the target until it is over.
		return false
	}
	op.Pos = uint64(in.lane().end)
	if op.Kind == wire.Message {
		op.Started = in.startMessage(op)
	} else {
		op.Started = in.startRemote(op)
	}
	if op.Started {
		op.End = uint64(in.lane().end)
		in.queue.remove(op)
		in.started.Push(op)
	}
	return op.Started
}

// startMessage sends a message or announces it, and reports false if it must wait for credit.
func (in *initiator) startMessage(op *channel.Op) bool {
	c, credit := in.conn, &in.conn.sendCredit
	small, cost := op.Len <= uint64(c.ch.EagerLimit), unit.Bytes(op.Len)+channel.Overhead
	if small && cost <= credit.forMessages() {
		credit.spend(cost)
		p := in.push(&op.Op, op, 0, op.Len)
		p.completes = op.Flags&wire.Confirm == 0
		if !p.completes {
			in.await(op, 0)
		}
		return true
	}
	header, worthPushing := op.Op, in.isWorthPushing(op)
	switch {
	case worthPushing && cost <= credit.left()-baseCredit: // The reserved share is promised to small messages.
		credit.spend(cost)
		header.Flags |= wire.Confirm
		in.push(&header, op, 0, op.Len)
		op.State = pushed
		in.await(op, 0)
		return true
	case (small || worthPushing) && !credit.tight:
		in.askForCredit() // A small message waits for it. A large one is announced, and the next may then fit.
		if small {
			return false
		}
	}
	if !in.spendOverhead(op) {
		return false
	}
	header.Kind, header.Flags = wire.Announce, op.Flags&^wire.Confirm
	c.out.pushRecord(&header, 0)
	op.State = announced
	in.await(op, 0)
	return true
}

// A large message is pushed if its bytes go in the request lane without waiting
// for a Grant. Like one that is announced, it ends only when a receive has taken
// it, and until then its sender can withdraw it. Pushing saves a round trip, and
// costs a copy of the bytes that arrive before their receive is posted.
//
// pushWindows bounds the round trips for which a pushed message holds up the lane.
const pushWindows = 4

// isWorthPushing reports whether the path would be idle while a large message waited for its Grant.
func (in *initiator) isWorthPushing(op *channel.Op) bool {
	c := in.conn
	isAlone := len(in.awaited) == 0 && in.queue.len() == 1
	return isAlone && !op.IsUnordered() && c.ch.EagerLimit == wire.MaxEager &&
		op.Len > wire.MaxEager && op.Len <= uint64(min(wire.MaxPushed, pushWindows*c.paths.window()))
}

// spendOverhead takes the credit for a record whose bytes need none. If there is too
// little, it asks for more and reports false.
func (in *initiator) spendOverhead(op *channel.Op) bool {
	credit := &in.conn.sendCredit
	if credit.left()+overdraftFor(&op.Op) < channel.Overhead {
		in.askForCredit()
		return false
	}
	credit.spend(channel.Overhead)
	return true
}

// startRemote starts an operation on the peer's memory, and reports false if it must wait.
func (in *initiator) startRemote(op *channel.Op) bool {
	c, cost := in.conn, replyCostOf(&op.Op)
	if in.replyCost+cost > replyWindow {
		return false
	}
	if op.Flags&wire.HasData != 0 && !in.spendOverhead(op) {
		return false
	}
	in.await(op, cost)
	if op.IsFence() {
		*in.fences.Push() = startOf(op)
	}
	switch {
	case op.Kind == wire.Write && !op.IsUnordered():
		in.writing, in.written = op, 0
		in.pushWrite(&op.Op)
		return true
	case op.Kind == wire.Write && op.Len > wire.MaxEager:
		op.State = announced
		c.out.pushRecord(&op.Op, 0)
		return true
	case isLargeRead(&op.Op):
		if !op.IsUnordered() {
			in.largeReads++
		}
		b := c.ch.inBodies.Get()
		b.read = op
		c.in.bodies.add(b, bodyKey{wire.ReadBody, startOf(op)}, op.Len)
	}
	in.push(&op.Op, op, 0, op.Src.Len())
	return true
}

// push adds a record whose payload is n bytes of op.Src, from an offset.
func (in *initiator) push(header *wire.Op, op *channel.Op, from, n uint64) *piece {
	ch, l := in.conn.ch, in.lane()
	p := l.push(&ch.bytes, header.Append(ch.scratch, 0, 0, n), 0)
	p.op, p.borrowedAt, p.borrowed = op, from, uint32(n)
	l.end += unit.Offset(n)
	return p
}

// pushWrite adds the next record of the write in progress.
func (in *initiator) pushWrite(header *wire.Op) {
	op := in.writing
	n := min(op.Len-in.written, uint64(min(max(in.conn.paths.window()/4, minWriteRecord), maxWriteRecord)))
	in.push(header, op, in.written, n)
	op.End = uint64(in.lane().end)
	in.written += n
	if in.written == op.Len {
		in.writing = nil
	}
}

func (in *initiator) askForCredit() {
	if c := in.conn; !c.sendCredit.asked {
		c.sendCredit.asked = true
		c.out.pushRecord(&wire.Op{Kind: wire.Blocked}, 0)
	}
}
