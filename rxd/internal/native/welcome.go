package native

import (
	"crypto/sha256"
	"net/netip"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/udpx"
)

// maxTentative bounds the openings that have not finished. The oldest makes
// way, and its initiator starts over if it was real.
const maxTentative = 8192

func (ch *Channel) refuse(route udpx.Route, to *wire.Header, r wire.Refusal) {
	ch.sendBack(route, to, wire.Header{Type: wire.TypeRefuse, Session: to.Number, Number: uint64(r)}, nil)
}

func (ch *Channel) sendRetry(route udpx.Route, to *wire.Header, kind wire.RetryKind, cookie [wire.CookieLen]byte) {
	ch.sendBack(route, to, wire.Header{Type: wire.TypeRetry, Session: to.Number, Number: uint64(kind)}, cookie[:])
}

// handleHello is the responder's side of the handshake. Until the cookie comes
// back it keeps nothing, and until the secret is shown it does no Diffie-Hellman.
func (ch *Channel) handleHello(route udpx.Route, h *wire.Header, body []byte) drop {
	var hello wire.Hello
	if hello.Parse(body) != nil || h.Number == 0 {
		return channel.DropMalformed
	}
	from := channel.Address{AddrPort: route.Peer, Context: h.From}
	route.Context = h.From
	if c := ch.sessions.byID.Get(h.Number); c != nil && c.state == opening && ch.isOwn(c.addr, route) {
		c.close(channel.ErrOwnAddress)
		return ""
	} else if c != nil && ch.sealed() {
		return dropForged // It is our own, reflected, and an answer would pass for the peer's.
	}
	if r, why := ch.checkHelloHeader(h); r != wire.NotRefused {
		ch.refuse(route, h, r)
		return why
	}
	if !ch.cookies.IsValid(ch.now, hello.Cookie, from, h.Number) {
		ch.sendRetry(route, h, wire.RetryForSource, ch.cookies.Make(ch.now, from, h.Number))
		return ""
	}
	if hello.Claim.Port != 0 {
		from.AddrPort = netip.AddrPortFrom(route.Peer.Addr(), hello.Claim.Port)
		if !ch.cookies.IsValid(ch.now, hello.Claim.Cookie, from, h.Number) {
			ch.challengeClaim(route, h, &hello, from)
			return ""
		}
	}

	switch c := ch.sessions.openedBy(from, h.Number); {
	case c == nil:
	case c.welcome == nil:
		return channel.DropDuplicate
	case c.welcome.helloHash == sha256.Sum256(hello.Message):
		ch.sendStateless(&route, c.welcome.packet, 0)
		return ""
	}
	if h.AsksForTLS() {
		return ch.acceptTLS(route, h, from, hello.Message)
	}

	message := hello.Message
	var seal func([]byte) ([]byte, *handshake.Keys)
	if h.Sealed {
		message, seal = handshake.ReadHello(ch.opts.Secrets, handshake.Prologue(h.Number, h.From, h.To), message, ch.Rand)
		if seal == nil {
			ch.refuse(route, h, wire.RefusedWrongSecret)
			return dropWrongSecret
		}
	}
	var theirs wire.Params
	if theirs.Parse(message) != nil {
		return channel.DropMalformed
	}
	if theirs.Query == 0 {
		if r := ch.admit(from); r != wire.NotRefused {
			ch.refuse(route, h, r)
			return channel.DropRefused
		}
	}

	message = ch.answerParams(&theirs).Append(nil)
	var agreed *handshake.Keys
	if h.Sealed {
		message, agreed = seal(message)
		if agreed == nil {
			return channel.DropMalformed
		}
	}
	welcome := wire.Header{Type: wire.TypeWelcome, Sealed: h.Sealed, To: h.From, From: h.To, Session: h.Number}
	if theirs.Query == 0 {
		c := ch.newTentative(from, route, ch.newID(), h.Number, &theirs, agreed)
		welcome.Number = c.id
		c.welcome = &sentWelcome{sha256.Sum256(hello.Message), welcome.Append(nil, message)}
	}
	ch.sendStateless(&route, welcome.Append(nil, message), 0)
	return ""
}

