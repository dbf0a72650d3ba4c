package rxd

import (
	"crypto/tls"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/tlsauth"
)

// PeerTLS describes the handshake in which a peer proved its certificate. With
// the Session of an entry, it says who sent that message. With any other handle it
// describes the latest session. The result is shared, and must not be changed.
//
// It still answers for a session that has ended: while any of its messages waits,
// and, unless Disconnect ended it, until 1024 more have ended. It reports false without
// Config.TLS, before a session has opened, and for the endpoint's own address.
func (e *Endpoint) PeerTLS(peer av.Addr) (tls.ConnectionState, bool) {
	if e.peers.policy == nil {
		return tls.ConnectionState{}, false
	}
	for _, e := range append([]*Endpoint{e.engineOf(peer)}, e.allEngines()...) {
		e.engine.Lock()
		state := e.findTLS(peer)
		e.engine.Unlock()
		if state != nil {
			return *state, true
		}
	}
	return tls.ConnectionState{}, false
}

func (e *Endpoint) findTLS(h av.Addr) *tls.ConnectionState {
	if s := e.peers.sessionNamed(h); s != nil && s.cert.state != nil {
		return s.cert.state
	}
	if d, err := e.resolve(h); err == nil {
		defer e.peers.releaseAddress(d.address)
		for _, s := range d.address.sessions {
			if s.cert.state != nil && s.hasProved(d.name) {
				return s.cert.state
			}
		}
	}
	return e.peers.certificates.byHandle.Get(h)
}

// disownEntry gives the entry of a message from s the session's own handle as its
// Peer, if s has ended and the handle in the entry now stands for somebody else.
func (s *session) disownEntry(entry *cq.Entry) {
	if s.err == nil || s.cert.state == nil {
		return
	}
	if latest := s.e.findTLS(entry.Peer); latest != nil && !tlsauth.SameHolder(latest, s.cert.state) {
		entry.Peer = s.id
	}
}

// A certificateTable finds certificates by the handles of sessions. It keeps those of
// ended ones, because a client often closes before the server has looked at its last message.
type certificateTable struct {
	byHandle container.Map[av.Addr, *tls.ConnectionState]
	drained  container.Ring[*departure] // ended sessions with no message left, oldest first
}

// A departure lists the handles that stood for a session when it ended.
type departure struct {
	handles []av.Addr
	state   *tls.ConnectionState
}

const maxDrained = 1024

// onEnded has all of s's handles answer with its certificate.
func (t *certificateTable) onEnded(s *session) {
	if s.cert.state == nil {
		return
	}
	handles := []av.Addr{s.id, s.handle}
	for _, h := range s.provedHandles(s.name()) {
		handles = append(handles, av.Addr(h).WithContext(s.address.Context))
	}
	s.cert.ended = &departure{handles, s.cert.state}
	for _, h := range handles {
		t.byHandle.Set(h, s.cert.state)
	}
}

// onDrained follows the receipt of an ended session's last message.
func (t *certificateTable) onDrained(s *session) {
	if s.cert.state == nil {
		return
	}
	*t.drained.Push() = s.cert.ended
	if t.drained.Len() > maxDrained {
		t.remove(*t.drained.At(0))
		t.drained.Pop()
	}
}

func (t *certificateTable) remove(gone *departure) {
	for _, h := range gone.handles {
		if t.byHandle.Get(h) == gone.state {
			t.byHandle.Delete(h)
		}
	}
}
