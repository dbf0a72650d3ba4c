package native

import (
	"errors"
	"maps"
	"slices"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An inboundWrite is the write whose records are arriving.
type inboundWrite struct {
	id        unit.Offset
	got, size uint64
	sink      channel.Sink // nil if it was refused
}

func (w *inboundWrite) inProgress() bool { return w.got < w.size }

var (
	errTooManyRemote = errors.New("more unanswered operations than the protocol allows")
	errPartialWrite  = errors.New("an unordered write that has only some of its bytes")
	errBeyondWrite   = errors.New("bytes beyond the end of a write")
)

// admitRemote charges a remote memory operation to the peer's replyWindow.
func (t *target) admitRemote(op *wire.Op) error {
	if t.write.inProgress() && !op.IsUnordered() {
		return errInsideWrite
	}
	t.replyCost += replyCostOf(op)
	if t.replyCost > replyCostLimit {
		return errTooManyRemote
	}
	return nil
}

// handleWriteRecord takes a Write or a More that has arrived whole.
func (t *target) handleWriteRecord(rec *wire.Record, id unit.Offset, payload []byte) error {
	if rec.IsUnordered() && rec.Payload == 0 && rec.Len > 0 {
		return t.handleWriteByBody(rec, id)
	}
	if err := t.beginWriteRecord(rec, id); err != nil {
		return err
	}
	t.putWrite(&rec.Op, payload)
	return nil
}

// handleWriteByBody asks for the bytes of a large unordered write.
func (t *target) handleWriteByBody(rec *wire.Record, id unit.Offset) error {
	if !t.takesNewWork() {
		return t.admitRemote(&rec.Op) // It is left for the Goodbye to end, as in beginLargeRead.
	}
	sink, err := t.admitWrite(rec, id)
	if sink != nil {
		b := t.addAnnounce(id)
		b.sink, b.isWrite = sink, true
		t.conn.RequestBody(uint64(id), rec.Len)
	}
	return err
}

// writeFor returns the write that a Write or a More belongs to.
func (t *target) writeFor(op *wire.Op) *inboundWrite {
	if op.IsUnordered() {
		return &t.passing
	}
	return &t.write
}

// beginWriteRecord checks the header of a Write or a More, before its payload.
func (t *target) beginWriteRecord(rec *wire.Record, id unit.Offset) error {
	if rec.Kind == wire.More {
		if rec.Payload == 0 || rec.Payload > t.write.size-t.write.got {
			return errBeyondWrite
		}
		return nil
	}
	if rec.IsUnordered() && rec.Payload != rec.Len {
		return errPartialWrite
	}
	sink, err := t.admitWrite(rec, id)
	if err == nil {
		*t.writeFor(&rec.Op) = inboundWrite{id: id, size: rec.Len, sink: sink}
	}
	return err
}

// admitWrite returns the place for a write's bytes, or nil if it has been refused.
func (t *target) admitWrite(rec *wire.Record, id unit.Offset) (channel.Sink, error) {
	if err := t.admitRemote(&rec.Op); err != nil {
		return nil, err
	}
	ticket := channel.Ticket{ID: uint64(id)}
	if rec.Flags&wire.HasData != 0 {
		ticket.Charge = channel.Overhead
		if err := t.conn.charge(channel.Overhead, overdraftFor(&rec.Op)); err != nil {
			return nil, err
		}
	}
	if t.skips(&rec.Op) {
		t.conn.refund(unit.Bytes(ticket.Charge))
		t.refuse(&rec.Op, id, wire.Skipped)
		return nil, nil
	}
	sink, status := t.conn.handler.Write(&rec.Op, ticket)
	if status != wire.OK {
		t.refuse(&rec.Op, id, status) // The Reply goes now, so that the sender can stop.
	}
	return sink, nil
}

func (t *target) putWrite(op *wire.Op, b []byte) {
	w := t.writeFor(op)
	if w.sink != nil {
		w.sink.Put(b, w.got)
	}
	w.got += uint64(len(b))
	if w.got == w.size {
		t.endWrite(w, true)
	}
}

func (t *target) endWrite(w *inboundWrite, whole bool) {
	id, sink := w.id, w.sink
	*w = inboundWrite{}
	if sink == nil {
		return
	}
	status := t.finishWrite(id, sink, whole)
	if status != wire.OK && w == &t.write {
		t.skipBehind(id)
	}
}

func (t *target) finishWrite(id unit.Offset, sink channel.Sink, whole bool) wire.Status {
	status := sink.Finish(whole)
	if !whole {
		status = wire.Aborted
	}
	t.reply(id, status, nil, replyOverhead)
	return status
}

func (t *target) handleReadOrAtomic(rec *wire.Record, id unit.Offset, operands []byte) error {
	if err := t.admitRemote(&rec.Op); err != nil {
		return err
	}
	if t.skips(&rec.Op) {
		t.refuse(&rec.Op, id, wire.Skipped)
		return nil
	}
	if isLargeRead(&rec.Op) {
		t.beginLargeRead(&rec.Op, id)
		return nil
	}
	c := t.conn
	result := c.ch.bytes.Get(resultLen(&rec.Op))
	var status wire.Status
	if rec.Kind == wire.Read {
		status = t.readSmall(&rec.Op, result)
	} else {
		status = c.handler.Atomic(&rec.Op, operands, result)
	}
	if status == wire.OK {
		t.reply(id, status, result, replyCostOf(&rec.Op))
	} else {
		t.refuse(&rec.Op, id, status)
	}
	c.ch.bytes.Put(result)
	return nil
}

func (t *target) readSmall(op *wire.Op, result []byte) wire.Status {
	source, status := t.conn.handler.Read(op)
	if status == wire.OK {
		status = source.Get(result, 0)
		source.Finish(status == wire.OK)
	}
	return status
}

func (t *target) beginLargeRead(op *wire.Op, id unit.Offset) {
	if !t.takesNewWork() {
		return // Reads that overlap would put off the Goodbye for ever. That ends this one.
	}
	source, status := t.conn.handler.Read(op)
	if status != wire.OK {
		t.reply(id, status, nil, replyOverhead)
		return
	}
	if t.reads == nil {
		t.reads = make(map[unit.Offset]*outBody)
	}
	b := t.conn.out.startBody(bodyKey{wire.ReadBody, id}, op.Len, op.IsUnordered())
	b.source, t.reads[id] = source, b
}

func (t *target) servesReads() bool { return len(t.reads) > 0 }

func (t *target) endRead(b *outBody, s wire.Status) {
	id, source := b.id, b.source
	delete(t.reads, id)
	t.conn.out.dropBody(b)
	source.Finish(s == wire.OK)
	t.reply(id, s, nil, replyOverhead)
}

// failRemote ends the writes and the reads that are being served.
func (t *target) failRemote() {
	t.endWrite(&t.write, false)
	t.endWrite(&t.passing, false)
	for _, id := range slices.Sorted(maps.Keys(t.reads)) {
		t.reads[id].source.Finish(false)
	}
}

const (
	freezeBlock = 64 << 10
	// frozenLimit bounds a conn's frozen bytes, as laneWindow does its early ones.
	frozenLimit = laneWindow
)

// freezeLastRead copies what may need resending of the previous read, before
// the next one starts. Resent from the region, those bytes could be newer than
// the next read's, which would put the two out of order. It reports false if
// the next read must wait for acks instead.
func (t *target) freezeLastRead() bool {
	c := t.conn
	b := c.out.bodies.lastRead
	if b == nil {
		return true
	}
	if unit.Bytes(b.end-b.Acked.Base)+t.frozenBytes() > min(frozenLimit, 2*c.paths.window()) {
		return false
	}
	c.out.bodies.lastRead = nil
	b.buffers, b.buffersAt = &b.frozen, b.Acked.Base
	for at := b.buffersAt; at < b.end; at += freezeBlock {
		block := c.ch.bytes.Get(int(min(freezeBlock, b.end-at)))
		b.frozen.Many = append(b.frozen.Many, block)
		if s := b.source.Get(block, uint64(at)); s != wire.OK {
			t.endRead(b, s)
			break
		}
	}
	return true
}

func (t *target) frozenBytes() (n unit.Bytes) {
	for _, b := range t.reads {
		if b.buffers != nil {
			n += unit.Bytes(b.end - b.buffersAt)
		}
	}
	return n
}
