package rxd

import (
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// Most of what a small message costs is its request. So the commonest sends and
// receives go without one: they wait in a ring, in the order in which they
// will complete. Whatever is unusual, an error included, takes the general path.

// An expressSend is a message that the channel has copied.
type expressSend struct {
	pos      uint64 // see channel.Express
	id, tag  uint64
	handle   av.Addr
	context  any
	flags    Flags
	size     uint16
	canceled bool
}

// postExpress accepts as many of the first operations as need no request.
func (e *Endpoint) postExpress(ops []Op) (n int) {
	switch op := &ops[0]; {
	case e.leaving:
	case op.Kind == OpRecv:
		return e.postExpressRecvs(ops)
	case op.Kind == OpSend && len(op.Buf) <= channel.MaxExpress:
		if s, room := e.expressSession(op.Peer); s != nil {
			n = s.postExpressSends(ops[:min(room, len(ops))])
			s.accepted(n)
		}
	}
	return n
}

// expressSession returns the session that takes express sends for a handle, if
// there is one, and how many its depth has room for.
func (e *Endpoint) expressSession(to av.Addr) (s *session, room int) {
	s = e.sessionNamed(to)
	if s == nil || s.express == nil || !s.stranger && s.peer.sessions[0] != s {
		return nil, 0
	}
	if room = e.txRoom(s.peer); room <= 0 || s.sends.Len() == 0 && !s.express.LeaseFresh(e.callTime()) {
		return nil, 0
	}
	return s, room
}

func (s *session) postExpressSends(ops []Op) (n int) {
	header := &s.e.header
	for n < len(ops) {
		op := &ops[n]
		alike := s.alike(ops[n:])
		if alike == 0 {
			break
		}
		header.Flags, header.Len, header.Tag, header.Data = wireFlags(op.Flags), uint64(len(op.Buf)), op.Tag, op.Data
		for alike += n; n < alike; {
			run, pos := s.express.Append(header, alike-n)
			if run.N == 0 {
				return n
			}
			for i := 0; i < run.N; {
				sends := s.sends.PushSome(run.N - i)
				for k := range sends {
					x, op := &sends[k], &ops[n]
					x.pos, x.id, x.tag, x.handle, x.flags, x.size = pos, op.ID, op.Tag, op.Peer, op.Flags, uint16(run.Size)
					if op.Context != nil {
						x.context = op.Context
					}
					copy(run.At(i), op.Buf)
					i, n, pos = i+1, n+1, pos+uint64(run.Stride)
				}
			}
		}
	}
	return n
}

// alike counts the first operations that are express sends to s with the same
// header, up to a number that will still be in the cache when they are copied.
func (s *session) alike(ops []Op) (n int) {
	first := &ops[0]
	for ; n < min(len(ops), 64); n++ {
		op := &ops[n]
		if op.Kind != OpSend || op.Peer != s.handle || op.Counter != nil ||
			len(op.Buf) != len(first.Buf) || len(op.Buf) > channel.MaxExpress {
			break
		}
		if op.plain() && wireFlags(first.Flags) == 0 {
			continue
		}
		if _, err := s.e.check(op); err != nil || len(op.Bufs) > 0 || op.Flags&DeliveryComplete != 0 ||
			wireFlags(op.Flags^first.Flags) != 0 || op.Tag != first.Tag || op.Data != first.Data {
			break
		}
	}
	return n
}

// injectExpress is the same for Inject, whose bytes must not escape.
func (e *Endpoint) injectExpress(to av.Addr, b []byte) bool {
	s, _ := e.expressSession(to)
	if s == nil || len(b) > channel.MaxExpress || e.leaving {
		return false
	}
	e.header.Flags, e.header.Len = 0, uint64(len(b))
	run, pos := s.express.Append(&e.header, 1)
	if run.N == 0 {
		return false
	}
	copy(run.At(0), b)
	x := s.sends.Push()
	x.pos, x.handle, x.flags, x.size = pos, to, Silent, uint16(len(b))
	s.accepted(1)
	return true
}

// accepted accounts for the n express sends last pushed.
func (s *session) accepted(n int) {
	e := s.e
	if n == 0 {
		return
	}
	if s.sends.Len() == n {
		s.slot, e.expressing = len(e.expressing), append(e.expressing, s)
	}
	s.peer.pending += n
	e.tx.running += n
	e.dirty = true
}

// ExpressDone implements channel.Handler.
func (s *session) ExpressDone(pos uint64, err error, started bool) {
	if s.sends.Len() == 0 {
		return
	}
	if err != nil && !started {
		err = fmt.Errorf("%w; %w", err, ErrNotSent)
	}
	for s.sends.Len() > 0 {
		sends, n := s.sends.Front(), 0
		for n < len(sends) && sends[n].pos <= pos {
			n++
		}
		s.completeExpress(sends[:n], err)
		if s.sends.PopFront(n); n < len(sends) {
			return
		}
	}
	e := s.e
	last := len(e.expressing) - 1
	moved := e.expressing[last]
	moved.slot, e.expressing[s.slot] = s.slot, moved
	e.expressing[last], e.expressing = nil, e.expressing[:last]
}

// completeExpress completes those sends that Cancel has not.
func (s *session) completeExpress(sends []expressSend, err error) {
	d, ended, loud := &s.e.tx, 0, 0
	hasEntry := func(x *expressSend) bool { return !x.canceled && (err != nil || x.flags&Silent == 0) }
	for i := range sends {
		if !sends[i].canceled {
			ended++
		}
		if hasEntry(&sends[i]) {
			loud++
		}
	}
	d.running -= ended
	s.peer.pending -= ended
	d.entries += uint64(loud)
	var entries []cq.Entry
	for i := 0; loud > 0; i++ {
		x := &sends[i]
		if !hasEntry(x) {
			continue
		}
		if len(entries) == 0 {
			entries = d.batch.AddSome(&d.tally, loud)
		}
		entry := &entries[0]
		entry.ID, entry.Peer, entry.Flags, entry.Len, entry.Tag = x.id, x.handle, Send|x.flags&Tagged, int(x.size), x.tag
		if x.context != nil || err != nil {
			entry.Context, entry.Err = x.context, err
		}
		entries, loud = entries[1:], loud-1
	}
}

// cancelExpress ends the express sends that have an ID, and counts them.
func (e *Endpoint) cancelExpress(id uint64) (n int) {
	for _, s := range e.expressing {
		for i := range s.sends.Len() {
			if x := s.sends.At(i); x.id == id && !x.canceled {
				s.completeExpress([]expressSend{*x}, ErrCanceled)
				x.canceled = true
				n++
			}
		}
	}
	return n
}

func wireFlags(f Flags) (w wire.Flags) {
	if f&Tagged != 0 {
		w |= wire.Tagged
	}
	if f&HasData != 0 {
		w |= wire.HasData
	}
	return w
}
