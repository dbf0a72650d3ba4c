package rxd

import (
	"errors"
	"fmt"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A session is the endpoint's side of a channel.Conn.
type session struct {
	e       *Endpoint
	peer    *peer
	address *address // the one that it was opened with, and that entries show
	conn    channel.Conn

	handle   av.Addr
	version  uint64 // of the address vector, when handle was last checked
	stranger bool   // the application has not inserted the address
	opened   bool
	watched  bool
	err      error // why it ended

	// refs counts the tickets that are not yet settled, and one more until the
	// session has ended. The session counts against MaxPeers until it is zero.
	refs int
	// superseded holds operations that start again in the next session.
	superseded []*outbound

	express expressSender
}

// newSession returns a session with no conn yet. It takes over a hold on a.
func (e *Endpoint) newSession(a *address) *session {
	s := &session{e: e, peer: a.peer, address: a, refs: 1}
	s.peer.sessions = append(s.peer.sessions, s)
	e.peers.live++
	e.peers.counted++
	e.peers.refreshHandle(s)
	return s
}

// sessionFor returns the session that leads to d, and opens it if need be.
func (e *Endpoint) sessionFor(d *destination) (*session, error) {
	switch {
	case e.life.phase >= goodbye:
		return nil, e.life.cause
	case d.bound != nil:
		return d.bound, d.bound.err
	case len(d.peer.sessions) > 0:
		return d.peer.sessions[0], nil
	}
	via := e.channels.choose(d.address)
	if via == e.channels.wire && e.peers.counted >= e.cfg.MaxPeers {
		return nil, &channel.PeerError{
			Err: ErrUnreachable, Peer: d.address.Address,
			Reason: fmt.Sprintf("this endpoint has reached its MaxPeers of %d", e.cfg.MaxPeers),
		}
	}
	d.address.refs++
	s := e.newSession(d.address)
	s.conn = via.Dial(d.address.Address, s)
	e.dirty = true
	return s, nil
}

// host is the Endpoint as its channels see it.
type host Endpoint

func (h *host) full(from channel.Address) bool {
	over := h.peers.counted + h.events.backlog() - h.cfg.MaxPeers
	if a := h.peers.byAddr.Get(from); a != nil && len(a.peer.sessions) > 0 {
		// A peer that restarts must get back in, although its old session still
		// counts. So a replacement is refused only at twice the limit.
		return over >= h.cfg.MaxPeers
	}
	return over >= 0
}

// Admit implements channel.Host.
func (h *host) Admit(from channel.Address) wire.Refusal {
	switch {
	case h.full(from):
		return wire.RefusedFull
	case h.cfg.Accept != nil && !h.cfg.Accept(from.AddrPort):
		return wire.RefusedByPolicy
	}
	return wire.NotRefused
}

// Accept implements channel.Host.
func (h *host) Accept(from channel.Address, c channel.Conn) channel.Handler {
	if h.full(from) {
		return nil
	}
	e := (*Endpoint)(h)
	s := e.newSession(e.peers.holdAddress(from))
	s.conn = c
	s.Opened()
	return s
}

// Opened implements channel.SessionHandler.
func (s *session) Opened() {
	s.opened = true
	s.express.conn, _ = s.conn.(channel.Express)
	s.e.cfg.Logger.Debug("rxd: session opened", "peer", s.address.Address)
	s.emitPeerEvent(nil)
}

// Idle implements channel.SessionHandler.
func (s *session) Idle() {
	s.express.trim()
	s.peer.source.Trim()
}

// Closed implements channel.SessionHandler.
func (s *session) Closed(err error) {
	e, p := s.e, s.peer
	if errors.Is(err, channel.ErrOwnAddress) {
		s.address.via = e.channels.loop
	}
	superseded := errors.Is(err, channel.ErrSuperseded)
	if superseded {
		err = fmt.Errorf("%w: %v: the session has lapsed", ErrUnreachable, s.address.Address)
	}
	s.checkHandle() // the event must show an insert that came before it
	if s.opened {
		s.emitPeerEvent(err)
	}
	e.cfg.Logger.Debug("rxd: session ended", "peer", s.address.Address, "reason", err)
	if p.namedExpress > 0 {
		e.promoteAllReceives()
	}
	peerLost := p.sessions[0] == s && !superseded
	s.err = err
	e.peers.remove(s)

	for _, o := range s.superseded {
		o.start()
	}
	s.superseded = nil
	for _, r := range slices.Collect(p.named.All) {
		switch {
		case r.state != posted: // an earlier one's cancellation passed it a message
		case r.bound == s || r.bound == nil && peerLost:
			r.cancel(err)
		default:
			r.watchPeer()
		}
	}
	s.unref()
}

// remove takes out a session that has ended, and gives its handle to any other
// session with the same peer.
func (t *peerTable) remove(s *session) {
	t.unlistHandle(s)
	t.vector.Forget(uint64(s.handle.WithContext(0)))
	s.peer.sessions = slices.DeleteFunc(s.peer.sessions, func(other *session) bool { return other == s })
	for _, other := range s.peer.sessions {
		t.refreshHandle(other)
	}
	t.live--
}

func (s *session) emitPeerEvent(err error) {
	s.e.events.emit(PeerEvent{Peer: s.handle, Addr: s.address.AddrPort, Err: err})
}

// watch says whether a receive waits on the peer, so that its death must be noticed.
func (s *session) watch(on bool) {
	if s.watched != on {
		s.watched = on
		s.conn.Watch(on)
		s.e.dirty = s.e.dirty || on
	}
}

// settle hands back a ticket that refs counts.
func (s *session) settle(t channel.Ticket, status wire.Status) {
	s.conn.Settle(t, status)
	s.unref()
}

func (s *session) unref() {
	s.refs--
	if s.refs == 0 {
		s.e.peers.counted--
		s.e.peers.releaseAddress(s.address)
	}
}
