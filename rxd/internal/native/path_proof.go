package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A proof is a challenge to an address, which gets no traffic until it has
// answered: a rail that the peer advertised, a rail that has died, or a new
// address that the peer's packets come from.
type proof struct {
	route udpx.Route
	value uint64
	since clock.Instant
	due   bool

	// An address that we chose is challenged on a timer, while the session is in use.
	chosen  bool
	retryAt clock.Instant
	wait    time.Duration
	// One that spoke first may be forged, so it gets no more bytes than it sent.
	earned unit.Bytes
}

const (
	// challengeLen leaves room in the answer for a challenge in return.
	challengeLen = 2 * 9
	minProofWait = 2 * time.Millisecond
	maxProofWait = 100 * time.Millisecond
)

// takeDown takes p out of use until its address answers a challenge.
func (p *path) takeDown() {
	p.up = false
	p.challenge()
}

// challenge begins a proof of the path's own route.
func (p *path) challenge() {
	ch := p.conn.ch
	p.proof = &proof{route: p.route, value: ch.random64(), since: ch.now, due: true, chosen: true, wait: minProofWait}
}

// challengeAt returns when the proof's challenge is repeated, or zero. An idle
// session has no use for the path, and stays silent.
func (p *path) challengeAt() clock.Instant {
	if c := p.conn; p.proof != nil && (c.liveness.awaitsAck() || c.busy()) {
		return p.proof.retryAt
	}
	return 0
}

// sendChallenge sends the proof's challenge if it is due.
func (p *path) sendChallenge() {
	c, pr := p.conn, p.proof
	if !p.up {
		p.acks.Postpone() // They go with the first packet after the proof.
	}
	size := unit.Bytes(wire.HeaderLen + challengeLen + c.keys.tagLen())
	if !pr.due || c.state < rechecking || !pr.chosen && pr.earned < size {
		return
	}
	pr.due = false
	if pr.chosen {
		pr.retryAt = c.ch.now.Add(pr.wait)
		pr.wait = min(2*pr.wait, maxProofWait)
	} else {
		pr.earned -= size
	}
	p.sendChallengeOn(&pr.route, pr.value)
}

func (p *path) sendChallengeOn(route *udpx.Route, value uint64) {
	p.sendUntracked(route, wire.Pad(wire.AppendChallenge(p.conn.ch.scratch, value), challengeLen))
}

// checkRoute handles a packet that comes from a new address or is part of a proof.
func (p *path) checkRoute(from udpx.Route, h *wire.Header, f *wire.Frames) {
	ch := p.conn.ch
	from.Context = p.conn.addr.Context
	if f.Has&wire.HasResponse != 0 && f.Response != 0 && f.Response == p.search.Token && from.Peer == p.route.Peer {
		p.onDrawAnswered(from.Port)
		return
	}
	if p.hasLeft(from) {
		return // Answering a challenge there would move the peer's end before we have chosen.
	}
	if pr := p.proof; pr != nil && f.Has&wire.HasResponse != 0 && f.Response == pr.value && from.Peer == pr.route.Peer {
		p.acceptProof(f.Has&wire.HasDetour != 0)
	}

	if !p.up && from.Peer == p.route.Peer {
		if !p.proof.chosen {
			p.takeDown() // A stranger's proof had taken the place of ours.
		} else if due(p.proof.retryAt, ch.now) {
			p.proof.due = true // The peer may have no other path, and gets no acks on this one.
		}
	}
	// Only the newest packet can show that the peer has moved.
	stranger := from.Peer != p.route.Peer && unit.PacketNumber(h.Number) >= p.acks.Next()
	if stranger && (p.proof == nil || p.proof.route.Peer != from.Peer) {
		p.proof = &proof{route: from, value: ch.random64(), since: ch.now}
	}
	earned := unit.Bytes(h.Len)
	if f.Has&wire.HasChallenge != 0 {
		earned -= p.respond(&from, f, earned)
	}
	if stranger {
		p.proof.earned += earned
		p.proof.due = true
	}
}

// peerIsMoving reports whether the peer has just spoken from an address that it has yet to prove.
func (p *path) peerIsMoving() bool {
	return p.proof != nil && !p.proof.chosen && p.conn.ch.now.Sub(p.proof.since) < maxProofWait
}

// acceptProof moves the path to the address that has answered, which may be a spare port.
func (p *path) acceptProof(isSpare bool) {
	c, pr := p.conn, p.proof
	if !p.up {
		// It may be far slower than its timers assume, and would then be given
		// up again before any ack could correct them.
		p.sent.RTT.Guess(min(p.conn.ch.now.Sub(pr.since), maxProofWait))
	} else if pr.route.Peer.Addr() != p.route.Peer.Addr() {
		// This is another network, and not just another port.
		p.cc.Reset()
		p.sent.RTT.ForgetMin()
		p.mtu.fallBack()
	}
	p.setRoute(pr.route)
	p.up, p.proof, p.ping = true, nil, true
	p.sent.OnPathProved()
	p.cc.OnRouteMended(p.conditions())
	if p.id == 0 && (!isSpare || p.route.Peer.Addr() != c.addr.Addr()) {
		c.moveTo(p.route.Peer)
	}
}

// respond answers a challenge in at most limit bytes, and returns how many it sent.
func (p *path) respond(to *udpx.Route, f *wire.Frames, limit unit.Bytes) unit.Bytes {
	frames := wire.AppendResponse(p.conn.ch.scratch, f.Challenge)
	if pr := p.proof; pr != nil && pr.route.Peer == to.Peer && f.Has&wire.HasResponse == 0 {
		frames = wire.AppendChallenge(frames, pr.value)
	}
	size := unit.Bytes(wire.HeaderLen + len(frames) + p.conn.keys.tagLen())
	if size > limit {
		return 0
	}
	if s := &p.conn.paths; s.initiator && p.route.Port != 0 && to.Peer == p.route.Peer {
		frames = wire.Detour{Kind: wire.DetourSpare, Path: p.id}.Append(frames)
	}
	p.sendUntracked(to, frames)
	return size
}
