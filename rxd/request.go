package rxd

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

type requestState uint8

const (
	idle      requestState = iota // free, or completed and still held by a channel
	deferred                      // waiting for its trigger
	submitted                     // to session
	posted                        // a receive that can match
	matched                       // a receive that only waits for bytes
)

// A request is an accepted operation. The fields that a receive uses come first
// and together, since one among many is found out of the cache.
type request struct {
	inQueue node[request]
	seq     uint64 // among receives
	ignore  uint64
	used    int           // bytes of a MultiRecv buffer
	parts   list[message] // matched, and still arriving

	kind    Kind
	state   requestState
	scalar  bool
	flags   Flags
	id      uint64
	handle  av.Addr
	context any
	counter *cq.Counter
	waiter  *waiter // set by Do, which takes the entry
	peer    *peer   // nil on a receive from any
	slot    int     // in requestPool.all

	channel.Op // a receive uses only Dst and Tag

	bound   *session // the one session that a stranger's handle names
	session *session
	inPeer  node[request]
	trigger *trigger
	copied  []byte   // what Src was copied to
	words   [24]byte // a scalar's operand, value to compare and result
}

// A requestPool holds every request ever made, which is at most as many as
// were pending at once. Cancel and Close search it, so that the hot path need
// keep no index.
type requestPool struct {
	all  []*request
	ids  []uint64 // of all, to be searched without touching them
	free []*request
}

func (p *requestPool) get(id uint64) *request {
	if n := len(p.free) - 1; n >= 0 {
		r := p.free[n]
		p.free, p.ids[r.slot], r.id = p.free[:n], id, id
		return r
	}
	r := &request{id: id, slot: len(p.all)}
	r.Owner, r.inQueue.owner, r.inPeer.owner = r, r, r
	p.all, p.ids = append(p.all, r), append(p.ids, id)
	return r
}

// recycle takes back a request that has completed and that no channel has.
func (e *Endpoint) recycle(r *request) {
	if r.Dst.Reset(); r.kind != OpRecv {
		r.Src.Reset()
		e.bytes.Put(r.copied)
		r.copied = nil
	}
	e.requests.free = append(e.requests.free, r)
}

// A direction accounts for the operations that complete to one queue.
type direction struct {
	batch   *progress.Batch[cq.Entry]
	tally   progress.Tally
	entries uint64 // made so far
	running int    // sends: those with a session; receives: those that count against the depth
}

func (d *direction) unread() int { return int(d.entries - d.tally.Read()) }

func (e *Endpoint) initQueues() {
	c := &e.cfg
	if c.TxCQ == nil && c.RxCQ == nil {
		c.TxCQ = cq.New(0)
		c.RxCQ = c.TxCQ
	}
	batch := func(q **cq.Queue) *progress.Batch[cq.Entry] {
		if *q == nil {
			*q = cq.New(0)
		}
		return &progress.Batch[cq.Entry]{Queue: (*progress.Queue[cq.Entry])(*q)}
	}
	e.tx.batch = batch(&c.TxCQ)
	if e.rx.batch = e.tx.batch; c.RxCQ != c.TxCQ {
		e.rx.batch = batch(&c.RxCQ)
	}
	madeRoom := func() {
		if e.awaited.Load() > 0 {
			e.poke()
		}
	}
	e.tx.tally.OnRead, e.rx.tally.OnRead, e.remote.tally.OnRead = madeRoom, madeRoom, e.poke
}

// publish lets the application see what has completed.
func (e *Endpoint) publish() {
	e.holdRegion(nil)
	e.tx.batch.Publish()
	e.rx.batch.Publish()
	if e.awaited.Load() > 0 {
		e.changes.Add(1)
		e.changed.Broadcast()
	}
}

// remoteEntries holds the budget of the entries that peers caused, until they are read.
type remoteEntries struct {
	tally   progress.Tally
	settled uint64
	unread  container.Ring[remoteEntry]
}

type remoteEntry struct {
	session *session
	charge  uint32
}

