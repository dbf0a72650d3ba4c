package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// An initiator is the side of a conn that starts operations and ends them.
type initiator struct {
	queue   channel.List // not yet in the request lane
	started channel.List
	awaited map[uint64]awaited // by record id
	writing *channel.Op        // a write that is only partly in the lane
	written uint64

	expressEnd uint64 // of the latest express message in the request lane

	replyCost  int // of the operations in awaited
	largeReads int // whose bytes have not all arrived
}

// awaited is an operation that the peer owes a Reply.
type awaited struct {
	op   *channel.Op // nil once it has ended without
	body *outBody    // of a message that has been granted
	cost int
}

const (
	// replyWindow bounds the cost of the remote memory operations that are
	// unanswered, and so the memory that their replies take at the target.
	replyWindow   = 512 << 10
	replyOverhead = 128

	// writeRecord is the most payload in one record of a write. A write can
	// be cut short only between records.
	writeRecord = 256 << 10
)

// announced is the Op.State of a message sent by rendezvous.
const announced = 1

func isLargeRead(op *wire.Op) bool { return op.Kind == wire.Read && op.Len > wire.MaxSmall }

// resultLen returns the payload size of the Reply to a successful op.
func resultLen(op *wire.Op) int {
	if op.Kind == wire.Fetch || op.Kind == wire.Compare || op.Kind == wire.Read && !isLargeRead(op) {
		return int(op.Len)
	}
	return 0
}

// hasStarted reports whether an operation is under way that the peer may have heard of.
func (c *conn) hasStarted() bool {
	return c.started.Len() > 0 || c.expressEnd > c.requestsOut.acked.base
}

// Submit implements channel.Conn.
func (c *conn) Submit(op *channel.Op) {
	c.queue.Push(op)
	c.activate()
}

// admit moves operations into the request lane until it has want bytes to send.
func (c *conn) admit(want int) {
	l := &c.requestsOut
	for l.end-l.next < uint64(want) && l.end-l.acked.base < laneWindow {
		if c.writing != nil {
			c.pushWrite(&wire.Op{Kind: wire.More})
			continue
		}
		op := c.queue.Front()
		// A large read takes effect as it is sent, so nothing but another
		// one may reach the target until it is over.
		if op == nil || c.largeReads > 0 && !isLargeRead(&op.Op) {
			return
		}
		op.Pos = l.end
		if op.Kind == wire.Message {
			if !c.startMessage(op) {
				return
			}
		} else if !c.startRemote(op) {
			return
		}
		op.End, op.Started = l.end, true
		c.queue.Remove(op)
		c.started.Push(op)
	}
}

func (c *conn) startMessage(op *channel.Op) bool {
	l := &c.requestsOut
	small := op.Len <= uint64(c.ch.EagerLimit)
	if small && c.credit.take(op.Len+channel.Overhead, announceReserve) {
		p := l.push(&c.ch.bytes, op.Append(c.ch.scratch, 0, 0, 0), 0)
		l.borrow(p, op, 0, op.Len)
		if p.completes = op.Flags&wire.Confirm == 0; !p.completes {
			c.await(op, 0)
		}
		return true
	}
	if small && !c.credit.tight || !c.credit.take(channel.Overhead, 0) {
		c.waitForCredit()
		return false
	}
	announce := op.Op
	announce.Kind, announce.Flags = wire.Announce, op.Flags&^wire.Confirm
	c.pushRecord(l, &announce, 0)
	op.State = announced
	c.await(op, 0)
	return true
}

func (c *conn) startRemote(op *channel.Op) bool {
	cost := replyOverhead + resultLen(&op.Op)
	if c.replyCost+cost > replyWindow {
		return false
	}
	if op.Flags&wire.HasData != 0 && !c.credit.take(channel.Overhead, 0) {
		c.waitForCredit()
		return false
	}
	c.await(op, cost)
	if op.Kind == wire.Write {
		c.writing, c.written = op, 0
		c.pushWrite(&op.Op)
		return true
	}
	if isLargeRead(&op.Op) {
		c.largeReads++
		c.expectRead(op)
	}
	l, n := &c.requestsOut, op.Src.Len()
	l.borrow(l.push(&c.ch.bytes, op.Append(c.ch.scratch, 0, 0, n), 0), op, 0, n)
	return true
}

