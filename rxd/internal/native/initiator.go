package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An initiator is the side of a conn that starts operations and ends them.
type initiator struct {
	conn    *conn
	queue   backlog
	started channel.List
	awaited map[unit.Offset]awaited // by record id
	writing *channel.Op             // a write that is only partly in the lane
	written uint64                  // how much of it is

	fences container.Ring[unit.Offset] // the ids of those that are unanswered; see fence.go

	expressEnd unit.Offset // of the latest express message in the request lane

	replyCost  unit.Bytes // of the operations in awaited
	largeReads int        // the ordered ones whose bytes have not all arrived
}

// awaited is an operation that the peer owes a Reply.
type awaited struct {
	op        *channel.Op // nil if it has ended before its Reply
	body      *outBody    // of a message or write that has been granted
	replyCost unit.Bytes
}

const (
	// replyWindow bounds the cost of the remote memory operations that are
	// unanswered, and so the memory that their replies take at the target.
	replyWindow   = 512 << 10
	replyOverhead = 128
)

// The values of Op.State.
const (
	announced = 1 + iota // a message or write whose bytes wait for a Grant
	pushed               // a large message whose bytes did not
	acked                // a message that waits only for the fences before it
)

var (
	errBadReply = errors.New("a reply that does not fit its operation")
	errBadGrant = errors.New("a grant that does not fit its message")
)

// startOf and endOf return where a started operation lies in the request lane.
// Its start is its id.
func startOf(op *channel.Op) unit.Offset { return unit.Offset(op.Pos) }
func endOf(op *channel.Op) unit.Offset   { return unit.Offset(op.End) }

func isLargeRead(op *wire.Op) bool { return op.Kind == wire.Read && op.Len > wire.MaxSmall }

// resultLen returns the payload size of the Reply to a successful op.
func resultLen(op *wire.Op) int {
	if op.Kind == wire.Fetch || op.Kind == wire.Compare || op.Kind == wire.Read && !isLargeRead(op) {
		return int(op.Len)
	}
	return 0
}

// replyCostOf returns what a remote memory operation takes of the replyWindow.
func replyCostOf(op *wire.Op) unit.Bytes { return unit.Bytes(replyOverhead + resultLen(op)) }

func (in *initiator) lane() *sendLane { return in.conn.out.requests() }

func (in *initiator) hasOps() bool { return !in.queue.isEmpty() || in.started.Len() > 0 }

// hasUnwritten reports whether any operation is not yet wholly in the lane.
func (in *initiator) hasUnwritten() bool { return !in.queue.isEmpty() || in.writing != nil }

// hasStarted reports whether an operation is under way that the peer may have heard of.
func (in *initiator) hasStarted() bool {
	return in.started.Len() > 0 || in.expressEnd > in.lane().Acked.Base
}

// waitsForCredit reports whether a message is queued, or was only announced, for want of credit.
func (in *initiator) waitsForCredit() bool {
	credit := &in.conn.sendCredit
	return credit.asked && !in.queue.isEmpty() || credit.tight && len(in.awaited) > 0
}

func (in *initiator) await(op *channel.Op, replyCost unit.Bytes) {
	if in.awaited == nil {
		in.awaited = make(map[unit.Offset]awaited)
	}
	in.awaited[startOf(op)] = awaited{op: op, replyCost: replyCost}
	in.replyCost += replyCost
}

// onRequestsAcked notes that the peer has a range of the request lane, which
// must not be empty, and ends the sends that were waiting only for that.
func (in *initiator) onRequestsAcked(lo, hi unit.Offset) {
	c, l := in.conn, in.lane()
	anyExpress := in.expressEnd > l.Acked.Base
	l.MarkAcked(lo, hi)
	for p := l.firstAcked(); p != nil; p = l.firstAcked() {
		op, completes := p.op, p.completes
		l.pop(&c.ch.bytes)
		if !completes {
			continue
		}
		if in.isFenced(op) && !op.IsUnordered() {
			op.State = acked
			continue
		}
		if anyExpress {
			c.handler.ExpressDone(op.Pos, nil, true) // Those before op complete before it.
		}
		in.started.Remove(op)
		c.handler.OpDone(op, nil)
	}
	if anyExpress {
		c.handler.ExpressDone(uint64(l.Acked.Base), nil, true)
	}
}

// Cancel implements channel.Conn.
func (c *conn) Cancel(op *channel.Op) {
	in := &c.initiator
	c.Activate()
	if op.IsFence() {
		in.queue.ordered.FailOrdered(op, c.handler)
		if in.writing == op {
			in.fences.PopBack() // Nothing ordered is behind it, and its Abort ends any skipping.
		}
	}
	if !op.Started {
		in.queue.remove(op)
		c.handler.OpDone(op, channel.ErrCanceled)
		return
	}
	if op.State == announced || op.State == pushed || isLargeRead(&op.Op) {
		c.out.pushRecord(&wire.Op{Kind: wire.Abort}, startOf(op))
	}
	in.finish(op, channel.ErrCanceled)
}

