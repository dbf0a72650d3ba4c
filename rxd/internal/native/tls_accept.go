package native

import (
	"bytes"
	"crypto/tls"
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

// A tlsAcceptor is the TLS server for one Hello. It only ever answers, and lasts
// until the initiator has its last byte, or for PeerTimeout.
type tlsAcceptor struct {
	tlsExchange
	key       acceptorKey
	peer      channel.Address // key.from, unless the Hello has claimed another port
	admission wire.Refusal    // an opening is refused for this, but a query is answered
	settled   bool            // the outcome has been counted or acted on

	startedAt, advancedAt clock.Instant
}

type acceptorKey struct {
	from channel.Address
	id   uint64 // the initiator's
}

// An acceptorTable holds a channel's acceptors within their bounds.
type acceptorTable struct {
	open  []*tlsAcceptor // oldest first
	byKey container.Map[acceptorKey, *tlsAcceptor]
	// These also count those that have closed while a callback still runs, which
	// bounds the goroutines too.
	total   int
	perHost container.Map[netip.Addr, int]
}

func keyOf(route udpx.Route, h *wire.Header) acceptorKey {
	return acceptorKey{channel.Address{AddrPort: route.Peer, Context: h.From}, h.Number}
}

func (t *acceptorTable) find(route udpx.Route, h *wire.Header) *tlsAcceptor {
	return t.byKey.Get(keyOf(route, h))
}

// makeRoom reports whether a host may begin a handshake, and ends a stalled one if that lets it.
func (t *acceptorTable) makeRoom(now clock.Instant, host netip.Addr) bool {
	hostFull := t.perHost.Get(host) >= maxAcceptorsPerHost
	if !hostFull && t.total < maxAcceptors {
		return true
	}
	for _, a := range t.open {
		if !a.working && now.Sub(a.advancedAt) >= stallTime && (!hostFull || a.key.from.Addr() == host) {
			a.giveUp()
			return true
		}
	}
	return false
}

func (t *acceptorTable) add(a *tlsAcceptor) {
	t.open = append(t.open, a)
	t.byKey.Set(a.key, a)
	t.count(a, 1)
}

func (t *acceptorTable) count(a *tlsAcceptor, change int) {
	host := a.key.from.Addr()
	t.total += change
	t.perHost.Set(host, t.perHost.Get(host)+change)
	if t.perHost.Get(host) == 0 {
		t.perHost.Delete(host)
	}
}

// remove ends an acceptor, which may be nil or have ended.
func (t *acceptorTable) remove(a *tlsAcceptor) {
	if a == nil || t.byKey.Get(a.key) != a {
		return
	}
	a.close()
	i := slices.Index(t.open, a)
	t.open = slices.Delete(t.open, i, i+1)
	t.byKey.Delete(a.key)
	if !a.working {
		t.count(a, -1)
	}
}

func (t *acceptorTable) removeIf(ends func(*tlsAcceptor) bool) {
	for _, a := range slices.Clone(t.open) {
		if ends(a) {
			t.remove(a)
		}
	}
}

func (t *acceptorTable) deadline() clock.Instant {
	if len(t.open) == 0 {
		return clock.Never
	}
	oldest := t.open[0]
	return oldest.startedAt.Add(oldest.ch.PeerTimeout)
}

func (t *acceptorTable) expire(now clock.Instant) (fired bool) {
	for t.deadline() <= now {
		t.open[0].giveUp()
		fired = true
	}
	return fired
}

// acceptTLS takes a Hello that has proved its address and asks for TLS.
func (ch *Channel) acceptTLS(route udpx.Route, h *wire.Header, peer channel.Address) drop {
	key := keyOf(route, h)
	if a := ch.acceptors.byKey.Get(key); a != nil {
		return dropDuplicate
	}
	// A peer with a session may only be asking about it, which TLS will tell.
	admission := ch.admit(peer)
	if admission != wire.NotRefused && ch.sessions.byAddr.Get(sessionKey{Address: peer}) == nil {
		ch.refuse(route, h, admission)
		return dropRefused
	}
	if !ch.acceptors.makeRoom(ch.now, key.from.Addr()) {
		return dropTooManyHandshakes
	}
	a := &tlsAcceptor{key: key, peer: peer, admission: admission, startedAt: ch.now, advancedAt: ch.now}
	a.tlsExchange = tlsExchange{
		ch: ch, role: a, route: route,
		header:    wire.Header{To: h.From, From: h.To, Session: h.Number, Number: ch.newID()},
		handshake: ch.opts.TLS.Accept(ch.localAddr(&route), route.Peer),
	}
	ch.acceptors.add(a)
	return ""
}

func (a *tlsAcceptor) receive(f *wire.Fragment) drop {
	advanced, why := a.tlsExchange.receive(f)
	if advanced {
		a.advancedAt = a.ch.now
	}
	if a.settled && a.stream.allAcked() {
		a.ch.acceptors.remove(a)
	}
	return why
}

func (a *tlsAcceptor) onJobEnded() {
	a.advancedAt = a.ch.now
	if a.closed {
		a.ch.acceptors.count(a, -1)
	}
}

func (a *tlsAcceptor) onFailure(f *tlsauth.Failure) {
	a.settled = true
	a.ch.Stats.Drop(string(f.Kind))
	a.ch.opts.OnRejected(a.peer, f)
	if a.stream.allAcked() || a.closed { // There is no alert to deliver.
		a.ch.acceptors.remove(a)
	}
}

func (a *tlsAcceptor) giveUp() {
	if !a.settled {
		a.onFailure(&tlsauth.Failure{
			Kind: tlsauth.TimedOut,
			Text: fmt.Sprintf("its TLS handshake had not finished after %v", a.ch.now.Sub(a.startedAt).Round(time.Millisecond)),
		})
	}
	a.ch.acceptors.remove(a)
}

func (a *tlsAcceptor) onMessage(message []byte) {
	ch := a.ch
	var theirs wire.Params
	message, bound := bytes.CutPrefix(message, prologue(a.key.id, a.key.from.Context, ch.opts.Context))
	if !bound || theirs.Parse(message) != nil {
		a.onFailure(&tlsauth.Failure{Kind: tlsauth.Other, Text: "its parameters are malformed, or belong to another Hello"})
		return
	}
	if theirs.Query != 0 {
		a.answer(wire.NotRefused, &theirs)
		return
	}
	state := a.handshake.State()
	names := ch.opts.ExpectedNames(a.peer)
	if len(names) == 0 || theirs.Private {
		a.open(&theirs, &state, nil)
		return
	}
	// It would replace the session of an inserted peer, so it must be one.
	var failure *tlsauth.Failure
	a.offload(func() {
		names = slices.DeleteFunc(names, func(name string) bool {
			failure = ch.opts.TLS.CheckAsDialled(state, name)
			return failure != nil
		})
	}, func() {
		if len(names) == 0 {
			failure.Text += ", and this endpoint has inserted its address"
			a.answer(wire.RefusedUnexpectedPeer, &theirs)
			a.onFailure(failure)
			return
		}
		a.open(&theirs, &state, names)
	})
}

// open makes the session tentative. The peer has passed as a client, and under the names.
func (a *tlsAcceptor) open(theirs *wire.Params, state *tls.ConnectionState, names []string) {
	ch, refusal := a.ch, a.admission
	if ch.draining {
		refusal = wire.RefusedClosing
	}
	a.answer(refusal, theirs)
	if refusal != wire.NotRefused {
		ch.Stats.Drop(string(dropRefused))
		return
	}
	keys := exportKeys(state, a.key.id, a.header.Number)
	keys.send, keys.recv = keys.recv, keys.send
	c := ch.newTentative(keyFor(a.peer, a.key.id, theirs), a.route, a.header.Number)
	c.adoptHandshake(a.key.id, theirs, &keys)
	c.identity.state, c.identity.proved = state, names
}

func (a *tlsAcceptor) answer(refusal wire.Refusal, theirs *wire.Params) {
	message := []byte{byte(refusal)}
	if refusal == wire.NotRefused {
		ours := a.ch.answerParams(theirs)
		message = ours.Append(message)
	}
	a.settled = true
	if !a.write(a.handshake.Answer(message)) {
		a.close()
		a.onFailure(errChainTooLong)
	}
}
