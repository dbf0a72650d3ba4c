package native

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/udpx"
)

// This file joins sessions to the TLS handshakes of package handshake.

// A TLSHost is what a channel with certificates needs of its endpoint.
type TLSHost interface {
	// Offload and ExpectedNames are those of handshake.Host.
	Offload(job func(), done func(now clock.Instant))
	ExpectedNames(channel.Address) []string
	// OnRejected reports why a peer's handshake opened no session.
	OnRejected(from channel.Address, err error)
}

// The kinds of tlsauth.Failure are drops too.
const (
	dropNoCertificate              = drop(tlsauth.NoCertificate)
	dropUnexpectedCertificate drop = "unexpected_certificate"
	dropTooManyHandshakes     drop = "too_many_handshakes"
)

// An identity is what a TLS handshake must prove about a session's peer, and what it has.
type identity struct {
	expected string         // in a handshake that we begin
	proof    *tlsauth.Proof // nil until the handshake has passed
	proved   []string       // the names that it has passed under
}

// Expect implements channel.Certified.
func (c *conn) Expect(name string) { c.identity.expected = name }

// TLS implements channel.Certified.
func (c *conn) TLS() (*tlsauth.Proof, []string) {
	if c.identity == nil {
		return nil, nil
	}
	return c.identity.proof, c.identity.proved
}

// nameToDial returns what the peer must prove in a handshake that we begin.
func (c *conn) nameToDial() string {
	return cmp.Or(c.identity.expected, c.ch.opts.TLS.Name("", c.addr.Addr()))
}

// startTLS begins the handshake. That waits for a cookie, so that an address
// where nothing answers costs no key pair and no goroutine.
func (h *hello) startTLS() {
	c, ch := h.conn, h.conn.ch
	route, header, params := h.route(), h.header(), h.params()
	h.tls = ch.tls.Dial(h, route, &header, &params, func(request []byte) *tlsauth.Handshake {
		if !c.paths.initiator {
			return ch.opts.TLS.DialBack(ch.localAddr(&route), route.Peer, c.identity.proof, c.nameToDial(), request)
		}
		return ch.opts.TLS.Dial(ch.localAddr(&route), route.Peer, c.nameToDial(), request)
	})
}

// OnTLSSpoken implements handshake.Owner.
func (h *hello) OnTLSSpoken() {
	h.retries.OnSpoken(h.conn.ch.now)
	h.conn.wakeBy(h.retries.At())
}

// OnTLSPassed implements handshake.Owner.
func (h *hello) OnTLSPassed(route udpx.Route, r *handshake.Result) {
	if c := h.conn; h.query == 0 {
		c.identity.proof, c.identity.proved = r.Proof, []string{c.nameToDial()}
	}
	h.finish(route, r.PeerID, &r.Params, &r.Keys)
}

// OnTLSFailed implements handshake.Owner.
func (h *hello) OnTLSFailed(f *tlsauth.Failure) {
	c := h.conn
	c.ch.Stats.Drop(string(f.Kind))
	if h.query != 0 {
		// Whoever is there has proved nothing about the session. The hello stays, so
		// that further Resets start no further handshakes.
		h.retries.Stop()
		h.due = false
		return
	}
	c.close(&channel.PeerError{Err: channel.ErrUnreachable, Cause: f.Cause, Peer: c.addr, Reason: f.Text, Heard: true})
}

// acceptTLS takes a Hello that has proved its address and asks for TLS.
func (ch *Channel) acceptTLS(route udpx.Route, h *wire.Header, peer channel.Address, message []byte) drop {
	if ch.tls.IsAccepting(route, h) {
		return dropDuplicate
	}
	admission := ch.admit(peer)
	if admission != wire.NotRefused && !ch.asksAboutItsSession(peer, message) {
		ch.refuse(route, h, admission)
		return dropRefused
	}
	if !ch.tls.MakeRoom(ch.now, route.Peer.Addr()) {
		return dropTooManyHandshakes
	}
	ch.tls.Accept(ch.now, &handshake.Request{Route: route, Hello: *h, Local: ch.localAddr(&route), Peer: peer, ID: ch.newID(), Admission: admission})
	return ""
}

// asksAboutItsSession reports whether the message of a Hello for TLS names a session
// with the Hello's host. Such a query is answered even if an opening would be refused.
func (ch *Channel) asksAboutItsSession(peer channel.Address, message []byte) bool {
	if len(message) != 8 {
		return false
	}
	c := ch.sessions.byID.Get(binary.LittleEndian.Uint64(message))
	return c != nil && c.addr.Addr() == peer.Addr()
}

// receiveTLS takes a TLS packet for either role.
func (ch *Channel) receiveTLS(route udpx.Route, h *wire.Header, body []byte) drop {
	var f wire.Fragment
	if f.Parse(h, body) != nil || h.Number == 0 {
		return dropMalformed
	}
	if ours := ch.helloWithID(h.Session); ours != nil && ours.tls != nil {
		advanced, why := ours.tls.Receive(route, h, &f)
		if advanced {
			ours.refusals.Latest = wire.NotRefused
			ours.resetBackoff()
			ours.onRouteWorks()
		}
		return drop(why)
	}
	found, why := ch.tls.Receive(ch.now, route, h, &f)
	if !found && h.Session != 0 && f.Again {
		// Only an initiator asks, and it must start over now that we have lost our half.
		ch.sendBack(route, h, wire.Header{Type: wire.TypeReset, Number: h.Number}, nil)
	}
	return drop(why)
}

// localAddr returns our address on a route, as far as it is known.
func (ch *Channel) localAddr(route *udpx.Route) netip.AddrPort {
	if route.Local.IsValid() {
		return netip.AddrPortFrom(route.Local, ch.info.LocalAddr.Port())
	}
	return ch.info.LocalAddr
}

// handshakeHost is the Channel as a handshake.Host.
type handshakeHost struct{ ch *Channel }

func (h handshakeHost) Offload(job func(), done func(now clock.Instant)) {
	h.ch.opts.Offload(job, func(now clock.Instant) {
		h.ch.now = now
		done(now)
	})
}

func (h handshakeHost) Send(route *udpx.Route, packet []byte) { h.ch.sendStateless(route, packet, 0) }

func (h handshakeHost) ExpectedNames(peer channel.Address) []string {
	return h.ch.opts.ExpectedNames(peer)
}

func (h handshakeHost) Answer(theirs *wire.Params) wire.Params { return h.ch.answerParams(theirs) }

func (h handshakeHost) Reject(from channel.Address, f *tlsauth.Failure) {
	h.ch.Stats.Drop(string(f.Kind))
	h.ch.opts.OnRejected(from, f)
}

func (h handshakeHost) Open(request *handshake.Request, r *handshake.Result) wire.Refusal {
	ch, refusal := h.ch, request.Admission
	if ch.draining {
		refusal = wire.RefusedClosing
	}
	if refusal != wire.NotRefused {
		ch.Stats.Drop(string(dropRefused))
		return refusal
	}
	c := ch.newTentative(keyFor(request.Peer, r.PeerID, &r.Params), request.Route, request.ID)
	c.adoptHandshake(r.PeerID, &r.Params, &r.Keys)
	c.identity.proof, c.identity.proved = r.Proof, r.Names
	return wire.NotRefused
}
