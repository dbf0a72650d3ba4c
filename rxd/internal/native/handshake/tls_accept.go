package handshake

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxAcceptors bounds the TLS handshakes that peers have under way with us.
	// One host may take only a quarter, so that it cannot shut the others out.
	maxAcceptors        = 1024
	maxAcceptorsPerHost = maxAcceptors / 4
	// A handshake that has not advanced for stallTime makes way for a new one. If
	// any could, a crowd would end each other's handshakes before one finished.
	stallTime = time.Second
)

// A Request is a Hello that has proved its address and asks for TLS.
type Request struct {
	Route     udpx.Route
	Hello     wire.Header
	Local     netip.AddrPort
	Peer      channel.Address // its source, unless it has claimed another port
	ID        uint64          // ours for the session
	Admission wire.Refusal    // an opening is refused for this, but a query is answered
}

// An acceptor is the TLS server for one Request. It only ever answers, and lasts
// until the initiator has its last byte, or for the timeout.
type acceptor struct {
	exchange
	request Request
	key     acceptorKey
	settled bool // the outcome has been counted or acted on

	startedAt, advancedAt clock.Instant
}

type acceptorKey struct {
	from channel.Address
	id   uint64 // the initiator's
}

// An acceptorTable holds an endpoint's acceptors within their bounds.
type acceptorTable struct {
	open  []*acceptor // oldest first
	byKey container.Map[acceptorKey, *acceptor]
	// These also count those that have closed while a callback still runs, which
	// bounds the goroutines too.
	total   int
	perHost container.Map[netip.Addr, int]
}

func keyOf(route udpx.Route, h *wire.Header) acceptorKey {
	return acceptorKey{channel.Address{AddrPort: route.Peer, Context: h.From}, h.Number}
}

func (t *acceptorTable) makeRoom(now clock.Instant, host netip.Addr) bool {
	hostFull := t.perHost.Get(host) >= maxAcceptorsPerHost
	if !hostFull && t.total < maxAcceptors {
		return true
	}
	for _, a := range t.open {
		if !a.working && now.Sub(a.advancedAt) >= stallTime && (!hostFull || a.key.from.Addr() == host) {
			a.giveUp(now)
			return true
		}
	}
	return false
}

func (t *acceptorTable) add(a *acceptor) {
	t.open = append(t.open, a)
	t.byKey.Set(a.key, a)
	t.count(a, 1)
}

func (t *acceptorTable) count(a *acceptor, change int) {
	host := a.key.from.Addr()
	t.total += change
	t.perHost.Set(host, t.perHost.Get(host)+change)
	if t.perHost.Get(host) == 0 {
		t.perHost.Delete(host)
	}
}

// remove ends an acceptor, which may be nil or have ended.
func (t *acceptorTable) remove(a *acceptor) {
	if a == nil || t.byKey.Get(a.key) != a {
		return
	}
	a.Close()
	i := slices.Index(t.open, a)
	t.open = slices.Delete(t.open, i, i+1)
	t.byKey.Delete(a.key)
	if !a.working {
		t.count(a, -1)
	}
}

// IsAccepting reports whether the Hello with this header has a handshake under way.
func (t *TLS) IsAccepting(route udpx.Route, hello *wire.Header) bool {
	return t.acceptors.byKey.Get(keyOf(route, hello)) != nil
}

// MakeRoom reports whether a host may begin a handshake, and ends a stalled one if that lets it.
func (t *TLS) MakeRoom(now clock.Instant, host netip.Addr) bool {
	return t.acceptors.makeRoom(now, host)
}

// Accept begins the server's half of a handshake, once MakeRoom has allowed it.
func (t *TLS) Accept(now clock.Instant, r *Request) {
	a := &acceptor{request: *r, key: keyOf(r.Route, &r.Hello), startedAt: now, advancedAt: now}
	a.exchange = exchange{
		all: t, role: a, route: r.Route,
		header:    wire.Header{To: r.Hello.From, From: r.Hello.To, Session: r.Hello.Number, Number: r.ID},
		handshake: t.policy.Accept(r.Local, r.Route.Peer),
	}
	t.acceptors.add(a)
}

