package handshake

import (
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// TLS holds the Exchanges of an endpoint, and keeps those that peers begin within their bounds.
type TLS struct {
	// Timeout is how long one that a peer has begun may take.
	Timeout time.Duration
	// Offload runs job on another goroutine, and afterwards done in the poll.
	Offload func(job func(), done func(now clock.Instant))
	// Send sends any number of packets, of which all but the last have wire.MinMTU bytes.
	Send func(route *udpx.Route, train []byte, token uint64)

	// accepted has the oldest first. One that has closed stays while a callback still
	// runs, which bounds the goroutines too.
	accepted []*Exchange
	active   []*Exchange // those for the next Transmit to visit; a second visit finds nothing to do
}

const (
	// maxAccepted bounds the handshakes that peers have under way with us.
	// One host may take only a quarter, so that it cannot shut the others out.
	maxAccepted        = 1024
	maxAcceptedPerHost = maxAccepted / 4
	// A handshake that has not advanced for stallTime makes way for a new one. If
	// any could, a crowd would end each other's handshakes before one finished.
	stallTime = time.Second
)

// Dial begins the client's half of a handshake.
func (t *TLS) Dial(now clock.Instant, x *Exchange) {
	x.all, x.startedAt, x.dialled = t, now, true
	x.step(nil)
}

// Accept begins the server's half, once MakeRoom has allowed it.
func (t *TLS) Accept(now clock.Instant, x *Exchange) {
	x.all, x.startedAt, x.advancedAt = t, now, now
	t.accepted = append(t.accepted, x)
}

// MakeRoom reports whether a host may begin a handshake, and ends a stalled one if that lets it.
func (t *TLS) MakeRoom(now clock.Instant, host netip.Addr) bool {
	ofHost := 0
	for _, x := range t.accepted {
		if x.Peer.Addr() == host {
			ofHost++
		}
	}
	if ofHost < maxAcceptedPerHost && len(t.accepted) < maxAccepted {
		return true
	}
	for _, x := range t.accepted {
		if !x.working && now.Sub(x.advancedAt) >= stallTime && (ofHost < maxAcceptedPerHost || x.Peer.Addr() == host) {
			x.TimeOut(now)
			return true
		}
	}
	return false
}

// Find returns the handshake that an initiator has begun from an address and context, or nil.
func (t *TLS) Find(from netip.AddrPort, context uint8, peerID uint64) *Exchange {
	for _, x := range t.accepted {
		if x.Header.Session == peerID && x.Route.Peer == from && x.Peer.Context == context && !x.closed {
			return x
		}
	}
	return nil
}

// StopAccepting ends the handshakes of the peers that ends selects.
func (t *TLS) StopAccepting(ends func(peer channel.Address) bool) {
	for _, x := range slices.Clone(t.accepted) {
		if ends(x.Peer) {
			x.Close()
		}
	}
}

func (t *TLS) forgetClosed() {
	t.accepted = slices.DeleteFunc(t.accepted, func(x *Exchange) bool { return x.closed && !x.working })
}

// Deadline returns when the oldest handshake that is open times out.
func (t *TLS) Deadline() clock.Instant {
	for _, x := range t.accepted {
		if !x.closed {
			return x.startedAt.Add(t.Timeout)
		}
	}
	return clock.Never
}

// Expire ends the handshakes that have timed out, and reports whether there were any.
func (t *TLS) Expire(now clock.Instant) (fired bool) {
	for ; t.Deadline() <= now; fired = true {
		oldest := slices.IndexFunc(t.accepted, func(x *Exchange) bool { return !x.closed })
		t.accepted[oldest].TimeOut(now)
	}
	return fired
}

// Transmit has the handshakes act on what has arrived, and send what they have to say.
func (t *TLS) Transmit() {
	for _, x := range t.active {
		x.visit()
	}
	t.active = nil
}
