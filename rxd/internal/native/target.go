package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A target is the side of a conn that serves the peer's operations.
type target struct {
	announced map[uint64]*inBody  // by record id
	serving   map[uint64]*outBody // large reads, by record id
	write     inboundWrite
	owed      int // the cost of remote memory operations whose Reply is not yet acked
}

// An inboundWrite is the write whose records are arriving.
type inboundWrite struct {
	id        uint64
	got, size uint64       // it is in progress while they differ
	sink      channel.Sink // nil if it was refused
}

const (
	// New requests are dropped unacked while the peer leaves this much unacked.
	// That can happen to an honest peer only if its acks are being lost.
	backlogLimit = 2 * replyWindow
	// An honest peer has at most replyWindow more on the way.
	owedLimit = backlogLimit + replyWindow
)

// takesRequests reports whether the request lane may advance.
func (c *conn) takesRequests() bool {
	l := &c.controlOut
	return c.owed <= backlogLimit && l.end-l.acked.base <= backlogLimit &&
		(!c.ch.leaving || c.queue.Len() > 0 || c.hasStarted())
}

// handleRecord acts on a whole record of either lane.
func (c *conn) handleRecord(rec *wire.Record, id uint64, payload []byte) error {
	switch rec.Kind {
	case wire.Message, wire.Announce:
		t, err := c.admitMessage(rec, id)
		if err != nil {
			return err
		}
		switch {
		case rec.Kind == wire.Announce:
			c.handleAnnounce(rec, t)
		case rec.Flags == 0 && c.takeOne(payload):
			c.refund(t.Charge)
		default:
			c.handler.DeliverWhole(&rec.Op, t, payload)
		}
	case wire.Write, wire.More:
		if err := c.openWrite(rec, id); err != nil {
			return err
		}
		c.putWrite(payload)
	case wire.Read, wire.Atomic, wire.Fetch, wire.Compare:
		return c.handleRemote(rec, id, payload)
	case wire.Abort:
		c.handleAbort(rec.ID)
	case wire.Reply:
		return c.handleReply(rec, payload)
	case wire.Grant:
		return c.handleGrant(rec, id)
	case wire.Credit:
		c.credit.raise(rec.Len, rec.Flags&wire.Tight != 0)
	case wire.Blocked:
		c.grant.blocked = true
		c.grant.grow(&c.ch.credit)
	}
	return nil
}

var errInsideWrite = errors.New("an operation in the middle of a write")

func (c *conn) admitMessage(rec *wire.Record, id uint64) (channel.Ticket, error) {
	t := channel.Ticket{
		ID:     id,
		Charge: uint32(rec.Payload) + channel.Overhead,
		Reply:  rec.Kind == wire.Announce || rec.Flags&wire.Confirm != 0,
	}
	if c.write.got < c.write.size {
		return t, errInsideWrite
	}
	return t, c.spend(t.Charge)
}

func (c *conn) admitRemote(op *wire.Op) error {
	if c.write.got < c.write.size {
		return errInsideWrite
	}
	if c.owed += replyOverhead + resultLen(op); c.owed > owedLimit {
		return errors.New("more unanswered operations than the protocol allows")
	}
	return nil
}

func (c *conn) handleAnnounce(rec *wire.Record, t channel.Ticket) {
	if c.announced == nil {
		c.announced = make(map[uint64]*inBody)
	}
	b := c.ch.inbound.Get()
	b.announce = t.ID
	c.announced[t.ID] = b
	rec.Kind = wire.Message
	if sink := c.handler.Announce(&rec.Op, t); c.announced[t.ID] == b {
		b.sink = sink
	}
}

// Settle implements channel.Conn.
func (c *conn) Settle(t channel.Ticket, s wire.Status) {
	c.refund(t.Charge)
	if t.Reply && c.state != closed {
		c.forgetAnnounce(t.ID)
		c.reply(t.ID, s, nil, 0)
	}
}

func (c *conn) reply(id uint64, s wire.Status, result []byte, cost int) {
	header := wire.Op{Kind: wire.Reply}
	p := c.controlOut.push(&c.ch.bytes, header.Append(c.ch.scratch, id, s, uint64(len(result))), len(result))
	copy(p.head()[p.headerLen:], result)
	p.cost = uint16(cost)
	c.activate()
}

func (c *conn) controlAcked(lo, hi uint64) {
	l := &c.controlOut
	l.ack(lo, hi)
	for p := l.firstAcked(); p != nil; p = l.firstAcked() {
		c.owed -= int(p.cost)
		l.pop(&c.ch.bytes)
	}
}

// openWrite checks the header of a Write or a More, before its payload.
func (c *conn) openWrite(rec *wire.Record, id uint64) error {
	if rec.Kind == wire.More {
		if rec.Payload == 0 || rec.Payload > c.write.size-c.write.got {
			return errors.New("bytes beyond the end of a write")
		}
		return nil
	}
	if err := c.admitRemote(&rec.Op); err != nil {
		return err
	}
	t := channel.Ticket{ID: id}
	if rec.Flags&wire.HasData != 0 {
		t.Charge = channel.Overhead
		if err := c.spend(t.Charge); err != nil {
			return err
		}
	}
	sink, status := c.handler.Write(&rec.Op, t)
	c.write = inboundWrite{id: id, size: rec.Len, sink: sink}
	if status != wire.OK {
		c.reply(id, status, nil, replyOverhead) // now, so that the sender can stop
	}
	return nil
}

func (c *conn) putWrite(b []byte) {
	w := &c.write
	if w.sink != nil {
		w.sink.Put(b, w.got)
	}
	if w.got += uint64(len(b)); w.got == w.size {
		c.endWrite(true)
	}
}

func (c *conn) endWrite(whole bool) {
	w := c.write
	c.write = inboundWrite{}
	if w.sink == nil {
		return
	}
	status := w.sink.Finish(whole)
	if !whole {
		status = wire.Aborted
	}
	c.reply(w.id, status, nil, replyOverhead)
}

// handleRemote serves a read or an atomic.
func (c *conn) handleRemote(rec *wire.Record, id uint64, operands []byte) error {
	if err := c.admitRemote(&rec.Op); err != nil {
		return err
	}
	buf := c.ch.bytes.Get(resultLen(&rec.Op))
	defer c.ch.bytes.Put(buf)
	var status wire.Status
	var src channel.Source
	if rec.Kind != wire.Read {
		status = c.handler.Atomic(&rec.Op, operands, buf)
	} else if src, status = c.handler.Read(&rec.Op); status == wire.OK {
		if isLargeRead(&rec.Op) {
			c.serveRead(id, rec.Len, src)
			return nil
		}
		status = src.Get(buf, 0)
		src.Finish(status == wire.OK)
	}
	result := buf
	if status != wire.OK {
		result = nil
	}
	c.reply(id, status, result, replyOverhead+len(buf))
	return nil
}

func (c *conn) handleAbort(id uint64) {
	if w := &c.write; w.got < w.size && w.id == id {
		c.endWrite(false)
	} else if b := c.serving[id]; b != nil {
		c.endRead(b, wire.Aborted)
	} else if sink := c.forgetAnnounce(id); sink != nil {
		sink.Finish(false)
	}
}
