package mux

import (
	"io"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/wire"
)

// A Stream is one side of a stream. It lasts until its owner has closed it and
// nothing is left to deliver, and is then done.
type Stream struct {
	Owner     Owner  // It may be nil.
	PeerLabel uint64 // what the peer has given to SetLabel, or zero
	set       *Set

	id       wire.StreamID
	named    bool // it has an id, so the peer may know of it
	admitted bool // the session lets it send
	heard    bool // the peer has sent a frame of it
	owing    bool // it counts in set.owing
	stalled  bool // it counts in Engine.ReaderWait
	watched  bool // the next ack is a change
	done     bool

	in     recvBuffer
	out    sendBuffer
	status statusState

	label       uint64
	closure     closure // ours
	peerClosure closure
	peerHeld    uint64 // how many of our bytes the peer had when it closed

	queue                     *container.List[Stream] // the one that inQueue is in, or nil
	inSet, inQueue, inChanged container.Node[Stream]
}

// A closure says how one side has closed a stream.
type closure struct {
	closed bool
	code   wire.CloseCode
	size   uint64 // that side still delivers its bytes up to here
}

// statusState follows the stream's status frames. Only the latest matters.
type statusState struct {
	due     bool
	unacked bool
	blocked bool   // the next one says so
	pinging bool   // the owner waits for the next one's ack
	serial  uint64 // of the latest to be sent
}

// A Reset is the error for a stream that the peer has closed with another code than CloseClean.
type Reset wire.CloseCode

func (r Reset) Error() string {
	switch wire.CloseCode(r) {
	case wire.CloseRetired:
		return "the peer takes nothing new in this session"
	case wire.CloseDraining:
		return "the peer is shutting down"
	case wire.CloseNoListener:
		return "nothing listens on the peer's endpoint"
	case wire.CloseFull:
		return "the peer has too many connections or calls"
	}
	return "the peer gave up, or closed with bytes unread"
}

func (s *Stream) isTheirs() bool { return s.named && !s.id.OpenedBySender() }

// Read moves readable bytes to p. That makes room in the window.
func (s *Stream) Read(p []byte) int {
	n := s.Peek(p)
	s.Discard(n)
	return n
}

// Discard is Read for n readable bytes that nobody wants.
func (s *Stream) Discard(n int) {
	if n > 0 {
		s.in.consume(n)
		s.slideWindow()
	}
}

// Post has the next bytes read into p, from now until Unpost. Those that arrive in
// order go there straight from their packets.
func (s *Stream) Post(p []byte) {
	n := s.Read(p)
	s.in.room = p[n:]
	s.in.posted = n
}

// Posted returns how many bytes the posted buffer has got.
func (s *Stream) Posted() int { return s.in.posted }

// Unpost takes the posted buffer back, and returns how many bytes it has got.
func (s *Stream) Unpost() int {
	n := s.in.posted
	s.in.room = nil
	s.in.posted = 0
	return n
}

// ReadErr returns what follows the readable bytes: io.EOF, a Reset or the session's
// error. It returns nil while more may come.
func (s *Stream) ReadErr() error {
	switch {
	case s.in.isComplete():
		return io.EOF
	case s.isCut() || s.set.err != nil && s.peerClosure.code != wire.CloseClean:
		return Reset(s.peerClosure.code)
	}
	return s.set.err
}

// isCut reports whether the peer has reset the stream, and all that came before has arrived.
func (s *Stream) isCut() bool {
	return s.peerClosure.code != wire.CloseClean && s.in.got.Base >= s.peerClosure.size
}

// SetWindow lets the peer be n bytes ahead of the reader. The window then grows by
// itself while it holds back a reader that keeps up.
func (s *Stream) SetWindow(n uint64) {
	s.in.window = n
	s.Grant(n)
}

// Grant lets the peer send at least the next n bytes that have not been read.
func (s *Stream) Grant(n uint64) {
	allFits := s.in.end <= s.in.limit
	if limit := s.in.read + n; limit > s.in.limit && !allFits && !s.closure.closed {
		s.in.limit = limit
		s.sendStatus()
	}
}

