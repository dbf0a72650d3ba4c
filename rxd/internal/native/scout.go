package native

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A scout is an opening's search for a route that works. It sends Hellos without
// a cookie from spare ports, which cost the responder no state. If several
// are answered while the port in use is not, the opening starts over at the last of them.
//
// The responder would then know us by the spare port. So such a Hello claims the
// link's own port, and proves it with a cookie that the responder sends there.
type scout struct {
	since clock.Instant
	at    clock.Instant // of the next draw; zero: there is none
	draws int

	port    uint16 // the first to be answered since the last draw, or zero
	answers int    // at such ports, since the last at the port in use

	claims  int // that the responder has answered, while its cookie did not arrive
	retries int // counts the answers at the port in use, for the backoff
}

const (
	// scoutAfter leaves a peer on a local network time for three Hellos.
	scoutAfter = 12 * time.Millisecond
	// scoutAfterAnswer allows for a responder that is busy with handshakes.
	scoutAfterAnswer = 50 * time.Millisecond
	// scoutAnswers is too many for chance to explain the silence of the port in use.
	scoutAnswers = 4
	// maxClaims is how many ports of the responder get to try our own. Behind a
	// NAT none succeeds, and the session is known by what the NAT has chosen.
	maxClaims = 8
)

// A scoutBudget bounds the scouts of a whole channel. Those to a host that is
// switched off wait seconds for ARP, in sockets that other sessions need.
type scoutBudget struct {
	paidTo clock.Instant
}

const (
	scoutCost   = 3 * time.Millisecond
	scoutCredit = 1024 * scoutCost
)

// spend reports whether a scout may go. Half of the budget is kept for the first
// few of each opening, so that old ones to dead hosts cannot starve a new one.
func (b *scoutBudget) spend(now clock.Instant, draws int) bool {
	const few = 8
	paidTo, limit := max(b.paidTo, now.Add(-scoutCredit)).Add(scoutCost), now
	if draws >= few {
		limit = now.Add(-scoutCredit / 2)
	}
	if paidTo > limit {
		return false
	}
	b.paidTo = paidTo
	return true
}

// scoutIn starts the search over, after a wait.
func (h *hello) scoutIn(wait time.Duration) {
	if ch := h.conn.ch; h.query == 0 && ch.ports.isAvailable() {
		h.scout = scout{since: ch.now, at: ch.now.Add(wait), claims: h.scout.claims, retries: h.scout.retries}
	}
}

// onRouteWorks takes any answer at the port in use.
func (h *hello) onRouteWorks() {
	c := h.conn
	c.doubt = nil
	h.scoutIn(min(scoutAfterAnswer<<min(h.scout.retries, 8), c.ch.PeerTimeout) + 2*h.firstWait)
	h.scout.retries++
}

func (h *hello) sendScout() {
	c, ch, s := h.conn, h.conn.ch, &h.scout
	s.at, s.port = ch.now.Add(drawWait(s.draws, 2*ch.maxBackoff())), 0
	routeWorks := c.doubt != nil && c.doubt.ReachedHost()
	if !routeWorks && ch.scouts.spend(ch.now, s.draws) {
		if port := ch.ports.draw(ch.now); port != 0 {
			h.sendBareFrom(port)
		}
	}
	s.draws++
}

// sendBareFrom sends a Hello that can draw nothing but a Retry or a Refuse.
func (h *hello) sendBareFrom(port uint16) {
	route, header := h.conn.paths.first.route, h.header()
	route.Port = port
	h.conn.ch.sendStateless(&route, header.Append(nil, new(wire.Hello).Append(nil)), 0)
}

// onScoutAnswered takes a Retry at a spare port that is not the one in use.
func (h *hello) onScoutAnswered(port uint16, kind wire.RetryKind) {
	c, s := h.conn, &h.scout
	switch {
	case kind == wire.RetryPlain:
		s.at = 0 // This responder takes no claims, and would not know us there.
		return
	case s.at == 0 || s.draws == 0 || s.port != 0 && port != s.port:
		return
	}
	s.port = port
	s.answers++
	if s.answers == scoutAnswers {
		route := c.paths.first.route
		route.Port = port
		c.paths.first.setRoute(route)
		c.paths.countRouteChange()
		c.doubt = nil
		c.startHello(0)
		return
	}
	// The port in use goes first, so that a slow responder answers it first.
	h.sendBareFrom(c.paths.first.route.Port)
	h.sendBareFrom(port)
	// The next draw waits for these. A round trip takes no longer than the search has so far.
	s.at = c.ch.now.Add(min(c.ch.now.Sub(s.since), c.ch.maxBackoff()))
}

// claimOwnPort has an opening from a spare port ask to be known by the link's own.
func (h *hello) claimOwnPort() {
	if c := h.conn; h.query == 0 && c.paths.first.route.Port != 0 {
		h.body.Claim.Port = c.ch.info.LocalAddr.Port()
	}
}

// onClaimCookie takes the cookie that has reached our own port.
func (h *hello) onClaimCookie(cookie [wire.CookieLen]byte) {
	claim := &h.body.Claim
	if claim.Port == 0 {
		return
	}
	h.due = h.due || claim.Cookie == [wire.CookieLen]byte{}
	claim.Cookie = cookie
	h.conn.activate()
}

// onClaimUnproved takes the responder's word that it has sent a cookie to our own
// port. Counting those, and not the time, keeps a slow responder from costing us our name.
func (h *hello) onClaimUnproved() {
	claim := &h.body.Claim
	if claim.Port == 0 {
		return
	}
	h.scout.claims++
	claim.Draw++
	if h.scout.claims >= maxClaims && claim.Cookie == [wire.CookieLen]byte{} {
		*claim = wire.Claim{}
	}
	h.resetBackoff()
}

// checkClaim returns who sent a Hello whose source is proved. If it claims another
// port and lacks the cookie for that, checkClaim sends one there, and reports false.
func (ch *Channel) checkClaim(route udpx.Route, h *wire.Header, hello *wire.Hello) (name channel.Address, proved bool) {
	name = channel.Address{AddrPort: route.Peer, Context: h.From}
	if hello.Claim.Port == 0 {
		return name, true
	}
	name.AddrPort = netip.AddrPortFrom(route.Peer.Addr(), hello.Claim.Port)
	if ch.validCookie(hello.Claim.Cookie, name, h.Number) {
		return name, true
	}
	toClaimed := route
	toClaimed.Peer = name.AddrPort
	if hello.Claim.Draw > 0 { // The route from our own port may be the dead one.
		toClaimed.Port = ch.ports.draw(ch.now)
	}
	ch.sendRetry(toClaimed, h, wire.RetryForClaim, ch.cookie(ch.now, name, h.Number))
	ch.sendRetry(route, h, wire.RetryClaimUnproved, hello.Cookie)
	return name, false
}

func (ch *Channel) sendRetry(route udpx.Route, to *wire.Header, kind wire.RetryKind, cookie [wire.CookieLen]byte) {
	ch.sendBack(route, to, wire.Header{Type: wire.TypeRetry, Session: to.Number, Number: uint64(kind)}, cookie[:])
}
