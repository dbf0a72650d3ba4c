// Package mux carries many streams in one session. A stream is a run of bytes in
// each direction, with its own offsets and window. It is a connection of package
// stream, or a call of package rpc.
//
// The package has no sockets, no timers and no goroutines, and every call runs
// under the endpoint's lock. The layer above uses a [Stream], and no method of
// that blocks or calls back: [Engine.Notify] later tells the stream's owner of
// what has changed. The session below uses a [Set] to fill its packets, and
// reports what became of each. docs/protocol.md has the rules.
package mux

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// MaxStreams is how many streams a peer may have open in one session.
	MaxStreams = 128 << 10
	// MaxWindow is the most that a window grows to.
	MaxWindow = 32 << 20
	// windowBudget bounds the growth of all windows of an endpoint.
	windowBudget = 512 << 20
)

// Rules are what the two ends of a service agree on without saying so.
type Rules struct {
	// OpenerWindow is how many bytes the side that opens a stream takes at first,
	// and AcceptorWindow how many the other side does.
	OpenerWindow, AcceptorWindow uint64
	// AwaitsEnds says that an owner which closes a stream waits until that is done.
	AwaitsEnds bool
	// NotifiesLate leaves it to the end of the poll to tell owners of what has arrived. That is
	// the time to wake a goroutine, since the rest of the poll may have more for it.
	NotifiesLate bool
}

// An Owner is the layer's side of a stream.
type Owner interface {
	// Changed says that the stream has more to read or more room to write, that
	// the peer has closed it, that it has failed, or that it is done. After a
	// call in which Done reports true, the stream is another's.
	Changed()
}

// An Acceptor is the layer's side of a session.
type Acceptor interface {
	// Accept takes a stream that the peer has opened, and returns its owner. It
	// may return nil if it has closed the stream.
	Accept(*Stream) Owner
}

// A Watcher is an Acceptor that is told when its session ends, before the streams' owners are.
type Watcher interface{ Ended(error) }

// A Budget is the memory by which windows have grown. Engines may share one.
type Budget struct{ used atomic.Int64 }

func (b *Budget) take(n uint64) bool {
	if b.used.Add(int64(n)) > windowBudget {
		b.used.Add(-int64(n))
		return false
	}
	return true
}

// An Engine holds what the sets under one lock have in common.
type Engine struct {
	Rules  Rules
	Budget *Budget
	// ReaderWait is the time for which streams have waited for their peers' programs to read. Only it uses Now.
	ReaderWait clock.Stopwatch
	Now        func() clock.Instant

	changed container.List[Stream]
	blocks  container.Bytes
	streams container.Pool[Stream]
	notes   container.Pool[Sent]
}

// Notify tells the owners of the streams that have changed.
func (e *Engine) Notify() {
	for s := e.changed.First(); s != nil; s = e.changed.First() {
		e.changed.Remove(&s.inChanged)
		done := s.done
		if s.Owner != nil {
			s.Owner.Changed()
		}
		if done {
			s.recycle()
		}
	}
}

// A Set is the streams of one session.
type Set struct {
	Acceptor Acceptor
	// Progress grows whenever the peer acks something new.
	Progress uint64
	// The session sets these: when the packet that Receive takes reached this host, or zero if
	// it cannot say; and what Unseen returned at a peer that is ending the session.
	Arrived    clock.Instant
	PeerUnseen uint64

	engine   *Engine
	activate func() // tells the session that the set has something to send
	err      error  // why the session ended

	all   container.List[Stream]
	count atomic.Int32
	owing int // streams with something that the peer has yet to ack
	byID  container.Map[wire.StreamID, *Stream]

	opened uint64                     // how many of our streams have an id
	seen   container.Coverage[uint64] // the numbers of the peer's streams
	theirs int                        // how many of those are live

	schedule schedule
}

// Init prepares a set, which must not be copied afterwards.
func (m *Set) Init(e *Engine, activate func(), a Acceptor) {
	*m = Set{engine: e, activate: activate, Acceptor: a, PeerUnseen: math.MaxUint64}
}

// Open returns a new stream. The peer hears of it with its first bytes, or its
// first window. The session must not have ended.
func (m *Set) Open(owner Owner) *Stream {
	s := m.newStream(m.engine.Rules.OpenerWindow, m.engine.Rules.AcceptorWindow)
	s.Owner = owner
	return s
}

func (m *Set) newStream(ourWindow, theirWindow uint64) *Stream {
	s := m.engine.streams.Get()
	s.set = m
	s.in.window = ourWindow
	s.in.limit = ourWindow
	s.in.end = unknownEnd
	s.out.limit = theirWindow
	m.all.Add(&s.inSet, s)
	m.count.Add(1)
	return s
}

// name gives a stream its id.
func (m *Set) name(s *Stream, id wire.StreamID) {
	s.id = id
	s.named = true
	m.byID.Set(id, s)
}

// Len returns the number of streams that are not done. It needs no lock, and m may be nil.
func (m *Set) Len() int {
	if m == nil {
		return 0
	}
	return int(m.count.Load())
}

// All yields the streams that are not done, oldest first. The loop must not close any.
func (m *Set) All(yield func(*Stream) bool) { m.all.All(yield) }

// BusyStreams returns how many streams have something that the peer has yet to ack. m may be nil.
func (m *Set) BusyStreams() int {
	if m == nil {
		return 0
	}
	return m.owing
}

// HasStarted reports whether there is a stream that the peer may know of. m may be nil.
func (m *Set) HasStarted() bool { return m != nil && m.byID.Len() > 0 }

// AwaitsAck reports whether a stream has sent something that the peer has yet to ack.
func (m *Set) AwaitsAck() bool {
	if m.owing == 0 {
		return false
	}
	for s := range m.all.All {
		if s.status.unacked || !s.out.dropped && s.out.AwaitsAck() {
			return true
		}
	}
	return false
}

// Err returns why the session ended, or nil.
func (m *Set) Err() error { return m.err }

// Unseen returns the number from which on we have acted on none of the peer's streams. Of
// those that are done, the peer has had our answer or has not wanted it.
func (m *Set) Unseen() (number uint64) {
	for s := range m.all.All {
		if s.isTheirs() && s.closure.code < wire.CloseRetired {
			number = max(number, s.id.Number()+1)
		}
	}
	return number
}

// Fail ends the streams, because the session has ended. What has arrived can still be read.
func (m *Set) Fail(err error) {
	if m.err != nil {
		return
	}
	m.err = err
	for _, s := range slices.Collect(m.All) {
		s.dropOutput()
		s.status = statusState{}
		s.Notify()
		s.update()
	}
	if w, ok := m.Acceptor.(Watcher); ok {
		w.Ended(err)
	}
}

// Trim frees what only streams in use need. m may be nil.
func (m *Set) Trim() {
	if m == nil {
		return
	}
	for s := range m.all.All {
		s.in.pages.Trim()
		s.out.pieces.Trim()
	}
}
