package rxd

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// Where the bytes of a message are.
type messageState uint8

const (
	held      messageState = iota // all in buf
	buffering                     // arriving in buf
	announced                     // at the sender
	landing                       // arriving in the receive's buffer
	lost                          // they will never come, but a Peek has reserved it
)

// A message is an inbound message that has not been delivered. It waits in the
// matcher, or is reserved by a Peek, or belongs to a receive.
type message struct {
	session   *session
	ticket    channel.Ticket
	size      uint64
	tag, data uint64
	seq       uint64
	flags     Flags
	state     messageState
	queued    bool
	sorted    bool // see peer.unsorted
	eager     bool // its bytes come unasked
	claimed   bool

	buf     []byte
	recv    *request
	at      int    // where in a MultiRecv buffer it goes
	reached uint64 // the end of the furthest bytes landed

	inIndex, inPeer node[message]
	inList          node[message] // of tagged messages, or of its receive's parts
}

func (m *message) isTagged() bool { return m.flags&Tagged != 0 }

func (s *session) newMessage(op *wire.Op, t channel.Ticket, state messageState) *message {
	e := s.e
	m := e.messages.Get()
	if m.inList.owner == nil {
		m.inIndex.owner, m.inPeer.owner, m.inList.owner = m, m, m
	}
	e.matcher.seq++
	s.tickets++
	m.session, m.ticket, m.size, m.tag, m.data, m.seq = s, t, op.Len, 0, 0, e.matcher.seq
	m.flags, m.state, m.eager, m.claimed, m.at, m.reached = Recv, state, state != announced, false, 0, 0
	if op.Flags&wire.Tagged != 0 {
		m.flags, m.tag = Recv|Tagged, op.Tag
	}
	if op.Flags&wire.HasData != 0 {
		m.flags, m.data = m.flags|HasData, op.Data
	}
	return m
}

// freeMessage takes back a message whose ticket has been settled.
func (e *Endpoint) freeMessage(m *message) {
	if m.buf != nil {
		if !m.eager {
			e.matcher.spilled -= m.size
		}
		e.bytes.Put(m.buf)
		m.buf = nil
	}
	m.session = nil
	e.messages.Put(m)
}

// DeliverWhole implements channel.Handler.
func (s *session) DeliverWhole(op *wire.Op, t channel.Ticket, payload []byte) {
	e, m := s.e, s.newMessage(op, t, held)
	if r := e.findReceive(m); r != nil {
		e.deliver(r, m, payload)
		return
	}
	m.buf = e.bytes.Get(len(payload))
	copy(m.buf, payload)
	e.matcher.enqueue(m)
}

// BeginEager implements channel.Handler.
func (s *session) BeginEager(op *wire.Op, t channel.Ticket) channel.Sink {
	e, m := s.e, s.newMessage(op, t, buffering)
	r := e.findReceive(m)
	// Only a message that fits can go straight to its receive: if that is
	// cancelled, every byte must be there for the next one.
	if r != nil && r.room(m) == m.size {
		m.state = landing
	} else {
		m.buf = e.bytes.Get(int(m.size))
	}
	if r != nil {
		r.attach(m)
	} else {
		e.matcher.enqueue(m)
	}
	return m
}

// Announce implements channel.Handler.
func (s *session) Announce(op *wire.Op, t channel.Ticket) channel.Sink {
	m := s.newMessage(op, t, announced)
	s.e.offer(m)
	return m
}

// Put implements channel.Sink.
func (m *message) Put(b []byte, offset uint64) {
	switch m.state {
	case landing:
		m.recv.Dst.Put(b, uint64(m.at)+offset)
		m.reached = max(m.reached, offset+uint64(len(b)))
	case buffering:
		copy(m.buf[offset:], b)
	}
}

// Finish implements channel.Sink.
func (m *message) Finish(whole bool) wire.Status {
	e, r := m.session.e, m.recv
	if r != nil {
		r.detach(m)
	}
	switch {
	case m.state == lost && !m.claimed:
		e.dropMessage(m)
	case whole && r != nil:
		e.deliver(r, m, m.buf)
	case whole:
		m.state = held
	case r != nil:
		e.dropMessage(m)
		e.resumeRecv(r)
	case m.queued:
		e.matcher.dequeue(m)
		e.dropMessage(m)
	default:
		m.state = lost
	}
	return wire.OK
}

func (e *Endpoint) dropMessage(m *message) {
	m.session.settle(m.ticket, wire.Aborted)
	e.freeMessage(m)
}

// offer gives m to the first receive that matches, or has it wait.
func (e *Endpoint) offer(m *message) {
	if r := e.findReceive(m); r != nil {
		e.give(r, m)
	} else {
		e.matcher.enqueue(m)
	}
}

// give has a receive, which has made room for it, take a message.
func (e *Endpoint) give(r *request, m *message) {
	n := r.room(m)
	if m.state == held || m.state == announced && n == 0 {
		e.deliver(r, m, m.buf)
		return
	}
	r.attach(m)
	if m.state == announced {
		m.state, m.reached = landing, 0
		m.session.conn.RequestBody(m.ticket.ID, n)
	}
}

// takeBack frees r's buffer of a message that is still arriving.
//
// The transfer goes on into a buffer of our own, so that receives with short
// deadlines get a large message in the end. Past the limit on such buffers, it
// stops and will start over.
func (e *Endpoint) takeBack(r *request, m *message) {
	r.detach(m)
	if m.state == landing {
		conn, whole := m.session.conn, r.room(m) == m.size
		spare := uint64(max(e.cfg.MaxMessage, e.cfg.MaxUnexpected)) - e.matcher.spilled
		switch {
		case m.eager || m.size <= spare && (whole || conn.RequestBody(m.ticket.ID, m.size)):
			m.state, m.buf = buffering, e.bytes.Get(int(m.size))
			r.Dst.Get(m.buf[:m.reached], uint64(m.at))
			if !m.eager {
				e.matcher.spilled += m.size
			}
		case conn.RequestBody(m.ticket.ID, 0):
			m.state = announced
		default:
			m.state, m.claimed = lost, false // this wire cannot start over
			return
		}
	}
	e.offer(m)
}
