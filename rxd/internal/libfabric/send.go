package libfabric

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

const (
	// burst bounds the packets that one Transmit builds for a session. It is two
	// of the kernel's largest trains, so the peer works on them during the next.
	burst = 88
	// probeEvery is how many packets of a transfer go to a plain peer between
	// probes. libfabric may otherwise say nothing until the last one.
	probeEvery = 32
	// maxRequests bounds the reads and fetches that wait for their reply. Each
	// takes one of the 1024 slots that libfabric has for all its peers.
	maxRequests = 64
)

// A started Op has the number of its first packet in Pos, the reply packets
// that have arrived in End, and in State this bit and a failed read's status.
const opCanceled = 0x80

// A flight is a packet that has a sequence number: packet seg of the segs in a
// transfer. With neither op nor reply, the transfer is a filler.
type flight struct {
	op        *channel.Op
	reply     *reply
	seg, segs uint64
	offset    uint64 // of its payload in the transfer
	order     uint64 // counts transmissions, repeats included
	sentAt    clock.Instant
	state     flightState
	resent    bool
}

type flightState uint8

const (
	flying flightState = iota
	lost               // waits to be sent again
	held               // an extended peer has it, behind a gap
)

// A sender is the outbound half of a session.
type sender struct {
	queue    channel.List // not yet started
	started  channel.List
	requests int // of those, how many wait for a reply
	reads    int // and how many of these are reads

	replies  container.Ring[*reply] // owed, until acknowledged
	replying int                    // how many of them have started
	serving  int                    // how many of them are to reads of at least a byte

	repliedLast bool // the latest transfer to start was a reply

	acked   uint64                 // the number of the first flight
	flights container.Ring[flight] // every packet that is not yet acknowledged
	current flight                 // the next packet of the unfinished transfer, if segs > 0

	inState    [held + 1]int // how many flights
	resendFrom uint64        // no flight before this number is lost
	order      uint64        // of the latest transmission
	unprobed   int           // packets since the last that draws an ack from libfabric

	window int  // the peer's
	paused bool // an extended peer is Busy
	cc     congestion
	rtt    rtt

	delivered uint64 // extended: the highest order known to have arrived

	// The rest is for plain peers.
	carriedFull bool        // a packet of full size has arrived
	duplicates  int         // acks that repeated acked
	probed      bool        // a retry has asked since the last progress
	rewound     bool        // the peer was sent everything again since the last progress
	rewoundTo   uint64      // the number after the last packet that was sent again
	refusals    int         // of the first flight
	refused     bool        // its latest transmission among them
	failed      wire.Status // a read that we serve has failed
}

func (t *sender) next() uint64 { return t.acked + uint64(t.flights.Len()) }

func (t *sender) setWindow(w uint16) { t.window = min(max(int(w), 1), maxWindow) }

// awaitsReply reports whether op ends with a reply, not with an ack. libfabric
// sends no reply to an empty read.
func awaitsReply(op *channel.Op) bool {
	return op.Kind == wire.Read && op.Len > 0 || op.Kind == wire.Fetch || op.Kind == wire.Compare
}

// requestBit marks our transfer ids. Only 16 bits of one come back, and
// libfabric's own ids are small, which tells its stray replies from real ones.
const requestBit = 0x8000

func requestID(seq uint64) uint32 { return requestBit | uint32(seq%requestBit) }

func (c *conn) beginTrain() {
	if c.mtu == 0 {
		c.mtu = c.e.Link.MaxPayload(c.route)
	}
	c.e.train.begin(&c.route, c.mtu, &c.traffic)
}

// transmit is a session's turn in Transmit.
func (c *conn) transmit(parking bool) {
	e, t, r := c.e, &c.tx, &c.rx
	switch {
	case c.phase == closed:
		return
	case c.phase == unused && c.waits(),
		c.phase == open && t.flights.Len() == 0 && t.queue.Len() > 0 && e.now.Sub(c.heardAt) >= staleAfter:
		c.greet()
	case c.phase == open:
		c.drain()
	}

	c.beginTrain()
	limit, order := channel.NoLimit, t.order
	if c.phase == open {
		limit = c.sendData()
	}
	if c.needRTS && c.sendRTS() {
		c.needRTS, c.needProbe = false, false
	}
	if c.needProbe && c.sendProbe() {
		c.needProbe, t.probed = false, true
	}
	if t.order != order && e.now.Sub(r.lastAt) < 2*ackDelay {
		r.replies = true
	}
	if r.ackAt != 0 && c.phase == open {
		if t.order == order && e.now < r.ackAt && !parking {
			c.visitAt(r.ackAt)
		} else if !c.sendAck(fiwire.Ready) {
			limit = channel.LimitSocket
		} else if t.order == order {
			r.replies = false
		}
	}
	e.train.commit()

	if t.failed != wire.OK {
		c.close(c.peerError(channel.ErrUnreachable,
			fmt.Sprintf("its read could not be finished (%v), and the Libfabric wire cannot tell it so", t.failed)))
		return
	}
	if reason := c.stallReason(); reason != "" {
		c.suspend(c.peerError(channel.ErrUnreachable, reason))
		return
	}
	if limit == channel.LimitSocket || c.needRTS || c.needProbe {
		c.visitAt(clock.Never)
	}
	c.meter.Set(e.now, limit, e.Stats)
	c.schedule()
}

