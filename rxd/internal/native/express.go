package native

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// runSize is the room in one run of express messages. A run that spans packets
// may have to be searched from its start, so it is kept short.
const runSize = 2 * channel.MaxExpress

// LeaseFresh implements channel.Express.
func (c *conn) LeaseFresh(now clock.Instant) bool {
	return c.state == open && now.Sub(c.ackedAt) <= c.peerLease/2
}

// Append implements channel.Express.
func (c *conn) Append(op *wire.Op, n int) (run channel.Run, pos uint64) {
	l, cost := &c.requestsOut, op.Len+channel.Overhead
	if c.queue.Len()|c.largeReads != 0 || c.writing != nil || l.end-l.acked.base >= laneWindow ||
		op.Len > uint64(c.ch.EagerLimit) || !c.credit.take(cost, announceReserve) {
		return run, 0
	}
	header := op.Append(c.ch.scratch, 0, 0, 0)
	stride := len(header) + int(op.Len)
	p := c.openRun(stride)
	free := p.own[len(p.own):cap(p.own)]
	if n > 1 {
		n = min(n, len(free)/stride, 1+int(min(c.credit.left(announceReserve)/cost, runSize)))
		c.credit.used += uint64(n-1) * cost
	}
	for at := 0; at < n*stride; at += stride {
		for i, b := range header { // too short for copy to pay
			free[at+i] = b
		}
	}
	p.own, pos = p.own[:len(p.own)+n*stride], l.end+uint64(stride)
	l.end += uint64(n * stride)
	c.expressEnd = l.end
	return channel.Run{Bytes: free[len(header):], N: n, Size: int(op.Len), Stride: stride}, pos
}

// openRun returns a run at the end of the request lane with room for a record.
func (c *conn) openRun(size int) *piece {
	l := &c.requestsOut
	if n := l.pieces.Len(); n > 0 {
		if p := l.pieces.At(n - 1); p.run && p.offset >= l.next && cap(p.own)-len(p.own) >= size {
			if int(p.stride) != size {
				p.stride = 0
			}
			return p
		}
	}
	p := l.pieces.Push()
	p.offset, p.own, p.run, p.stride = l.end, c.ch.bytes.Get(runSize)[:0], true, uint16(size)
	c.activate()
	return p
}

// clipRun is clip for a run.
func (p *piece) clipRun(from, n int) (size, first int) {
	end := from + n
	if start, header, _ := p.recordAt(end - 1); start+header > end {
		end = max(start, from)
	}
	if start, _, next := p.recordAt(from); start < from {
		return end - from, next - from
	}
	return end - from, 0
}

// recordAt finds the record of a run that holds the byte at an offset.
func (p *piece) recordAt(offset int) (start, header, end int) {
	if stride := int(p.stride); stride > 0 {
		end = max(offset, 0) / stride * stride
	}
	for {
		header, payload := wire.MessageSize(p.own[end:])
		if start, end = end, end+header+payload; end > offset {
			return start, header, end
		}
	}
}

// failExpress ends the express messages before an offset of the request lane.
// The peer cannot have taken one that was not sent in full.
func (c *conn) failExpress(before uint64, err error) {
	c.handler.ExpressDone(min(before, c.requestsOut.next), err, true)
	c.handler.ExpressDone(before, err, false)
}

// takePlain hands over the messages at the start of b for as long as they have
// no flags and receives are waiting, and returns how many bytes they took.
func (c *conn) takePlain(b []byte) (taken int) {
	for run := &c.ch.run; c.write.got >= c.write.size; {
		header, size, n := wire.PlainMessages(b[taken:])
		cost := uint64(size + channel.Overhead)
		if n == 0 || c.grant.used+uint64(n)*cost > c.grant.limit {
			break
		}
		*run = channel.Run{Bytes: b[taken+header:], N: n, Size: size, Stride: header + size}
		if n = c.handler.DeliverRun(run); n > 0 {
			charge := uint32(n) * uint32(cost)
			_ = c.spend(charge) // it is within the credit
			c.refund(charge)
			taken += n * run.Stride
		}
		if n < run.N {
			break
		}
	}
	return taken
}

// takeOne is the same for a message that came in parts.
func (c *conn) takeOne(payload []byte) bool {
	c.ch.run = channel.Run{Bytes: payload, N: 1, Size: len(payload)}
	return c.handler.DeliverRun(&c.ch.run) == 1
}
