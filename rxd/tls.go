package rxd

import (
	"crypto/tls"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// PeerTLS describes the handshake in which a peer proved its certificate. With
// the Peer of an entry or an event, it says who sent that. The result is shared,
// and must not be changed.
//
// It still answers for a session that has ended: while any of its messages waits,
// and, unless Disconnect ended it, until 1024 more have ended. It reports false without
// Config.TLS, before a session has opened, and for the endpoint's own address.
func (e *Endpoint) PeerTLS(peer av.Addr) (tls.ConnectionState, bool) {
	if e.peers.policy == nil {
		return tls.ConnectionState{}, false
	}
	e.engine.Lock()
	defer e.engine.Unlock()
	state := e.findTLS(peer)
	if state == nil {
		return tls.ConnectionState{}, false
	}
	return *state, true
}

func (e *Endpoint) findTLS(h av.Addr) *tls.ConnectionState {
	if s := e.peers.sessionNamed(h); s != nil && s.tls != nil {
		return s.tls
	}
	if d, err := e.resolve(h); err == nil {
		defer e.peers.releaseAddress(d.address)
		for _, s := range d.address.sessions {
			if s.tls != nil && s.hasProved(d.name) {
				return s.tls
			}
		}
	}
	return e.peers.departed.byHandle.Get(h)
}

// departedPeers remembers the certificates of sessions that have ended, because
// a client often closes before the server has looked at its last message.
type departedPeers struct {
	byHandle container.Map[av.Addr, *tls.ConnectionState]
	drained  container.Ring[departure] // those with no message left, oldest first
}

type departure struct {
	handle av.Addr
	tls    *tls.ConnectionState
}

const maxDrained = 1024

// add takes a session that has ended.
func (d *departedPeers) add(s *session) {
	if s.tls != nil {
		d.byHandle.Set(s.handle, s.tls)
	}
}

// onDrained follows the receipt of an ended session's last message.
func (d *departedPeers) onDrained(s *session) {
	if s.tls == nil {
		return
	}
	*d.drained.Push() = departure{s.handle, s.tls}
	if d.drained.Len() > maxDrained {
		d.remove(*d.drained.At(0))
		d.drained.Pop()
	}
}

func (d *departedPeers) remove(gone departure) {
	if d.byHandle.Get(gone.handle) == gone.tls {
		d.byHandle.Delete(gone.handle)
	}
}

// expectedName returns what the certificate of a handle's peer must be valid for.
// It is empty without TLS, and for a stranger, who may be anyone that passes.
func (t *peerTable) expectedName(entry addrtab.Entry) string {
	if t.policy == nil || entry.Stranger || !entry.Addr.IsValid() {
		return ""
	}
	return t.policy.Name(entry.Name, entry.Addr.Addr())
}

// expectedAt is expectedName for the handle that was inserted for an address, if any.
func (t *peerTable) expectedAt(addr channel.Address) string {
	if t.policy == nil {
		return ""
	}
	entry, _ := t.vector.Lookup(t.insertedHandle(addr.AddrPort))
	return t.expectedName(entry)
}

// expect holds s's operations back until its peer has proved a name, which may be empty.
func (s *session) expect(name string) {
	if c := s.certified(); c != nil && name != "" && s.err == nil {
		c.Expect(name)
	}
}

// hasProved reports whether s's peer is known to have a name, which may be empty.
func (s *session) hasProved(name string) bool {
	return name == "" || s.certified() == nil || s.certified().HasProved(name)
}

// tlsHost is the Endpoint as its TLS handshakes see it.
type tlsHost struct{ e *Endpoint }

func (h tlsHost) Offload(job func(), done func(now clock.Instant)) { h.e.offload(job, done) }

func (h tlsHost) ExpectedName(addr channel.Address) string { return h.e.peers.expectedAt(addr) }

func (h tlsHost) OnRejected(from channel.Address, err error) {
	h.e.cfg.Logger.Warn("rxd: TLS handshake failed", "peer", from.AddrPort, "err", err)
}

func (h tlsHost) Now() clock.Instant { return h.e.engine.Now() }

// certified returns the session's conn if its peer proves a certificate, or else nil.
func (s *session) certified() channel.Certified {
	if s.e.peers.policy == nil {
		return nil
	}
	c, _ := s.conn.(channel.Certified)
	return c
}
