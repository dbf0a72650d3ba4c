package libfabric

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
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

// A train packs the packets for one peer into as few of the link's trains as it
// can: runs of one size, each of which may end with a shorter packet. So an ack
// that follows a message leaves in the same system call. Between begin and
// commit, nothing else may use the link.
type train struct {
	link        channel.Link
	total, peer *channel.Traffic // peer may be nil
	committed   bool             // since the last Transmit

	route udpx.Route
	mtu   int

	room       []byte
	size, used int
	packets    uint64
	ended      bool // no packet may join those in room
}

func (t *train) begin(r *udpx.Route, mtu int, peer *channel.Traffic) {
	t.route, t.mtu, t.peer = *r, mtu, peer
}

// add returns the room for a packet of n bytes, or nil if the link is full.
func (t *train) add(n int) []byte {
	if t.ended || n > t.size || t.used+n > len(t.room) {
		t.commit()
		t.room = t.link.Reserve(&t.route, n)
		if t.room == nil {
			return nil
		}
		t.size = n
	}
	// A packet that IP must fragment cannot be part of a train.
	t.ended = n < t.size || n > t.mtu
	t.used += n
	t.packets++
	return t.room[t.used-n : t.used]
}

// withdraw takes back the packet that add last returned.
func (t *train) withdraw(b []byte) {
	t.used -= len(b)
	t.packets--
}

// send adds p and reports whether there was room.
func (t *train) send(p *fiwire.Packet) bool {
	b := t.add(p.HeaderLen() + len(p.Payload))
	if b != nil {
		p.Append(b[:0])
	}
	return b != nil
}

func (t *train) commit() {
	if t.used > 0 {
		t.link.Commit(udpx.Train{Len: t.used})
		t.committed = true
		t.total.PacketsSent += t.packets
		t.total.BytesSent += uint64(t.used)
		if t.peer != nil {
			t.peer.PacketsSent += t.packets
			t.peer.BytesSent += uint64(t.used)
		}
	}
	t.room, t.used, t.packets = nil, 0, 0
}
