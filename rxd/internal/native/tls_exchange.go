package native

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/tlsauth"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// With certificates, a Hello only proves the initiator's address. The two sides
// then run TLS over a tlsStream, and send inside it the parameters that a Hello
// and a Welcome would carry. A tlsDialer and a tlsAcceptor are the two roles.

// A TLSHost is what a channel with certificates needs of its endpoint.
type TLSHost interface {
	// Offload runs job on another goroutine, and afterwards done in the poll.
	Offload(job func(), done func(now clock.Instant))
	// ExpectedNames returns the names under which the application has inserted an
	// address. If there are any, a peer that dials from there must prove one.
	ExpectedNames(channel.Address) []string
	// OnRejected reports why a peer's handshake opened no session.
	OnRejected(from channel.Address, err error)
	Now() clock.Instant
}

// The kinds of tlsauth.Failure are drops too.
const (
	dropNoCertificate              = drop(tlsauth.NoCertificate)
	dropUnexpectedCertificate drop = "unexpected_certificate"
	dropTooManyHandshakes     drop = "too_many_handshakes"
)

// A tlsExchange is what the roles have in common. It passes bytes between the
// network and crypto/tls, which it runs off the poll.
type tlsExchange struct {
	ch        *Channel
	route     udpx.Route
	header    wire.Header // of our packets; Session is zero until the peer's id is known
	stream    tlsStream
	handshake *tlsauth.Handshake
	role      tlsRole

	working bool // a job is running off the poll
	done    bool // TLS takes no more bytes
	closed  bool
	queued  bool // it is in ch.tlsUnsent
}

// A tlsRole follows an exchange. Its methods run in the poll.
type tlsRole interface {
	// onMessage takes the peer's message, which ends a handshake that has passed.
	onMessage(message []byte)
	onFailure(*tlsauth.Failure)
	// onJobEnded comes after each job, even once the exchange has closed.
	onJobEnded()
}

var errChainTooLong = &tlsauth.Failure{
	Kind: tlsauth.Other,
	Text: fmt.Sprintf("this endpoint's certificates take more than the %d KiB of a handshake", wire.MaxTLSBytes>>10),
}

// receive takes a fragment, and reports whether the exchange has advanced.
func (x *tlsExchange) receive(f *wire.Fragment) (advanced bool, why drop) {
	advanced, why = x.stream.receive(f)
	x.sendSoon()
	x.feed()
	return advanced, why
}

// feed gives TLS the bytes that have arrived, if it is waiting for them.
func (x *tlsExchange) feed() {
	if !x.working && !x.done && x.stream.inOrder() > x.stream.taken {
		x.step(x.stream.take())
	}
}

func (x *tlsExchange) step(input []byte) {
	var progress tlsauth.Progress
	x.offload(func() { progress = x.handshake.Step(input) }, func() { x.handleProgress(&progress) })
}

// offload runs job off the poll, and then then, unless the exchange has closed meanwhile.
func (x *tlsExchange) offload(job, then func()) {
	x.working = true
	x.ch.opts.Offload(job, func(now clock.Instant) {
		x.ch.now, x.working = now, false
		x.role.onJobEnded()
		if !x.closed {
			then()
		}
	})
}

func (x *tlsExchange) handleProgress(p *tlsauth.Progress) {
	x.done = p.Done
	if !x.write(p.Output) {
		x.close()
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

func (x *tlsExchange) write(b []byte) (fits bool) {
	x.sendSoon()
	return x.stream.write(b)
}

// sendSoon leaves the sending to the next Transmit, so that one ack covers a burst.
func (x *tlsExchange) sendSoon() {
	if !x.queued {
		x.queued = true
		x.ch.tlsUnsent = append(x.ch.tlsUnsent, x)
	}
}

func (ch *Channel) transmitTLS() {
	if len(ch.tlsUnsent) == 0 {
		return
	}
	for _, x := range ch.tlsUnsent {
		x.queued = false
		x.send()
	}
	ch.tlsUnsent = nil
}

func (x *tlsExchange) send() {
	var packet []byte
	for !x.closed {
		f, ok := x.stream.next()
		if !ok {
			return
		}
		packet = f.AppendPacket(packet[:0], x.header)
		x.ch.sendStateless(&x.route, packet, 0)
	}
}

func (x *tlsExchange) close() {
	x.closed = true
	x.handshake.Close()
}

// localAddr returns our address on a route, as far as it is known.
func (ch *Channel) localAddr(route *udpx.Route) netip.AddrPort {
	if route.Local.IsValid() {
		return netip.AddrPortFrom(route.Local, ch.info.LocalAddr.Port())
	}
	return ch.info.LocalAddr
}

// exportKeys returns the keys of a session as its initiator sees them. They are
// bound to both ids, and through the handshake to both sides' parameters.
func exportKeys(state *tls.ConnectionState, initiatorID, responderID uint64) trafficKeys {
	context := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, initiatorID), responderID)
	b, err := state.ExportKeyingMaterial("EXPORTER-udpfab-rxd", context, 2*wire.KeyLen)
	if err != nil {
		panic(err) // TLS 1.3 without renegotiation can always export.
	}
	return trafficKeys{send: [wire.KeyLen]byte(b), recv: [wire.KeyLen]byte(b[wire.KeyLen:])}
}

// receiveTLS takes a TLS packet for either role.
func (ch *Channel) receiveTLS(route udpx.Route, h *wire.Header, body []byte) drop {
	var f wire.Fragment
	if f.Parse(h, body) != nil || h.Number == 0 {
		return dropMalformed
	}
	if d := ch.dialerWithID(h.Session); d != nil {
		return d.receive(route, h, &f)
	}
	if a := ch.acceptors.find(route, h); a != nil && (h.Session == 0 || h.Session == a.header.Number) {
		return a.receive(&f)
	}
	if h.Session != 0 && f.Again {
		// Only an initiator asks, and it must start over now that we have lost our half.
		ch.sendBack(route, h, wire.Header{Type: wire.TypeReset, Number: h.Number}, nil)
	}
	return dropDuplicate
}
