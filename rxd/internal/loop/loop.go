// Package loop is the session that an endpoint has with itself. It copies from
// one buffer to the other, and touches no link.
package loop

import (
	"maps"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A Loop has a session for each of the endpoint's own addresses that is in use.
type Loop struct {
	cfg   channel.Config
	local channel.Address
	found []channel.Address // see Adopt
	conns []*conn

	packet []byte // in which the streams' frames pass
	frames wire.Frames
}

// New returns a loop for the endpoint that is bound to local.
func New(cfg channel.Config, local channel.Address) *Loop { return &Loop{cfg: cfg, local: local} }

// Reaches reports whether an address is known to be the endpoint's own.
func (l *Loop) Reaches(to channel.Address) bool {
	onLoopback := l.local.Addr().IsUnspecified() && to.Addr().IsLoopback() && to.Port() == l.local.Port() && to.Context == l.local.Context
	return to == l.local || onLoopback || slices.Contains(l.found, to)
}

// Adopt takes an address at which the wire has met its own opening. That holds until a session with it is aborted.
func (l *Loop) Adopt(own channel.Address) {
	if !l.Reaches(own) {
		l.found = append(l.found, own)
	}
}

// Dial returns a session that is open. There is no peer to announce, so the
// handler gets no Opened.
func (l *Loop) Dial(to channel.Address, h channel.Handler) channel.Conn {
	c := &conn{loop: l, addr: to, handler: h, waiting: make(map[uint64]*message)}
	l.conns = append(l.conns, c)
	return c
}

// Run carries out what it can, and reports whether there was anything.
func (l *Loop) Run() (busy bool) {
	for _, c := range l.conns {
		busy = c.run() || busy
		for ; c.hasFrames(); busy = true {
			c.passFrames()
		}
	}
	return busy
}

// HasWork reports whether Run would do anything.
func (l *Loop) HasWork() bool {
	return slices.ContainsFunc(l.conns, func(c *conn) bool { return c.pending() || c.hasFrames() })
}

// Close ends every session.
func (l *Loop) Close(err error) {
	conns := l.conns
	l.conns = nil
	for _, c := range conns {
		c.close(err)
	}
}

type conn struct {
	loop    *Loop
	handler channel.Handler
	addr    channel.Address
	streams *mux.Set // nil unless the endpoint has a Service
	queue   channel.List
	lastID  uint64
	charged int                 // bytes of the tickets that are not yet settled
	waiting map[uint64]*message // for their receive
	ready   []uint64            // of those, the ones with a step to take
}

type message struct {
	op      *channel.Op
	sink    channel.Sink // if announced
	wanted  uint64       // bytes that RequestBody has asked for
	settled bool
	status  wire.Status
}

// Submit implements channel.Conn.
func (c *conn) Submit(op *channel.Op) { c.queue.Push(op) }

// Watch implements channel.Conn.
func (c *conn) Watch(bool) {}

// Abort implements channel.Conn.
func (c *conn) Abort(_ clock.Instant, err error) {
	c.loop.conns = slices.DeleteFunc(c.loop.conns, func(other *conn) bool { return other == c })
	c.loop.found = slices.DeleteFunc(c.loop.found, func(own channel.Address) bool { return own == c.addr })
	c.close(err)
}

// Stats implements channel.Conn.
func (c *conn) Stats() channel.PeerStats { return channel.PeerStats{Unexpected: c.charged} }

// Cancel implements channel.Conn.
func (c *conn) Cancel(op *channel.Op) {
	if op.Started {
		c.end(op.Pos, channel.ErrCanceled)
		return
	}
	if op.IsFence() {
		c.queue.FailOrdered(op, c.handler)
	}
	c.queue.Remove(op)
	c.handler.OpDone(op, channel.ErrCanceled)
}

func (c *conn) end(id uint64, err error) {
	m := c.waiting[id]
	delete(c.waiting, id)
	if m.sink != nil && !m.settled {
		m.sink.Finish(false)
	}
	c.handler.OpDone(m.op, err)
}

// RequestBody implements channel.Conn.
func (c *conn) RequestBody(id, n uint64) bool {
	m := c.waiting[id]
	if m != nil {
		m.wanted, c.ready = n, append(c.ready, id)
	}
	return m != nil
}

// Settle implements channel.Conn.
func (c *conn) Settle(t channel.Ticket, s wire.Status) {
	c.charge(-int(t.Charge))
	if m := c.waiting[t.ID]; t.Reply && m != nil {
		m.settled, m.status, c.ready = true, s, append(c.ready, t.ID)
	}
}

func (c *conn) charge(n int) {
	c.charged += n
	c.loop.cfg.Stats.Unexpected += n
}

func (c *conn) hasRoom(n uint64) bool {
	return uint64(c.charged)+n+channel.Overhead <= uint64(channel.Share+c.loop.cfg.MaxUnexpected)
}

func (c *conn) pending() bool {
	op := c.queue.Front()
	return len(c.ready) > 0 || op != nil && (op.Kind != wire.Write || op.Flags&wire.HasData == 0 || c.hasRoom(0))
}

func (c *conn) run() (busy bool) {
	for ; c.pending(); busy = true {
		if len(c.ready) > 0 {
			for i := 0; i < len(c.ready); i++ {
				c.step(c.ready[i])
			}
			c.ready = c.ready[:0]
			continue
		}
		op := c.queue.Front()
		c.queue.Remove(op)
		c.lastID++
		op.Started, op.Pos = true, c.lastID
		if op.Kind == wire.Message {
			c.send(op)
			continue
		}
		status := c.access(op)
		failedFence := status != wire.OK && op.IsFence()
		c.handler.OpDone(op, channel.StatusError(status))
		if failedFence {
			c.queue.FailOrdered(nil, c.handler)
		}
	}
	return busy
}

func (c *conn) step(id uint64) {
	switch m := c.waiting[id]; {
	case m == nil:
	case m.settled && m.status == wire.Aborted:
		c.end(id, channel.ErrClosed) // The endpoint is shutting down, and has no receive for it.
	case m.settled:
		c.end(id, channel.StatusError(m.status))
	case m.wanted > 0 && m.sink != nil:
		sink := m.sink
		m.sink = nil
		pour(sink, &m.op.Src, m.wanted)
	}
}

func pour(sink channel.Sink, src *channel.Buffers, n uint64) wire.Status {
	for at := uint64(0); at < n; {
		b := src.At(at)
		b = b[:min(uint64(len(b)), n-at)]
		sink.Put(b, at)
		at += uint64(len(b))
	}
	return sink.Finish(true)
}

func (c *conn) send(op *channel.Op) {
	eager := op.Len <= uint64(c.loop.cfg.EagerLimit) && c.hasRoom(op.Len)
	t := channel.Ticket{ID: op.Pos, Charge: channel.Overhead, Reply: !eager || op.Flags&wire.Confirm != 0}
	if eager {
		t.Charge += uint32(op.Len)
	}
	c.charge(int(t.Charge))
	if t.Reply {
		c.waiting[t.ID] = &message{op: op}
	}
	if !eager {
		c.waiting[t.ID].sink = c.handler.Announce(&op.Op, t)
		return
	}
	if len(op.Src.Many) > 0 {
		pour(c.handler.BeginEager(&op.Op, t), &op.Src, op.Len)
	} else {
		c.handler.DeliverWhole(&op.Op, t, op.Src.One)
	}
	if !t.Reply {
		c.handler.OpDone(op, nil)
	}
}

// access carries out a write, read or atomic.
func (c *conn) access(op *channel.Op) wire.Status {
	switch op.Kind {
	case wire.Write:
		t := channel.Ticket{ID: op.Pos}
		if op.Flags&wire.HasData != 0 {
			t.Charge = channel.Overhead
			c.charge(channel.Overhead)
		}
		sink, status := c.handler.Write(&op.Op, t)
		if status != wire.OK {
			return status
		}
		return pour(sink, &op.Src, op.Len)
	case wire.Read:
		src, status := c.handler.Read(&op.Op)
		if status != wire.OK {
			return status
		}
		for at := uint64(0); at < op.Len && status == wire.OK; {
			b := op.Dst.At(at)
			status = src.Get(b, at)
			at += uint64(len(b))
		}
		src.Finish(status == wire.OK)
		return status
	}
	return c.handler.Atomic(&op.Op, op.Src.One, op.Dst.One)
}

func (c *conn) close(err error) {
	for _, id := range slices.Sorted(maps.Keys(c.waiting)) {
		c.end(id, err)
	}
	c.queue.Fail(c.handler, err)
	c.handler.Closed(err)
}

// A stream's id says who opened it, as seen by the sender of the frame. So a set
// that is given its own frames holds both ends of each stream.

// Carry implements channel.StreamCarrier.
func (c *conn) Carry(streams *mux.Set) { c.streams = streams }

func (c *conn) hasFrames() bool { return c.streams.HasFrames() || c.streams.HasHeld() }

// passFrames delivers one packet's worth.
func (c *conn) passFrames() {
	l := c.loop
	if l.packet == nil {
		l.packet = make([]byte, 0, wire.MaxMTU)
	}
	var sent mux.Sent
	c.streams.Admit()
	packet, _, _ := c.streams.Append(l.packet, &sent)
	c.streams.OnAcked(&sent, 0, 1)
	err := l.frames.Parse(packet)
	if err == nil {
		err = c.streams.Receive(&l.frames)
	}
	if err != nil {
		panic("rxd: the endpoint's own streams broke the protocol with " + err.Error())
	}
}
