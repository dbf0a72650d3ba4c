package rxd

import (
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// Three things are kept apart here. A peer is who is at the other end. An
// address is a name by which the application reaches a peer. The routes that
// packets take belong to the channel, which may change them within a session.

// A peer is the endpoint at the other end. Matching, depths and the choice of a
// session go by the peer, and never by an address.
//
// No wire tells us yet that two addresses are one endpoint, so each address has
// a peer of its own. A peer that restarts keeps its place, and what was pending
// to it fails with its session.
type peer struct {
	sessions []*session // the live ones; the first carries what we send
	pending  int        // posted operations that count against TxDepth

	source       match.Source[receive, message]
	named        container.List[receive] // the posted receives that name it
	namedExpress int                     // the express receives that name it
}

// unwatchIfUnnamed lets the peer's sessions idle once no receive waits on it.
func (p *peer) unwatchIfUnnamed() {
	if p.namedExpress == 0 && p.named.Empty() {
		for _, s := range p.sessions {
			s.watch(false)
		}
	}
}

// An address leads to a peer, for as long as a session or an operation holds it.
type address struct {
	channel.Address
	peer *peer
	via  channel.Carrier // the channel that it has been found to need, or nil
	refs int
}

// A destination is what a handle named when an operation was accepted. It holds
// its address until it is released. The zero value is any peer.
type destination struct {
	peer    *peer
	address *address // where to open a session if the peer has none
	bound   *session // the one session that a stranger's handle names
}

// A peerTable finds peers by address, and sessions by handle.
type peerTable struct {
	vector   *addrtab.Table
	byAddr   container.Map[channel.Address, *address]
	byHandle container.Map[av.Addr, *session]
	last     *session // the latest found in byHandle
	live     int      // sessions
	counted  int      // live sessions, and ended ones whose messages still wait
}

// holdAddress returns the record of addr, which the caller must release.
func (t *peerTable) holdAddress(addr channel.Address) *address {
	a := t.byAddr.Get(addr)
	if a == nil {
		a = &address{Address: addr, peer: new(peer)}
		t.byAddr.Set(addr, a)
	}
	a.refs++
	return a
}

// releaseAddress undoes a hold. It does nothing to nil, which stands for any peer.
func (t *peerTable) releaseAddress(a *address) {
	if a == nil {
		return
	}
	a.refs--
	if a.refs == 0 {
		t.byAddr.Delete(a.Address)
	}
}

// resolve returns what a handle names. The caller must release its address.
func (e *Endpoint) resolve(h av.Addr) (destination, error) {
	if s := e.peers.sessionNamed(h); s != nil {
		return s.holdDestination(s.stranger), nil
	}
	entry, ok := e.peers.vector.Lookup(uint64(h.WithContext(0)))
	switch ip := entry.Addr.Addr(); {
	case !ok:
		return destination{}, fmt.Errorf("peer %d: %w", h, av.ErrUnknown)
	case entry.Stranger:
		return destination{}, fmt.Errorf("peer %d names the session of another endpoint or context with %v: insert the address", h, entry.Addr)
	case ip.IsMulticast():
		return destination{}, fmt.Errorf("peer %v is a multicast group, which only udpx can send to", entry.Addr)
	case !e.link.hasFamilyOf(ip):
		return destination{}, fmt.Errorf("peer %v is of another address family than this endpoint, %v", entry.Addr, e.local)
	}
	a := e.peers.holdAddress(channel.Address{AddrPort: entry.Addr, Context: h.Context()})
	return destination{peer: a.peer, address: a}, nil
}

// holdDestination returns s's peer as a destination, or else s alone if bound is set.
func (s *session) holdDestination(bound bool) destination {
	s.address.refs++
	d := destination{peer: s.peer, address: s.address}
	if bound {
		d.bound = s
	}
	return d
}

// sessionNamed returns a live session that has the handle, or nil.
func (t *peerTable) sessionNamed(h av.Addr) *session {
	s := t.last
	if s == nil || s.handle != h {
		s = t.byHandle.Get(h)
	}
	if s == nil || s.currentHandle() != h {
		return nil
	}
	if t.last != s { // storing a pointer costs a write barrier during a collection
		t.last = s
	}
	return s
}

// carrierNamed returns the session that carries operations for a handle, if it
// is the one that has that handle. Otherwise it returns nil.
func (t *peerTable) carrierNamed(h av.Addr) *session {
	if s := t.sessionNamed(h); s != nil && (s.stranger || s.peer.sessions[0] == s) {
		return s
	}
	return nil
}

// currentHandle returns the handle under which the application knows s.
func (s *session) currentHandle() av.Addr {
	s.checkHandle()
	return s.handle
}

// checkHandle brings s.handle up to date with the address vector.
func (s *session) checkHandle() {
	if s.version != s.e.peers.vector.Version() {
		s.e.peers.refreshHandle(s)
	}
}

// refreshHandle follows inserts and removals in the address vector.
func (t *peerTable) refreshHandle(s *session) {
	addr := s.address.Address
	s.version = t.vector.Version()
	if s.err != nil {
		if h := t.vector.Inserted(addr.AddrPort); h != 0 {
			s.handle = av.Addr(h).WithContext(addr.Context)
		}
		return
	}
	entry, ok := t.vector.Lookup(uint64(s.handle.WithContext(0)))
	if !ok {
		t.unlistHandle(s)
		h := t.vector.Meet(addr.AddrPort)
		entry, _ = t.vector.Lookup(h)
		s.handle = av.Addr(h).WithContext(addr.Context)
	}
	s.stranger = entry.Stranger
	t.byHandle.Set(s.handle, s)
}

func (t *peerTable) unlistHandle(s *session) {
	if t.byHandle.Get(s.handle) == s {
		t.byHandle.Delete(s.handle)
	}
	if t.last == s {
		t.last = nil
	}
}
