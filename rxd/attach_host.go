package rxd

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	layer "github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// layerHost is the Endpoint as its layer sees it. It chooses the session for a new stream.
type layerHost Endpoint

// A dialKey is all that a dial asks for. Only dials that agree on it share a private session.
type dialKey struct {
	channel.Address
	name string
}

// Dial implements session.Host.
func (h *layerHost) Dial(to netip.AddrPort, name string) (layer.Session, error) {
	e := (*Endpoint)(h)
	e.engine.Lock()
	key, err := e.keyFor(addrtab.Entry{Addr: to, Name: name}, 0)
	if err != nil {
		return e.lockedSession(nil, err)
	}
	return e.lockedSession(e.privateSession(key))
}

// Reach implements session.Host.
func (h *layerHost) Reach(to av.Addr) (layer.Session, error) {
	e := (*Endpoint)(h)
	e.engine.Lock()
	if s := e.peers.carrierNamed(to); s != nil && !s.attachment.retired {
		return s.attachment, nil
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
	if e.attached.own.Get(d.address.Address) {
		d.address.via = e.channels.loop
	}
	s, err := e.sessionFor(&d)
	switch {
	case err != nil:
		return nil, err
	case d.bound != nil || s.hasProved(d.name) && (!s.attachment.retired || s.attachment.streams.Err() != nil):
		return s.attachment, nil
	}
	return e.privateSession(d.key())
}

func (d *destination) key() dialKey { return dialKey{d.address.Address, d.name} }

// privateSession returns the session for the dials with a key, and opens it if need be.
func (e *Endpoint) privateSession(key dialKey) (*attachment, error) {
	if e.life.phase >= goodbye {
		return nil, e.life.cause
	}
	if a := e.attached.dialled.Get(key); a != nil {
		return a, nil
	}
	to := newPrivateAddress(key.Address)
	if e.attached.own.Get(key.Address) {
		to.via = e.channels.loop
	}
	via := e.channels.choose(to)
	if err := e.checkRoomToDial(via, key.Address); err != nil {
		return nil, err
	}
	s := e.newSession(to)
	s.setConn(via.(channel.PrivateDialer).DialPrivate(key.Address, s))
	s.certifyDialled(key.name)
	e.peers.refreshHandle(s)
	e.dirty = true
	s.attachment.key = key
	e.attached.dialled.Set(key, s.attachment)
	return s.attachment, nil
}

// newPrivateAddress returns a held record for one private session. No handle but
// that session's own leads to it.
func newPrivateAddress(addr channel.Address) *address {
	a := &address{Address: addr, peer: new(peer), refs: 1, retired: true, private: true}
	a.peer.addresses = []*address{a}
	return a
}

// wasDialledFor reports whether s is a private session that stands in for d's own.
func (s *session) wasDialledFor(d *destination) bool {
	return s.address.private && d.bound == nil && s.attachment != nil && s.attachment.key == d.key()
}

// Sessions implements session.Host.
func (h *layerHost) Sessions(yield func(layer.Session) bool) {
	e := (*Endpoint)(h)
	e.engine.Lock()
	defer e.unlock()
	for _, s := range slices.Collect(e.peers.sessions.All) {
		if s.err == nil && !yield(s.attachment) {
			return
		}
	}
}

// Vacate implements session.Host.
func (h *layerHost) Vacate() error { return errors.ErrUnsupported }
