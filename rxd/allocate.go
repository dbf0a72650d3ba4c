package rxd

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
)

// The endpoint makes a buffer for an announced message in two cases, each with a
// budget of its own. An Alloc receive reserves one before it asks for the bytes.
// A message that has lost its receive spills into one, and goes on arriving. With
// a single budget, spilled messages that nobody receives could block the others.

// An allocator keeps those budgets.
type allocator struct {
	reserved, spilled uint64
	short             container.List[session] // those with a message that waits for room
	unasked           int                     // messages that wait for room or for their buffer
}

// A reserver is one session's part of that.
type reserver struct {
	reserved uint64
	waiting  container.List[message]
	inShort  container.Node[session]
}

// A charge is what a buffer takes of a budget. The zero value is nothing.
type charge struct {
	size     uint64
	reserver *session // nil if it is spilled
}

// An allocation is a buffer that is being made off the poll. If its message goes
// away meanwhile, it keeps the charge, or a peer could start any number of them.
type allocation struct {
	message *message
	charge  charge
}

// maxQuickBuffer is what the poll allocates itself, in well under a millisecond.
// Each peer may have one such buffer whatever the others hold.
const maxQuickBuffer = 1 << 20

// largestShare is the budget for spills, and the most that one peer may reserve.
func (e *Endpoint) largestShare() uint64 { return uint64(max(e.cfg.MaxMessage, e.cfg.MaxUnexpected)) }

func (s *session) canReserve(size uint64) bool {
	e, own := s.e, s.reserver.reserved
	total := uint64(e.cfg.MaxMessage) + uint64(e.cfg.MaxUnexpected)
	return own == 0 && size <= maxQuickBuffer || own+size <= e.largestShare() && e.inbound.allocator.reserved+size <= total
}

// reserve gets m a buffer and asks for its bytes, now or once there is room.
func (m *message) reserve() {
	s, a := m.session, &m.session.e.inbound.allocator
	if s.reserver.waiting.Empty() && s.canReserve(m.size) {
		m.allocate()
		return
	}
	m.state = awaitingRoom
	a.unasked++
	s.reserver.waiting.Insert(&m.inWaiting, m, m.seq)
	a.short.Add(&s.reserver.inShort, s)
}

func (m *message) stopAwaitingRoom() {
	r, a := &m.session.reserver, &m.session.e.inbound.allocator
	m.state = announced
	a.unasked--
	r.waiting.Remove(&m.inWaiting)
	if r.waiting.Empty() {
		a.short.Remove(&r.inShort)
	}
}

func (m *message) allocate() {
	s, e, size := m.session, m.session.e, m.size
	m.charge = charge{size, s}
	s.reserver.reserved += size
	e.inbound.allocator.reserved += size
	if size <= maxQuickBuffer {
		m.requestInto(make([]byte, size))
		return
	}
	job := &allocation{message: m}
	m.state, m.allocation = allocating, job
	e.inbound.allocator.unasked++
	var buf []byte
	e.offload(func() { buf = make([]byte, size) }, func(clock.Instant) {
		e.inbound.allocator.unasked--
		if job.message == nil {
			e.refund(job.charge)
			return
		}
		m.allocation = nil
		m.requestInto(buf)
	})
}

func (m *message) requestInto(buf []byte) {
	m.state, m.buf, m.reached = buffering, buf, 0
	m.session.conn.RequestBody(m.ticket.ID, m.size)
	m.session.e.dirty = true
}

// dropBuffer lets go of the buffer of an announced message, whatever its stage.
func (m *message) dropBuffer() {
	e, c := m.session.e, m.charge
	m.buf, m.charge = nil, charge{}
	switch {
	case m.state == awaitingRoom:
		m.stopAwaitingRoom()
		e.serveShort() // It may have been holding up a smaller one.
	case m.allocation != nil:
		*m.allocation = allocation{charge: c}
		m.allocation = nil
	default:
		e.refund(c)
	}
}

func (e *Endpoint) refund(c charge) {
	a := &e.inbound.allocator
	if c.reserver == nil {
		a.spilled -= c.size
		return
	}
	a.reserved -= c.size
	c.reserver.reserver.reserved -= c.size
	e.serveShort()
}

// serveShort starts the waiting messages for which there is room now.
func (e *Endpoint) serveShort() {
	short := &e.inbound.allocator.short
	for node := short.Front(); node != nil; {
		s := node.Owner
		node = short.After(node)
		for m := s.reserver.waiting.First(); m != nil && s.canReserve(m.size); m = s.reserver.waiting.First() {
			m.stopAwaitingRoom()
			m.allocate()
		}
	}
}

// spill makes a message that is still arriving independent of its receive, and
// reports false if the budget or the wire does not allow that.
func (m *message) spill() bool {
	e := m.session.e
	switch {
	case m.eager && m.state == landing:
		m.moveInto(e.bytes.Get(int(m.size)))
		return true
	case m.eager || m.charge.size > 0 && m.charge.reserver == nil:
		return true
	case m.state == awaitingRoom || m.size > e.largestShare() || e.inbound.allocator.spilled > e.largestShare()-m.size:
		return false
	}
	return m.spillRegardless()
}

// spillRegardless is spill for an announced message that has been asked for, whatever the budget.
func (m *message) spillRegardless() bool {
	e, r := m.session.e, m.receive
	if m.state == landing {
		// A receive that was too short has asked for only a part.
		coming := r.room(m) == m.size || m.session.conn.RequestBody(m.ticket.ID, m.size)
		if !coming {
			return false
		}
		m.moveInto(make([]byte, m.size))
	}
	reserved := m.charge
	m.charge = charge{size: m.size}
	e.inbound.allocator.spilled += m.size
	e.refund(reserved)
	return true
}

// moveInto takes what has landed in m's receive into a buffer of m's own.
func (m *message) moveInto(buf []byte) {
	m.state, m.buf = buffering, buf
	m.receive.buffers.Get(buf[:m.reached], uint64(m.at))
}

// landRest is the reverse of moveInto, for an eager message that fits its receive.
func (m *message) landRest() {
	m.receive.buffers.Put(m.buf[:m.reached], uint64(m.at))
	m.session.e.bytes.Put(m.buf)
	m.state, m.buf = landing, nil
}

// stop leaves an announced message at its sender, to start over with the next
// receive. It reports false if the wire cannot do that.
func (m *message) stop() bool {
	if m.state == landing || m.state == buffering {
		stopped := m.session.conn.RequestBody(m.ticket.ID, 0)
		if !stopped {
			return false
		}
	}
	m.dropBuffer()
	m.state, m.reached, m.heldSince = announced, 0, 0
	return true
}
