package rxd

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

type receiveState uint8

const (
	matched receiveState = iota // it takes no further message, or has not started
	filling                     // a MultiRecv buffer is taking messages that were waiting
	posted                      // it is in the matcher
)

// A receive is the request of an OpRecv.
type receive struct {
	match   match.Receive[receive]
	state   receiveState
	seq     uint64 // its age, which it keeps if it is posted again
	buffers channel.Buffers
	used    int                     // bytes of a MultiRecv buffer
	parts   container.List[message] // those that it has matched, and that are still arriving
	operation
	inNamed container.Node[receive] // in peer.named
}

func patternOf(op *Op) match.Pattern {
	return match.Pattern{Label: match.Label{Tag: op.Tag, Tagged: op.Flags&Tagged != 0}, Ignore: op.Ignore}
}

func (r *receive) start() {
	switch {
	case r.bound != nil && r.bound.err != nil:
		r.completeEmpty(r.bound.err)
	case r.flags&Peek != 0:
		r.seq = r.e.inbound.nextSeq()
		r.peek()
	case r.flags&Claim != 0:
		r.takeClaimed()
	default:
		r.e.promoteReceives(r.match.Tagged) // they are older
		r.seq = r.e.inbound.nextSeq()
		r.matchOrPost()
	}
}

func (r *receive) cancel(err error) {
	r.disarm()
	if r.state == posted {
		r.unpost()
	}
	for m := r.parts.First(); m != nil; m = r.parts.First() {
		m.takeBack()
		r.e.dirty = true
	}
	r.completeEmpty(err)
}

// source returns the sender that d names, or nil for any.
func (d *destination) source() *match.Source[receive, message] {
	if d.address == nil {
		return nil
	}
	return &d.address.peer.source
}

// waitingMessage returns the oldest waiting message that r matches, or nil.
func (r *receive) waitingMessage() *message {
	return r.e.inbound.matcher.MessageFor(r.source(), r.match.Pattern)
}

// matchOrPost gives r the waiting messages that it can take, and posts it if it
// can take more.
func (r *receive) matchOrPost() {
	if s := r.address.unproved(r.name); s != nil {
		s.awaitName(&r.operation, r.matchOrPost)
		return
	}
	for m := r.waitingMessage(); m != nil; m = r.waitingMessage() {
		if !r.fits(m) {
			r.retire()
			return
		}
		m.dequeue()
		r.e.dirty = true
		if !r.makeRoom(m) {
			r.state = matched
			r.assign(m)
			return
		}
		r.state = filling
		r.assign(m)
	}
	if r.e.phase == closed && r.state == filling {
		r.retire() // It has taken what Shutdown left, and nothing more will come.
		return
	}
	r.post()
	if r.address != nil {
		r.watchPeer()
	}
}

func (r *receive) post() {
	r.state = posted
	r.e.inbound.matcher.Post(&r.match, r, r.source(), r.seq)
	if r.address != nil {
		r.address.peer.named.Insert(&r.inNamed, r, r.seq)
	}
}

func (r *receive) unpost() {
	r.state = matched
	r.e.inbound.matcher.Unpost(&r.match)
	if r.address != nil {
		p := r.address.peer
		p.named.Remove(&r.inNamed)
		p.unwatchIfUnnamed()
	}
}

// watchPeer makes sure that the death of the peer that r names will be noticed.
func (r *receive) watchPeer() {
	s, err := r.e.sessionFor(&r.destination)
	if err != nil {
		r.cancel(err)
		return
	}
	if !s.hasProved(r.name) {
		r.unpost()
		s.awaitName(&r.operation, r.matchOrPost)
		return
	}
	s.watch(true)
}

// fits reports whether r can take m. Only a MultiRecv buffer that is partly
// used passes a message on; any other receive truncates it.
func (r *receive) fits(m *message) bool {
	return r.used == 0 || m.size <= uint64(len(r.buffers.One)-r.used)
}

// makeRoom chooses m's place in r, and reports whether r can take more after it.
func (r *receive) makeRoom(m *message) (more bool) {
	m.at = r.used
	switch {
	case r.flags&MultiRecv != 0:
		r.used += int(r.room(m))
		return r.used < len(r.buffers.One)
	case r.allocatesFor(m) && m.eager:
		r.buffers.One = make([]byte, m.size)
	}
	return false
}

func (r *receive) allocatesFor(m *message) bool {
	return r.flags&Alloc != 0 && m.size <= uint64(r.e.cfg.MaxMessage)
}

// room returns how many bytes of m fit at its place in r.
func (r *receive) room(m *message) uint64 {
	if r.allocatesFor(m) {
		return m.size
	}
	return min(m.size, r.buffers.Len()-uint64(m.at))
}

