package native

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/udpx"
)

// This file carries out a path's routes.Search. Only the initiator moves, since its
// new flows pass its NAT or firewall, and two sides that both moved would miss each
// other. The responder asks it to look, with a Detour frame.

// canSearch reports whether this side has a part in finding routes.
func (c *conn) canSearch() bool {
	if c.paths.initiator {
		return c.ch.ports.Link != nil
	}
	return c.isInUse()
}

// roundTrip returns the path's round trip without queues, or the best guess at it.
func (p *path) roundTrip() time.Duration { return cmp.Or(p.sent.RTT.Min, p.sent.RTT.Smoothed) }

// onSilence prepares a search, which begins if the path stays silent.
func (p *path) onSilence() {
	if c := p.conn; c.canSearch() {
		p.search.OnSilence(c.ch.now, p.roundTrip(), c.ch.maxBackoff())
	}
}

// leaveCongestion has a path that works move to a route with less of a queue, if it finds one.
func (p *path) leaveCongestion() {
	c, ch := p.conn, p.conn.ch
	if !c.paths.initiator {
		p.sendDetour(&p.route, wire.DetourMove, p.id)
		return
	}
	if !p.up || p.searchAt() != 0 || !c.canSearch() {
		return
	}
	p.search.StartRace(ch.now, p.roundTrip())
	p.challengeFrom(p.route.Port)
	for range routes.RacePorts {
		p.challengeFrom(ch.ports.Draw(ch.now))
	}
	c.wakeBy(p.search.At)
}

// searchAt returns when the search takes its next step, or zero. A path that is
// down searches only while the session is in use and the peer is heard on another.
func (p *path) searchAt() clock.Instant {
	c, s := p.conn, &p.search
	switch {
	case s.At == 0:
	case s.Racing, p.up && p.sent.Timeouts > 0:
		return s.At
	case !p.up && c.liveness.heardAt > s.Since && (c.liveness.awaitsAck() || c.busy()):
		return s.At
	}
	return 0
}

