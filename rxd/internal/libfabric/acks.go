package libfabric

import (
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// reorderLimit is how many later packets must arrive before one counts as lost.
	reorderLimit = 3

	// libfabric refuses an operation alike for a bad key and for want of a free
	// slot, so it is tried again, but only once: each refused read costs the
	// target a slot for good. The wait lets every copy leave the network, as
	// one that was accepted after we had given up would upset the counts.
	maxRefusals = 2
	refusalWait = 5 * time.Millisecond
)

var (
	errRefused = fmt.Errorf("%w: a bad key, range or right (libfabric does not say which), or the peer has no free slot",
		channel.ErrAccess)
	errNotKept = fmt.Errorf("%w: the peer cancelled its receive, and had no room to keep the message", udpx.ErrTruncated)
)

func (t *sender) setState(f *flight, s flightState) {
	t.inState[f.state]--
	f.state = s
	t.inState[s]++
}

// markLost queues the i-th flight to be sent again.
func (t *sender) markLost(i int) {
	t.setState(t.flights.At(i), lost)
	t.resendFrom = min(t.resendFrom, t.acked+uint64(i))
}

// mayBeHeldBack reports whether the peer may be dropping the first flight for want
// of a receive. A plain peer does not say, so only a packet of a size that has
// never arrived is blamed on the path.
func (c *conn) mayBeHeldBack() bool {
	if c.extended || c.tx.flights.Len() == 0 {
		return false
	}
	f := c.tx.flights.At(0)
	return f.op != nil && f.op.Kind == wire.Message && (f.segs == 1 || c.tx.carriedFull)
}

func (c *conn) receiveAck(p *fiwire.Packet) {
	t := &c.tx
	var report fiwire.Report
	switch {
	case !c.extended:
		if c.phase != open && !c.check(p.Seq) {
			return
		}
	case report.Parse(p.Payload) != nil:
		c.e.Stats.Drop(channel.DropMalformed)
		return
	}
	if p.Seq > t.next() || report.Echo > t.order {
		c.e.Stats.Drop(dropBadAck)
		return
	}
	repeated := p.Seq == t.acked
	if p.Seq > t.acked {
		c.advance(p.Seq)
	}
	switch {
	case report.State == fiwire.Closed:
		c.hear()
		err := c.peerError(channel.ErrUnreachable, "it closed its endpoint")
		err.Orderly = true
		c.close(err)
		return
	case report.State == fiwire.Unknown:
		c.forgotten("it no longer has this session")
		return
	case p.Seq < t.acked:
		return // overtaken by a later one
	}
	c.confirm()
	if p.Window > 0 {
		t.setWindow(p.Window)
	}
	t.paused = report.State == fiwire.Busy && t.flights.Len() > 0
	switch {
	case t.flights.Len() == 0:
	case c.extended:
		c.receiveReport(&report)
	case p.Window == 0 && t.flights.At(0).refusable():
		if !t.refused {
			t.refused, t.refusals = true, t.refusals+1
			c.retryAt, c.backoff = 0, 0
		}
	case repeated:
		c.receiveDuplicateAck()
	}
}

// confirm notes a packet that is in step with the session.
func (c *conn) confirm() {
	if c.phase != open {
		c.open()
	}
	c.confirmed = true
	c.hear()
}

// advance settles the flights before seq, which have all arrived.
func (c *conn) advance(seq uint64) {
	t := &c.tx
	n := int(seq - t.acked)
	switch f := t.flights.At(n - 1); {
	case f.resent || f.state != flying:
	case f.sentAt < c.retriedAt:
		t.rtt.add(c.e.now.Sub(f.sentAt), true)
	default:
		t.rtt.add(c.e.now.Sub(f.sentAt), false)
		c.e.Stats.Counts.RoundTrips.Add(c.e.now.Sub(f.sentAt))
	}
	t.cc.acked(n, t.window)
	t.duplicates, t.probed, t.rewound, t.refusals, t.refused, t.paused = 0, false, false, 0, false, false
	c.retryAt, c.backoff = 0, 0
	for range n {
		f := t.flights.At(0)
		if f.state != held {
			c.arrived(f)
		}
		op, reply, last := f.op, f.reply, f.seg == f.segs-1
		t.flights.Pop()
		t.inState[held]--
		t.acked++
		switch {
		case !last:
		case reply != nil:
			t.replying--
			c.finishReply(reply.status == wire.OK)
		case op != nil && !awaitsReply(op):
			c.done(op, nil)
		}
	}
}

// arrived notes that the peer has f.
func (c *conn) arrived(f *flight) {
	t := &c.tx
	t.setState(f, held)
	t.carriedFull = t.carriedFull || f.seg < f.segs-1
	if !f.resent {
		t.delivered = max(t.delivered, f.order)
	} else if c.e.now.Sub(f.sentAt) < t.rtt.least/2 {
		c.traffic.NeedlessRetransmits++
		c.e.Stats.NeedlessRetransmits++
	}
}

