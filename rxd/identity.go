package rxd

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// Three things are kept apart here. A peer is the endpoint at the other end, and
// matching goes by it. An address is a name that a peer has proved, and sending
// goes by it. The routes that packets take belong to the channel.
//
// A peer gains an address when a session moves there, or when two sessions turn
// out to have the same other end. It loses one when somebody opens a new session
// there, since nothing is yet known of who that is.

// A peer holds what is matched by sender.
type peer struct {
	addresses    []*address
	source       match.Source[receive, message]
	named        container.List[receive] // the posted receives that name it
	namedExpress int                     // the express receives that name it
	takers       takers
}

// unwatchIfUnnamed lets the peer's sessions idle once no receive waits on it.
func (p *peer) unwatchIfUnnamed() {
	if p.namedExpress > 0 || !p.named.Empty() {
		return
	}
	for _, a := range p.addresses {
		for _, s := range a.sessions {
			s.watch(false)
		}
	}
}

// An address leads to a peer, for as long as a session or an operation holds it.
type address struct {
	channel.Address
	peer     *peer
	sessions []*session // the live ones that have proved it; the first carries what we send
	ended    []*session // with certificates, those that have left messages
	pending  int        // posted operations that count against TxDepth
	refs     int

	// retired means that the address is no longer this peer's. The record serves
	// the sessions and operations that hold it, but is neither found nor dialled.
	retired bool
	// private means that it belongs to a private session, and has been retired from the start.
	private bool
	// heir is another peer's session that has moved here, and takes the address
	// once these sessions have left it. They may only be slow to tell us.
	heir *session
}

// occupied reports whether a session's packets still come from a.
func (a *address) occupied() bool {
	return slices.ContainsFunc(a.sessions, func(s *session) bool { return s.from == a.AddrPort })
}

// movedSession returns a session that has proved a and has since left it, or nil.
func (a *address) movedSession() *session {
	for _, s := range a.sessions {
		if s.from != a.AddrPort {
			return s
		}
	}
	return nil
}

// addSession has s hold a, as one that has proved it.
func (a *address) addSession(s *session) {
	a.refs++
	a.sessions = append(a.sessions, s)
}

// without removes x from a list, in place.
func without[T comparable](list []T, x T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == x })
}

// addresses returns all that s holds.
func (s *session) addresses() []*address { return append([]*address{s.address}, s.movedTo...) }

// name returns the address that s's handle stands for.
func (s *session) name() channel.Address {
	if s.address.retired {
		return s.location()
	}
	return s.address.Address
}

// location returns where s's packets come from.
func (s *session) location() channel.Address {
	return channel.Address{AddrPort: s.from, Context: s.address.Context}
}

// Moved implements channel.Handler.
func (s *session) Moved(to netip.AddrPort) {
	t := &s.e.peers
	s.checkHandle()
	left := s.location()
	s.from = to
	if s.stranger {
		// Nobody knows it by the old address, and inserting the new must keep its handle.
		t.retire(s.address)
		t.vector.Follow(uint64(s.handle.WithContext(0)), left.AddrPort, to)
	}
	if !s.address.private {
		t.occupy(s)
		t.dropUnnamedAddresses(s)
		t.passToHeir(t.byAddr.Get(left))
	}
	s.e.cfg.Logger.Debug("rxd: peer moved", "from", left, "to", to)
}

// occupy gives s the address that it has moved to.
func (t *peerTable) occupy(s *session) {
	a := t.byAddr.Get(s.location())
	switch names := t.namesAt(s.location()); {
	case len(names) > 0 && !slices.ContainsFunc(names, s.hasProved):
		return // The application expects another certificate there.
	case a == nil:
	case slices.Contains(a.sessions, s):
		return
	case a.peer == s.peer:
	case a.occupied():
		a.heir = s
		return
	default:
		t.retire(a)
	}
	a = t.record(s.peer, s.location())
	a.addSession(s)
	s.movedTo = append(s.movedTo, a)
}

