package native

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/udpx"
)

// This file joins sessions to the TLS handshakes of package handshake.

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

// Expect sets the name that the peer must prove in the handshakes that we begin.
// If it cannot, a session that Dial has just returned does not open.
func (c *conn) Expect(name string) { c.identity.expected = name }

// TLS describes the handshake, and lists the names that the peer has passed
// under in it. Both are nil until it has passed, and without TLS.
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

func (ch *Channel) offload(job func(), done func(now clock.Instant)) {
	ch.opts.Offload(job, func(now clock.Instant) {
		ch.now = now
		done(now)
	})
}

// startTLS begins the handshake. That waits for a cookie, so that an address
// where nothing answers costs no key pair and no goroutine.
func (h *hello) startTLS() {
	c, ch := h.conn, h.conn.ch
	route, params := h.route(), h.params()
	request := params.Append(handshake.Prologue(h.id, ch.opts.Context, c.addr.Context))
	var client *tlsauth.Proof
	if !c.paths.initiator {
		client = c.identity.proof
	}
	h.tls = &handshake.Exchange{
		Handshake: ch.opts.TLS.Dial(ch.localAddr(&route), route.Peer, c.nameToDial(), client, request),
		Route:     route, Header: wire.Header{To: c.addr.Context, From: ch.opts.Context, Number: h.id}, OnStep: h.onTLSStep,
	}
	ch.tls.Dial(ch.now, h.tls)
}

func (h *hello) onTLSStep(p *tlsauth.Progress) {
	c, x := h.conn, h.tls
	h.sentAt = c.ch.now // We have only now had more to say.
	h.resetBackoff()
	if !p.Done {
		return
	}
	x.Send() // The last ack frees the responder's half, and an alert has one try at telling it why.
	x.Close()
	var params wire.Params
	switch answer := p.Message; {
	case p.Failure != nil:
		h.failTLS(p.Failure)
	case len(answer) > 0 && wire.Refusal(answer[0]) != wire.NotRefused:
		h.failTLS(&tlsauth.Failure{Kind: channel.DropRefused, Text: refusedBecause(wire.Refusal(answer[0]))})
	case len(answer) == 0 || params.Parse(answer[1:]) != nil:
		h.failTLS(tlsauth.Fail(tlsauth.Other, "it sent malformed parameters"))
	default:
		if h.query == 0 {
			c.identity.proof, c.identity.proved = p.Proof, []string{c.nameToDial()}
		}
		h.finish(h.tlsRoute, x.Header.Session, &params, x.Keys(p.Proof))
	}
}

func (h *hello) failTLS(f *tlsauth.Failure) {
	c := h.conn
	c.ch.Stats.Drop(string(f.Kind))
	if h.query != 0 {
		// Whoever is there has proved nothing about the session. The hello stays, so
		// that further Resets start no further handshakes.
		h.repeatAt = 0
		h.due = false
		return
	}
	c.close(&channel.PeerError{Err: channel.ErrUnreachable, Cause: f.Cause, Peer: c.addr, Reason: f.Text, Heard: true})
}

// An acceptor is the TLS server for one Hello.
type acceptor struct {
	handshake.Exchange
	ch        *Channel
	admission wire.Refusal // an opening is refused for this, but a query is answered
	theirs    wire.Params
}

// acceptTLS takes a Hello that has proved its address and asks for TLS.
func (ch *Channel) acceptTLS(route udpx.Route, h *wire.Header, peer channel.Address, message []byte) drop {
	if ch.tls.Find(route.Peer, h.From, h.Number) != nil {
		return channel.DropDuplicate
	}
	admission := ch.admit(peer)
	if admission != wire.NotRefused && !ch.asksAboutItsSession(peer, message) {
		ch.refuse(route, h, admission)
		return channel.DropRefused
	}
	if !ch.tls.MakeRoom(ch.now, peer.Addr()) {
		return dropTooManyHandshakes
	}
	a := &acceptor{ch: ch, admission: admission}
	a.Exchange = handshake.Exchange{
		Handshake: ch.opts.TLS.Accept(ch.localAddr(&route), route.Peer), Peer: peer, Route: route,
		Header: wire.Header{To: h.From, From: h.To, Session: h.Number, Number: ch.newID()}, OnStep: a.onStep,
	}
	ch.tls.Accept(ch.now, &a.Exchange)
	return ""
}

