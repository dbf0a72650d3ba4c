package native

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/udpx"
)

// A detour is a path's search for another route, when its own is silent or
// congested. The network picks a route by the ports, so each spare port is a new
// draw. A challenge goes out from one after another, and the path moves to the
// first that is answered. To the peer that looks like a NAT choosing a new port.
//
// Only the initiator moves, since its new flows pass its NAT or firewall, and
// two sides that both moved would miss each other. The responder asks it to look.
type detour struct {
	since clock.Instant
	at    clock.Instant // of the next step; zero: there is no search
	draws int
	value uint64 // of its challenges

	congested bool // the old route works, and the search is a race against it
	found     bool
	port      uint16 // that was answered first
	foundAt   clock.Instant
}

const (
	// detourAfter is the silence, beyond two round trips, that starts a search.
	// It is longer than most pauses of a busy peer, and leaves time for twelve draws.
	detourAfter = 10 * time.Millisecond
	// maxFutileMoves is enough doublings to take detourAfter to the longest backoff.
	maxFutileMoves = 7
	// An answer at a new port may only mean that the peer has woken. So the old
	// route gets about one probe timeout, within these bounds, to answer too.
	minSecondChance = 2 * time.Millisecond
	maxSecondChance = 10 * time.Millisecond
	// A congested path challenges from its own port and from racePorts others at once.
	// It moves if one is answered sooner by a part of the round trip, and by more than noise.
	racePorts   = 4
	leadDivisor = 8
	minLead     = 100 * time.Microsecond
	// raceTime is how long the answers may take, beyond two round trips.
	raceTime = 10 * time.Millisecond
)

// canDetour reports whether this side has a part in finding routes.
func (c *conn) canDetour() bool {
	if c.paths.initiator {
		return c.ch.ports.isAvailable()
	}
	return c.paths.peerDetours && c.isInUse()
}

// roundTrip returns the path's round trip without queues, or the best guess at it.
func (p *path) roundTrip() time.Duration { return cmp.Or(p.sent.RTT.Min(), p.sent.RTT.Smoothed()) }

// onSilence prepares a search, which begins if the path stays silent. Each move
// that has brought no ack doubles the wait: the round trip may have grown, and
// we would otherwise always have left a port before its ack arrived.
func (p *path) onSilence() {
	ch := p.conn.ch
	if !p.conn.canDetour() {
		return
	}
	wait := backOff(detourAfter+2*p.roundTrip(), int(p.futileMoves), ch.maxBackoff())
	p.detour = detour{since: ch.now, at: ch.now.Add(wait)}
}

// leaveCongestion has a path that works move to a route with less of a queue, if it finds one.
func (p *path) leaveCongestion() {
	c := p.conn
	if !c.paths.initiator {
		p.sendDetour(&p.route, wire.DetourMove, p.id)
		return
	}
	if p.up && p.detourAt() == 0 && c.canDetour() {
		p.startRace()
	}
}

func (p *path) startRace() {
	ch := p.conn.ch
	p.detour = detour{since: ch.now, at: ch.now.Add(raceTime + 2*p.roundTrip()), value: ch.random64() | 1, congested: true}
	p.challengeFrom(p.route.Port)
	for range racePorts {
		p.challengeFrom(ch.ports.draw(ch.now))
	}
	p.conn.wakeBy(p.detour.at)
}

// endRace takes the answer at the port in use.
func (p *path) endRace() {
	d, now := &p.detour, p.conn.ch.now
	if d.found && now.Sub(d.foundAt) >= max(minLead, now.Sub(d.since)/leadDivisor) {
		p.moveToPort(d.port)
	} else {
		*d = detour{}
	}
}

// detourAt returns when the search takes its next step, or zero. A path that is
// down searches only while the session is in use and the peer is heard on another.
func (p *path) detourAt() clock.Instant {
	c, d := p.conn, &p.detour
	switch {
	case d.at == 0:
	case d.congested, p.up && p.sent.Timeouts() > 0:
		return d.at
	case !p.up && c.liveness.heardAt > d.since && (c.liveness.awaitsAck() || c.busy()):
		return d.at
	}
	return 0
}

// advanceDetour takes the step that is due.
func (p *path) advanceDetour() {
	c, d := p.conn, &p.detour
	switch {
	case d.found:
		p.moveToPort(d.port)
		return
	case d.congested, !c.canDetour():
		*d = detour{}
		return
	case c.doubt != nil && c.doubt.ReachedHost() && p.up:
		// The route works, and more packets would use up the errors that the host may send.
	case c.paths.initiator:
		p.challengeFromNewPort()
	default:
		p.askForCheck()
	}
	longest := c.ch.maxBackoff()
	if !p.up {
		longest *= 8 // The session does without it, and a firewall may never let it pass.
	}
	d.at = c.ch.now.Add(max(drawWait(d.draws, longest), p.roundTrip()))
	d.draws++
}

