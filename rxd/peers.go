package rxd

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A destination is what a handle named when an operation was accepted. It holds
// its address until it is released. The zero value is any peer.
type destination struct {
	address *address
	bound   *session // the one session that a stranger's handle names
	name    string   // that the peer's certificate must have; see expectedName
}

// A peerTable finds peers by address, and sessions by handle.
type peerTable struct {
	policy       *tlsauth.Policy // nil without TLS
	certificates certificateTable

	vector   *addrtab.Table
	zones    *hostnet.Zones // nil if the link has no link-local peers
	byAddr   container.Map[channel.Address, *address]
	byHandle container.Map[av.Addr, *session]
	last     *session                // the latest found in byHandle
	sessions container.List[session] // the live ones
	live     atomic.Int32            // how many they are, which other engines read
	lost     uint64                  // sessions that have ended without a goodbye
	counted  int                     // live sessions, and ended ones whose messages still wait
}

// record returns the record of addr, which the caller must hold. A new one goes to p, unless that is nil.
func (t *peerTable) record(p *peer, addr channel.Address) *address {
	a := t.byAddr.Get(addr)
	if a == nil {
		if p == nil {
			p = new(peer)
		}
		a = &address{Address: addr, peer: p}
		p.addresses = append(p.addresses, a)
		t.byAddr.Set(addr, a)
	}
	return a
}

// releaseAddress undoes a hold. It does nothing to nil, which stands for any peer.
func (t *peerTable) releaseAddress(a *address) {
	if a == nil {
		return
	}
	a.refs--
	if a.refs == 0 {
		t.sweep(a.peer)
	}
}

// sweep forgets p's addresses that nothing holds. An inserted one stays while
// another is held, so that it still names the messages that p has left waiting.
func (t *peerTable) sweep(p *peer) {
	held := slices.ContainsFunc(p.addresses, func(a *address) bool { return a.refs > 0 })
	p.addresses = slices.DeleteFunc(p.addresses, func(a *address) bool {
		if a.refs > 0 || held && t.isInserted(a) {
			return false
		}
		if !a.retired {
			t.byAddr.Delete(a.Address)
		}
		return true
	})
}

// isInserted reports whether a lasting handle leads to a.
func (t *peerTable) isInserted(a *address) bool {
	return !a.retired && t.insertedHandle(a.AddrPort) != 0
}

// Peers yields the handles of the sessions that are open when the loop begins,
// in rising order. The loop may use the endpoint. A peer that has a session at
// each of several addresses has a handle for each.
func (e *Endpoint) Peers() iter.Seq[av.Addr] {
	return func(yield func(av.Addr) bool) {
		var handles []av.Addr
		eachSession(func(s *session) {
			if s.opened {
				handles = append(handles, s.Peer())
			}
		}, e.allEngines()...)
		slices.Sort(handles)
		slices.Values(slices.Compact(handles))(yield)
	}
}

// eachSession calls f, which may end it, with each live session of some engines, under that engine's lock.
func eachSession(f func(*session), engines ...*Endpoint) {
	for _, e := range engines {
		e.engine.Lock()
		for _, s := range slices.Collect(e.peers.sessions.All) {
			if s.err == nil {
				f(s)
			}
		}
		e.unlock()
	}
}

// Peer returns the handle under which the application knows s, which for a member is its parent's.
func (s *session) Peer() av.Addr {
	if s.attachment.isMember() {
		return s.attachment.family.currentHandle()
	}
	return s.currentHandle()
}

// resolve returns what a handle names. The caller must release its address.
func (e *Endpoint) resolve(h av.Addr) (destination, error) {
	if s := e.peers.sessionNamed(h); s != nil {
		return s.holdDestination(s.stranger), nil
	}
	entry, ok := e.peers.vector.Lookup(uint64(h.WithContext(0)))
	switch {
	case !ok:
		return destination{}, fmt.Errorf("peer %d: %w", h, av.ErrUnknown)
	case entry.Stranger:
		return destination{}, fmt.Errorf("peer %d names the session of another endpoint or context with %v: insert the address", h, entry.Addr)
	case e.peers.expectedName(entry) == addrtab.Ambiguous:
		return destination{}, fmt.Errorf("peer %d was inserted under several names before an endpoint with TLS used the vector: resolve it again", h)
	}
	key, err := e.keyFor(entry, h.Context())
	if err != nil {
		return destination{}, err
	}
	a := e.peers.record(nil, key.Address)
	a.refs++
	return destination{address: a, name: key.name}, nil
}

