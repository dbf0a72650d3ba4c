package libfabric

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

const (
	// An ack waits up to ackDelay for a packet to leave with, or until it would
	// cover ackEvery packets.
	ackDelay = 25 * time.Microsecond
	ackEvery = 32

	// maxEarly bounds the early packets of all sessions together, at 16 MiB.
	// Beyond it, each may still keep the one packet that it cannot yet act on.
	maxEarly = 8192
)

// A receiver is the inbound half of a session.
type receiver struct {
	next      uint64
	early     container.Ring[[]byte] // element i is a copy of packet next+i, or nil; the last is never nil
	transfer  transfer
	amidReply bool

	refusal  wire.Status // of the operation at next
	standing bool        // only a filler lifts the refusal

	lastAt  clock.Instant // when the latest packet was taken
	ackAt   clock.Instant // when an ack is due, or zero
	unacked int
	echo    uint64 // for the next Report
	replies bool   // the application has been answering at once, so an ack may wait for that
}

// holding reports whether the next packet is here, and waits.
func (r *receiver) holding() bool { return r.early.Len() > 0 && *r.early.At(0) != nil }

// A verdict is what became of a packet in its turn.
type verdict uint8

const (
	taken     verdict = iota // its sequence number is used up
	postponed                // it must be offered again
	refused
	malformed
)

// receiveSequenced handles an operation or data packet; b is its datagram.
func (c *conn) receiveSequenced(p *fiwire.Packet, b []byte) {
	e, r := c.e, &c.rx
	// What a plain peer sends before its count is checked may belong to a new
	// process, and is kept until that is known.
	if c.phase == open || c.extended {
		c.confirm()
	}
	switch {
	case p.Type == fiwire.TypeDataRead && p.TxID&requestBit == 0:
		e.Stats.Drop(dropStrayReply)
		return
	case p.IsProbe():
		r.echo = p.SegNo
	case p.Seq < r.next:
		e.Stats.Drop(channel.DropDuplicate)
	case p.Seq > r.next || c.phase != open || r.holding():
		c.keep(p.Seq, b)
	default:
		switch c.applyNext(p) {
		case taken:
			c.drain()
			return
		case postponed:
			c.keep(p.Seq, b)
		}
	}
	r.ackAt = e.now
}

// keep stores a packet until its turn.
func (c *conn) keep(seq uint64, b []byte) {
	e, r := c.e, &c.rx
	if seq-r.next >= uint64(c.receiveWindow()) {
		e.Stats.Drop(dropBeyondWindow)
		return
	}
	i := int(seq - r.next)
	switch {
	case i < r.early.Len() && *r.early.At(i) != nil:
		e.Stats.Drop(channel.DropDuplicate)
		return
	case i > 0 && e.earlyKept >= maxEarly:
		e.Stats.Drop(channel.DropNoRoom)
		return
	}
	for r.early.Len() <= i {
		r.early.Push()
	}
	kept := e.bytes.Get(len(b))
	copy(kept, b)
	*r.early.At(i) = kept
	e.earlyKept++
}

func (c *conn) receiveWindow() int {
	if c.extended {
		return c.e.window
	}
	return min(c.e.window, fiwire.Window)
}

// release empties a slot of early.
func (c *conn) release(slot *[]byte) {
	if *slot != nil {
		c.e.bytes.Put(*slot)
		c.e.earlyKept--
		*slot = nil
	}
}

func (c *conn) dropEarly() {
	for early := &c.rx.early; early.Len() > 0; early.Pop() {
		c.release(early.At(0))
	}
}

// drain acts on the kept packets whose turn has come.
func (c *conn) drain() {
	r := &c.rx
	for r.holding() {
		p := &c.e.kept
		_ = p.Parse(*r.early.At(0)) // it was checked on arrival
		v := c.applyNext(p)
		if v == postponed {
			return
		}
		r.ackAt = c.e.now
		if v != taken && r.early.Len() > 0 {
			c.release(r.early.At(0))
			if r.early.Len() == 1 {
				r.early.Pop()
			}
		}
	}
}

// applyNext acts on the packet whose turn it is, and moves on if it is taken.
func (c *conn) applyNext(p *fiwire.Packet) verdict {
	e, r := c.e, &c.rx
	v := c.apply(p)
	switch v {
	case malformed:
		e.Stats.Drop(channel.DropMalformed)
	case refused:
		if !c.extended {
			c.dropEarly() // the peer may give their numbers to other packets
		}
	case taken:
		n := p.Numbers()
		r.next += n
		for ; n > 0 && r.early.Len() > 0; n-- {
			c.release(r.early.At(0))
			r.early.Pop()
		}
		r.lastAt = e.now
		r.unacked++
		if r.unacked >= ackEvery || !r.replies && r.transfer.left == 0 && !r.amidReply {
			r.ackAt = e.now
		} else if r.ackAt == 0 {
			r.ackAt = e.now.Add(ackDelay)
		}
	}
	return v
}

// sendAck adds an ack to the train. A state other than Ready ends the session.
func (c *conn) sendAck(state fiwire.State) bool {
	e, r := c.e, &c.rx
	p := fiwire.Packet{Type: fiwire.TypeAck, Peer: c.peerID, Seq: r.next}
	if r.refusal == wire.OK {
		p.Window = uint16(c.receiveWindow())
	}
	if c.extended {
		report := fiwire.Report{State: state, Status: r.refusal, Echo: r.echo, Held: c.heldBitmap()}
		switch {
		case state != fiwire.Ready:
		case r.refusal != wire.OK:
			report.State = fiwire.Refused
		case r.holding():
			report.State = fiwire.Busy
		}
		p.Payload = report.Append(e.trailer[:0])
	}
	if !e.train.send(&p) {
		return false
	}
	r.ackAt, r.unacked, r.echo = 0, 0, 0
	return true
}

func (c *conn) heldBitmap() []byte {
	early := &c.rx.early
	bitmap := c.e.bitmap[:(early.Len()+7)/8]
	clear(bitmap)
	for i := range early.Len() {
		if *early.At(i) != nil {
			bitmap[i/8] |= 1 << (i % 8)
		}
	}
	return bitmap
}
