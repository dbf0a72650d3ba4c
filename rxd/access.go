package rxd

import (
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/atomics"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// remoteMemory is an endpoint's way into the regions that it serves.
type remoteMemory struct {
	regions  *regionTable
	last     *Region // the latest found, which saves taking the table's lock
	locked   *Region
	refused  uint64 // operations
	accesses container.Pool[access]
}

func (m *remoteMemory) findRegion(key uint64) *Region {
	if r := m.last; r == nil || r.key != key || r.closed.Load() {
		m.last = m.regions.find(key)
	}
	return m.last
}

// lockRegion locks r in place of the region locked so far; nil locks none. The
// lock is kept to the end of a burst, since taking it for each packet would
// cost a twentieth of the bandwidth.
func (m *remoteMemory) lockRegion(r *Region) {
	if m.locked == r {
		return
	}
	if m.locked != nil {
		m.locked.mu.Unlock()
	}
	m.locked = r
	if r != nil {
		r.mu.Lock()
	}
}

// An access is a peer's write, read or atomic, once its spans have been checked.
// It is the channel.Sink of a write, and the channel.Source of a read.
type access struct {
	session *session
	spans   []span
	rights  Access
	status  wire.Status

	// A write with data makes an entry.
	ticket  channel.Ticket
	hasData bool
	data    uint64
	size    uint64
}

type span struct {
	region    *Region
	offset, n uint64
}

// newAccess checks every span, so that a refused operation changes no byte.
func (s *session) newAccess(op *wire.Op, rights Access) (*access, wire.Status) {
	a := s.e.memory.accesses.Get()
	*a = access{session: s, spans: a.spans, rights: rights, size: op.Len}
	for _, w := range op.Spans {
		r := s.e.memory.findRegion(w.Key)
		status := wire.OK
		switch {
		case r == nil || !r.owner.admits(s):
			status = wire.BadKey
		case rights&^r.access != 0:
			status = wire.BadRights
		case w.Offset > r.size || w.Len > r.size-w.Offset:
			status = wire.BadRange
		}
		if status != wire.OK {
			a.status = status
			a.end(false)
			return nil, status
		}
		a.spans = append(a.spans, span{r, w.Offset, w.Len})
	}
	return a, wire.OK
}

// end counts the access, if it was done or refused, and frees it.
func (a *access) end(done bool) {
	for i, s := range a.spans {
		c := s.region.count.Load()
		if done && c != nil && c.access&a.rights != 0 &&
			!slices.ContainsFunc(a.spans[:i], func(earlier span) bool { return earlier.region == s.region }) {
			c.counter.Add(1)
		}
	}
	e := a.session.e
	if a.status != wire.OK {
		e.memory.refused++
	}
	clear(a.spans)
	a.session, a.spans = nil, a.spans[:0]
	e.memory.accesses.Put(a)
}

// transfer copies b to or from its place in the spans.
func (a *access) transfer(b []byte, offset uint64) wire.Status {
	for _, s := range a.spans {
		if len(b) == 0 || a.status != wire.OK {
			break
		}
		if offset >= s.n {
			offset -= s.n
			continue
		}
		r := s.region
		a.session.e.memory.lockRegion(r)
		switch {
		case r.closed.Load():
			a.status = wire.BadKey
		case a.rights == RemoteWrite:
			b = b[copy(r.mem[s.offset+offset:s.offset+s.n], b):]
		default:
			b = b[copy(b, r.mem[s.offset+offset:s.offset+s.n]):]
		}
		offset = 0
	}
	return a.status
}

// Write implements channel.MemoryHandler.
func (s *session) Write(op *wire.Op, t channel.Ticket) (channel.Sink, wire.Status) {
	s.refs++
	a, status := s.newAccess(op, RemoteWrite)
	if status != wire.OK {
		s.settle(t, status)
		return nil, status
	}
	a.ticket, a.hasData, a.data = t, op.Flags&wire.HasData != 0, op.Data
	return a, wire.OK
}

func (a *access) Put(b []byte, offset uint64) { a.transfer(b, offset) }

func (a *access) Get(b []byte, offset uint64) wire.Status { return a.transfer(b, offset) }

func (a *access) Finish(whole bool) wire.Status {
	s, status := a.session, a.status
	done := whole && status == wire.OK
	switch {
	case a.rights == RemoteRead: // It has no ticket.
	case done && a.hasData:
		entry := s.e.completions.addRemote(s, a.ticket, wire.OK)
		s.checkHandle()
		s.describeInbound(entry, &envelope{size: a.size, data: a.data, flags: Remote | Write | HasData})
	default:
		s.settle(a.ticket, status)
	}
	a.end(done)
	return status
}

// Read implements channel.MemoryHandler.
func (s *session) Read(op *wire.Op) (channel.Source, wire.Status) {
	a, status := s.newAccess(op, RemoteRead)
	if status != wire.OK {
		return nil, status
	}
	return a, wire.OK
}

// Atomic implements channel.MemoryHandler.
func (s *session) Atomic(op *wire.Op, operands, result []byte) wire.Status {
	t, fn := atomics.Type(op.Datatype), atomics.Op(op.AtomicOp)
	if !t.Supports(fn) || !fn.Fits(op.Kind) || uint64(len(operands)) != fn.OperandLen(op.Len) {
		s.e.memory.refused++
		return wire.Unsupported
	}
	rights := RemoteRead | RemoteWrite
	if op.Kind == wire.Atomic {
		rights, result = RemoteWrite, nil
	} else if fn == atomics.Read {
		rights = RemoteRead
	}
	a, status := s.newAccess(op, rights)
	if status != wire.OK {
		return status
	}
	var compares []byte
	if op.Kind == wire.Compare {
		operands, compares = operands[:op.Len], operands[op.Len:]
	}
	status = a.eachSpan(func(mem []byte) bool { return t.Aligned(mem) })
	if status == wire.OK {
		status = a.eachSpan(func(mem []byte) bool {
			atomics.Apply(t, fn, mem, operands, compares, result)
			skip := func(b []byte) []byte { return b[min(len(b), len(mem)):] }
			operands, compares, result = skip(operands), skip(compares), skip(result)
			return true
		})
	}
	a.status = status
	a.end(status == wire.OK)
	return status
}

// eachSpan calls f on each span's memory, under its region's lock, for as long
// as f finds it aligned.
func (a *access) eachSpan(f func(mem []byte) (aligned bool)) wire.Status {
	for _, s := range a.spans {
		a.session.e.memory.lockRegion(s.region)
		if s.region.closed.Load() {
			return wire.BadKey
		}
		if !f(s.region.mem[s.offset:][:s.n]) {
			return wire.Misaligned
		}
	}
	return wire.OK
}