// keyFor returns where a session with a peer must lead, and what name the peer must prove.
func (e *Endpoint) keyFor(entry addrtab.Entry, context uint8) (dialKey, error) {
	switch ip := entry.Addr.Addr(); {
	case ip.IsMulticast():
		return dialKey{}, fmt.Errorf("peer %v is a multicast group, which only udpx can send to", entry.Addr)
	case ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "": // Links report the zone, so it would never match its peer's packets.
		return dialKey{}, fmt.Errorf("peer %v is link-local, and needs its interface as a zone, as in %v%%eth0", entry.Addr, ip)
	case !e.link.hasFamilyOf(ip):
		return dialKey{}, fmt.Errorf("peer %v is of another address family than this endpoint, %v", entry.Addr, e.local)
	}
	to := channel.Address{AddrPort: e.peers.spelledByLink(entry.Addr), Context: context}
	return dialKey{to, e.peers.expectedName(entry)}, nil
}

// holdDestination returns s's address as a destination, or else s alone if bound is set.
func (s *session) holdDestination(bound bool) destination {
	s.address.refs++
	d := destination{address: s.address, name: s.expected}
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
	if s := t.sessionNamed(h); s != nil && (s.stranger || s.address.sessions[0] == s && s.address.unproved(s.expected) == nil) {
		return s
	}
	return nil
}

// currentHandle returns s's own handle.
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
	addr := s.name()
	s.version = t.vector.Version()
	if s.address.private {
		if s.handle == av.Any { // It gets a handle of its own, which no insert can take over.
			s.handle = av.Addr(t.vector.MeetApart(s.from)).WithContext(addr.Context)
			s.stranger = true
			if s.e != s.e.front {
				s.e.set.byHandle.Store(s.handle, s.e)
			}
			t.byHandle.Set(s.handle, s)
		}
		return
	}
	if s.err != nil {
		if s.cert.state != nil {
			return // It can no longer prove the name that a new handle would stand for.
		}
		// The address may have passed to another peer since.
		if h, a := t.insertedHandle(addr.AddrPort), t.byAddr.Get(addr); h != 0 && a != nil && a.peer == s.peer {
			s.handle = av.Addr(h).WithContext(addr.Context)
		}
		return
	}
	fits := func(entry addrtab.Entry) bool { return s.mayProve(t.expectedName(entry)) }
	entry, ok := t.vector.Lookup(uint64(s.handle.WithContext(0)))
	if !ok || !fits(entry) {
		t.unlistHandle(s)
		h := t.vector.Meet(t.spelledByVector(addr.AddrPort), fits)
		entry, _ = t.vector.Lookup(h)
		s.handle = av.Addr(h).WithContext(addr.Context)
	}
	s.stranger, s.expected = entry.Stranger, t.expectedName(entry)
	t.byHandle.Set(s.handle, s)
	s.checkInsertedNames()
}

func (t *peerTable) unlistHandle(s *session) {
	if t.byHandle.Get(s.handle) == s {
		t.byHandle.Delete(s.handle)
	}
	if t.last == s {
		t.last = nil
	}
}

// A link-local address has two spellings, since its zone may be an interface's
// name or its index. Links report the name, so addresses are kept by that, and
// the vector holds whichever the application inserted.

// spelledByLink returns addr as the link reports it.
func (t *peerTable) spelledByLink(addr netip.AddrPort) netip.AddrPort {
	if zone := addr.Addr().Zone(); zone != "" && t.zones != nil {
		name, _ := t.zones.Spellings(zone)
		return withZone(addr, name)
	}
	return addr
}

// spelledByVector returns addr as the application inserted it, if it did.
func (t *peerTable) spelledByVector(addr netip.AddrPort) netip.AddrPort {
	if zone := addr.Addr().Zone(); zone != "" && t.zones != nil && t.vector.Inserted(addr) == 0 {
		_, index := t.zones.Spellings(zone)
		if other := withZone(addr, index); t.vector.Inserted(other) != 0 {
			return other
		}
	}
	return addr
}

// insertedHandle returns the lasting handle of addr in either spelling, or 0.
func (t *peerTable) insertedHandle(addr netip.AddrPort) uint64 {
	return t.vector.Inserted(t.spelledByVector(addr))
}

func withZone(addr netip.AddrPort, zone string) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().WithZone(zone), addr.Port())
}