func (p *path) challengeFromNewPort() {
	ch, d := p.conn.ch, &p.detour
	if d.value == 0 {
		d.value = ch.random64() | 1
	}
	var port uint16 // The own port needs no socket, and its route may have mended.
	if p.id != 0 || p.route.Port == 0 || d.draws > 0 {
		port = ch.ports.draw(ch.now)
	}
	if port != p.route.Port {
		p.challengeFrom(port)
	}
}

func (p *path) challengeFrom(port uint16) {
	route := p.route
	route.Port = port
	p.sendUntracked(&route, wire.Pad(wire.AppendChallenge(p.conn.ch.scratch, p.detour.value), challengeLen))
}

// askForCheck has the initiator try the path, which then finds it silent too. The
// request takes another path if one is up. Otherwise it takes the old route, which
// passes a NAT and may be dead only on the way here, and in between new ones.
func (p *path) askForCheck() {
	const oldRouteEvery = 4
	ch, via := p.conn.ch, p
	if !p.up {
		via = p.conn.paths.best()
	}
	route := via.route
	switch turn := p.detour.draws % oldRouteEvery; {
	case p.up && turn == 1 && route != p.conn.routeToName():
		route = p.conn.routeToName() // If the session has ended there, only this port is left to say so.
	case p.up && turn != 0:
		route.Port = ch.ports.draw(ch.now)
	}
	via.sendDetour(&route, wire.DetourCheck, p.id)
}

func (p *path) sendDetour(route *udpx.Route, kind wire.DetourKind, about uint8) {
	p.sendUntracked(route, wire.Detour{Kind: kind, Path: about}.Append(p.conn.ch.scratch))
}

// handleDetour takes a responder's request.
func (s *pathSet) handleDetour(d wire.Detour) {
	p := s.find(d.Path)
	switch {
	case p == nil || !p.up || !s.initiator:
	case d.Kind == wire.DetourMove:
		p.leaveCongestion()
	case p.sent.InFlight() == 0:
		p.ping = true
	}
}

// onDrawAnswered takes the answer to a challenge of the search.
func (p *path) onDrawAnswered(port uint16) {
	d, now := &p.detour, p.conn.ch.now
	switch {
	case p.detourAt() == 0:
	case port == p.route.Port:
		if d.congested {
			p.endRace()
		}
	case !d.found:
		d.found, d.port, d.foundAt = true, port, now
		if !d.congested {
			d.at = now.Add(min(max(recovery.ProbeTimeout(&p.sent.RTT), minSecondChance), maxSecondChance))
			p.ping = p.up
		}
	}
}

// moveToPort ends a search. The challenge that follows draws the peer's own, and
// our answer to that moves its end.
func (p *path) moveToPort(port uint16) {
	c, route, wasDead := p.conn, p.route, !p.detour.congested
	route.Port = port
	p.setRoute(route)
	p.challenge()
	p.detour = detour{}
	if wasDead {
		p.futileMoves = min(p.futileMoves+1, maxFutileMoves)
		p.onSilence()
	}
	c.paths.countRouteChange()
}

// setRoute changes the route, and which spare port the path keeps open.
func (p *path) setRoute(route udpx.Route) {
	ch := p.conn.ch
	route.Port = ch.ports.hold(route.Port)
	ch.ports.release(ch.now, p.route.Port)
	p.route = route
}

// hasLeft reports whether a packet came to another port than the one that we have
// chosen for the path. An ack there is ignored, so that we go on asking until the
// peer has followed us.
func (p *path) hasLeft(came udpx.Route) bool {
	return p.conn.paths.initiator && came.Port != p.route.Port
}

// isAway reports whether the peer's packets come from a spare port, and no longer
// from the address that it is known by.
func (c *conn) isAway() bool { return c.paths.first.route.Peer != c.addr.AddrPort }

// routeToName returns the best way to the peer's own port.
func (c *conn) routeToName() udpx.Route {
	route := c.paths.best().route
	if route.Peer.Port() != c.addr.Port() && c.paths.peerDetours && !c.paths.initiator {
		route = c.paths.first.route
		route.Peer = c.addr.AddrPort
	}
	return route
}

func (s *pathSet) releasePorts() {
	for _, p := range s.all {
		p.setRoute(udpx.Route{})
	}
}

func (s *pathSet) countRouteChange() {
	s.first.conn.stats.count(func(t *traffic) { t.RouteChanges++ })
}
