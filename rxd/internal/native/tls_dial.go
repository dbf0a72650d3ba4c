package native

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A tlsDialer is the TLS client of a hello, whose timer it relies on.
type tlsDialer struct {
	tlsExchange
	hello *hello
	name  string     // that the peer must prove
	back  udpx.Route // along which the peer's latest packet came
}

// startTLS begins the handshake. That waits for a cookie, so that an address
// where nothing answers costs no key pair and no goroutine.
func (h *hello) startTLS() {
	c, ch := h.conn, h.conn.ch
	d := &tlsDialer{hello: h, name: c.nameToDial()}
	route, params := c.routeToName(), h.params()
	request := params.Append(prologue(h.id, ch.opts.Context, c.addr.Context))
	d.tlsExchange = tlsExchange{
		ch: ch, role: d, route: route,
		header:    wire.Header{To: c.addr.Context, From: ch.opts.Context, Number: h.id},
		handshake: ch.opts.TLS.Dial(ch.localAddr(&route), route.Peer, d.name, request),
	}
	h.tls = d
	d.step(nil)
}

// dialerWithID returns the dialer whose Hello has an id, or nil.
func (ch *Channel) dialerWithID(id uint64) *tlsDialer {
	if c := ch.sessions.byID.Get(id); c != nil && c.hello != nil && c.hello.id == id {
		return c.hello.tls
	}
	return nil
}

// answered reports whether the responder has taken the Hello. d may be nil.
func (d *tlsDialer) answered() bool { return d != nil && d.header.Session != 0 }

// retry follows a silence.
func (d *tlsDialer) retry(route udpx.Route) {
	d.route = route
	if d.answered() || !d.stream.allAcked() {
		d.stream.retry()
		d.sendSoon()
	}
}

func (d *tlsDialer) receive(route udpx.Route, h *wire.Header, f *wire.Fragment) drop {
	if d.closed || d.answered() && h.Number != d.header.Session {
		return dropDuplicate
	}
	d.header.Session, d.back, d.hello.refusal = h.Number, route, wire.NotRefused
	advanced, why := d.tlsExchange.receive(f)
	if advanced {
		d.hello.resetBackoff()
		d.hello.onRouteWorks()
	}
	return why
}

// onJobEnded starts the wait for an answer over, since we have only now spoken.
func (d *tlsDialer) onJobEnded() {
	if !d.closed {
		d.hello.sentAt = d.ch.now
		d.hello.resetBackoff()
	}
}

func (d *tlsDialer) onMessage(message []byte) {
	h := d.hello
	d.send() // The last ack frees the responder's half.
	var params wire.Params
	switch {
	case len(message) > 0 && wire.Refusal(message[0]) != wire.NotRefused:
		d.onFailure(&tlsauth.Failure{Kind: tlsauth.Kind(dropRefused), Text: refusedBecause(wire.Refusal(message[0]))})
	case len(message) == 0 || params.Parse(message[1:]) != nil:
		d.onFailure(&tlsauth.Failure{Kind: tlsauth.Other, Text: "it sent malformed parameters"})
	default:
		state := d.handshake.State()
		keys := exportKeys(&state, h.id, d.header.Session)
		if h.query == 0 {
			h.conn.identity.state, h.conn.identity.proved = &state, []string{d.name}
		}
		h.finish(d.back, d.header.Session, &params, &keys)
	}
}

func (d *tlsDialer) onFailure(f *tlsauth.Failure) {
	h := d.hello
	d.send() // There is one try at telling the peer why.
	d.close()
	d.ch.Stats.Drop(string(f.Kind))
	if h.query != 0 {
		// Whoever is there has proved nothing about the session. The hello stays, so
		// that further Resets start no further handshakes.
		h.retryAt, h.due = 0, false
		return
	}
	h.conn.failHandshake(f)
}

// failHandshake ends a session whose peer has answered, but has not passed.
func (c *conn) failHandshake(f *tlsauth.Failure) {
	c.close(&channel.PeerError{Err: channel.ErrUnreachable, Cause: f.Cause, Peer: c.addr, Reason: f.Text, Heard: true})
}

// isUnderWay reports whether a timeout would be the handshake's and not the network's. d may be nil.
func (d *tlsDialer) isUnderWay() bool { return d != nil && (d.answered() || d.working) }

func (d *tlsDialer) timeOut() {
	text := fmt.Sprintf("the TLS handshake did not finish in %v", d.ch.PeerTimeout)
	if d.working {
		text += "; a callback of Config.TLS has not returned"
	}
	d.onFailure(&tlsauth.Failure{Kind: tlsauth.TimedOut, Text: text})
}

// refusalOfTLS rewords what a responder that knows nothing of TLS says to its Hello.
func refusalOfTLS(r wire.Refusal) wire.Refusal {
	switch r {
	case wire.RefusedHasNoSecret:
		return wire.RefusedHasNoCertificate
	case wire.RefusedWrongSecret:
		return wire.RefusedUsesSecret
	}
	return r
}
