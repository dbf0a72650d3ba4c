package rxd

import (
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// inbound holds the receives and the messages that wait for each other.
type inbound struct {
	matcher         match.Matcher[receive, message]
	expressUntagged container.Ring[expressReceive]
	expressTagged   container.Ring[expressReceive]
	claimed         container.Map[uint64, *message] // by the ID of the Peek that reserved it

	seq       uint64
	holds     holdTable
	allocator allocator
	messages  container.Pool[message]
}

// nextSeq returns the age of a new receive or message.
func (in *inbound) nextSeq() uint64 {
	in.seq++
	return in.seq
}

// A messageState says where the bytes of a message are.
type messageState uint8

const (
	buffered     messageState = iota // all in buf
	buffering                        // arriving in buf
	announced                        // at the sender
	awaitingRoom                     // likewise, until its Alloc receive may have a buffer
	allocating                       // likewise, until that has been made
	landing                          // arriving in the receive's buffer
	discarded                        // arriving unasked, after a Discard has taken the message
	lost                             // they will never reach a receive
)

// A message is an inbound message that has not been delivered. It waits in the
// matcher, or is reserved by a Peek, or belongs to a receive.
type message struct {
	envelope
	session *session
	ticket  channel.Ticket
	seq     uint64
	state   messageState
	eager   bool // its bytes come unasked
	claimed bool

	buf        []byte // from the pool if it is eager
	charge     charge // for buf otherwise
	allocation *allocation
	receive    *receive
	at         int    // where in a MultiRecv buffer it goes
	reached    uint64 // the end of the furthest bytes that have arrived

	heldSince uint64 // the first review at which it held a receive; zero: it has held none
	gaveWay   bool
	claimID   uint64 // its key in inbound.claimed

	match                      match.Message[message]
	inParts, inHeld, inWaiting container.Node[message]
}

func (v *envelope) label() match.Label { return match.Label{Tag: v.tag, Tagged: v.flags&Tagged != 0} }

func (s *session) newMessage(v envelope, t channel.Ticket, state messageState) *message {
	in := &s.e.inbound
	m := in.messages.Get()
	s.refs++
	m.envelope, m.match.Label, m.session, m.ticket, m.seq = v, v.label(), s, t, in.nextSeq()
	m.state, m.eager, m.claimed, m.at, m.reached, m.heldSince = state, state != announced, false, 0, 0, 0
	return m
}

// recycle takes back a message whose ticket has been settled.
func (m *message) recycle() {
	e := m.session.e
	if m.eager {
		e.bytes.Put(m.buf)
		m.buf = nil
	} else {
		m.dropBuffer()
	}
	m.session = nil
	e.inbound.messages.Put(m)
}

func (m *message) drop() {
	m.session.settle(m.ticket, wire.Aborted)
	m.recycle()
}

// enqueue has m wait. It may be matched or refused, and so have ended, before that returns.
func (m *message) enqueue() {
	refused := m.refuseIfStranded()
	if refused {
		return
	}
	in := &m.session.e.inbound
	in.matcher.Enqueue(&m.match, m, &m.session.peer.source, m.seq)
	in.holds.makeWayFor(m)
}

func (m *message) dequeue() { m.session.e.inbound.matcher.Dequeue(&m.match) }

// findReceive returns the posted receive that takes m, with room made for it, or nil.
func (m *message) findReceive() *receive {
	e, label := m.session.e, m.match.Label
	for {
		r := e.inbound.matcher.ReceiveFor(&m.session.peer.source, label)
		switch {
		case r == nil && e.inbound.expressRing(label.Tagged).Len() == 0:
			return nil
		case r == nil:
			e.promoteReceive(label.Tagged)
		case !r.fits(m):
			r.unpost()
			r.retire()
		default:
			if !r.makeRoom(m) {
				r.unpost()
			}
			return r
		}
	}
}

// matchOrQueue gives m to the oldest receive that matches, or has it wait.
func (m *message) matchOrQueue() {
	if r := m.findReceive(); r != nil {
		r.assign(m)
	} else {
		m.enqueue()
	}
}

// DeliverWhole implements channel.Handler.
func (s *session) DeliverWhole(op *wire.Op, t channel.Ticket, payload []byte) {
	v := envelopeOf(op)
	if tagged := v.flags&Tagged != 0; s.e.inbound.expressRing(tagged).Len() > 0 {
		run := channel.Run{Bytes: payload, N: 1, Size: len(payload), Tagged: tagged, FirstTag: v.tag}
		delivered := s.deliverExpress(&v, &run)
		if delivered == 1 {
			s.conn.Settle(t, wire.OK)
			return
		}
	}
	m := s.newMessage(v, t, buffered)
	if r := m.findReceive(); r != nil {
		r.deliver(m, payload)
		return
	}
	m.buf = s.e.bytes.Get(len(payload))
	copy(m.buf, payload)
	m.enqueue()
}

// BeginEager implements channel.Handler.
func (s *session) BeginEager(op *wire.Op, t channel.Ticket) channel.Sink {
	m := s.newMessage(envelopeOf(op), t, buffering)
	m.matchOrQueue()
	if m.state == buffering {
		m.buf = s.e.bytes.Get(int(m.size))
	}
	return m
}

// Announce implements channel.Handler.
func (s *session) Announce(op *wire.Op, t channel.Ticket) channel.Sink {
	m := s.newMessage(envelopeOf(op), t, announced)
	m.matchOrQueue()
	return m
}

// Put implements channel.Sink.
func (m *message) Put(b []byte, offset uint64) {
	switch m.state {
	case landing:
		m.receive.buffers.Put(b, uint64(m.at)+offset)
	case buffering:
		copy(m.buf[offset:], b)
	}
	m.reached = max(m.reached, offset+uint64(len(b)))
}

// Finish implements channel.Sink.
func (m *message) Finish(whole bool) wire.Status {
	r := m.receive
	if r != nil {
		r.detach(m)
	}
	m.stopGivingWay()
	switch {
	case m.state == discarded:
		m.session.settle(m.ticket, wire.OK)
		m.recycle()
	case m.state == lost && !m.claimed:
		m.drop()
	case whole && r != nil:
		r.deliver(m, m.buf)
	case whole:
		m.state = buffered
		m.refuseIfStranded()
	case r != nil:
		m.drop()
		r.resume()
	case m.match.Queued():
		m.dequeue()
		m.drop()
	default:
		m.state = lost // the receive that claims it must hear of that
	}
	return wire.OK
}

// takeBack parts a message that is still arriving from its receive, whose
// buffer is then free.
//
// The transfer goes on into a buffer of our own, so that receives with short
// deadlines get a large message in the end. Past the limit on such buffers, it
// stops and will start over. On a wire that cannot do that, one message may pass
// the limit. The next is refused, so that its send does not succeed.
func (m *message) takeBack() {
	e := m.session.e
	kept := m.spill() || m.stop() || e.inbound.allocator.spilled <= e.largestShare() && m.spillRegardless()
	m.receive.detach(m)
	if kept {
		m.matchOrQueue()
		return
	}
	m.drop()
}
