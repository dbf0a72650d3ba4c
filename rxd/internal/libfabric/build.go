package libfabric

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// build adds the packet that f stands for to the train, under the number seq.
// It returns the length of the payload, and whether the packet was added.
func (c *conn) build(f *flight, seq uint64) (n uint64, ok bool) {
	switch {
	case f.reply != nil:
		n, ok = c.buildReply(f, seq)
	case f.seg > 0:
		n, ok = c.buildData(f, seq)
	case f.op != nil:
		n, ok = c.buildOp(f, seq)
	default:
		ok = c.e.train.send(&fiwire.Packet{
			Type: fiwire.TypeWrite, Peer: c.peerID, Seq: seq,
			Size: (f.segs - 1) * fiwire.SegmentSize, NumSegs: f.segs,
		})
	}
	if t := &c.tx; ok {
		t.order++
		f.order, f.sentAt = t.order, c.e.now
		t.unprobed++
		if c.extended || f.seg == f.segs-1 {
			t.unprobed = 0
		}
	}
	return n, ok
}

var packetTypes = [...]fiwire.Type{
	wire.Message: fiwire.TypeMsg, wire.Write: fiwire.TypeWrite, wire.Read: fiwire.TypeRead,
	wire.Atomic: fiwire.TypeAtomic, wire.Fetch: fiwire.TypeFetch, wire.Compare: fiwire.TypeCompare,
}

// describe fills in the headers of op's first packet. It returns the length of
// that packet's payload, and the number of packets that op takes.
func describe(p *fiwire.Packet, op *channel.Op) (payload, segs uint64) {
	p.Type = packetTypes[op.Kind]
	if op.Flags&wire.Tagged != 0 {
		p.Type, p.Flags, p.Tag = fiwire.TypeTagged, fiwire.HasTag, op.Tag
	}
	if op.Flags&wire.HasData != 0 {
		p.Flags, p.Data = p.Flags|fiwire.HasData, op.Data
	}
	p.NumTargets = copy(p.Targets[:], op.Spans)
	p.Datatype, p.AtomicOp = uint32(op.Datatype), uint32(op.AtomicOp)
	p.Size, p.NumSegs = op.Len, 1

	switch op.Kind {
	case wire.Read:
		p.NumSegs = fiwire.Segments(op.Len)
		return 0, 1
	case wire.Fetch, wire.Compare:
		return op.Src.Len(), 1
	}
	if p.NumTargets <= 1 {
		p.Flags |= fiwire.Inline
		if op.Len <= uint64(fiwire.MaxPacket-p.HeaderLen()) {
			return op.Len, 1
		}
		p.Flags &^= fiwire.Inline
	}
	payload = min(op.Len, uint64(fiwire.MaxPacket-p.HeaderLen()))
	p.NumSegs += fiwire.Segments(op.Len - payload)
	return payload, p.NumSegs
}

func (c *conn) buildOp(f *flight, seq uint64) (n uint64, ok bool) {
	p := fiwire.Packet{Peer: c.peerID, Seq: seq, TxID: requestID(seq)}
	n, f.segs = describe(&p, f.op)
	header := p.HeaderLen()
	b := c.e.train.add(header + int(n))
	if b == nil {
		return 0, false
	}
	p.Append(b[:0])
	f.op.Src.Get(b[header:], 0)
	return n, true
}

func (c *conn) buildData(f *flight, seq uint64) (n uint64, ok bool) {
	if f.op != nil {
		n = min(f.op.Len-f.offset, fiwire.SegmentSize)
	}
	b := c.e.train.add(fiwire.DataLen + int(n))
	if b == nil {
		return 0, false
	}
	fiwire.PutData(b, fiwire.TypeData, c.peerID, seq, requestID(seq-f.seg), 0, f.seg-1)
	if f.op != nil {
		f.op.Src.Get(b[fiwire.DataLen:], f.offset)
	}
	return n, true
}

func (c *conn) buildReply(f *flight, seq uint64) (n uint64, ok bool) {
	r := f.reply
	n = min(r.size-f.offset, fiwire.SegmentSize)
	b := c.e.train.add(fiwire.DataLen + int(n))
	if b == nil {
		return 0, false
	}
	payload := b[fiwire.DataLen:]
	if r.source == nil {
		copy(payload, r.result[f.offset:])
	} else if r.status == wire.OK {
		r.status = r.source.Get(payload, f.offset)
	}
	if r.status != wire.OK {
		if !c.extended {
			// libfabric would take any packet for the real bytes.
			c.e.train.withdraw(b)
			c.tx.failed = r.status
			return 0, false
		}
		clear(payload)
	}
	fiwire.PutData(b, fiwire.TypeDataRead, c.peerID, seq, r.id, uint32(r.status), f.seg)
	return n, true
}
