package handshake

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// A Dialer is the TLS client for one Hello. It has no timer, and relies on that of the Hello.
type Dialer struct {
	exchange
	owner Owner
	back  udpx.Route // along which the peer's latest packet came
}

// An Owner hears how its Dialer fares. Its methods run in the poll.
type Owner interface {
	// OnTLSSpoken says that we have only now had more to say.
	OnTLSSpoken()
	// OnTLSPassed takes the result, which came along route.
	OnTLSPassed(route udpx.Route, r *Result)
	OnTLSFailed(*tlsauth.Failure)
}

// Dial begins the client's half of a handshake, for the Hello with this header. The
// client is what start returns when it is given the request to carry.
func (t *TLS) Dial(owner Owner, route udpx.Route, hello *wire.Header, ours *wire.Params, start func(request []byte) *tlsauth.Handshake) *Dialer {
	d := &Dialer{owner: owner}
	d.exchange = exchange{
		all: t, role: d, route: route,
		header:    wire.Header{To: hello.To, From: hello.From, Number: hello.Number},
		handshake: start(ours.Append(Prologue(hello.Number, hello.From, hello.To))),
	}
	d.step(nil)
	return d
}

// Answered reports whether the responder has taken the Hello. d may be nil.
func (d *Dialer) Answered() bool { return d != nil && d.header.Session != 0 }

// Closed reports whether the handshake has ended.
func (d *Dialer) Closed() bool { return d.closed }

// IsUnderWay reports whether a timeout would be the handshake's and not the network's. d may be nil.
func (d *Dialer) IsUnderWay() bool { return d != nil && (d.Answered() || d.working) }

// Retry follows a silence.
func (d *Dialer) Retry(route udpx.Route) {
	d.route = route
	if d.Answered() || !d.buffer.allAcked() {
		d.buffer.retry()
		d.sendSoon()
	}
}

// Receive takes a TLS packet, and reports whether the handshake has advanced. Unless
// drop is empty, it is the key of Stats.Drops for a packet that was not taken.
func (d *Dialer) Receive(route udpx.Route, h *wire.Header, f *wire.Fragment) (advanced bool, drop string) {
	if d.closed || d.Answered() && h.Number != d.header.Session {
		return false, channel.DropDuplicate
	}
	d.header.Session, d.back = h.Number, route
	return d.receive(f)
}

// TimeOut fails a handshake that is under way.
func (d *Dialer) TimeOut() {
	text := fmt.Sprintf("the TLS handshake did not finish in %v", d.all.timeout)
	if d.working {
		text += "; a callback of Config.TLS has not returned"
	}
	d.onFailure(&tlsauth.Failure{Kind: tlsauth.TimedOut, Text: text})
}

func (d *Dialer) onJobEnded(clock.Instant) {
	if !d.closed {
		d.owner.OnTLSSpoken()
	}
}

func (d *Dialer) onMessage(message []byte) {
	d.send() // The last ack frees the responder's half.
	r := Result{PeerID: d.header.Session}
	switch {
	case len(message) > 0 && wire.Refusal(message[0]) != wire.NotRefused:
		d.onFailure(&tlsauth.Failure{Kind: channel.DropRefused, Text: RefusedBecause(wire.Refusal(message[0]))})
	case len(message) == 0 || r.Params.Parse(message[1:]) != nil:
		d.onFailure(&tlsauth.Failure{Kind: tlsauth.Other, Text: "it sent malformed parameters"})
	default:
		r.Proof = d.handshake.Proof()
		r.Keys = exportKeys(&r.Proof.State, d.header.Number, r.PeerID)
		d.owner.OnTLSPassed(d.back, &r)
	}
}

func (d *Dialer) onFailure(f *tlsauth.Failure) {
	d.send() // There is one try at telling the peer why.
	d.Close()
	d.owner.OnTLSFailed(f)
}