// sendData sends lost packets, then new ones, and returns what stopped it.
func (c *conn) sendData() channel.Limit {
	t := &c.tx
	for range burst {
		if t.inState[lost] == 0 && t.current.segs == 0 && t.replying == t.replies.Len() && !t.canStart() {
			return channel.NoLimit
		}
		limit := t.limit()
		if t.unprobed >= probeEvery || t.unprobed > 0 && limit != channel.NoLimit {
			c.sendProbe()
		}
		switch {
		case limit != channel.NoLimit:
			return limit
		case t.inState[lost] > 0:
			if !c.resend() {
				return channel.LimitSocket
			}
		case !c.sendNew():
			return channel.LimitSocket
		}
	}
	c.activate()
	return channel.NoLimit
}

// limit returns what keeps the next packet back.
func (t *sender) limit() channel.Limit {
	switch {
	case t.refusals > 0:
		// Nothing but the refused packet is of use.
		if t.flights.At(0).state != lost {
			return channel.LimitCredit
		}
	case t.paused:
		return channel.LimitCredit
	case t.inState[lost] == 0 && t.flights.Len() >= t.window:
		return channel.LimitReceiver
	case t.inState[flying] >= t.cc.window && t.flights.At(0).state != lost:
		return channel.LimitWindow
	}
	return channel.NoLimit
}

// canStart reports whether the first operation in the queue may start. A target
// reads memory as it sends the reply, so only a read may follow an unfinished read.
func (t *sender) canStart() bool {
	op := t.queue.Front()
	return op != nil && (t.reads == 0 || op.Kind == wire.Read) && (t.requests < maxRequests || !awaitsReply(op))
}

func (c *conn) resend() bool {
	t := &c.tx
	i := int(max(t.resendFrom, t.acked) - t.acked)
	for t.flights.At(i).state != lost {
		i++
	}
	f := t.flights.At(i)
	t.resendFrom = t.acked + uint64(i)
	if _, ok := c.build(f, t.resendFrom); !ok {
		return false
	}
	t.setState(f, flying)
	f.resent = true
	c.traffic.Retransmits++
	c.e.Stats.Retransmits++
	return true
}

// sendNew sends the next packet of the current transfer, or the first of the
// next one. Replies and operations take turns: a reply must not wait for an
// operation that cannot start, nor an operation for a stream of reads to end.
func (c *conn) sendNew() bool {
	t := &c.tx
	f, seq := t.current, t.next()
	if f.segs == 0 {
		if t.replying < t.replies.Len() && (!t.repliedLast || !t.canStart()) {
			f.reply = *t.replies.At(t.replying)
			f.segs = f.reply.segs
		} else {
			f.op = t.queue.Front()
		}
	}
	n, ok := c.build(&f, seq)
	switch {
	case !ok:
		return false
	case f.seg > 0:
	case f.reply != nil:
		t.replying++
		t.repliedLast = true
	default:
		t.repliedLast = false
		t.queue.Remove(f.op)
		t.started.Push(f.op)
		f.op.Started, f.op.Pos = true, seq
		t.count(f.op, 1)
	}
	*t.flights.Push() = f
	t.inState[flying]++
	f.seg, f.offset = f.seg+1, f.offset+n
	t.current = f
	if f.seg == f.segs {
		t.current = flight{}
	}
	return true
}

func (t *sender) count(op *channel.Op, n int) {
	if awaitsReply(op) {
		t.requests += n
		if op.Kind == wire.Read {
			t.reads += n
		}
	}
}

// done ends a started operation.
func (c *conn) done(op *channel.Op, err error) {
	c.tx.started.Remove(op)
	c.tx.count(op, -1)
	c.h.OpDone(op, err)
}

func (c *conn) sendProbe() bool {
	if !c.e.train.send(&fiwire.Packet{Type: fiwire.TypeData, Peer: c.peerID, Seq: fiwire.ProbeSeq, SegNo: c.tx.order}) {
		return false
	}
	c.tx.unprobed = 0
	c.traffic.Probes++
	c.e.Stats.Probes++
	return true
}
