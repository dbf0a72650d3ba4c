package rxd

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native"
)

// A session is the endpoint's side of a channel.Conn.
type session struct {
	e       *Endpoint
	peer    *peer
	address *address       // the one that it was opened with
	movedTo []*address     // those that it has proved since
	from    netip.AddrPort // the latest that it has proved, which entries show
	conn    channel.Conn
	native  *native.Conn // conn, if that is of the native wire

	handle   av.Addr
	version  uint64 // of the address vector, when handle was last checked
	stranger bool   // the application has not inserted the address
	opened   bool
	watched  bool
	err      error // why it ended

	cert     certification
	id       av.Addr // for Entry.Session; av.Any without certificates
	expected string  // the name that handle stands for

	// refs counts the tickets that are not yet settled, and one more until the
	// session has ended. The session counts against MaxPeers until it is zero.
	refs int
	// superseded holds operations that start again in the next session.
	superseded []*outbound

	attachment *attachment // nil unless the endpoint has a layer

	express  expressSender
	holder   holder
	reserver reserver
	inTable  container.Node[session]
}

// newSession returns a session with no conn and no handle yet.
func (e *Endpoint) newSession(a *address) *session {
	s := &session{e: e, peer: a.peer, address: a, from: a.AddrPort, refs: 1}
	a.addSession(s)
	e.peers.sessions.Add(&s.inTable, s)
	e.peers.live.Add(1)
	e.peers.counted++
	return s
}

// setConn completes a new session, which is a member of f unless that is nil.
func (s *session) setConn(c channel.Conn, f *family) {
	s.conn = c
	s.native, _ = c.(*native.Conn)
	if s.native != nil && s.e.peers.policy != nil {
		s.cert.checks = make(map[string]checkState)
	}
	s.attach(f)
}

// sessionFor returns the session that leads to d, and opens it if need be.
func (e *Endpoint) sessionFor(d *destination) (*session, error) {
	switch {
	case e.phase >= goodbye:
		return nil, e.cause
	case d.bound != nil:
		return d.bound, d.bound.err
	case len(d.address.sessions) > 0:
		return d.address.sessions[0], nil
	case d.address.retired:
		return nil, fmt.Errorf("%w: %v: the session has ended, and the address is no longer that peer's", ErrUnreachable, d.address.Address)
	}
	return e.dial(d.address, d.name, nil)
}

// dial opens a session whose peer must have a name. It is a member of f, unless that is nil.
func (e *Endpoint) dial(to *address, name string, f *family) (*session, error) {
	own := e.loop.Reaches(to.Address)
	switch {
	case e.phase >= goodbye:
		return nil, e.cause
	case !own && e.peers.counted+e.sessionsElsewhere() >= e.cfg.MaxPeers:
		return nil, &channel.PeerError{
			Err: ErrUnreachable, Peer: to.Address, Reason: fmt.Sprintf("this endpoint has reached its MaxPeers of %d", e.cfg.MaxPeers),
		}
	}
	s := e.newSession(to)
	switch {
	case own:
		s.setConn(e.loop.Dial(to.Address, s), f)
	case to.private:
		parent, hint := f.nextMembership()
		s.setConn(e.wire.(*native.Channel).DialPrivate(to.Address, s, parent, hint), f)
	default:
		s.setConn(e.wire.Dial(to.Address, s), f)
	}
	s.attachment.onDialled(dialKey{to.Address, name})
	if s.cert.isRequired() {
		s.pass(name) // The session opens only if its peer has that name.
	}
	e.peers.refreshHandle(s)
	e.dirty = true
	e.separate(s.address)
	return s, nil
}

// host is the Endpoint as its channels see it.
type host struct{ *Endpoint }

func (e host) full(from channel.Address) bool {
	over := e.peers.counted + e.sessionsElsewhere() + e.front.events.backlog() - e.cfg.MaxPeers
	if a := e.peers.byAddr.Get(from); a != nil && a.occupied() {
		// A peer that restarts must get back in, although its old session still
		// counts. So a replacement is refused only at twice the limit.
		return over >= e.cfg.MaxPeers
	}
	return over >= 0
}

// Admit implements channel.Host.
func (e host) Admit(from channel.Address) wire.Refusal {
	switch {
	case e.full(from):
		return wire.RefusedFull
	case e.cfg.Accept != nil && !e.cfg.Accept(from.AddrPort):
		return wire.RefusedByPolicy
	}
	return wire.NotRefused
}

// Accept implements channel.Host.
func (e host) Accept(from channel.Address, c channel.Conn) channel.Handler {
	flows, reachable := e.keepFlows(c)
	if !reachable || e.full(from) {
		return nil
	}
	var s *session
	var f *family
	if m, ok := c.(*native.Conn); ok && m.IsPrivate() {
		if parent := m.Peer().Parent; parent != 0 {
			if f = e.set.familyOf(c, parent); f == nil || flows != nil {
				return nil
			}
		}
		s = e.newSession(newPrivateAddress(from))
	} else {
		s = e.newSession(e.addressForNewcomer(from))
	}
	s.setConn(c, f)
	s.attachment.holdFlows(flows)
	s.certifyOpened()
	e.peers.refreshHandle(s)
	e.separate(s.address)
	s.open()
	s.recheckReceives()
	return s
}

// Opened implements channel.Handler.
func (s *session) Opened() {
	s.certifyOpened()
	s.checkInsertedNames()
	s.open()
}

func (s *session) open() {
	s.opened = true
	s.attachment.onOpened()
	s.e.cfg.Logger.Debug("rxd: session opened", "peer", s.address.Address)
	s.emitPeerEvent(nil)
}

