package rxd

import (
	"slices"
	"sync"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// remoteMemory is an endpoint's way into the regions that it serves.
type remoteMemory struct {
	regions  *sync.Map // see group
	last     *Region   // the latest found, which saves a search
	locked   *Region
	refused  uint64 // operations
	accesses container.Pool[access]
}

func (m *remoteMemory) findRegion(key uint64) *Region {
	if r := m.last; r == nil || r.key != key || r.closed.Load() {
		found, _ := m.regions.Load(key)
		m.last, _ = found.(*Region)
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
		switch {
		case r == nil || !r.owner.admits(s):
			a.status = wire.BadKey
		case rights&^r.access != 0:
			a.status = wire.BadRights
		case w.Offset > r.size || w.Len > r.size-w.Offset:
			a.status = wire.BadRange
		}
		if a.status != wire.OK {
			return nil, a.end(false)
		}
		a.spans = append(a.spans, span{r, w.Offset, w.Len})
	}
	return a, wire.OK
}

// end counts the access, if it was done or refused, frees it, and returns its outcome.
func (a *access) end(whole bool) wire.Status {
	e, status := a.session.e, a.status
	for i, s := range a.spans {
		c := s.region.count.Load()
		if whole && status == wire.OK && c != nil && c.access&a.rights != 0 &&
			!slices.ContainsFunc(a.spans[:i], func(earlier span) bool { return earlier.region == s.region }) {
			c.counter.Add(1)
		}
	}
	if status != wire.OK {
		e.memory.refused++
	}
	clear(a.spans)
	a.session, a.spans = nil, a.spans[:0]
	e.memory.accesses.Put(a)
	return status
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

// Write implements channel.Handler.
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
	switch s := a.session; {
	case a.rights == RemoteRead: // It has no ticket.
	case whole && a.status == wire.OK && a.hasData:
		entry := s.e.completions.addRemote(s, a.ticket, wire.OK)
		s.checkHandle()
		s.describeInbound(entry, &envelope{size: a.size, data: a.data, flags: Remote | Write | HasData})
	default:
		s.settle(a.ticket, a.status)
	}
	return a.end(whole)
}

// Read implements channel.Handler.
func (s *session) Read(op *wire.Op) (channel.Source, wire.Status) {
	a, status := s.newAccess(op, RemoteRead)
	if status != wire.OK {
		return nil, status
	}
	return a, wire.OK
}

// Atomic implements channel.Handler.
func (s *session) Atomic(op *wire.Op, operands, result []byte) wire.Status {
	t, fn := Datatype(op.Datatype+1), AtomicOp(op.AtomicOp+1)
	if !t.supports(fn) || !fn.fits(op.Kind) || uint64(len(operands)) != fn.operandLen(op.Len) {
		s.e.memory.refused++
		return wire.Unsupported
	}
	rights := RemoteRead | RemoteWrite
	if op.Kind == wire.Atomic {
		rights, result = RemoteWrite, nil
	} else if fn == AtomicRead {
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
	for mem := range a.spanMemory {
		if !t.aligned(mem) {
			a.status = wire.Misaligned
		}
	}
	for mem := range a.spanMemory {
		t.apply(fn, mem, operands, compares, result)
		skip := func(b []byte) []byte { return b[min(len(b), len(mem)):] }
		operands, compares, result = skip(operands), skip(compares), skip(result)
	}
	return a.end(true)
}

// spanMemory yields each span's memory, under its region's lock, until the access has failed.
func (a *access) spanMemory(yield func([]byte) bool) {
	for _, s := range a.spans {
		a.session.e.memory.lockRegion(s.region)
		if s.region.closed.Load() {
			a.status = wire.BadKey
		}
		if a.status != wire.OK || !yield(s.region.mem[s.offset:][:s.n]) {
			return
		}
	}
}
