package rxd

import (
	"context"
	"net/netip"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	layer "github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// This file chooses the session for a new stream.

// A dialKey is all that a dial asks for. Only dials that agree on it share a private session.
type dialKey struct {
	channel.Address
	name string
}

// Dial implements session.Host.
func (set *engineSet) Dial(ctx context.Context, to netip.AddrPort, name string) (layer.Session, error) {
	for {
		e := set.restartDialer(set.moves.dialerFor(to))
		switch {
		case e != set.front:
		case set.vacated.Load(): // Its port now takes only the flows that it had.
			e = set.restartDialer(1)
		default:
			e = set.shardForDial(dialKey{channel.Address{AddrPort: to}, name})
		}
		e.engine.Lock()
		key, err := e.keyFor(addrtab.Entry{Addr: to, Name: name}, 0)
		if err != nil {
			return e.lockedSession(nil, err)
		}
		a, err := e.privateSession(key)
		if err != nil || !a.isCrowded() {
			return e.lockedSession(a, err)
		}
		f, settled := a.family, a.settled
		e.unlock()
		if f == nil {
			// Whether the peer has more engines is known once the session has opened.
			select {
			case <-settled:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
			if !a.opened && !a.stale { // Another try would meet the same cause.
				return nil, a.err
			}
		} else if chosen := f.sessionForConnection(ctx); chosen != nil {
			return chosen, nil
		}
	}
}

// isCrowded reports whether a further connection may be better off in another session than a.
func (a *attachment) isCrowded() bool {
	return a.load() >= streamsPerSession && (a.family != nil || a.settled != nil && !a.opened)
}

// Reach implements session.Host.
func (set *engineSet) Reach(to av.Addr) (layer.Session, error) {
	if member := set.memberForCall(to); member != nil {
		return member, nil
	}
	e := set.front.engineOf(to)
	e.engine.Lock()
	if s := e.peers.carrierNamed(to); s != nil && !s.attachment.isRetired() {
		s.attachment.onCall()
		return s.attachment, nil
	}
	if e == set.front && set.vacated.Load() && e.peers.sessionNamed(to) == nil {
		e.engine.Unlock() // Its port now takes only the flows that it had.
		e = set.restartDialer(1)
		e.engine.Lock()
	}
	return e.lockedSession(e.reach(to))
}

// lockedSession releases the lock unless there is a session to return.
func (e *Endpoint) lockedSession(a *attachment, err error) (layer.Session, error) {
	if err == nil {
		err = a.streams.Err()
	}
	if err != nil {
		e.unlock()
		return nil, err
	}
	return a, nil
}

func (e *Endpoint) reach(to av.Addr) (*attachment, error) {
	d, err := e.resolve(to)
	if err != nil {
		return nil, err
	}
	defer e.peers.releaseAddress(d.address)
	s, err := e.sessionFor(&d)
	switch {
	case err != nil:
		return nil, err
	case d.bound != nil || s.hasProved(d.name) && (!s.attachment.isRetired() || s.attachment.streams.Err() != nil):
		return s.attachment, nil
	}
	return e.privateSession(d.key())
}

func (d *destination) key() dialKey { return dialKey{d.address.Address, d.name} }

// privateSession returns the session for the dials with a key, and opens it if need be.
func (e *Endpoint) privateSession(key dialKey) (*attachment, error) {
	if a := e.attached.dialled.Get(key); a != nil && !a.isRetired() {
		return a, nil
	}
	s, err := e.dial(newPrivateAddress(key.Address), key.name, nil)
	if err != nil {
		return nil, err
	}
	e.attached.dialled.Set(key, s.attachment)
	return s.attachment, nil
}

// newPrivateAddress returns a record for one private session. No handle but that session's own leads to it.
func newPrivateAddress(addr channel.Address) *address {
	a := &address{Address: addr, peer: new(peer), retired: true, private: true}
	a.peer.addresses = []*address{a}
	return a
}

// wasDialledFor reports whether s is a private session that stands in for d's own.
func (s *session) wasDialledFor(d *destination) bool {
	return s.address.private && d.bound == nil && s.attachment != nil && s.attachment.key == d.key()
}