func (a *acceptor) onStep(p *tlsauth.Progress) {
	message, bound := bytes.CutPrefix(p.Message, handshake.Prologue(a.Header.Session, a.Header.To, a.Header.From))
	switch {
	case !p.Done:
	case p.Failure != nil:
		a.ch.Stats.Drop(string(p.Failure.Kind))
		a.ch.opts.Logger.Warn("rxd: TLS handshake failed", "peer", a.Peer.AddrPort, "err", p.Failure)
	case !bound || a.theirs.Parse(message) != nil:
		a.Fail(tlsauth.Fail(tlsauth.Other, "its parameters are malformed, or belong to another Hello"))
	case a.theirs.Query != 0:
		a.answer(wire.NotRefused)
	case a.theirs.Private:
		a.open(p.Proof, nil)
	default:
		a.checkNames(p.Proof, a.ch.opts.ExpectedNames(a.Peer))
	}
}

// checkNames has a peer prove one of the names under which its address has been
// inserted, if there are any, since it would replace the session of that peer.
func (a *acceptor) checkNames(proof *tlsauth.Proof, names []string) {
	if len(names) == 0 {
		a.open(proof, nil)
		return
	}
	var failure *tlsauth.Failure
	a.Offload(func() {
		names = slices.DeleteFunc(names, func(name string) bool {
			failure = a.ch.opts.TLS.CheckAsDialled(proof.State, name)
			return failure != nil
		})
	}, func() {
		if len(names) > 0 {
			a.open(proof, names)
			return
		}
		failure.Text += ", and this endpoint has inserted its address"
		a.answer(wire.RefusedUnexpectedPeer)
		a.Fail(failure)
	})
}

// open makes a tentative session for an initiator that has passed, or refuses it.
func (a *acceptor) open(proof *tlsauth.Proof, names []string) {
	ch, peerID := a.ch, a.Header.Session
	if ch.draining {
		a.admission = wire.RefusedClosing
	}
	if a.admission == wire.NotRefused {
		c := ch.newTentative(a.Peer, a.Route, a.Header.Number, peerID, &a.theirs, a.Keys(proof))
		c.identity.proof, c.identity.proved = proof, names
	} else {
		ch.Stats.Drop(channel.DropRefused)
	}
	a.answer(a.admission)
}

func (a *acceptor) answer(refusal wire.Refusal) {
	message := []byte{byte(refusal)}
	if refusal == wire.NotRefused {
		message = a.ch.answerParams(&a.theirs).Append(message)
	}
	a.Answer(message)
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
		return channel.DropMalformed
	}
	if ours := ch.helloWithID(h.Session); ours != nil && ours.tls != nil {
		advanced, why := ours.tls.Receive(ch.now, h.Number, &f)
		if advanced {
			ours.tlsRoute, ours.refusal = route, wire.NotRefused
			ours.resetBackoff()
			ours.onRouteWorks()
		}
		return drop(why)
	}
	if x := ch.tls.Find(route.Peer, h.From, h.Number); x != nil && (h.Session == 0 || h.Session == x.Header.Number) {
		_, why := x.Receive(ch.now, h.Number, &f)
		return drop(why)
	}
	if h.Session != 0 && f.Again {
		// Only an initiator asks, and it must start over now that we have lost our half.
		ch.sendBack(route, h, wire.Header{Type: wire.TypeReset, Number: h.Number}, nil)
	}
	return channel.DropDuplicate
}

// localAddr returns our address on a route, as far as it is known.
func (ch *Channel) localAddr(route *udpx.Route) netip.AddrPort {
	if route.Local.IsValid() {
		return netip.AddrPortFrom(route.Local, ch.info.LocalAddr.Port())
	}
	return ch.info.LocalAddr
}