// pushWrite adds the next record of the write in progress.
func (c *conn) pushWrite(header *wire.Op) {
	l, op := &c.requestsOut, c.writing
	n := min(op.Len-c.written, writeRecord)
	l.borrow(l.push(&c.ch.bytes, header.Append(c.ch.scratch, 0, 0, n), 0), op, c.written, n)
	op.End = l.end
	if c.written += n; c.written == op.Len {
		c.writing = nil
	}
}

// pushRecord adds a record that has no payload.
func (c *conn) pushRecord(l *sendLane, header *wire.Op, id uint64) {
	l.push(&c.ch.bytes, header.Append(c.ch.scratch, id, 0, 0), 0)
	c.activate()
}

func (c *conn) await(op *channel.Op, cost int) {
	if c.awaited == nil {
		c.awaited = make(map[uint64]awaited)
	}
	c.awaited[op.Pos] = awaited{op: op, cost: cost}
	c.replyCost += cost
}

// requestsAcked notes that the peer has a range of the request lane, and ends
// the sends that were waiting only for that.
func (c *conn) requestsAcked(lo, hi uint64) {
	if lo == hi {
		return
	}
	l := &c.requestsOut
	express := c.expressEnd > l.acked.base
	l.ack(lo, hi)
	for p := l.firstAcked(); p != nil; p = l.firstAcked() {
		op, completes := p.op, p.completes
		l.pop(&c.ch.bytes)
		if !completes {
			continue
		}
		if express {
			c.handler.ExpressDone(op.Pos, nil, true)
		}
		c.started.Remove(op)
		c.handler.OpDone(op, nil)
	}
	if express {
		c.handler.ExpressDone(l.acked.base, nil, true)
	}
}

// Cancel implements channel.Conn.
func (c *conn) Cancel(op *channel.Op) {
	c.activate()
	if !op.Started {
		c.queue.Remove(op)
		c.handler.OpDone(op, channel.ErrCanceled)
		return
	}
	if op.State == announced || isLargeRead(&op.Op) {
		c.pushRecord(&c.requestsOut, &wire.Op{Kind: wire.Abort}, op.Pos)
	}
	c.finish(op, channel.ErrCanceled)
}

// finish ends a started operation, wherever it stands.
func (c *conn) finish(op *channel.Op, err error) {
	l := &c.requestsOut
	if c.writing == op {
		c.writing = nil
		c.pushRecord(l, &wire.Op{Kind: wire.Abort}, op.Pos)
	} else if err == nil && op.End <= l.next {
		c.requestsAcked(0, op.End) // its success shows that all before it arrived
	}
	if op.End > l.acked.base {
		l.detach(&c.ch.bytes, op)
	}
	if isLargeRead(&op.Op) {
		c.largeReads--
		c.dropInbound(bodyKey{wire.ReadBody, op.Pos})
	}
	if a, ok := c.awaited[op.Pos]; ok {
		if a.body != nil {
			c.dropOutbound(a.body)
		}
		if a.cost > 0 {
			c.awaited[op.Pos] = awaited{cost: a.cost} // its Reply will come all the same
		} else {
			delete(c.awaited, op.Pos)
		}
	}
	c.started.Remove(op)
	c.handler.OpDone(op, err)
}

func (c *conn) handleReply(rec *wire.Record, result []byte) error {
	a, ok := c.awaited[rec.ID]
	if !ok {
		return nil // to a message that was cancelled
	}
	if op := a.op; op != nil && rec.Status == wire.OK {
		if len(result) != resultLen(&op.Op) || c.writing == op || isLargeRead(&op.Op) {
			return errors.New("a reply that does not fit its operation")
		}
		op.Dst.Put(result, 0)
	}
	delete(c.awaited, rec.ID)
	c.replyCost -= a.cost
	if a.body != nil {
		c.dropOutbound(a.body)
	}
	if a.op != nil {
		c.finish(a.op, channel.StatusError(rec.Status))
	}
	return nil
}

// handleGrant starts the body of an announced message, or starts it over.
func (c *conn) handleGrant(rec *wire.Record, id uint64) error {
	a, ok := c.awaited[rec.ID]
	if !ok {
		return nil // cancelled
	}
	if a.op == nil || a.op.State != announced || rec.Len > a.op.Len {
		return errors.New("a grant that does not fit its message")
	}
	if a.body != nil {
		c.dropOutbound(a.body)
	}
	if a.body = nil; rec.Len > 0 {
		a.body = c.sendBody(bodyKey{wire.MessageBody, id}, rec.Len)
		a.body.src = &a.op.Src
	}
	c.awaited[rec.ID] = a
	return nil
}
