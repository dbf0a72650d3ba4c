package libfabric

import (
	"math"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// maxReplies bounds the replies owed to one peer. It is above maxRequests, so
// two endpoints of ours never both wait for it.
const maxReplies = 256

// A transfer is the inbound message or write whose bytes are to come.
type transfer struct {
	sink         channel.Sink // nil: the bytes are discarded
	filler       bool
	size, offset uint64
	wanted       uint64 // the bytes that sink takes
	seg, left    uint64 // data packets so far, and to come

	announced uint64      // the ID of its ticket, if it is a message that was announced
	dropped   bool        // that ticket is settled, which lets go of the sink
	status    wire.Status // and how
}

// abandon tells the sink that no more will come.
func (x *transfer) abandon() {
	if sink := x.sink; sink != nil {
		x.sink, x.announced = nil, 0
		sink.Finish(false)
	}
}

// A reply answers a read, from source, or a fetch or compare, from result.
type reply struct {
	id         uint32
	source     channel.Source
	result     []byte
	size, segs uint64
	status     wire.Status
}

// finishReply ends the oldest reply.
func (c *conn) finishReply(whole bool) {
	t := &c.tx
	r := *t.replies.At(0)
	t.replies.Pop()
	source := r.source
	if source != nil && r.size > 0 {
		t.serving--
	}
	c.e.bytes.Put(r.result)
	*r = reply{}
	c.e.replies.Put(r)
	if source != nil {
		source.Finish(whole)
	}
}

func (c *conn) owe(r reply) {
	kept := c.e.replies.Get()
	*kept = r
	*c.tx.replies.Push() = kept
}

// apply hands the packet whose turn it is to the operations layer.
func (c *conn) apply(p *fiwire.Packet) verdict {
	r, x := &c.rx, &c.rx.transfer
	switch {
	case r.standing && !p.IsFiller():
		return refused
	case x.filler && x.left > 0:
		x.left-- // It may be a packet that the filler has replaced.
		return taken
	case p.Type == fiwire.TypeData:
		return c.applyData(p)
	case x.left > 0:
		return malformed // transfers never interleave
	case x.announced != 0 && !x.dropped && x.wanted == 0:
		return postponed // until a receive asks for it
	case x.announced != 0:
		return c.begin(p)
	case p.Type == fiwire.TypeDataRead:
		return c.receiveReply(p)
	}
	r.refusal, r.standing = wire.OK, false
	size := p.Len(p.HeaderLen() + len(p.Payload))
	switch {
	case p.IsFiller():
		*x = transfer{filler: true, left: max(p.NumSegs, 1) - 1}
		return taken
	case p.Type != fiwire.TypeRead && c.tx.serving > 0 && !c.extended:
		// A reply is read from memory as it is sent, and libfabric, unlike us,
		// does not wait for one before it goes on.
		return postponed
	case !p.Type.HasTargets():
		return c.applyMessage(p, size)
	case p.Type == fiwire.TypeWrite:
		return c.applyWrite(p, size)
	case c.tx.replies.Len() >= maxReplies:
		return postponed
	case p.Type == fiwire.TypeRead:
		return c.applyRead(p, size)
	}
	return c.applyAtomic(p, size)
}

// refuse turns down the operation whose turn it is. libfabric goes on offering
// it, and it may yet succeed; an extended peer fails it at once, so that a late
// copy must never be applied.
func (c *conn) refuse(s wire.Status) verdict {
	c.rx.refusal, c.rx.standing = s, c.extended
	return refused
}

// inbound describes the operation that p starts.
func (e *endpoint) inbound(kind wire.Kind, p *fiwire.Packet, size uint64) *wire.Op {
	op := &e.op
	*op = wire.Op{Kind: kind, Len: size}
	if p.Flags&fiwire.HasTag != 0 && kind == wire.Message {
		op.Flags, op.Tag = wire.Tagged, p.Tag
	}
	if p.Flags&fiwire.HasData != 0 && kind <= wire.Write {
		op.Flags, op.Data = op.Flags|wire.HasData, p.Data
	}
	if kind != wire.Message {
		// Targets may be longer than the transfer, which fills them in order.
		op.Spans = e.spans[:p.NumTargets]
		for i, s := range p.Targets[:p.NumTargets] {
			s.Len = min(s.Len, size)
			op.Spans[i], size = s, size-s.Len
		}
	}
	return op
}

// applyMessage takes a message whole if the peer's budget has room for it.
// Otherwise it and everything behind it wait for a receive to ask for it.
func (c *conn) applyMessage(p *fiwire.Packet, size uint64) verdict {
	x := &c.rx.transfer
	op := c.e.inbound(wire.Message, p, size)
	switch {
	case !c.affords(size + channel.Overhead):
		if size == 0 {
			return postponed
		}
		t := c.ticket(0)
		t.ID, t.Reply = p.Seq+1, true
		*x = transfer{size: size, announced: t.ID}
		if sink := c.h.Announce(op, t); !x.dropped {
			x.sink = sink
		}
		return c.apply(p)
	case size == uint64(len(p.Payload)):
		c.h.DeliverWhole(op, c.ticket(size), p.Payload)
		return taken
	}
	*x = transfer{size: size, wanted: size}
	x.sink = c.h.BeginEager(op, c.ticket(size))
	return c.begin(p)
}

func (c *conn) applyWrite(p *fiwire.Packet, size uint64) verdict {
	var t channel.Ticket
	if p.Flags&fiwire.HasData != 0 {
		if !c.affords(channel.Overhead) {
			return postponed
		}
		t = c.ticket(0)
	}
	sink, status := c.h.Write(c.e.inbound(wire.Write, p, size), t)
	if status != wire.OK {
		return c.refuse(status)
	}
	c.rx.transfer = transfer{sink: sink, size: size, wanted: size}
	return c.begin(p)
}

// begin takes the first packet of the transfer.
func (c *conn) begin(p *fiwire.Packet) verdict {
	x := &c.rx.transfer
	x.left = 1 + fiwire.Segments(x.size-uint64(len(p.Payload)))
	return c.put(p.Payload)
}

func (c *conn) applyData(p *fiwire.Packet) verdict {
	x := &c.rx.transfer
	if x.left == 0 || p.SegNo != x.seg || uint64(len(p.Payload)) != min(x.size-x.offset, fiwire.SegmentSize) {
		return malformed
	}
	x.seg++
	return c.put(p.Payload)
}

// put stores the payload of the transfer's next packet.
func (c *conn) put(b []byte) verdict {
	x := &c.rx.transfer
	if x.sink != nil && x.offset < x.wanted {
		x.sink.Put(b[:min(uint64(len(b)), x.wanted-x.offset)], x.offset)
	}
	x.offset += uint64(len(b))
	x.left--
	status := wire.OK
	if x.left == 0 && x.sink != nil {
		status = x.sink.Finish(true)
	}
	// A plain peer cannot get past a refused message, which is too high a price
	// for one whose receive has reported the error.
	if x.dropped && (c.extended || x.status == wire.Aborted) {
		status = x.status
	}
	if x.left == 0 || status != wire.OK {
		*x = transfer{}
	}
	if status != wire.OK {
		// Acknowledging the last packet would report success.
		c.rx.refusal, c.rx.standing = status, true
		return refused
	}
	return taken
}

func (c *conn) applyRead(p *fiwire.Packet, size uint64) verdict {
	source, status := c.h.Read(c.e.inbound(wire.Read, p, size))
	if status != wire.OK {
		return c.refuse(status)
	}
	// libfabric waits for one packet even if it asked for no bytes.
	c.owe(reply{id: p.TxID, source: source, size: size, segs: max(p.NumSegs, 1)})
	if size > 0 {
		c.tx.serving++
	}
	return taken
}

func (c *conn) applyAtomic(p *fiwire.Packet, size uint64) verdict {
	e := c.e
	if p.Datatype > math.MaxUint8 || p.AtomicOp > math.MaxUint8 {
		return c.refuse(wire.Unsupported)
	}
	op := e.inbound(wire.Atomic+wire.Kind(p.Type-fiwire.TypeAtomic), p, size)
	op.Datatype, op.AtomicOp = uint8(p.Datatype), uint8(p.AtomicOp)
	var result []byte
	if op.Kind != wire.Atomic {
		result = e.bytes.Get(int(size))
	}
	if status := c.h.Atomic(op, p.Payload, result); status != wire.OK {
		e.bytes.Put(result)
		return c.refuse(status)
	}
	if p.Type != fiwire.TypeAtomic {
		// libfabric waits for as many packets as it took numbers; the rest are empty.
		c.owe(reply{id: p.TxID, result: result, size: size, segs: p.Numbers()})
	}
	return taken
}