// assign has r, which has made room for m, take it now or once it has arrived.
func (r *receive) assign(m *message) {
	n := r.room(m)
	switch {
	case r.flags&Discard != 0:
		r.discard(m)
		return
	case m.state == buffered || m.state == announced && n == 0:
		r.deliver(m, m.buf)
		return
	}
	m.receive = r
	r.parts.Insert(&m.inParts, m, m.seq)
	if r.address == nil && r.flags&(Peek|Claim) == 0 {
		m.session.hold(m)
	} else {
		r.noteTaken(m)
	}
	switch {
	case m.eager && m.state == buffering && n == m.size:
		// Only a message that fits can go straight to its receive: if that is
		// cancelled, every byte must be there for the next one.
		m.landRest()
	case m.state != announced:
	case r.allocatesFor(m):
		m.reserve()
	default:
		m.state, m.reached = landing, 0
		m.session.conn.RequestBody(m.ticket.ID, n)
	}
}

// discard ends r at once, however much of m has arrived. Were r to wait for the
// rest and lose it, it would go on to drop another message.
func (r *receive) discard(m *message) {
	m.stopGivingWay()
	if m.eager && m.state != buffered {
		m.state = discarded // The channel cannot stop it.
		r.noteTaken(m)
		r.completePeek(m)
		return
	}
	r.deliver(m, nil)
}

// noteTaken notes that r has m for good. For a claimed message the Peek did the matching.
func (r *receive) noteTaken(m *message) {
	if r.flags&(Peek|Claim) == Claim {
		return
	}
	m.session.noteTaker(taker{pattern: r.match.Pattern, receive: r.seq, message: m.seq})
}

func (r *receive) detach(m *message) {
	m.receive = nil
	r.parts.Remove(&m.inParts)
	if m.inHeld.Listed() {
		m.session.holder.held.Remove(&m.inHeld)
	}
}

// deliver ends a message. Its bytes are in payload, unless they have landed.
func (r *receive) deliver(m *message, payload []byte) {
	n := r.room(m)
	r.noteTaken(m)
	switch {
	case r.allocatesFor(m) && !m.eager:
		r.buffers.One = payload // It was made for this message alone.
		if n == 0 {
			r.buffers.One = []byte{}
		}
	case len(payload) > 0:
		r.buffers.Put(payload, uint64(m.at))
	}
	var err error
	status := wire.OK
	switch {
	case n == m.size || r.flags&Discard != 0:
	case r.flags&Alloc != 0:
		status = wire.TooLarge
		err = fmt.Errorf("%w: the message has %d bytes, and MaxMessage is %d", ErrTooLarge, m.size, r.e.cfg.MaxMessage)
	default:
		status = wire.Truncated
		err = fmt.Errorf("%w: the message has %d bytes, and the buffer %d", ErrTruncated, m.size, n)
	}
	r.completeMessage(m, int(n), status, err)
}

// retire ends a MultiRecv receive, or has its last message end it on arrival.
func (r *receive) retire() {
	r.state = matched
	if r.parts.Empty() {
		r.completeEmpty(nil)
	}
}

// resume follows the loss of a message that r had matched.
func (r *receive) resume() {
	switch {
	case r.state == posted:
	case r.flags&MultiRecv != 0:
		r.retire()
	case r.flags&Claim != 0:
		r.completeEmpty(errClaimLost)
	default:
		if r.flags&Alloc != 0 {
			r.buffers.Reset()
		}
		r.matchOrPost()
	}
}

var errClaimLost = fmt.Errorf("%w: the sender of the claimed message cancelled it or went away", ErrNoMessage)

func (r *receive) peek() {
	if s := r.address.unproved(r.name); s != nil {
		s.awaitName(&r.operation, r.peek)
		return
	}
	in, m := &r.e.inbound, r.waitingMessage()
	switch {
	case m == nil:
		r.completeEmpty(ErrNoMessage)
	case r.flags&Discard != 0:
		m.dequeue()
		r.e.dirty = true
		r.assign(m)
	case r.flags&Claim == 0:
		r.completePeek(m)
	case in.claimed.Get(r.id) != nil:
		r.completeEmpty(fmt.Errorf("rxd: a message is already claimed under ID %d", r.id))
	default:
		m.dequeue()
		m.claimed, m.claimID = true, r.id
		r.noteTaken(m)
		in.claimed.Set(r.id, m)
		r.completePeek(m)
	}
}

func (r *receive) takeClaimed() {
	m := r.e.inbound.claimed.Get(r.id)
	r.e.inbound.claimed.Delete(r.id)
	r.e.dirty = true
	switch {
	case m == nil:
		r.completeEmpty(fmt.Errorf("%w: none is claimed under ID %d", ErrNoMessage, r.id))
	case m.state == lost:
		m.drop()
		r.completeEmpty(errClaimLost)
	default:
		m.claimed = false
		r.makeRoom(m)
		r.assign(m)
	}
}
