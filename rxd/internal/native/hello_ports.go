package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/udpx"
)

// An opening whose route is dead starts over at a spare port, which a
// routes.OpeningSearch finds. The responder would then know us by that port. So such a
// Hello claims the link's own, and proves it with a cookie that the responder sends there.

// onRouteWorks takes any answer at the port in use.
func (h *hello) onRouteWorks() {
	c := h.conn
	c.icmp = nil
	h.search.OnAnswer(c.ch.now, 2*h.roundTrip, c.ch.PeerTimeout)
}

// tryNewPort takes the step of the search that is due.
func (h *hello) tryNewPort() {
	c, ch := h.conn, h.conn.ch
	draws := h.search.Advance(ch.now, 2*ch.maxBackoff())
	if c.icmp.showRouteWorks() {
		return
	}
	if port := ch.ports.DrawForOpening(ch.now, draws); port != 0 {
		h.sendBareFrom(port)
	}
}

// sendBareFrom sends a Hello that can draw nothing but a Retry or a Refuse.
func (h *hello) sendBareFrom(port uint16) {
	route, header := h.conn.paths.first.route, h.header()
	route.Port = port
	h.conn.ch.sendStateless(&route, header.Append(nil, new(wire.Hello).Append(nil)), 0)
}

// onSpareAnswer takes a Retry at a spare port that is not the one in use.
func (h *hello) onSpareAnswer(port uint16) {
	c, route := h.conn, h.conn.paths.first.route
	switch counts, move := h.search.OnSpareAnswer(c.ch.now, port, c.ch.maxBackoff()); {
	case move:
		route.Port = port
		c.paths.first.setRoute(route)
		c.paths.countRouteChange()
		c.icmp = nil
		c.startHello(0)
	case counts:
		h.sendBareFrom(route.Port) // It goes first, so that a slow responder answers it first.
		h.sendBareFrom(port)
	}
}

// claimOwnPort has an opening from a spare port ask to be known by the link's own.
func (h *hello) claimOwnPort() {
	if c := h.conn; h.query == 0 && c.paths.first.route.Port != 0 {
		h.body.Claim.Port = c.ch.info.LocalAddr.Port()
	}
}

// onClaimCookie takes the cookie that has reached our own port, even if the claim has been given up.
func (h *hello) onClaimCookie(cookie [wire.CookieLen]byte) {
	h.claimOwnPort()
	claim := &h.body.Claim
	if claim.Port == 0 {
		return
	}
	h.due = h.due || claim.Cookie == [wire.CookieLen]byte{}
	claim.Cookie = cookie
	h.conn.Activate()
}

// onClaimUnproved takes the responder's word that it has sent a cookie to our own port.
// Counting those, and not the time, keeps a slow responder from costing us our name.
func (h *hello) onClaimUnproved() {
	claim := &h.body.Claim
	if claim.Port == 0 {
		return
	}
	claim.Draw++
	if claim.Draw >= routes.MaxClaims && claim.Cookie == [wire.CookieLen]byte{} {
		*claim = wire.Claim{}
	}
	h.resetBackoff()
}

// challengeClaim sends a cookie to the port that a Hello claims, and tells the Hello's source so.
func (ch *Channel) challengeClaim(route udpx.Route, h *wire.Header, hello *wire.Hello, claimed channel.Address) {
	toClaimed := route
	toClaimed.Peer = claimed.AddrPort
	if hello.Claim.Draw > 0 && ch.mayGetIn(h, hello, claimed) { // The route from our own port may be the dead one.
		toClaimed.Port = ch.ports.DrawAmong(ch.now, routes.MaxClaims) // A peer without a session gets few.
	}
	ch.sendRetry(toClaimed, h, wire.RetryForClaim, ch.cookies.Make(ch.now, claimed, h.Number))
	ch.sendRetry(route, h, wire.RetryClaimUnproved, hello.Cookie)
}

// mayGetIn reports whether a Hello has the secret, if we have any, and passes the application's policy.
func (ch *Channel) mayGetIn(h *wire.Header, hello *wire.Hello, from channel.Address) bool {
	_, answer := handshake.ReadHello(ch.opts.Secrets, handshake.Prologue(h.Number, h.From, h.To), hello.Message, ch.Rand)
	return (answer != nil || len(ch.opts.Secrets) == 0) && ch.admit(from) == wire.NotRefused
}
