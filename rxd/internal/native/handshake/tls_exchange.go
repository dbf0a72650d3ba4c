package handshake

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// TLS runs the handshakes of an endpoint with certificates. A Hello then only proves
// the initiator's address. The two sides run TLS over a tlsBuffer, and send inside it
// the parameters that a Hello and a Welcome would carry.
type TLS struct {
	host      Host
	policy    *tlsauth.Policy
	timeout   time.Duration
	acceptors acceptorTable
	unsent    []*exchange // those that may have something to send
}

// A Host is what TLS handshakes need of their endpoint.
type Host interface {
	// Offload runs job on another goroutine, and afterwards done in the poll.
	Offload(job func(), done func(now clock.Instant))
	Send(route *udpx.Route, packet []byte)

	// ExpectedNames returns the names under which the application has inserted an
	// address. If there are any, a peer that dials from there must prove one.
	ExpectedNames(channel.Address) []string
	// Answer returns our parameters for an initiator that has sent these.
	Answer(theirs *wire.Params) wire.Params
	// Open makes a tentative session for an initiator that has passed, or refuses it.
	Open(*Request, *Result) wire.Refusal
	// Reject reports why a peer's handshake has opened no session.
	Reject(from channel.Address, f *tlsauth.Failure)
}

// A Result is what a TLS handshake has agreed.
type Result struct {
	PeerID uint64
	Params wire.Params // the peer's
	Keys   Keys
	Proof  *tlsauth.Proof
	Names  []string // that an initiator has proved
}

// NewTLS returns the handshakes of an endpoint, each of which may take up to timeout.
// An endpoint without certificates has a nil policy, and neither dials nor accepts.
func NewTLS(host Host, policy *tlsauth.Policy, timeout time.Duration) TLS {
	return TLS{host: host, policy: policy, timeout: timeout}
}

// An exchange is what the roles have in common. It passes bytes between the
// network and crypto/tls, which it runs off the poll.
type exchange struct {
	all       *TLS
	route     udpx.Route
	header    wire.Header // of our packets; Session is zero until the peer's id is known
	buffer    tlsBuffer
	handshake *tlsauth.Handshake
	role      role

	working bool // a job is running off the poll
	done    bool // TLS takes no more bytes
	closed  bool
	queued  bool // it is in all.unsent
}

// A role follows an exchange. Its methods run in the poll.
type role interface {
	// onMessage takes the peer's message, which ends a handshake that has passed.
	onMessage(message []byte)
	onFailure(*tlsauth.Failure)
	// onJobEnded comes after each job, even once the exchange has closed.
	onJobEnded(now clock.Instant)
}

var errChainTooLong = &tlsauth.Failure{
	Kind: tlsauth.Other,
	Text: fmt.Sprintf("this endpoint's certificates take more than the %d KiB of a handshake", wire.MaxTLSBytes>>10),
}

// receive takes a fragment, and reports whether the exchange has advanced.
func (x *exchange) receive(f *wire.Fragment) (advanced bool, drop string) {
	advanced, drop = x.buffer.receive(f)
	x.sendSoon()
	x.feed()
	return advanced, drop
}

// feed gives TLS the bytes that have arrived, if it is waiting for them.
func (x *exchange) feed() {
	if !x.working && !x.done && x.buffer.inOrder() > x.buffer.taken {
		x.step(x.buffer.take())
	}
}

func (x *exchange) step(input []byte) {
	var progress tlsauth.Progress
	x.offload(func() { progress = x.handshake.Step(input) }, func() { x.handleProgress(&progress) })
}

// offload runs job off the poll, and then then, unless the exchange has closed meanwhile.
func (x *exchange) offload(job, then func()) {
	x.working = true
	x.all.host.Offload(job, func(now clock.Instant) {
		x.working = false
		x.role.onJobEnded(now)
		if !x.closed {
			then()
		}
	})
}

func (x *exchange) handleProgress(p *tlsauth.Progress) {
	x.done = p.Done
	if !x.write(p.Output) {
		x.Close()
		x.role.onFailure(errChainTooLong)
		return
	}
	switch {
	case p.Failure != nil:
		x.role.onFailure(p.Failure)
	case p.Done:
		x.role.onMessage(p.Message)
	default:
		x.feed()
	}
}

func (x *exchange) write(b []byte) (fits bool) {
	x.sendSoon()
	return x.buffer.write(b)
}

// sendSoon leaves the sending to the next Transmit, so that one ack covers a burst.
func (x *exchange) sendSoon() {
	if !x.queued {
		x.queued = true
		x.all.unsent = append(x.all.unsent, x)
	}
}

// Transmit sends what the handshakes have to say.
func (t *TLS) Transmit() {
	if len(t.unsent) == 0 {
		return
	}
	for _, x := range t.unsent {
		x.queued = false
		x.send()
	}
	t.unsent = nil
}

func (x *exchange) send() {
	var packet []byte
	for !x.closed {
		f, ok := x.buffer.next()
		if !ok {
			return
		}
		packet = f.AppendPacket(packet[:0], x.header)
		x.all.host.Send(&x.route, packet)
	}
}

// Close ends the handshake, and cancels the context of its callbacks.
func (x *exchange) Close() {
	x.closed = true
	x.handshake.Close()
}

// exportKeys returns the keys of a session as its initiator sees them. They are
// bound to both ids, and through the handshake to both sides' parameters.
func exportKeys(state *tls.ConnectionState, initiatorID, responderID uint64) Keys {
	context := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, initiatorID), responderID)
	b, err := state.ExportKeyingMaterial("EXPORTER-udpfab-rxd", context, 2*wire.KeyLen)
	if err != nil {
		panic(err) // TLS 1.3 without renegotiation can always export.
	}
	return Keys{Send: [wire.KeyLen]byte(b), Recv: [wire.KeyLen]byte(b[wire.KeyLen:])}
}
