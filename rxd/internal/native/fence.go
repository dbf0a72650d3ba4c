package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An ordered write or atomic is a fence: the ordered operations behind it take
// effect only if it does. They are sent without waiting for its Reply. A target
// that has refused a fence skips them, until the initiator shows with an Abort
// that it has failed them all. So an ack shows that a message was taken only
// once the fences before it have been answered.

func (in *initiator) hasFences() bool { return in.fences.Len() > 0 }

// isFenced reports whether a fence that started before op has yet to be answered.
func (in *initiator) isFenced(op *channel.Op) bool {
	return in.hasFences() && *in.fences.At(0) < startOf(op)
}

// isFirstFence reports whether id is the oldest fence that is unanswered. A target
// answers them in order.
func (in *initiator) isFirstFence(id unit.Offset) bool {
	return in.hasFences() && *in.fences.At(0) == id
}

// passFence follows the success of the oldest fence. It completes the messages,
// from a started operation on, that waited only for that.
func (in *initiator) passFence(from *channel.Op) {
	in.fences.Pop()
	for op := from; op != nil && !in.isFenced(op); {
		next := op.Next()
		if op.State == acked {
			in.started.Remove(op)
			in.conn.handler.OpDone(op, nil)
		}
		op = next
	}
}

// failBehindFence follows the refusal of the oldest fence. It fails the ordered
// operations behind it, none of which the target has taken.
func (in *initiator) failBehindFence() {
	id := *in.fences.At(0)
	for op := in.started.Front(); op != nil; {
		next := op.Next()
		if startOf(op) > id && !op.IsUnordered() {
			op.Started = false
			in.finish(op, channel.ErrBehindFailure)
		}
		op = next
	}
	in.fences.Reset()
	in.queue.ordered.FailOrdered(nil, in.conn.handler)
	in.conn.out.pushRecord(&wire.Op{Kind: wire.Abort}, id)
}

// refuse answers a remote memory operation that has had no effect.
func (t *target) refuse(op *wire.Op, id unit.Offset, s wire.Status) {
	if op.IsFence() && !t.isSkipping() {
		t.skipBehind(id)
	}
	t.reply(id, s, nil, replyCostOf(op))
}

func (t *target) skipBehind(fence unit.Offset) { t.skipFrom = fence + 1 }
func (t *target) isSkipping() bool             { return t.skipFrom > 0 }

// skips reports whether op is behind a fence that has been refused.
func (t *target) skips(op *wire.Op) bool { return t.isSkipping() && !op.IsUnordered() }
