package native

import (
	"cmp"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
)

// Stripes are paths between the same two addresses, from different ports of the
// initiator. They may take different routes, or share any part of one.

// agreeOnRoutes takes the peer's part of the handshake. The initiator's wish for
// stripes counts, and the responder's if it has none. Rails take their place.
func (s *pathSet) agreeOnRoutes(theirs *wire.Params) {
	ch := s.first.conn.ch
	s.peerPort, s.balancer = theirs.Port, nil
	if len(ch.info.Rails) > 1 || len(theirs.Rails) > 1 {
		return
	}
	wish := cmp.Or(int(theirs.Paths), ch.opts.Paths)
	if s.initiator {
		wish = cmp.Or(ch.opts.Paths, int(theirs.Paths))
	}
	if wish > 1 {
		s.balancer = &routes.Balancer{Stripes: min(wish, wire.MaxPaths)}
		s.first.cc.StartAsStripe(s.balancer.Stripes - 1)
	}
}

// addStripes gives the initiator of a session that has opened its further paths.
func (s *pathSet) addStripes() {
	ch := s.first.conn.ch
	for s.balancer != nil && len(s.all) < s.balancer.Stripes {
		id, route := uint8(len(s.all)), s.first.route
		route.Port = ch.ports.Draw(ch.now)
		if route.Port == 0 {
			return
		}
		p := s.add(id, route)
		p.takeDown()
		p.onSilence()
	}
}

// sharers returns how many paths count as one flow, and fill one buffer of the peer.
func (s *pathSet) sharers() int {
	if s.balancer == nil {
		return 1
	}
	n := 0
	for _, p := range s.all {
		if p.up {
			n++
		}
	}
	return max(n, 1)
}

// isSuspect reports whether a silent path's siblings should be asked, and may take
// over. Stripes cross the same queues, which can hold a packet for many timeouts.
func (p *path) isSuspect() bool {
	return p.conn.paths.balancer == nil || p.conn.ch.now.Sub(p.silentSince) >= routes.SearchAfter
}

// balance has the slowest stripe look for a better route, if it is time.
func (s *pathSet) balance() {
	c, now := s.first.conn, s.first.conn.ch.now
	if !s.balancer.IsDue(now, s.first.roundTrip()) {
		return
	}
	var loads [wire.MaxPaths]routes.Load
	for _, p := range s.all {
		loads[p.id] = routes.Load{Sent: p.bytesSent, Up: p.up}
	}
	_, limited := c.stats.limit.Read(now, c.stats.total)
	slowest, look := s.balancer.EndEpoch(now, &loads, limited[channel.LimitWindow])
	if look {
		s.find(slowest).leaveCongestion()
	}
}