// advanceSearch takes the step that is due.
func (p *path) advanceSearch() {
	c, s := p.conn, &p.search
	switch {
	case s.FoundAt != 0:
		p.moveToPort(s.Port)
		return
	case s.Racing, !c.canSearch():
		s.Stop()
		return
	case c.icmp.showRouteWorks() && p.up:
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
	s.OnDrawn(c.ch.now, p.roundTrip(), longest)
}

func (p *path) challengeFromNewPort() {
	var port uint16 // The own port needs no socket, and its route may have mended.
	if ch := p.conn.ch; p.id != 0 || p.route.Port == 0 || p.search.Draws > 0 {
		port = ch.ports.Draw(ch.now)
	}
	if port != p.route.Port {
		p.challengeFrom(port)
	}
}

// challengeFrom sends a challenge whose answer goes to onDrawAnswered.
func (p *path) challengeFrom(port uint16) {
	if p.search.Token == 0 {
		p.search.Token = p.conn.ch.random64() | 1
	}
	route := p.route
	route.Port = port
	p.sendChallengeOn(&route, p.search.Token)
}

// wantsOwnPort reports whether the path should return to the link's own port. Stripes
// are left to their balancer.
func (p *path) wantsOwnPort() bool {
	c := p.conn
	return p.route.Port != 0 && c.ch.info.SlowSparePorts && c.paths.initiator && !c.paths.isStriped() && c.state == open
}

// Random loss can make a route look dead, and a dead one may be mended. So the own port is
// challenged at intervals that double up to returnEvery, and the path moves back at an answer.
// They start again only after a long stay, so a route that carries challenges and loses data costs little.
const (
	returnEvery    = 10 * time.Second
	maxReturnTries = 10
)

// returnAt returns when the path next tries that port. That is zero unless the peer has
// been heard since the last try, so that an idle session stays quiet.
func (p *path) returnAt() clock.Instant {
	if !p.wantsOwnPort() || p.conn.liveness.heardAt <= p.triedOwnAt {
		return 0
	}
	return p.triedOwnAt.Add(routes.BackOff(routes.SearchAfter+2*p.roundTrip(), int(p.ownTries), returnEvery))
}

func (p *path) challengeOwnPort() {
	p.triedOwnAt, p.ownTries = p.conn.ch.now, min(p.ownTries+1, maxReturnTries)
	p.challengeFrom(0)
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
	switch turn := p.search.Draws % oldRouteEvery; {
	case p.up && turn == 1 && route != p.conn.routeToName():
		route = p.conn.routeToName() // If the session has ended there, only this port is left to say so.
	case p.up && turn != 0:
		route.Port = ch.ports.Draw(ch.now)
	}
	via.sendDetour(&route, wire.DetourCheck, p.id)
}

func (p *path) sendDetour(route *udpx.Route, kind wire.DetourKind, about uint8) {
	p.sendUntracked(route, wire.Detour{Kind: kind, Path: about}.Append(p.conn.ch.scratch))
}

// handleDetour takes a responder's request, or an initiator's report.
func (s *pathSet) handleDetour(d wire.Detour) {
	p := s.find(d.Path)
	switch {
	case !s.initiator:
		if d.Kind == wire.DetourClosed && p != nil && p.id != 0 && s.first.up {
			s.closeStripe(p)
		}
	case d.Kind == wire.DetourWant && s.stripes == onDemand:
		s.wantStripes(d.Path)
	case p == nil:
		s.reportClosed(d.Path) // The first report may have been lost.
	case !p.up:
	case d.Kind == wire.DetourMove:
		p.leaveCongestion()
	case p.sent.InFlight == 0:
		p.ping = true
	}
}

// onDrawAnswered takes the answer to a challenge of the search.
func (p *path) onDrawAnswered(port uint16) {
	s, now := &p.search, p.conn.ch.now
	switch {
	case port == 0 && p.wantsOwnPort():
		p.moveToPort(0)
	case p.searchAt() == 0:
	case port != p.route.Port:
		lastChance := s.OnSpareAnswer(now, port, recovery.ProbeTimeout(&p.sent.RTT))
		p.ping = p.ping || lastChance && p.up
	case s.Racing && s.HasWinner(now):
		p.moveToPort(s.Port)
	case s.Racing:
		s.Stop()
	}
}

// moveToPort ends a search. The challenge that follows draws the peer's own, and
// our answer to that moves its end.
func (p *path) moveToPort(port uint16) {
	c, route, wasDead := p.conn, p.route, !p.search.Racing
	route.Port = port
	p.setRoute(route)
	p.challenge()
	p.search.OnMoved()
	if wasDead {
		p.onSilence()
	}
	c.paths.countRouteChange()
}

// setRoute changes the route, and which spare port the path keeps open.
func (p *path) setRoute(route udpx.Route) {
	ch := p.conn.ch
	route.Port = ch.ports.Hold(route.Port)
	ch.ports.Release(ch.now, p.route.Port)
	if p.route.Port == 0 && route.Port != 0 {
		if ch.now.Sub(p.triedOwnAt) > returnEvery {
			p.ownTries = 0
		}
		p.triedOwnAt = ch.now
	}
	p.route = route
}

// hasLeft reports whether a packet came to another port than the one that we have
// chosen for the path. An ack there is ignored, so that we go on asking until the
// peer has followed us.
func (p *path) hasLeft(came udpx.Route) bool {
	return p.conn.paths.initiator && came.Port != p.route.Port
}

// routeToName returns the best way to the peer's own port. That is not a stripe,
// which a balancer or a restart may lead to another endpoint than path 0.
func (c *conn) routeToName() udpx.Route {
	route := c.paths.best().route
	if c.paths.isStriped() {
		route = c.paths.first.route
	}
	if route.Peer.Port() != c.addr.Port() && !c.paths.initiator {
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
	s.first.conn.count(func(t *traffic) { t.RouteChanges++ })
}
