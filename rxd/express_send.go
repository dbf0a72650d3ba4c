package rxd

import (
	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// Most of what a small message costs is its request. So the commonest sends and
// receives go without one: they wait in a ring, in the order in which they will
// complete. When something unusual meets one, such as Cancel, it is promoted: it
// gets a request after all, and goes on by the general path.

// An expressSwitch is a driver that can turn the express path off, so that a
// simulation can hold both paths to the same guarantees.
type expressSwitch interface{ ExpressOff() bool }

// An expressSend is a message that the channel has copied.
type expressSend struct {
	pos     uint64 // see native.Conn.Append
	id, tag uint64
	handle  av.Addr
	context any
	flags   Flags
	size    uint16
}

// An expressSender holds a session's pending express sends.
type expressSender struct {
	sends    container.Ring[expressSend]
	promoted channel.List            // These are older than all of sends, and each has its pos in Pos.
	inActive container.Node[session] // in Endpoint.expressing while sends has any
}

// The express path takes only what it is known to carry, so a new flag or field
// goes by the general path until it is added here. A session takes an express send
// only while nothing waits before it, so one that is Unordered has nothing to pass.
const (
	expressSendFlags  = More | Silent | Inject | Tagged | HasData | Unordered
	expressSendFields = fieldBuf | fieldTag | fieldData
)

// isExpressSend reports whether op is a well-formed send that needs no request.
func (e *Endpoint) isExpressSend(op *Op) bool {
	switch {
	case op.Kind != OpSend || op.Counter != nil || len(op.Buf) > channel.MaxExpress:
		return false
	case op.simple():
		return true
	case op.Flags&^expressSendFlags != 0 || op.fields()&^expressSendFields != 0:
		return false
	}
	_, err := e.check(op)
	return err == nil
}

// postExpress accepts as many of the first operations as need no request.
func (e *Endpoint) postExpress(ops []Op) (n int) {
	switch op := &ops[0]; {
	case e.phase != running || e.expressOff:
	case op.Kind == OpRecv:
		return e.postExpressReceives(ops)
	case op.Kind == OpSend && len(op.Buf) <= channel.MaxExpress:
		if s, room := e.expressSession(op.Peer); s != nil {
			n = s.postExpressSends(ops[:min(room, len(ops))])
			s.expressSendsAccepted(n)
		}
	}
	return n
}

// expressSession returns the session that takes express sends for a handle, if
// there is one, and how many its depth has room for.
func (e *Endpoint) expressSession(to av.Addr) (s *session, room int) {
	s = e.peers.carrierNamed(to)
	if s == nil || s.native == nil || !s.opened || e.fenceError(s.address, s.expected) != nil {
		return nil, 0
	}
	room = e.txRoom(s.address)
	idle := s.express.sends.Len()+s.express.promoted.Len() == 0
	if room <= 0 || idle && !s.native.LeaseFresh(e.callTime()) {
		return nil, 0
	}
	return s, room
}

func (s *session) postExpressSends(ops []Op) (n int) {
	header := &wire.Op{Kind: wire.Message}
	for n < len(ops) {
		end := n + s.countAlike(ops[n:])
		if end == n {
			break
		}
		for n < end {
			op := &ops[n]
			header.Flags, header.Len, header.Tag, header.Data = wireFlags(op.Flags), uint64(len(op.Buf)), op.Tag, op.Data
			run, pos := s.native.Append(header, end-n)
			if run.N == 0 {
				return n
			}
			s.express.fill(&run, pos, ops[n:n+run.N])
			n += run.N
		}
	}
	return n
}

// fill copies ops into the run that Append made for the first of them.
func (x *expressSender) fill(run *channel.Run, pos uint64, ops []Op) {
	x.sends.Grow(len(ops))
	for i := range ops {
		send, op := x.sends.PushGrown(), &ops[i]
		send.pos, send.id, send.tag, send.handle = pos, op.ID, op.Tag, op.Peer
		send.flags, send.size = op.Flags, uint16(run.Size)
		if op.Context != nil {
			send.context = op.Context
		}
		if op.Tag != ops[0].Tag {
			run.Retag(i, op.Tag)
		}
		copy(run.At(i), op.Buf)
		pos += uint64(run.Stride)
	}
}

// expressStep is how many operations are looked at before they are copied. That
// many are still in the cache by then.
const expressStep = 64

// countAlike counts the first operations that are express sends to s, and whose
// headers differ in nothing but the tag.
func (s *session) countAlike(ops []Op) (n int) {
	first := &ops[0]
	for ; n < min(len(ops), expressStep); n++ {
		op := &ops[n]
		sameHeader := len(op.Buf) == len(first.Buf) && (op.Flags^first.Flags)&(Tagged|HasData) == 0 && op.Data == first.Data
		if !sameHeader || op.Peer != s.handle || !s.e.isExpressSend(op) {
			break
		}
	}
	return n
}

// injectExpress is postExpress for Inject, whose bytes must not escape.
func (e *Endpoint) injectExpress(to av.Addr, b []byte) bool {
	if len(b) > channel.MaxExpress || e.phase != running || e.expressOff {
		return false
	}
	s, _ := e.expressSession(to)
	if s == nil {
		return false
	}
	run, pos := s.native.Append(&wire.Op{Kind: wire.Message, Len: uint64(len(b))}, 1)
	if run.N == 0 {
		return false
	}
	copy(run.At(0), b)
	x := s.express.sends.Push()
	x.pos, x.handle, x.flags, x.size = pos, to, Silent, uint16(len(b))
	s.expressSendsAccepted(1)
	return true
}

// expressSendsAccepted accounts for the n express sends last pushed.
func (s *session) expressSendsAccepted(n int) {
	if n == 0 {
		return
	}
	e := s.e
	e.expressing.Add(&s.express.inActive, s)
	s.address.pending += n
	e.completions.submitted += n
	e.dirty = true
}

// ExpressDone implements channel.Handler.
func (s *session) ExpressDone(pos uint64, err error, started bool) {
	x := &s.express
	for op := x.promoted.Front(); op != nil && op.Pos <= pos; op = x.promoted.Front() {
		x.promoted.Remove(op)
		o := op.Owner.(*outbound)
		o.session, op.Started = nil, started
		if o.pending {
			o.complete(err)
		}
		o.recycle()
	}
	if x.sends.Len() == 0 {
		return
	}
	err = sendError(err, started)
	for x.sends.Len() > 0 {
		sends, n := x.sends.Front(), 0
		for n < len(sends) && sends[n].pos <= pos {
			n++
		}
		s.completeSends(sends[:n], err)
		x.sends.PopFront(n)
		if n < len(sends) {
			return
		}
	}
	s.e.expressing.Remove(&x.inActive)
}

// promoteSends gives every express send a request, so that Cancel can find it.
// The channel cannot take such a message back, so it counts as started.
func (e *Endpoint) promoteSends() {
	for s := e.expressing.First(); s != nil; s = e.expressing.First() {
		x := &s.express
		for ; x.sends.Len() > 0; x.sends.Pop() {
			send := x.sends.At(0)
			o := e.newOutbound(send.id)
			o.flags, o.handle, o.context, o.destination = send.flags, send.handle, send.context, s.holdDestination(false)
			o.kind, o.state, o.session = OpSend, appended, s
			o.op.Kind, o.op.Len, o.op.Tag, o.op.Started = wire.Message, uint64(send.size), send.tag, true
			o.op.Pos = send.pos
			x.promoted.Push(&o.op)
		}
		e.expressing.Remove(&x.inActive)
	}
}