// slideWindow follows a read.
func (s *Stream) slideWindow() {
	in := &s.in
	if in.peerBlocked && s.Readable() == 0 {
		in.peerBlocked = false
		s.doubleWindow(MaxWindow)
	}
	if in.limit-in.read <= in.window/2 {
		s.Grant(in.window)
	}
}

// Widen doubles a window that is full of unread bytes, up to a size.
func (s *Stream) Widen(most uint64) {
	if s.in.got.Base == s.in.limit && s.in.window < most {
		s.doubleWindow(most)
		s.Grant(s.in.window)
	}
}

func (s *Stream) doubleWindow(most uint64) {
	in := &s.in
	if more := min(in.window, most-min(in.window, most)); s.set.engine.Budget.take(more) {
		in.window += more
		in.grown += more
	}
}

// SetLabel gives the peer a number that is not zero, no later than the next window.
func (s *Stream) SetLabel(label uint64) {
	s.label = label
	s.sendStatus()
}

// Ping sends a status whose ack is wanted at once, and has the owner told of that.
func (s *Stream) Ping() {
	s.WatchAcks()
	s.status.pinging = true
	s.sendStatus()
}

// Room returns how many more bytes the peer's window takes.
func (s *Stream) Room() int { return int(min(s.out.limit-min(s.out.end, s.out.limit), MaxWindow)) }

// CloseWrite ends our bytes. The peer reads to io.EOF.
func (s *Stream) CloseWrite() {
	s.out.fin = true
	s.update()
}

// Unsent returns how many bytes have yet to leave for the first time.
func (s *Stream) Unsent() uint64 {
	if s.out.dropped {
		return 0
	}
	return s.out.end - min(s.out.Next, s.out.end)
}

// WatchAcks has the owner told of the next ack, by when Unsent may have fallen.
func (s *Stream) WatchAcks() { s.watched = true }

// Unacked returns how many bytes the stream keeps for the peer.
func (s *Stream) Unacked() uint64 {
	if s.out.dropped {
		return 0
	}
	return s.Undelivered()
}

// Undelivered returns how many of the written bytes the peer is not known to have got.
func (s *Stream) Undelivered() uint64 {
	held := s.out.Acked.Base
	if s.peerClosure.closed {
		held = s.peerHeld // It acks the later ones too, and drops them.
	}
	return s.out.end - min(held, s.out.end)
}

// PeerClosed reports whether the peer has closed the stream, and so takes no more
// bytes. Its own may still be on their way. A peer that has read to io.EOF may only
// end its bytes when it closes.
func (s *Stream) PeerClosed() (code wire.CloseCode, closed bool) {
	return s.peerClosure.code, s.peerClosure.closed
}

// Abandoned reports whether the peer takes no more bytes, because it has closed the stream or the session has ended.
func (s *Stream) Abandoned() bool { return s.peerClosure.closed || s.set.err != nil }

// Err returns why the session ended, or nil.
func (s *Stream) Err() error { return s.set.err }

// Unseen reports whether the peer is sure not to have acted on a stream that we
// opened: nothing has left, or the peer has refused it or has left without it.
func (s *Stream) Unseen() bool {
	return !s.named || s.peerClosure.code >= wire.CloseRetired || !s.heard && s.id.Number() >= s.set.PeerUnseen
}

// Close ends the stream in both directions, and still delivers what was written.
// If bytes are unread, the peer then gets a Reset in place of io.EOF.
func (s *Stream) Close() {
	code := wire.CloseClean
	if s.in.hasUnread() {
		code = wire.CloseReset
	} else if s.in.isComplete() {
		s.out.fin = true // The peer has nothing more to send, and need not be told to stop.
	}
	s.close(code, s.out.end)
}

// Abort ends the stream at once, and drops the bytes that the peer has not acked.
// It may follow Close. The code is not CloseClean.
func (s *Stream) Abort(code wire.CloseCode) {
	s.dropOutput()
	s.close(code, min(s.out.Acked.Base, s.out.end))
}