// Idle implements channel.Handler.
func (s *session) Idle() {
	s.express.sends.Trim()
	s.peer.source.Trim()
}

// Closed implements channel.Handler.
func (s *session) Closed(err error) {
	e := s.e
	if errors.Is(err, channel.ErrOwnAddress) {
		e.loop.Adopt(s.address.Address)
	}
	cause, superseded := err, errors.Is(err, channel.ErrSuperseded)
	if superseded {
		err = fmt.Errorf("%w: %v: the session has lapsed", ErrUnreachable, s.address.Address)
	}
	s.checkHandle() // the event must show an insert that came before it
	if s.opened {
		s.emitPeerEvent(err)
	}
	s.logEnd(err)
	addresses := s.addresses()
	var lost []*address // those whose peer has gone, as far as we can tell
	for _, a := range addresses {
		if a.peer.namedExpress > 0 { // They refer to s.peer, which may change below.
			e.promoteAllReceives()
		}
		if a.sessions[0] == s && !superseded {
			lost = append(lost, a)
		}
	}
	s.err = err
	s.attachment.onClosed(cause, err)
	e.peers.remove(s)
	if errors.Is(err, ErrPeerRestarted) && len(s.address.sessions) > 0 {
		e.disownStrangers(s.address)
	}

	for _, o := range s.superseded {
		o.start()
	}
	s.superseded = nil
	for _, a := range addresses {
		s.releaseReceives(a, slices.Contains(lost, a))
		e.peers.passToHeir(a)
	}
	s.releaseChecks(superseded)
	s.unref()
}

// logEnd reports a lost peer. A client of package stream or rpc may exit without a goodbye, as
// on TCP, so that is no loss as long as its host says that it has gone.
func (s *session) logEnd(err error) {
	if cause, ok := errors.AsType[*channel.PeerError](err); ok && s.opened && !cause.Orderly && (cause.TimedOut || !s.attachment.isAccepted()) {
		s.e.peers.lost++
		s.e.cfg.Logger.Warn("rxd: peer lost", "peer", s.address.Address, "reason", err)
	} else {
		s.e.cfg.Logger.Debug("rxd: session ended", "peer", s.address.Address, "reason", err)
	}
}

// releaseReceives deals with the receives that name an address of s, which has
// ended. They fail if the peer is lost, and otherwise watch its next session.
func (s *session) releaseReceives(a *address, peerLost bool) {
	for _, r := range s.e.receivesNaming(a.peer) {
		switch {
		case r.state != posted: // an earlier one's cancellation passed it a message
		case r.address != a:
		case r.bound == s || r.bound == nil && peerLost:
			r.cancel(s.err)
		default:
			r.watchPeer()
		}
	}
}

// remove takes out a session that has ended, and gives its handle to any other
// session with the same address.
func (t *peerTable) remove(s *session) {
	t.unlistHandle(s)
	t.vector.Forget(uint64(s.handle.WithContext(0)))
	for _, a := range s.addresses() {
		a.sessions = without(a.sessions, s)
		for _, other := range a.sessions {
			t.refreshHandle(other)
		}
	}
	t.sessions.Remove(&s.inTable)
	t.certificates.onEnded(s)
	if s.cert.state != nil && s.refs > 1 {
		s.address.ended = append(s.address.ended, s)
	}
	t.live.Add(-1)
}

func (s *session) emitPeerEvent(err error) {
	if !s.attachment.isMember() {
		s.e.front.events.emit(PeerEvent{Peer: s.handle, Addr: s.from, Err: err})
	}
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
		s.e.peers.certificates.onDrained(s)
		s.address.ended = without(s.address.ended, s)
		for _, a := range s.addresses() {
			s.e.peers.releaseAddress(a)
		}
	}
}

// Disconnect ends the session with a peer now, and any other that is known to lead
// to the same endpoint. Once it returns, nothing more that the peer sends takes
// effect, and what was pending on either side fails with ErrUnreachable. Messages
// that have already arrived can still be received.
//
// The peer may open a new session, which must pass Config.Accept and Config.TLS
// like any other. To keep it out, make one of those refuse it first. An inserted
// handle stays valid, and it is no error if that has no session.
func (e *Endpoint) Disconnect(peer av.Addr) error {
	var err error
	home := e.engineOf(peer)
	for _, e := range e.allEngines() {
		if failure := e.disconnect(peer); failure != nil && e == home { // Most others do not know the handle.
			err = fmt.Errorf("rxd: disconnect: %w", failure)
		}
	}
	return err
}

func (e *Endpoint) disconnect(peer av.Addr) error {
	e.engine.Lock()
	defer e.unlock()
	if e.phase == closed {
		return net.ErrClosed
	}
	d, err := e.resolve(peer)
	defer e.peers.releaseAddress(d.address)
	var sessions []*session
	if err == nil {
		for _, a := range d.address.peer.addresses {
			sessions = append(sessions, a.sessions...)
		}
	}
	for s := range e.peers.sessions.All {
		if s.attachment.isMember() && s.Peer() == peer || err == nil && s.wasDialledFor(&d) {
			sessions = append(sessions, s)
		}
	}
	for _, s := range sessions {
		s.Abort()
	}
	return err
}

// Abort ends s at once, unless it has ended.
func (s *session) Abort() {
	if s.err != nil {
		return
	}
	e := s.e
	s.conn.Abort(e.callTime(), &channel.PeerError{
		Err: ErrUnreachable, Peer: s.location(), Reason: "this endpoint has disconnected it", Heard: s.opened, Orderly: true,
	})
	e.dirty = true
	if s.refs == 0 && s.cert.ended != nil {
		e.peers.certificates.remove(s.cert.ended)
	}
}
