package rxd

import (
	"cmp"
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

// Every operation ends in this file. A request ends alone, and express
// operations end in batches, but both build their entries from the same parts.

// completions makes an endpoint's entries, and keeps the counts behind its depths.
type completions struct {
	tx, rx    entryStream
	remote    remoteEntries
	submitted int // outbound operations that have gone to a session, which Shutdown waits for
	receives  int // pending receives that count against RxDepth
	ended     tally
}

// An entryStream is the entries of one direction.
type entryStream struct {
	batch *progress.Batch[cq.Entry]
	tally progress.Tally
	made  uint64
}

func (d *entryStream) unread() int { return int(d.made - d.tally.Read()) }

// add returns between one and n zero entries to fill in.
func (d *entryStream) add(n int) []cq.Entry {
	entries := d.batch.AddSome(&d.tally, n)
	d.made += uint64(len(entries))
	return entries
}

func (e *Endpoint) rxRoom() int {
	return e.cfg.RxDepth - e.completions.receives - e.completions.rx.unread()
}

func (e *Endpoint) txRoom(a *address) int {
	return e.cfg.TxDepth - a.pending - e.completions.tx.unread()
}

func (e *Endpoint) initQueues() {
	cfg, c := &e.cfg, &e.completions
	own := cq.New(0)
	cfg.TxCQ, cfg.RxCQ = cmp.Or(cfg.TxCQ, own), cmp.Or(cfg.RxCQ, own)
	c.tx.batch = &progress.Batch[cq.Entry]{Queue: (*progress.Queue[cq.Entry])(cfg.TxCQ), Source: &e.engine}
	c.rx.batch = c.tx.batch
	if cfg.RxCQ != cfg.TxCQ {
		c.rx.batch = &progress.Batch[cq.Entry]{Queue: (*progress.Queue[cq.Entry])(cfg.RxCQ), Source: &e.engine}
	}
	madeRoom := func() {
		if e.awaited.Load() > 0 {
			e.poke()
		}
	}
	c.tx.tally.OnRead, c.rx.tally.OnRead, c.remote.tally.OnRead = madeRoom, madeRoom, e.poke
}

// publish lets the application see what has completed.
func (e *Endpoint) publish() {
	e.memory.lockRegion(nil)
	e.completions.tx.batch.Publish()
	e.completions.rx.batch.Publish()
	if e.set != nil {
		e.attached.streams.Notify()
	}
	if e.awaited.Load() > 0 {
		e.changes.Add(1)
	}
	e.calledAt = 0
}

// makesEntry reports whether a posted operation that ends with err has an entry.
func makesEntry(flags Flags, err error) bool { return err != nil || flags&Silent == 0 }

// identify fills in what every entry has. It skips the pointers that are nil,
// because storing one costs a write barrier during a collection.
func identify(entry *cq.Entry, id uint64, context any, err error) {
	entry.ID = id
	if context != nil {
		entry.Context = context
	}
	if err != nil {
		entry.Err = err
	}
}

var entryFlags = [...]Flags{
	OpSend: Send, OpRecv: Recv, OpWrite: Write, OpRead: Read,
	OpAtomic: Atomic | Write, OpFetch: Atomic | Read, OpCompare: Atomic | Read,
}

func describeOutbound(entry *cq.Entry, kind Kind, flags Flags, to av.Addr, size int, tag uint64) {
	entry.Flags, entry.Peer, entry.Len, entry.Tag = entryFlags[kind]|flags&Tagged, to, size, tag
}

// An envelope is what an entry shows of a message, beside its sender.
type envelope struct {
	size, tag, data uint64
	flags           Flags
}

func envelopeOf(op *wire.Op) envelope {
	v := envelope{size: op.Len, flags: Recv}
	if op.Flags&wire.Tagged != 0 {
		v.flags, v.tag = v.flags|Tagged, op.Tag
	}
	if op.Flags&wire.HasData != 0 {
		v.flags, v.data = v.flags|HasData, op.Data
	}
	return v
}

// describeInbound fills in what came from s, whose handle must be current.
func (s *session) describeInbound(entry *cq.Entry, v *envelope) {
	entry.Flags |= v.flags
	entry.Len, entry.Tag, entry.Data = int(v.size), v.tag, v.data
	entry.Peer, entry.From = s.handle, s.from
	entry.Session = s.id
}

// sendError returns the error of an outbound operation that ended with err.
func sendError(err error, started bool) error {
	if err != nil && !started {
		return fmt.Errorf("%w; %w", err, ErrNotSent)
	}
	return err
}

// lastEntry returns o's last entry for the caller to describe, or nil if it has none.
func (o *operation) lastEntry(d *entryStream, err error) (entry *cq.Entry) {
	switch {
	case o.waiter != nil:
		entry = &o.waiter.entry
	case makesEntry(o.flags, err):
		entry = &d.add(1)[0]
	default:
		return nil
	}
	identify(entry, o.id, o.context, err)
	return entry
}

// depth returns how much of TxDepth or RxDepth o takes, which for Do is nothing.
func (o *operation) depth() int {
	if o.waiter != nil {
		return 0
	}
	return 1
}

// count adds an outcome to the endpoint's totals, and to o's counter if it has one.
func (o *operation) count(kind Kind, err error) {
	o.e.completions.ended.add(kind, 1, err)
	switch {
	case o.counter == nil:
	case err != nil:
		(*progress.Counter)(o.counter).Fail(err)
	default:
		o.counter.Add(1)
	}
}

// finish lets go of all that o refers to, once its last entry is filled in.
func (o *operation) finish() {
	o.pending = false
	if o.inByID.Listed() {
		o.e.operations.byID.Remove(&o.inByID)
	}
	o.e.peers.releaseAddress(o.address)
	w := o.waiter
	o.destination, o.context, o.counter, o.waiter = destination{}, nil, nil, nil
	if w != nil {
		w.Finish()
	}
}

func (o *outbound) complete(err error) {
	c := &o.e.completions
	o.address.pending -= o.depth()
	if o.state != unstarted {
		c.submitted--
	}
	err = sendError(err, o.op.Started)
	if entry := o.lastEntry(&c.tx, err); entry != nil {
		describeOutbound(entry, o.kind, o.flags, o.handle, int(o.op.Len), o.op.Tag)
		switch {
		case err != nil || o.kind < OpRead:
		case o.scalar:
			entry.Data = binary.LittleEndian.Uint64(o.words[16:])
		default:
			entry.Buf = o.op.Dst.One
		}
	}
	o.count(o.kind, err)
	// Do and Cancel hand the failure over as they return.
	if err != nil && o.op.IsFence() && o.waiter == nil && !errors.Is(err, ErrCanceled) {
		o.noteFailedFence()
	}
	o.finish()
}

// completeSends is the batch form of outbound.complete.
func (s *session) completeSends(sends []expressSend, err error) {
	c := &s.e.completions
	s.address.pending -= len(sends)
	c.submitted -= len(sends)
	c.ended.add(OpSend, len(sends), err)
	wanted := 0
	for i := range sends {
		if makesEntry(sends[i].flags, err) {
			wanted++
		}
	}
	var entries []cq.Entry
	for i := 0; wanted > 0; i++ {
		x := &sends[i]
		if !makesEntry(x.flags, err) {
			continue
		}
		if len(entries) == 0 {
			entries = c.tx.add(wanted)
		}
		identify(&entries[0], x.id, x.context, err)
		describeOutbound(&entries[0], OpSend, x.flags, x.handle, int(x.size), x.tag)
		entries = entries[1:]
		wanted--
	}
}

// completeMessage makes the entry for the n bytes of m that r has taken, and
// settles m. It ends r too, unless r is a MultiRecv buffer that is still in use.
func (r *receive) completeMessage(m *message, n int, status wire.Status, err error) {
	c, s := &r.e.completions, m.session
	last := r.state == matched && r.parts.Empty()
	var entry *cq.Entry
	if last {
		entry = r.lastEntry(&c.rx, err)
		s.settle(m.ticket, status)
	} else {
		entry = c.addRemote(s, m.ticket, status)
		identify(entry, r.id, r.context, err)
		entry.Flags = More
	}
	if entry != nil {
		r.describeMessage(entry, m)
		entry.Flags |= r.flags & MultiRecv
		if r.buffers.One != nil {
			entry.Buf = r.buffers.One[m.at : m.at+n]
			if r.flags&MultiRecv != 0 {
				entry.Buf = entry.Buf[:n:n] // an append must not reach the next message
			}
		}
	}
	m.recycle()
	r.count(OpRecv, err)
	if last {
		r.finishReceive()
	}
}

// describeMessage fills in m. A peer may have several handles, and a receive that
// names it shows the one that it was given.
func (r *receive) describeMessage(entry *cq.Entry, m *message) {
	m.session.checkHandle()
	m.session.describeInbound(entry, &m.envelope)
	if r.address != nil {
		entry.Peer = r.handle
	}
	m.session.disownEntry(entry)
}

// completePeek ends a Peek or a Discard that found m, and leaves m unsettled.
func (r *receive) completePeek(m *message) {
	if entry := r.lastEntry(&r.e.completions.rx, nil); entry != nil {
		r.describeMessage(entry, m)
	}
	r.count(OpRecv, nil)
	r.finishReceive()
}

// completeEmpty ends a receive that is not posted, without a message.
func (r *receive) completeEmpty(err error) {
	if entry := r.lastEntry(&r.e.completions.rx, err); entry != nil {
		entry.Peer, entry.Flags = r.handle, r.flags&(Tagged|MultiRecv)
		if r.flags&MultiRecv == 0 {
			entry.Flags |= Recv
		}
	}
	if err != nil { // A success is a message.
		r.count(OpRecv, err)
	}
	r.finishReceive()
}

func (r *receive) finishReceive() {
	r.e.completions.receives -= r.depth()
	r.finish()
	r.buffers.Reset()
	r.e.operations.receives.Keep(r)
}

// completeReceives is the batch form of receive.completeMessage. It ends some of
// recvs, at least one, with the messages of run from the given one on, and
// returns how many. Every message fits, and has the envelope v but for its tag.
func (s *session) completeReceives(recvs []expressReceive, v *envelope, run *channel.Run, first int) int {
	c := &s.e.completions
	s.checkHandle()
	entries := c.rx.add(len(recvs))
	for i := range entries {
		entry, x := &entries[i], &recvs[i]
		identify(entry, x.id, x.context, nil)
		s.describeInbound(entry, v)
		entry.Buf, entry.Tag = x.buf[:run.Size], x.tag
		copy(x.buf, run.At(first+i))
		if x.named != nil {
			entry.Peer = x.handle
			s.peer.namedExpress--
			s.peer.unwatchIfUnnamed()
		}
	}
	c.receives -= len(entries)
	c.ended.add(OpRecv, len(entries), nil)
	return len(entries)
}

// remoteEntries are those that take no room from RxDepth: a peer's write with
// data, or a message in a MultiRecv buffer. Each keeps its share of the peer's
// budget until it is read, which bounds them.
type remoteEntries struct {
	tally   progress.Tally
	settled uint64
	unread  container.Ring[remoteEntry]
}

type remoteEntry struct {
	session *session
	charge  uint32
}

// addRemote settles all of t but its charge, and returns an entry to fill in.
func (c *completions) addRemote(s *session, t channel.Ticket, status wire.Status) *cq.Entry {
	s.refs++
	*c.remote.unread.Push() = remoteEntry{s, t.Charge}
	t.Charge = 0
	s.settle(t, status)
	return c.rx.batch.Add(&c.remote.tally)
}

// settleRead gives back the charges of the entries that have been read.
func (q *remoteEntries) settleRead() {
	for ; q.settled < q.tally.Read(); q.settled++ {
		r := q.unread.At(0)
		r.session.settle(channel.Ticket{Charge: r.charge}, wire.OK)
		q.unread.Pop()
	}
}
