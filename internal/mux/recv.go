package mux

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
)

// maxGaps bounds the gaps in a stream's bytes, and in the numbers of a peer's
// streams. Each is at least one lost packet, so no honest peer comes near it.
const maxGaps = 16 << 10

// These say how a peer has broken the protocol.
var (
	errNeverOpened  = errors.New("a frame of a stream that was never opened")
	errTooMany      = errors.New("too many streams")
	errBeyondWindow = errors.New("bytes beyond a stream's window")
	errBeyondEnd    = errors.New("bytes beyond a stream's end")
	errTooManyGaps  = errors.New("too many gaps in a stream")
)

// Receive takes a packet's frames, and tells the streams' owners as the Rules say. An
// error says how the peer has broken the protocol.
func (m *Set) Receive(f *wire.Frames) (err error) {
	if m.err != nil {
		return nil
	}
	for i := 0; i < len(f.Statuses) && err == nil; i++ {
		err = m.receiveStatus(&f.Statuses[i])
	}
	for i := 0; i < len(f.Segments) && err == nil; i++ {
		err = m.receiveSegment(&f.Segments[i])
	}
	if !m.engine.Rules.NotifiesLate {
		m.engine.Notify()
	}
	return err
}

// find returns the stream that the peer names, and opens it if it is new. It
// returns nil for one that is done.
func (m *Set) find(theirID wire.StreamID) (*Stream, error) {
	s, number := m.byID.Get(theirID.Mirror()), theirID.Number()
	switch {
	case s != nil:
		s.heard = true
		return s, nil
	case !theirID.OpenedBySender() && number >= m.opened:
		return nil, errNeverOpened
	case !theirID.OpenedBySender() || m.seen.Contains(number):
		return nil, nil
	case m.theirs >= 2*MaxStreams || len(m.seen.Above) >= maxGaps: // Refusals count until they are acked.
		return nil, errTooMany
	}
	m.seen.Add(number, number+1)
	m.theirs++
	s = m.newStream(m.engine.Rules.AcceptorWindow, m.engine.Rules.OpenerWindow)
	s.admitted = true
	s.heard = true
	m.name(s, theirID.Mirror())
	if m.theirs > MaxStreams {
		s.Abort(wire.CloseFull)
	} else {
		s.Owner = m.Acceptor.Accept(s)
	}
	return s, nil
}

func (m *Set) receiveStatus(f *wire.StreamStatus) (err error) {
	s, err := m.find(f.ID)
	if s == nil {
		return err
	}
	s.in.peerBlocked = s.in.peerBlocked || f.Blocked
	s.PeerLabel = max(s.PeerLabel, f.Label)
	if f.Closed {
		err = s.onPeerClosed(f)
	} else {
		s.out.limit = max(s.out.limit, f.Limit)
	}
	s.Notify()
	s.update()
	return err
}

func (s *Stream) onPeerClosed(f *wire.StreamStatus) error {
	s.dropOutput()
	s.peerHeld = f.Limit
	if s.peerClosure.code != wire.CloseClean {
		s.peerClosure.size = min(s.peerClosure.size, f.Size) // It may have aborted after closing.
		return nil
	}
	s.peerClosure = closure{closed: true, code: f.Code, size: f.Size}
	if f.Code == wire.CloseClean {
		return s.setEnd(f.Size)
	}
	return nil
}

func (s *Stream) setEnd(end uint64) error {
	got := &s.in.got
	hasMore := got.Base > end || len(got.Above) > 0 && got.Above[len(got.Above)-1].Hi > end
	if hasMore || s.in.end != unknownEnd && s.in.end != end {
		return errBeyondEnd
	}
	s.in.end = end
	return nil
}

func (m *Set) receiveSegment(f *wire.Segment) error {
	s, err := m.find(f.ID)
	if s == nil || s.closure.closed || s.isCut() {
		return err
	}
	hi := f.Offset + uint64(f.Len)
	switch {
	case hi > s.in.limit:
		return errBeyondWindow
	case hi > s.in.end:
		return errBeyondEnd
	case len(s.in.got.Above) >= maxGaps:
		return errTooManyGaps
	case f.Fin:
		err = s.setEnd(hi)
	}
	s.Put(f.Data, f.Offset)
	return err
}

// RunAfter returns the stream of a segment that Receive has just taken, and up to
// which offset Put takes the bytes that follow on. It returns nil if they need a closer look.
func (m *Set) RunAfter(f *wire.Segment) (s *Stream, limit uint64) {
	s = m.byID.Get(f.ID.Mirror())
	if s == nil || m.err != nil || s.closure.closed || s.peerClosure.code != wire.CloseClean {
		return nil, 0
	}
	return s, min(s.in.end, s.in.limit)
}