// remoteEntry returns an entry that keeps t's charge until it is read.
func (e *Endpoint) remoteEntry(s *session, t channel.Ticket) *cq.Entry {
	s.tickets++
	*e.remote.unread.Push() = remoteEntry{s, t.Charge}
	t.Charge = 0
	s.settle(t, wire.OK)
	return e.rx.batch.Add(&e.remote.tally)
}

func (q *remoteEntries) settle() {
	for ; q.settled < q.tally.Read(); q.settled++ {
		r := q.unread.At(0)
		r.session.settle(channel.Ticket{Charge: r.charge}, wire.OK)
		q.unread.Pop()
	}
}

// entry returns where r's last entry goes, or nil if it has none. The caller
// fills in the rest and calls completed.
func (e *Endpoint) entry(r *request, d *direction, err error) (entry *cq.Entry) {
	switch {
	case r.waiter != nil:
		entry = &r.waiter.entry
	case err == nil && r.flags&Silent != 0:
		return nil
	default:
		d.entries++
		entry = d.batch.Add(&d.tally)
	}
	entry.ID, entry.Peer = r.id, r.handle
	if r.context != nil {
		entry.Context = r.context
	}
	if err != nil {
		entry.Err = err
	}
	return entry
}

// completed is the one place where an operation ends.
func (e *Endpoint) completed(r *request, err error) {
	r.state = idle
	if r.counter != nil {
		count(r.counter, err)
		r.counter = nil
	}
	if r.peer != nil {
		r.peer.release()
		r.peer, r.bound = nil, nil
	}
	if r.context != nil {
		r.context = nil
	}
	if w := r.waiter; w != nil {
		r.waiter = nil
		w.finish()
	}
}

func count(c *cq.Counter, err error) {
	if err != nil {
		(*progress.Counter)(c).Fail(err)
	} else {
		c.Add(1)
	}
}

var entryFlags = [...]Flags{
	OpSend: Send, OpRecv: Recv, OpWrite: Write, OpRead: Read,
	OpAtomic: Atomic | Write, OpFetch: Atomic | Read, OpCompare: Atomic | Read,
}

// completeSend completes anything but a receive.
func (e *Endpoint) completeSend(r *request, err error) {
	if err != nil && !r.Started {
		err = fmt.Errorf("%w; %w", err, ErrNotSent)
	}
	if r.state == submitted {
		e.tx.running--
	}
	if r.waiter == nil {
		r.peer.pending--
	}
	if entry := e.entry(r, &e.tx, err); entry != nil {
		entry.Flags, entry.Len, entry.Tag = entryFlags[r.kind]|r.flags&Tagged, int(r.Len), r.Tag
		switch {
		case err != nil || r.kind < OpRead:
		case r.scalar:
			entry.Data = binary.LittleEndian.Uint64(r.words[16:])
		default:
			entry.Buf = r.Dst.One
		}
	}
	e.completed(r, err)
}

// OpDone implements channel.Handler.
func (s *session) OpDone(op *channel.Op, err error) {
	e, r := s.e, op.Owner.(*request)
	if r.session = nil; r == e.canceling {
		return
	}
	if r.state == submitted {
		if err != nil && errors.Is(err, channel.ErrSuperseded) {
			s.orphans = append(s.orphans, r)
			return
		}
		e.completeSend(r, err)
	}
	e.recycle(r)
}

// cancel ends a pending request with err, and frees its buffers.
func (e *Endpoint) cancel(r *request, err error) {
	if t := r.trigger; t != nil {
		t.counter.Unset(&t.Trigger)
		r.trigger = nil
	}
	switch s := r.session; {
	case r.kind == OpRecv:
		e.cancelRecv(r, err)
	case s == nil:
		e.completeSend(r, err)
		e.recycle(r)
	default:
		e.canceling, e.dirty = r, true
		s.conn.Cancel(&r.Op)
		e.canceling = nil
		if e.completeSend(r, err); r.session == nil {
			e.recycle(r)
		}
	}
}
