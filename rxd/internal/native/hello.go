package native

import (
	"cmp"
	"encoding/binary"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/handshake"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A hello is our side of a handshake that we began. It opens its conn, or it is
// a query: a Reset proves nothing, so we ask whether the peer has the session.
type hello struct {
	conn   *conn
	id     uint64
	query  uint64 // the peer's id of the session asked about; zero in an opening
	body   wire.Hello
	search routes.OpeningSearch

	unseal      func(welcome []byte) ([]byte, *handshake.Keys)
	secret      int                 // the index of the one that it tries
	wrongSecret bool                // the responder has refused that one
	tls         *handshake.Exchange // once it has begun
	tlsRoute    udpx.Route          // along which that has last advanced

	due       bool
	repeatAt  clock.Instant // zero: no repeat is planned
	sentAt    clock.Instant // when we first said what we now await an answer to
	wait      time.Duration // after the next Hello
	roundTrip time.Duration // of the first cookie, doubled; at least firstHelloWait
	giveUpAt  clock.Instant // of a query

	refusal   wire.Refusal // the latest, unless the handshake has advanced since
	refusals  int
	refusedAt clock.Instant // first
}

const (
	firstHelloWait = 2 * time.Millisecond
	// minPeerLease keeps a peer from making us ping it without pause.
	minPeerLease = 10 * time.Millisecond
)

func (ch *Channel) params() *wire.Params {
	var features uint64
	if ch.info.ECN {
		features = wire.FeatureECN
	}
	return &wire.Params{
		Features: features,
		Endpoint: ch.cookies.EndpointName(),
		Paths:    uint8(ch.opts.Paths),
		Service:  ch.Service,
		Engines:  uint8(ch.opts.Engines),
		Port:     ch.info.LocalAddr.Port(),
		Lease:    leaseFor(ch.PeerTimeout),
		Credit:   baseCredit,
		Window:   uint64(ch.linkBuffer.share()),
		MaxMTU:   uint64(max(wire.BaseMTU, min(wire.MaxMTU, ch.info.RecvBuffer/4))),
		Rails:    ch.info.Rails[:min(len(ch.info.Rails), wire.MaxPaths)],
	}
}

// adoptHandshake takes a handshake's results. k is nil unless it was sealed.
func (c *conn) adoptHandshake(peerID uint64, p *wire.Params, k *handshake.Keys) {
	c.peerID, c.samePeer.endpoint = peerID, p.Endpoint
	c.peerECN = p.Features&wire.FeatureECN != 0
	c.peerService, c.peerEngines = p.Service, p.Engines
	if !c.paths.initiator {
		c.parent = p.Parent
	}
	// Peers choose their own ids, so the first to use one keeps it, and a second cannot take over its Resets.
	if byPeerID := &c.ch.sessions.byPeerID; byPeerID.Get(peerID) == nil {
		byPeerID.Set(peerID, c)
	}
	c.liveness.peerLease = max(p.Lease, minPeerLease)
	c.sendCredit.limit = unit.Bytes(p.Credit)
	c.paths.peerMTU = int(min(p.MaxMTU, wire.MaxMTU))
	c.paths.first.setPeerWindow(p.Window)
	c.paths.agreeOnRoutes(p)
	if k != nil {
		c.keys = c.ch.newKeys(k, c.id, c.peerID)
	}
}

// startHello begins an opening, or with a peer's id a query. Each gets a fresh
// id, so that no answer to an earlier one is taken for its own.
func (c *conn) startHello(query uint64) {
	ch := c.ch
	c.endHello()
	c.hello = &hello{conn: c, id: c.newHelloID(query), query: query, wait: firstHelloWait, roundTrip: firstHelloWait}
	ch.sessions.byID.Set(c.hello.id, c)
	if query == 0 {
		ch.sessions.byID.Delete(c.id)
		c.id = c.hello.id
		c.liveness.onAsked(ch.now)
		if ch.ports.Link != nil {
			c.hello.search.Start(ch.now)
		}
	} else {
		c.hello.giveUpAt = ch.now.Add(ch.PeerTimeout)
	}
	c.hello.claimOwnPort()
	c.hello.compose(0)
}

func (c *conn) endHello() {
	h := c.hello
	if h == nil {
		return
	}
	if h.id != c.id {
		c.ch.sessions.byID.Delete(h.id)
	}
	h.tls.Close()
	c.hello = nil
}

func (h *hello) params() *wire.Params {
	params := h.conn.ch.params()
	params.Query = h.query
	params.Private, params.Parent = h.conn.IsPrivate(), h.conn.parent
	return params
}

// compose builds the Hello, under the secret with this index if there are any.
func (h *hello) compose(secret int) {
	c, ch, params := h.conn, h.conn.ch, h.params()
	switch {
	case ch.opts.TLS != nil && h.query != 0:
		h.body.Message = binary.LittleEndian.AppendUint64(nil, h.query)
	case ch.opts.TLS != nil: // The parameters will go inside TLS.
	case ch.sealed():
		h.secret, h.wrongSecret = secret, false
		prologue := handshake.Prologue(h.id, ch.opts.Context, c.addr.Context)
		h.body.Message, h.unseal = handshake.WriteHello(ch.opts.Secrets[secret], prologue, params.Append(nil), ch.Rand)
	default:
		h.body.Message = params.Append(nil)
	}
	h.due = true
	c.Activate()
}

func (h *hello) header() wire.Header {
	ch := h.conn.ch
	return wire.Header{
		Type: wire.TypeHello, Sealed: ch.sealed(), KeyPhase: ch.opts.TLS != nil,
		To: h.conn.addr.Context, From: ch.opts.Context, Number: h.id,
	}
}

func (h *hello) send() {
	c, ch := h.conn, h.conn.ch
	header, route := h.header(), h.route()
	if !h.tls.Answered() {
		ch.sendStateless(&route, header.Append(nil, h.body.Append(nil)), c.id)
	}
	if h.tls != nil {
		h.tls.Retry(route)
	}
	ch.budget -= wire.BaseMTU
	h.due = false
	// The jitter keeps a crowd that started together from retrying together.
	jitter := time.Duration(ch.random64() % uint64(h.wait/4+1))
	h.repeatAt, h.sentAt = ch.now.Add(h.wait-jitter), cmp.Or(h.sentAt, ch.now)
	h.wait = min(2*h.wait, h.longestWait())
}

// route returns the way for the Hello. After a Reset only the peer's own port may be left.
func (h *hello) route() udpx.Route {
	if c := h.conn; c.keys.isSuspended() {
		return c.paths.best().route
	}
	return h.conn.routeToName()
}

// longestWait bounds the backoff.
func (h *hello) longestWait() time.Duration {
	c, ch := h.conn, h.conn.ch
	if h.query != 0 || h.body.Cookie != [wire.CookieLen]byte{} || h.refusals > 0 || c.icmp != nil || c.opensForStreams() { // A dial may have joined just now.
		return ch.maxBackoff()
	}
	// An address that has said nothing may not be a peer's, so it gets few Hellos, though some just before the timeout.
	waited := ch.now.Sub(h.sentAt)
	return max(ch.maxBackoff(), min(waited/2, (ch.PeerTimeout-waited-h.wait)/2))
}

// resetBackoff follows progress in a handshake of many packets.
func (h *hello) resetBackoff() {
	h.wait, h.repeatAt = h.roundTrip, h.conn.ch.now.Add(h.roundTrip)
	h.conn.wakeBy(h.repeatAt)
}

func (h *hello) expire() {
	if due(h.search.At, h.conn.ch.now) {
		h.tryNewPort()
	}
	switch ch := h.conn.ch; {
	case due(h.giveUpAt, ch.now) && h.conn.keys.isSuspended():
		h.conn.failSuspended()
	case due(h.giveUpAt, ch.now):
		h.conn.endHello()
	case due(h.repeatAt, ch.now):
		h.repeatAt = 0
		h.due = true
		if n := len(ch.opts.Secrets); h.wrongSecret && n > 1 {
			h.compose((h.secret + 1) % n)
		}
	}
}

// helloWithID returns the handshake that we have begun under an id, or nil.
func (ch *Channel) helloWithID(id uint64) *hello {
	if c := ch.sessions.byID.Get(id); c != nil && c.hello != nil && c.hello.id == id {
		return c.hello
	}
	return nil
}

// receiveHandshake takes any packet but Data.
func (ch *Channel) receiveHandshake(route udpx.Route, h *wire.Header, body []byte) drop {
	switch ours := ch.helloWithID(h.Session); {
	case h.Type == wire.TypeHello:
		return ch.handleHello(route, h, body)
	case h.Type == wire.TypeReset:
		return ch.handleReset(h)
	case h.Type == wire.TypeTLS:
		return ch.receiveTLS(route, h, body)
	case ours == nil:
		return channel.DropDuplicate
	case h.Type == wire.TypeRetry:
		return ours.handleRetry(route, wire.RetryKind(h.Number), body)
	case h.Type == wire.TypeWelcome:
		return ours.handleWelcome(route, h, body)
	default:
		ours.handleRefuse(wire.Refusal(min(h.Number, 255)))
		return ""
	}
}

func (h *hello) handleRetry(route udpx.Route, kind wire.RetryKind, body []byte) drop {
	if len(body) != wire.CookieLen {
		return channel.DropMalformed
	}
	switch cookie := [wire.CookieLen]byte(body); {
	case kind == wire.RetryForClaim:
		h.onClaimCookie(cookie)
	case h.query == 0 && route.Port != h.conn.paths.first.route.Port:
		h.onSpareAnswer(route.Port)
	case kind == wire.RetryClaimUnproved:
		h.onClaimUnproved()
		h.onRouteWorks()
	default:
		h.takeCookie(cookie)
		h.onRouteWorks()
	}
	h.conn.wakeBy(h.conn.deadline())
	return ""
}

// takeCookie answers only the first at once. Later ones come from repeated
// Hellos, or from a peer that cannot recognise its own.
func (h *hello) takeCookie(cookie [wire.CookieLen]byte) {
	if ch := h.conn.ch; h.body.Cookie == [wire.CookieLen]byte{} {
		h.roundTrip = max(firstHelloWait, min(2*ch.now.Sub(h.sentAt), ch.maxBackoff()))
		h.wait, h.sentAt = h.roundTrip, 0
		h.due = true
		h.conn.Activate()
		if ch.opts.TLS != nil {
			h.startTLS()
		}
	}
	h.body.Cookie = cookie
}

// A refusal may be forged, or answer a damaged Hello. So a sealed handshake
// believes it only after this long, and this many for each secret.
const (
	refusalWait    = time.Second
	refusalRepeats = 4
)

func refusedBecause(r wire.Refusal) string { return "it refused the session: " + r.String() }

func (h *hello) handleRefuse(r wire.Refusal) {
	c, ch := h.conn, h.conn.ch
	h.refusal, h.refusedAt = r, cmp.Or(h.refusedAt, ch.now)
	h.refusals++
	h.onRouteWorks()
	switch {
	case ch.sealed():
		h.wrongSecret = r == wire.RefusedWrongSecret
		switch {
		case h.refusals <= refusalRepeats*max(len(ch.opts.Secrets), 1) || ch.now.Sub(h.refusedAt) < refusalWait:
		case c.keys.isSuspended():
			c.failSuspended()
		case h.query == 0:
			c.timeOut()
		}
	case h.query != 0:
		c.closeForgotten()
	default:
		c.fail(channel.ErrUnreachable, refusedBecause(r))
	}
}

func (h *hello) handleWelcome(route udpx.Route, header *wire.Header, body []byte) drop {
	ch := h.conn.ch
	if header.Sealed != ch.sealed() || ch.opts.TLS != nil {
		return dropForged
	}
	var agreed *handshake.Keys
	if header.Sealed {
		body, agreed = h.unseal(body)
		if agreed == nil {
			return dropForged
		}
	}
	var params wire.Params
	if params.Parse(body) != nil || h.query == 0 && header.Number == 0 {
		return channel.DropMalformed
	}
	h.finish(route, header.Number, &params, agreed)
	return ""
}

// finish acts on the responder's parameters, which came along route.
func (h *hello) finish(route udpx.Route, peerID uint64, params *wire.Params, agreed *handshake.Keys) {
	c, ch := h.conn, h.conn.ch
	c.endHello()
	if h.query != 0 {
		if params.Query != c.queryAnswer(h.query) {
			c.closeForgotten()
		} else if c.keys.isSuspended() {
			c.keys.secret, c.keys.suspended = agreed.Secret, false // It has shown a secret, and that it has the session.
			c.Activate()
		}
		return
	}

	c.adoptHandshake(peerID, params, agreed)
	c.state, c.local, c.liveness.heardAt, c.icmp = confirming, route.Local, ch.now, nil
	first := c.paths.first
	first.sent.RTT.Guess(min(ch.now.Sub(h.sentAt), ch.maxBackoff()))
	if len(ch.info.Rails) > 1 {
		first.route.Rail, first.route.Local = route.Rail, route.Local
		for _, further := range routes.PairRails(first.route, ch.info.Rails, params.Rails) {
			c.paths.add(uint8(len(c.paths.all)), further).takeDown()
		}
	}
	c.Activate()
}

// becomeOpen follows the first packet of a session that we opened, or the ack of a recheck.
func (c *conn) becomeOpen() {
	was := c.state
	c.state, c.liveness.ackedAt = open, c.ch.now
	for _, s := range c.siblings() {
		if s.state == tentative && s.local == c.local {
			s.close(channel.ErrSuperseded)
		}
	}
	if was == confirming {
		for id := uint8(1); id < c.paths.stripes; id++ {
			if p := c.paths.addStripe(id); p != nil {
				p.onSilence()
			}
		}
		c.vouchForOthers()
		c.handler.Opened()
	}
}

func (ch *Channel) handleReset(h *wire.Header) drop {
	if ours := ch.helloWithID(h.Number); ours != nil && ours.tls.Answered() && !ours.tls.Closed() {
		ours.conn.startHello(ours.query) // The responder has lost its half of the handshake.
		return ""
	}
	c := ch.sessions.byPeerID.Get(h.Number)
	if c == nil {
		return channel.DropDuplicate
	}
	switch {
	case c.state == closing:
		c.close(channel.ErrClosed)
	case c.state == confirming:
		c.restartOpening()
	case c.paths.first.peerIsMoving():
		// The Reset may be from whoever has its old address now, who would deny the session.
	case c.state != tentative && c.hello == nil:
		c.startHello(c.peerID)
	}
	return ""
}

// restartOpening begins again, after the peer has lost its half of the handshake.
func (c *conn) restartOpening() {
	c.ch.sessions.removePeerID(c)
	c.state, c.keys = opening, nil
	c.paths.reset(c, c.paths.first.route)
	c.startHello(0)
}
