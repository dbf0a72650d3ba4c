package native

import (
	"errors"
	"maps"
	"slices"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A target is the side of a conn that serves the peer's operations. This file
// has its messages and replies, and target_memory.go the rest.
type target struct {
	conn      *conn
	announced map[unit.Offset]*inBody  // by record id
	reads     map[unit.Offset]*outBody // the large ones being served, by record id
	write     inboundWrite
	passing   inboundWrite // an unordered one, whose only record may lie between those of write
	skipFrom  unit.Offset  // just past the id of a fence that has been refused, or zero
	replyCost unit.Bytes   // of the remote memory operations whose Reply is not yet acked
}

const (
	// New requests are dropped unacked while the peer leaves this much unacked.
	// That can happen to an honest peer only if its acks are being lost.
	backlogLimit = 2 * replyWindow
	// An honest peer has at most replyWindow more on the way.
	replyCostLimit = backlogLimit + replyWindow
)

var errInsideWrite = errors.New("an operation in the middle of a write")

// takesRequests reports whether the request lane may advance. An endpoint that
// is shutting down stops it once no large transfer is under way. Until then the
// lane may hold the Abort of one.
func (t *target) takesRequests() bool {
	c := t.conn
	return t.replyCost <= backlogLimit && c.out.control().backlog() <= backlogLimit &&
		(t.takesNewWork() || c.in.bodies.any() || t.servesReads())
}

// takesNewWork holds for an endpoint that is shutting down only while its own
// operations are pending, since the peer may not finish those until it has been served.
func (t *target) takesNewWork() bool {
	c := t.conn
	return !c.ch.draining || !c.initiator.queue.isEmpty() || c.initiator.hasStarted()
}

// admitMessage charges a Message or an Announce to the peer's credit, and reports
// whether the handler is to have it. One that is skipped has been settled.
func (t *target) admitMessage(rec *wire.Record, id unit.Offset) (_ channel.Ticket, taken bool, err error) {
	ticket := channel.Ticket{
		ID:     uint64(id),
		Charge: uint32(rec.Payload) + channel.Overhead,
		Reply:  rec.Kind == wire.Announce || rec.Flags&wire.Confirm != 0,
	}
	if t.write.inProgress() && !rec.IsUnordered() {
		return ticket, false, errInsideWrite
	}
	err = t.conn.charge(unit.Bytes(ticket.Charge), overdraftFor(&rec.Op))
	if err != nil || !t.skips(&rec.Op) {
		return ticket, err == nil, err
	}
	ticket.Reply = rec.Kind == wire.Announce
	t.conn.Settle(ticket, wire.Skipped)
	return channel.Ticket{}, false, nil
}

func (t *target) handleMessage(rec *wire.Record, id unit.Offset, payload []byte) error {
	ticket, taken, err := t.admitMessage(rec, id)
	if taken {
		t.conn.handler.DeliverWhole(&rec.Op, ticket, payload)
	}
	return err
}

// beginMessage starts an eager message that is too large to gather. One that is skipped has no Sink.
func (t *target) beginMessage(rec *wire.Record, id unit.Offset) (channel.Sink, error) {
	ticket, taken, err := t.admitMessage(rec, id)
	if !taken {
		return nil, err
	}
	return t.conn.handler.BeginEager(&rec.Op, ticket), nil
}

// endMessage follows the last byte of one. If it was pushed, it is listed among
// those announced, where an Abort can find it.
func (t *target) endMessage(p *partial) {
	if p.Len > wire.MaxEager {
		t.addAnnounce(p.id).sink = p.sink
	}
	p.sink.Finish(true)
}

func (t *target) handleAnnounce(rec *wire.Record, id unit.Offset) error {
	ticket, taken, err := t.admitMessage(rec, id)
	if !taken {
		return err
	}
	b := t.addAnnounce(id)
	rec.Kind = wire.Message
	sink := t.conn.handler.Announce(&rec.Op, ticket)
	if t.announced[id] == b { // The handler may have settled it already.
		b.sink = sink
	}
	return nil
}

func (t *target) addAnnounce(id unit.Offset) *inBody {
	if t.announced == nil {
		t.announced = make(map[unit.Offset]*inBody)
	}
	b := t.conn.ch.inBodies.Get()
	b.announceID = id
	t.announced[id] = b
	return b
}

// endBody ends an announced message or write, which has arrived or never will.
func (t *target) endBody(b *inBody, whole bool) {
	id, sink, isWrite := b.announceID, b.sink, b.isWrite
	t.forgetAnnounce(id)
	if isWrite {
		t.finishWrite(id, sink, whole)
	} else {
		sink.Finish(whole)
	}
}

// RequestBody implements channel.Conn. Each Grant names a new body, so
// chunks that answer an earlier one are ignored.
func (c *conn) RequestBody(id, n uint64) bool {
	b := c.target.announced[unit.Offset(id)]
	if b == nil {
		return false
	}
	c.in.bodies.remove(b)
	if n > 0 {
		c.in.bodies.add(b, bodyKey{wire.MessageBody, c.out.control().end}, n)
	}
	c.out.pushRecord(&wire.Op{Kind: wire.Grant, Len: n}, b.announceID)
	return true
}

func (t *target) forgetAnnounce(id unit.Offset) {
	if b := t.announced[id]; b != nil {
		delete(t.announced, id)
		t.conn.in.recycle(b)
	}
}

// Settle implements channel.Conn. If the peer wants to know, it is told how its message has ended.
func (c *conn) Settle(t channel.Ticket, s wire.Status) {
	c.refund(unit.Bytes(t.Charge))
	if t.Reply && c.state != closed {
		c.target.forgetAnnounce(unit.Offset(t.ID))
		c.target.reply(unit.Offset(t.ID), s, nil, 0)
	}
}

// reply queues a Reply, which frees cost of the replyWindow once it is acked.
func (t *target) reply(id unit.Offset, s wire.Status, result []byte, cost unit.Bytes) {
	c, header := t.conn, wire.Op{Kind: wire.Reply}
	p := c.out.control().push(&c.ch.bytes, header.Append(c.ch.scratch, uint64(id), s, uint64(len(result))), len(result))
	copy(p.head()[p.headerLen:], result)
	p.replyCost = uint16(cost)
	c.Activate()
}

func (t *target) onControlAcked(lo, hi unit.Offset) {
	l := t.conn.out.control()
	l.MarkAcked(lo, hi)
	for p := l.firstAcked(); p != nil; p = l.firstAcked() {
		t.replyCost -= unit.Bytes(p.replyCost)
		l.pop(&t.conn.ch.bytes)
	}
}

func (t *target) handleAbort(id unit.Offset) {
	if t.write.inProgress() && t.write.id == id {
		t.endWrite(&t.write, false)
	} else if b := t.reads[id]; b != nil {
		t.endRead(b, wire.Aborted)
	} else if b := t.announced[id]; b != nil {
		t.endBody(b, false)
	}
	if t.skipFrom == id+1 {
		t.skipFrom = 0
	}
}

// failAnnounced ends the announced messages. Those that no receive has taken go
// first, or a receive that is set free could match one of them.
func (t *target) failAnnounced() {
	announced := t.announced
	t.announced = nil
	for _, matched := range [...]bool{false, true} {
		for _, id := range slices.Sorted(maps.Keys(announced)) {
			if b := announced[id]; b.isExpected() == matched {
				b.sink.Finish(false)
			}
		}
	}
}

func (t *target) trim() {
	t.reads = nil
	if len(t.announced) == 0 {
		t.announced = nil
	}
}
