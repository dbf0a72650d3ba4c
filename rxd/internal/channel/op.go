package channel

import "github.com/udpfab/udpfab/internal/wire"

// An Op is an outbound operation. Its Kind is one from wire.Message to wire.Compare.
type Op struct {
	Dst Buffers // takes what a read, fetch or compare returns
	wire.Op
	Src Buffers // the message, the bytes to write, or the operands and then the values to compare

	Owner any // the operations layer's

	// Started is set by the channel once the peer may hear of the operation.
	// One that fails without it is safe to retry.
	Started bool

	// The rest is the channel's to use, and is zero at Submit.
	State      uint8
	Pos, End   uint64
	next, prev *Op
}

// Reset readies an Op that no channel has for another operation.
func (op *Op) Reset() {
	op.Started, op.State, op.Pos, op.End = false, 0, 0, 0
	op.Spans = op.Spans[:0]
}

// A List is a queue of operations. An Op is in at most one.
type List struct {
	head, tail *Op
	n          int
}

// Len returns the number of operations.
func (l *List) Len() int { return l.n }

// Front returns the oldest operation, or nil.
func (l *List) Front() *Op { return l.head }

// Next returns the operation after op in its list, or nil.
func (op *Op) Next() *Op { return op.next }

// Push adds op at the back.
func (l *List) Push(op *Op) {
	op.prev = l.tail
	if l.tail == nil {
		l.head = op
	} else {
		l.tail.next = op
	}
	l.tail = op
	l.n++
}

// Remove takes op out.
func (l *List) Remove(op *Op) {
	if op.prev == nil {
		l.head = op.next
	} else {
		op.prev.next = op.next
	}
	if op.next == nil {
		l.tail = op.prev
	} else {
		op.next.prev = op.prev
	}
	op.next, op.prev = nil, nil
	l.n--
}

// Fail takes out every operation, and ends it with err.
func (l *List) Fail(h Handler, err error) {
	for op := l.head; op != nil; op = l.head {
		l.Remove(op)
		h.OpDone(op, err)
	}
}

// FailOrdered takes out the ordered operations behind a fence, and ends them with
// ErrBehindFailure. That is all of them if the fence is nil or has started.
func (l *List) FailOrdered(fence *Op, h Handler) {
	op := l.head
	if fence != nil && !fence.Started {
		op = fence.next
	}
	for op != nil {
		next := op.next
		if !op.IsUnordered() {
			l.Remove(op)
			h.OpDone(op, ErrBehindFailure)
		}
		op = next
	}
}