// dropUnnamedAddresses lets go of those that s has passed through and that no
// handle names, so that a peer cannot grow the table by moving.
func (t *peerTable) dropUnnamedAddresses(s *session) {
	s.movedTo = slices.DeleteFunc(s.movedTo, func(a *address) bool {
		if a.AddrPort == s.from || t.isInserted(a) {
			return false
		}
		a.sessions = without(a.sessions, s)
		t.releaseAddress(a)
		return true
	})
}

// passToHeir hands over an address that its sessions have left. It may be nil.
func (t *peerTable) passToHeir(a *address) {
	if a == nil || a.heir == nil || a.occupied() {
		return
	}
	heir := a.heir
	a.heir = nil
	if heir.err == nil && heir.from == a.AddrPort {
		t.occupy(heir)
	}
}

// retire takes an address from its peer. If the peer is alive elsewhere, the
// handle goes with it, and the address will get a new one.
func (t *peerTable) retire(a *address) {
	if a.retired {
		return
	}
	if s := a.movedSession(); s != nil {
		h := t.insertedHandle(a.AddrPort)
		if s.address == a {
			// An endpoint that shares the vector may have moved the handle already.
			h = uint64(s.currentHandle().WithContext(0))
		}
		left := t.spelledByVector(a.AddrPort)
		for _, h := range append([]uint64{h}, s.provedHandles(a.Address)...) {
			t.vector.Follow(h, left, s.from)
		}
	}
	a.retired = true
	t.byAddr.Delete(a.Address)
}

// addressForNewcomer returns the record for a session that a peer has opened.
func (e *Endpoint) addressForNewcomer(from channel.Address) *address {
	if a := e.peers.byAddr.Get(from); a != nil && a.movedSession() != nil {
		e.peers.retire(a)
	}
	a := e.peers.record(nil, from)
	e.disownStrangers(a)
	return a
}

// disownStrangers keeps what earlier strangers at an address have left waiting
// from passing for the messages of the one that is there now.
func (e *Endpoint) disownStrangers(a *address) {
	if !a.peer.source.HasMessages() || e.peers.isInserted(a) {
		return
	}
	e.moveMessages(a.peer, new(peer), func(s *session) bool {
		return s.err != nil && s.stranger && s.name() == a.Address
	})
}

// Joined implements channel.Handler.
func (s *session) Joined(other channel.Handler) {
	if p := other.(*session).peer; p != s.peer {
		s.e.regroup(p, s.peer, slices.Clone(p.addresses), func(*session) bool { return true })
	}
}

// separate gives an address with a new session a peer of its own.
func (e *Endpoint) separate(a *address) {
	if len(a.peer.addresses) > 1 {
		e.regroup(a.peer, new(peer), []*address{a}, func(s *session) bool {
			return s.address == a || s.err != nil && s.name() == a.Address
		})
	}
}

// regroup moves addresses to another peer, with the receives that name them and
// the messages of the sessions that moves selects.
func (e *Endpoint) regroup(from, to *peer, addresses []*address, moves func(*session) bool) {
	receives := append(e.receivesNaming(from), e.receivesNaming(to)...)
	slices.SortFunc(receives, func(a, b *receive) int { return cmp.Compare(a.seq, b.seq) })
	for _, r := range receives {
		r.unpost()
	}
	for _, a := range addresses {
		a.peer = to
		for _, s := range a.sessions {
			s.peer = s.address.peer
		}
	}
	from.addresses = slices.DeleteFunc(from.addresses, func(a *address) bool { return a.peer != from })
	to.addresses = append(to.addresses, addresses...)
	e.moveMessages(from, to, moves)
	e.peers.sweep(from)
	for _, r := range receives {
		r.matchOrPost()
	}
}

func (e *Endpoint) moveMessages(from, to *peer, moves func(*session) bool) {
	e.inbound.matcher.Move(&from.source, &to.source, func(m *message) bool {
		if !moves(m.session) {
			return false
		}
		m.session.peer = to
		return true
	})
}