func (s *Stream) close(code wire.CloseCode, size uint64) {
	if s.done {
		return
	}
	s.closure = closure{closed: true, code: code, size: size}
	s.in.release(s.set.engine.Budget)
	switch {
	case !s.named && s.Unacked() == 0: // The peer has not heard of it, and need not.
		s.dropOutput()
		s.status = statusState{}
	case !s.in.isComplete() && !s.isCut() || code != wire.CloseClean && !s.peerClosure.closed:
		s.status.due = s.set.err == nil
	case s.set.engine.Rules.AwaitsEnds && s.in.got.Base > 0:
		// The peer needs to know what we hold, and the session may end before an ack gets through.
		s.status.due = s.set.err == nil
	}
	s.update()
}

// Done reports whether the stream has been closed and has nothing left to deliver.
func (s *Stream) Done() bool { return s.done }

// sendBlocked has the next status tell the peer that its window holds us back.
func (s *Stream) sendBlocked() {
	s.status.blocked = true
	s.status.due = true
}

func (s *Stream) sendStatus() {
	s.status.due = s.set.err == nil
	s.update()
}

// update follows every change to what the stream has to send.
func (s *Stream) update() {
	m := s.set
	owing := s.status.due || s.status.unacked || s.out.isOwed()
	switch {
	case owing && !s.owing:
		m.owing++
	case s.owing && !owing:
		m.owing--
	}
	s.owing = owing
	s.setStalled(s.out.Acked.Base == s.out.limit && s.out.isBlocked() && (owing || !s.closure.closed))
	if m.schedule.place(s) {
		m.activate()
	}
	if !s.closure.closed || owing || s.done {
		return
	}
	s.done = true
	m.all.Remove(&s.inSet)
	m.count.Add(-1)
	if s.named {
		m.byID.Delete(s.id)
	}
	if s.isTheirs() {
		m.theirs--
	}
	s.Notify()
}

// setStalled says whether the peer holds a whole window that its program has yet to read.
func (s *Stream) setStalled(stalled bool) {
	switch e := s.set.engine; {
	case stalled && !s.stalled:
		e.ReaderWait.Start(e.Now())
	case s.stalled && !stalled:
		e.ReaderWait.Stop(e.Now())
	}
	s.stalled = stalled
}

// Notify has the next Engine.Notify tell the owner of a change.
func (s *Stream) Notify() { s.set.engine.changed.Add(&s.inChanged, s) }

// recycle keeps the stream for another use, with the memory that a short one needs.
func (s *Stream) recycle() {
	const shortStream = 64 << 10
	e := s.set.engine
	s.dropOutput()
	pages, pieces := s.in.pages, s.out.pieces
	isShort := s.in.got.Base+s.out.end <= shortStream && len(s.in.got.Above) == 0
	*s = Stream{}
	if isShort {
		s.in.pages = pages
		s.out.pieces = pieces
	}
	e.streams.Put(s)
}

// Describe fills in d, and reports whether the stream has an owner that shows it.
// Bytes that could leave are held back by whatever limits the session.
func (s *Stream) Describe(d *observe.Stream, sessionLimit string) bool {
	owner, ok := s.Owner.(observe.Describer)
	if !ok {
		return false
	}
	out, side := &s.out, observe.Client
	if s.isTheirs() {
		side = observe.Server
	}
	sent := min(out.Next, out.end)
	*d = observe.Stream{
		Side: observe.Sides[side], Unread: uint64(s.Readable()),
		Flow: observe.Flow{Sent: sent, Received: s.in.got.Base, Window: out.limit - min(sent, out.limit), Resends: out.resends},
	}
	switch {
	case out.dropped:
	case out.ready() > 0 || out.HasLost() || d.Window == 0 && out.AwaitsAck():
		d.Limit = sessionLimit
	case s.stalled:
		d.Limit = observe.LimitReader
	}
	owner.Describe(d)
	return true
}