// checkHelloHeader refuses a Hello for another context, or with another kind of protection than ours.
func (ch *Channel) checkHelloHeader(h *wire.Header) (wire.Refusal, drop) {
	usesTLS := ch.opts.TLS != nil
	switch {
	case h.To != ch.opts.Context:
		return wire.RefusedContext, dropUnknownContext
	case usesTLS && !h.AsksForTLS():
		return wire.RefusedNeedsCertificate, dropNoCertificate
	case !usesTLS && h.AsksForTLS() && ch.sealed():
		return wire.RefusedUsesSecret, dropUnexpectedCertificate
	case !usesTLS && h.AsksForTLS():
		return wire.RefusedHasNoCertificate, dropUnexpectedCertificate
	case h.Sealed && !ch.sealed():
		return wire.RefusedHasNoSecret, dropWrongSecret
	case !h.Sealed && ch.sealed():
		return wire.RefusedNeedsSecret, dropWrongSecret
	}
	return wire.NotRefused, ""
}

func (ch *Channel) admit(from channel.Address) wire.Refusal {
	if ch.draining {
		return wire.RefusedClosing
	}
	return ch.Host.Admit(from)
}

// answerParams returns our parameters, with the answer to any query in the initiator's.
func (ch *Channel) answerParams(theirs *wire.Params) *wire.Params {
	ours := ch.params()
	if c := ch.sessions.byID.Get(theirs.Query); c != nil && c.id == theirs.Query {
		ours.Query = c.queryAnswer(c.id)
	}
	return ours
}

// A sentWelcome is kept, so that a repeated Hello costs no second handshake.
type sentWelcome struct {
	helloHash [sha256.Size]byte
	packet    []byte
}

// newTentative returns a session for a Hello. It ends an earlier such between
// the same addresses, and the oldest if there are too many.
func (ch *Channel) newTentative(peer channel.Address, route udpx.Route, id, peerID uint64, theirs *wire.Params, agreed *handshake.Keys) *conn {
	from := sessionKey{Address: peer}
	if theirs.Private {
		from.private = peerID
	}
	for _, c := range ch.sessions.byAddr.get(from) {
		if c.state == tentative && c.local == route.Local {
			c.close(channel.ErrSuperseded)
			break
		}
	}
	for q := &ch.tentatives; q.Len() > 0; q.Pop() {
		if c := ch.sessions.byID.Get(*q.At(0)); c != nil && c.state == tentative {
			if q.Len() < maxTentative {
				break
			}
			c.close(channel.ErrSuperseded)
		}
	}
	c := ch.newConn(from, route, id)
	c.state, c.local = tentative, route.Local
	c.liveness.onAsked(ch.now)
	c.wakeBy(c.deadline())
	*ch.tentatives.Push() = c.id
	c.adoptHandshake(peerID, theirs, agreed)
	return c
}

// confirm opens a tentative session on its first packet. That packet cannot be
// a replay, so only now does it replace an older session with the same peer.
func (c *conn) confirm() drop {
	c.ch.tls.Find(c.paths.first.route.Peer, c.addr.Context, c.peerID).Close()
	for _, s := range c.siblings() {
		// A NAT has given the port of a peer on a detour to another of its hosts' endpoints.
		if s.state == open && s.paths.first.route.Peer != s.addr.AddrPort && s.paths.peerPort != c.paths.peerPort {
			s.moveTo(s.paths.first.route.Peer)
		}
	}
	siblings := c.siblings()
	for _, s := range siblings {
		// Both sides opened at once. The session with the higher initiator's id wins.
		if s.state == confirming && s.local == c.local && s.id > c.peerID {
			return dropCrossed
		}
	}
	c.handler = c.ch.Host.Accept(c.addr, c)
	if c.handler == nil {
		c.close(channel.ErrSuperseded)
		return channel.DropRefused
	}
	c.paths.first.sent.RTT.Guess(min(c.ch.now.Sub(c.liveness.askedAt), c.ch.maxBackoff()))
	c.state, c.welcome = open, nil
	c.liveness.askedAt, c.liveness.ackedAt = 0, c.ch.now
	for _, s := range siblings {
		if s.state == opening || s.state != closed && s.local == c.local {
			s.closeForgotten()
		}
	}
	c.vouchForOthers()
	return ""
}

// isOwn reports whether a packet that came along route was sent to addr, and
// so whether addr is this endpoint's.
func (ch *Channel) isOwn(addr channel.Address, route udpx.Route) bool {
	return addr.Addr() == route.Local && addr.Port() == ch.info.LocalAddr.Port() && addr.Context == ch.opts.Context
}
