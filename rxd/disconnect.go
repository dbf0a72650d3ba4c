package rxd

import (
	"fmt"
	"net"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// Disconnect ends the session with a peer now, and any other that is known to lead
// to the same endpoint. Once it returns, nothing more that the peer sends takes
// effect, and what was pending on either side fails with ErrUnreachable. Messages
// that have already arrived can still be received.
//
// The peer may open a new session, which must pass Config.Accept and Config.TLS
// like any other. To keep it out, make one of those refuse it first. An inserted
// handle stays valid, and it is no error if that has no session.
func (e *Endpoint) Disconnect(peer av.Addr) error {
	home := e.engineOf(peer)
	err := home.disconnect(peer)
	for _, other := range e.allEngines() {
		if other != home {
			_ = other.disconnect(peer) // Most engines do not know the handle.
		}
	}
	return err
}

func (e *Endpoint) disconnect(peer av.Addr) error {
	e.engine.Lock()
	defer e.unlock()
	for _, member := range e.membersOf(peer) {
		member.disconnect()
	}
	if e.life.phase == closed {
		return fmt.Errorf("rxd: disconnect: %w", net.ErrClosed)
	}
	d, err := e.resolve(peer)
	if err != nil {
		return fmt.Errorf("rxd: disconnect: %w", err)
	}
	defer e.peers.releaseAddress(d.address)
	var sessions []*session
	for _, a := range d.address.peer.addresses {
		sessions = append(sessions, a.sessions...)
	}
	for s := range e.peers.sessions.All {
		if s.wasDialledFor(&d) {
			sessions = append(sessions, s)
		}
	}
	for _, s := range sessions {
		if s.err == nil { // It may be listed under two addresses.
			s.disconnect()
		}
	}
	return nil
}

func (s *session) disconnect() {
	e := s.e
	s.conn.Abort(e.callTime(), &channel.PeerError{
		Err: ErrUnreachable, Peer: s.location(), Reason: "this endpoint has disconnected it", Heard: s.opened, Orderly: true,
	})
	e.dirty = true
	if s.refs == 0 {
		e.peers.certificates.remove(departure{s.cert.handles, s.cert.state})
	}
}