// Receive takes a TLS packet from an initiator, and reports whether it belongs to
// a handshake. The drop is as for Dialer.Receive.
func (t *TLS) Receive(now clock.Instant, route udpx.Route, h *wire.Header, f *wire.Fragment) (found bool, drop string) {
	a := t.acceptors.byKey.Get(keyOf(route, h))
	if a == nil || h.Session != 0 && h.Session != a.header.Number {
		return false, channel.DropDuplicate
	}
	advanced, drop := a.receive(f)
	if advanced {
		a.advancedAt = now
	}
	if a.settled && a.buffer.allAcked() {
		t.acceptors.remove(a)
	}
	return true, drop
}

// OnConfirmed ends the handshake, if any, of a session whose first packet has come.
func (t *TLS) OnConfirmed(from channel.Address, peerID uint64) {
	t.acceptors.remove(t.acceptors.byKey.Get(acceptorKey{from, peerID}))
}

// StopAccepting ends the handshakes of the peers that ends selects.
func (t *TLS) StopAccepting(ends func(peer channel.Address) bool) {
	for _, a := range slices.Clone(t.acceptors.open) {
		if ends(a.request.Peer) {
			t.acceptors.remove(a)
		}
	}
}

// Deadline returns when the oldest handshake that a peer has begun times out.
func (t *TLS) Deadline() clock.Instant {
	if len(t.acceptors.open) == 0 {
		return clock.Never
	}
	return t.acceptors.open[0].startedAt.Add(t.timeout)
}

// Expire ends those that have timed out, and reports whether there were any.
func (t *TLS) Expire(now clock.Instant) (fired bool) {
	for t.Deadline() <= now {
		t.acceptors.open[0].giveUp(now)
		fired = true
	}
	return fired
}

func (a *acceptor) onJobEnded(now clock.Instant) {
	a.advancedAt = now
	if a.closed {
		a.all.acceptors.count(a, -1)
	}
}

func (a *acceptor) onFailure(f *tlsauth.Failure) {
	a.settled = true
	a.all.host.Reject(a.request.Peer, f)
	if a.buffer.allAcked() || a.closed { // There is no alert to deliver.
		a.all.acceptors.remove(a)
	}
}

func (a *acceptor) giveUp(now clock.Instant) {
	if !a.settled {
		a.onFailure(&tlsauth.Failure{
			Kind: tlsauth.TimedOut,
			Text: fmt.Sprintf("its TLS handshake had not finished after %v", now.Sub(a.startedAt).Round(time.Millisecond)),
		})
	}
	a.all.acceptors.remove(a)
}

func (a *acceptor) onMessage(message []byte) {
	hello := &a.request.Hello
	r := &Result{PeerID: hello.Number}
	message, bound := bytes.CutPrefix(message, Prologue(hello.Number, hello.From, hello.To))
	if !bound || r.Params.Parse(message) != nil {
		a.onFailure(&tlsauth.Failure{Kind: tlsauth.Other, Text: "its parameters are malformed, or belong to another Hello"})
		return
	}
	if r.Params.Query != 0 {
		a.answer(wire.NotRefused, &r.Params)
		return
	}
	r.Proof = a.handshake.Proof()
	if !r.Params.Private {
		r.Names = a.all.host.ExpectedNames(a.request.Peer)
	}
	if len(r.Names) == 0 {
		a.open(r)
		return
	}
	// It would replace the session of an inserted peer, so it must be one.
	var failure *tlsauth.Failure
	a.offload(func() {
		r.Names = slices.DeleteFunc(r.Names, func(name string) bool {
			failure = a.all.policy.CheckAsDialled(r.Proof.State, name)
			return failure != nil
		})
	}, func() {
		if len(r.Names) > 0 {
			a.open(r)
			return
		}
		failure.Text += ", and this endpoint has inserted its address"
		a.answer(wire.RefusedUnexpectedPeer, &r.Params)
		a.onFailure(failure)
	})
}

func (a *acceptor) open(r *Result) {
	theirs := exportKeys(&r.Proof.State, r.PeerID, a.request.ID)
	r.Keys = Keys{Send: theirs.Recv, Recv: theirs.Send}
	refusal := a.all.host.Open(&a.request, r)
	a.answer(refusal, &r.Params)
}

func (a *acceptor) answer(refusal wire.Refusal, theirs *wire.Params) {
	message := []byte{byte(refusal)}
	if refusal == wire.NotRefused {
		ours := a.all.host.Answer(theirs)
		message = ours.Append(message)
	}
	a.settled = true
	if !a.write(a.handshake.Answer(message)) {
		a.Close()
		a.onFailure(errChainTooLong)
	}
}