// finish ends a started operation, wherever it stands, and returns the one that started next.
func (in *initiator) finish(op *channel.Op, err error) (next *channel.Op) {
	c, l, id := in.conn, in.lane(), startOf(op)
	if in.writing == op {
		in.writing = nil
		c.out.pushRecord(&wire.Op{Kind: wire.Abort}, id)
	} else if err == nil && endOf(op) <= l.Next {
		in.onRequestsAcked(0, endOf(op)) // Its success shows that all before it arrived.
	}
	if endOf(op) > l.Acked.Base {
		l.detach(&c.ch.bytes, op)
	}
	if isLargeRead(&op.Op) {
		if !op.IsUnordered() {
			in.largeReads--
		}
		if b := c.in.bodies.byKey[bodyKey{wire.ReadBody, id}]; b != nil {
			c.in.recycle(b)
		}
	}
	if a, ok := in.awaited[id]; ok {
		c.out.dropBody(a.body)
		if a.replyCost > 0 {
			in.awaited[id] = awaited{replyCost: a.replyCost} // Its Reply will come all the same.
		} else {
			delete(in.awaited, id)
		}
	}
	next = op.Next()
	in.started.Remove(op)
	c.handler.OpDone(op, err)
	return next
}

func (in *initiator) handleReply(rec *wire.Record, result []byte) error {
	id := unit.Offset(rec.ID)
	a, ok := in.awaited[id]
	if !ok {
		return nil // The message was cancelled.
	}
	if op := a.op; op != nil && op.IsFence() && !in.isFirstFence(id) {
		return errBadReply
	}
	if op := a.op; op != nil && rec.Status == wire.OK {
		if len(result) != resultLen(&op.Op) || in.writing == op || isLargeRead(&op.Op) {
			return errBadReply
		}
		op.Dst.Put(result, 0)
	}
	delete(in.awaited, id)
	in.replyCost -= a.replyCost
	in.conn.out.dropBody(a.body)
	behind := in.started.Front()
	if a.op != nil {
		behind = in.finish(a.op, in.errorOf(a.op, rec.Status))
	}
	switch {
	case !in.isFirstFence(id):
	case rec.Status == wire.OK:
		in.passFence(behind)
	default:
		in.failBehindFence()
	}
	return nil
}

// errorOf returns what a Reply means for an operation that we have not cancelled.
func (in *initiator) errorOf(op *channel.Op, s wire.Status) error {
	if op.Kind == wire.Message && s == wire.Aborted {
		return in.conn.peerError(channel.ErrUnreachable, "it is shutting down, and has no receive for the message")
	}
	return channel.StatusError(s)
}

// handleGrant starts the body of an announced operation, starts it over, or stops it.
func (in *initiator) handleGrant(rec *wire.Record, grantID unit.Offset) error {
	out, id := &in.conn.out, unit.Offset(rec.ID)
	a, ok := in.awaited[id]
	if !ok || a.op == nil {
		return nil // It was cancelled.
	}
	if a.op.State != announced || rec.Len > a.op.Len {
		return errBadGrant
	}
	out.dropBody(a.body)
	a.body = nil
	if rec.Len > 0 {
		a.body = out.startBody(bodyKey{wire.MessageBody, grantID}, rec.Len, a.op.IsUnordered())
		a.body.buffers = &a.op.Src
	}
	in.awaited[id] = a
	return nil
}

// handleGoodbye learns that the peer has taken the request lane up to an offset
// and will take no more. Sends before it have succeeded, and operations after it
// are safe to retry.
func (in *initiator) handleGoodbye(taken unit.Offset) {
	l := in.lane()
	l.Next = min(taken, l.Next)
	if l.Next > 0 {
		in.onRequestsAcked(0, l.Next)
	}
	for op := in.started.Front(); op != nil; op = op.Next() {
		op.Started = startOf(op) < taken
	}
}

// failAll ends every operation and express message, in the order submitted.
func (in *initiator) failAll(err error) {
	handler := in.conn.handler
	for op := in.started.Front(); op != nil; op = in.started.Front() {
		in.failExpress(startOf(op), err)
		in.started.Remove(op)
		handler.OpDone(op, err)
	}
	in.failExpress(in.expressEnd, err)
	for op := in.queue.front(); op != nil; op = in.queue.front() {
		in.queue.remove(op)
		handler.OpDone(op, err)
	}
}

func (in *initiator) trim() {
	in.fences.Trim()
	if in.queue.isEmpty() {
		in.queue.unordered = nil
	}
	if len(in.awaited) == 0 {
		in.awaited = nil
	}
}
