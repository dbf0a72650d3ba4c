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
	if e.life.phase == closed {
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
