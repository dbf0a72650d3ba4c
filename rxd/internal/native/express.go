package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// This file has the shortcuts for small messages, which travel in runs and get
// no Op at the initiator and no ticket at the target.

// shortHeader bounds the header of a message that has at most a tag.
const shortHeader = 16

// Append queues up to n messages with the same header, of up to channel.MaxExpress bytes,
// which the caller then copies into run. It takes none that would overtake an operation
// which has to wait, or that a fence could yet fail: those must be submitted instead.
// Handler.ExpressDone names messages by position. The first has pos, and the others follow at run.Stride.
func (c *conn) Append(op *wire.Op, n int) (run channel.Run, pos uint64) {
	in, l := &c.initiator, c.out.requests()
	cost, credit := unit.Bytes(op.Len)+channel.Overhead, c.sendCredit.forMessages()
	if in.hasUnwritten() || in.largeReads != 0 || l.backlog() >= laneWindow || op.Len > uint64(c.ch.EagerLimit) || cost > credit {
		return run, 0
	}
	if in.hasFences() {
		return run, 0
	}
	header := op.Append(c.ch.scratch, 0, 0, 0)
	stride := len(header) + int(op.Len)
	p, isNew := l.openRun(&c.ch.bytes, stride)
	if isNew {
		c.Activate()
	}
	free := p.own[len(p.own):cap(p.own)]
	if n > 1 {
		n = min(n, len(free)/stride, int(min(credit/cost, runSize)))
	}
	c.sendCredit.spend(unit.Bytes(n) * cost)
	for at := 0; at < n*stride; at += stride {
		if len(header) <= shortHeader && stride >= shortHeader {
			// One store does it. What is too much lands where the payload will go.
			*(*[shortHeader]byte)(free[at:]) = [shortHeader]byte(header[:shortHeader])
		} else {
			copy(free[at:], header)
		}
	}
	p.own, pos = p.own[:len(p.own)+n*stride], uint64(l.end)+uint64(stride)
	l.end += unit.Offset(n * stride)
	in.expressEnd = l.end
	return channel.Run{Bytes: free[len(header):], N: n, Size: int(op.Len), Stride: stride}, pos
}

// failExpress ends the express messages before an offset of the request lane.
// The peer cannot have taken one that was not sent in full.
func (in *initiator) failExpress(before unit.Offset, err error) {
	in.conn.handler.ExpressDone(uint64(min(before, in.lane().Next)), err, true)
	in.conn.handler.ExpressDone(uint64(before), err, false)
}

// deliverRuns hands over the messages at the start of b for as long as they have
// at most a tag and receives are waiting, and returns how many bytes they took.
func (t *target) deliverRuns(b []byte) (taken int) {
	c := t.conn
	for run := &c.ch.run; taken < len(b) && !t.write.inProgress() && !t.isSkipping(); {
		header, size, n := wire.MessageRun(b[taken:])
		cost := unit.Bytes(size + channel.Overhead)
		if n == 0 || !c.recvCredit.allows(unit.Bytes(n)*cost) {
			break
		}
		*run = channel.Run{Bytes: b[taken+header:], N: n, Size: size, Stride: header + size}
		run.FirstTag, run.Tagged = wire.MessageTag(b[taken:])
		delivered := c.handler.DeliverRun(run)
		if delivered > 0 {
			charge := unit.Bytes(delivered) * cost
			_ = c.charge(charge, 0) // It is within the credit.
			c.refund(charge)
			taken += delivered * run.Stride
		}
		if delivered < run.N {
			break
		}
	}
	return taken
}