// receiveReport acts on what an extended peer says of the flights it has not acknowledged.
func (c *conn) receiveReport(r *fiwire.Report) {
	t := &c.tx
	for i := range min(8*len(r.Held), t.flights.Len()) {
		if f := t.flights.At(i); r.Held[i/8]>>(i%8)&1 != 0 && f.state != held {
			c.arrived(f)
		}
	}
	if r.State == fiwire.Refused && t.flights.At(0).op != nil {
		err := channel.StatusError(r.Status)
		if r.Status == wire.Aborted {
			err = errNotKept
		}
		c.replace(err)
		return
	}
	if len(r.Held) == 0 && r.Echo == 0 {
		return
	}
	horizon := max(r.Echo, max(t.delivered, reorderLimit)-reorderLimit)
	for i := range t.flights.Len() {
		f := t.flights.At(i)
		// A peer that held the first flight and still waits for it has let it go.
		if f.order <= horizon && f.state == flying || i == 0 && f.state == held && r.Echo > 0 && !t.paused {
			t.markLost(i)
			c.congested(t.acked + uint64(i))
			c.retryAt, c.backoff = 0, 0
		}
	}
}

// receiveDuplicateAck acts on a plain peer's ack that brings no progress.
// libfabric sends one for each packet that it discards, whether early or repeated.
func (c *conn) receiveDuplicateAck() {
	t := &c.tx
	// After a rewind, the packets that were already on their way draw more of
	// these. So do the repeats, if they were needless.
	t.duplicates++
	if !t.probed && (t.duplicates < reorderLimit || t.rewound || t.acked == t.rewoundTo && t.acked > 0) {
		return
	}
	c.congested(t.acked)
	c.rewind()
}

// rewind queues every flight to be sent again, as libfabric keeps none behind a gap.
func (c *conn) rewind() {
	t := &c.tx
	for i := range t.flights.Len() {
		t.markLost(i)
	}
	t.probed, t.rewound, t.rewoundTo = false, true, t.next()
	c.retryAt = 0
}

// refusable reports whether libfabric could have turned f down.
func (f *flight) refusable() bool { return f.op != nil && f.seg == 0 && f.op.Kind != wire.Message }

// replace fails the operation of the first flight, and gives its sequence
// numbers to a filler. The packets behind it keep theirs, so copies of them that
// are still in the network stay valid.
//
// If it is a fence, the operations behind it fail too. One filler then takes every
// number in use, since the peer starts no operation in the middle of a transfer.
// The replies that had some of those numbers start over.
func (c *conn) replace(err error) {
	t := &c.tx
	op := t.flights.At(0).op
	isFence, behind := op.IsFence(), op.Next()
	n := 1
	for n < t.flights.Len() && (isFence || t.flights.At(n).op == op) {
		n++
	}
	for i := range n {
		f := t.flights.At(i)
		f.op, f.reply = nil, nil
		f.seg, f.segs, f.offset = uint64(i), uint64(n), 0
	}
	if isFence || t.current.op == op {
		t.current = flight{}
	}
	t.markLost(0)
	c.retryAt, c.backoff = 0, 0
	c.done(op, err)
	if !isFence {
		return
	}
	t.replying = 0
	for behind != nil {
		op, behind = behind, behind.Next()
		op.Started = false
		c.done(op, channel.ErrBehindFailure)
	}
	t.queue.FailOrdered(nil, c.h)
}

// receiveReply takes a packet of the reply to a read, fetch or compare.
func (c *conn) receiveReply(p *fiwire.Packet) verdict {
	t := &c.tx
	op := t.started.Front()
	for op != nil && (!awaitsReply(op) || requestID(op.Pos) != p.TxID) {
		op = op.Next()
	}
	if op == nil {
		return taken // it answers an empty read, or a request of an earlier session
	}
	offset := op.End * fiwire.SegmentSize
	if p.SegNo != op.End || uint64(len(p.Payload)) != min(op.Len-offset, fiwire.SegmentSize) {
		return malformed
	}
	if op.Pos >= t.acked {
		c.advance(op.Pos + 1) // the reply may overtake the ack
	}
	if c.extended && p.RxID != 0 {
		op.State = op.State&opCanceled | uint8(min(p.RxID, opCanceled-1))
	} else {
		op.Dst.Put(p.Payload, offset)
	}
	op.End++
	c.rx.amidReply = op.End < fiwire.Segments(op.Len)
	switch {
	case c.rx.amidReply:
	case op.State&opCanceled != 0:
		c.done(op, channel.ErrCanceled)
	default:
		c.done(op, channel.StatusError(wire.Status(op.State)))
	}
	return taken
}
