package native

import (
	"cmp"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/routes"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// Stripes are paths between the same two addresses, from different ports of the
// initiator. They may take different routes, or share any part of one.
//
// Unless a side has set their number, they come on demand. While the network limits
// a sender, it wants a path for each busy stream, as TCP would have a flow for each.
// The initiator closes those that neither side has wanted lately. Path 0 then stays
// where it is, since it alone is known to pass every balancer, NAT and firewall.

// onDemand is the number of stripes that neither side has set.
const onDemand = 0

// striping is the state of stripes, which most sessions do without.
type striping struct {
	balancer routes.Balancer
	closeAt  [wire.MaxPaths]clock.Instant // of each stripe that we have added on demand
	closed   [wire.MaxPaths]*path         // the stripes that have gone, for their packet numbers
	retryAt  clock.Instant                // none is added earlier, since one has not answered
}

func (s *pathSet) beginStriping() {
	if s.striping == nil {
		s.striping = new(striping)
	}
}

// findClosed returns the closed stripe with an id, or nil.
func (s *pathSet) findClosed(id uint8) *path {
	if s.striping == nil {
		return nil
	}
	return s.striping.closed[id]
}

// agreeOnRoutes takes the peer's part of the handshake. The initiator's wish for
// stripes counts, and the responder's if it has none. Rails take their place.
func (s *pathSet) agreeOnRoutes(theirs *wire.Params) {
	ch := s.first.conn.ch
	s.peerPort, s.striping = theirs.Port, nil
	wish := cmp.Or(int(theirs.Paths), ch.opts.Paths)
	if s.initiator {
		wish = cmp.Or(ch.opts.Paths, int(theirs.Paths))
	}
	if len(ch.info.Rails) > 1 || len(theirs.Rails) > 1 {
		wish = 1
	}
	s.stripes = uint8(min(wish, wire.MaxPaths))
	if s.stripes > 1 {
		s.beginStriping()
		s.first.startAsStripe()
	}
}

func (p *path) startAsStripe() {
	p.cc.StartAsStripe(int(cmp.Or(p.conn.paths.stripes, wire.MaxPaths)) - 1)
}

// isStriped reports whether the session has further paths, and they are not rails.
func (s *pathSet) isStriped() bool { return len(s.all) > 1 && s.stripes != 1 }

// addStripe begins to prove a path from a spare port. It returns nil if there is no port.
func (s *pathSet) addStripe(id uint8) *path {
	ch, route := s.first.conn.ch, s.first.route
	route.Port = ch.ports.Draw(ch.now)
	if route.Port == 0 {
		return nil
	}
	p := s.add(id, route)
	p.takeDown()
	return p
}

// wantStripes adds or keeps the paths up to an id, or asks the initiator to.
func (s *pathSet) wantStripes(last uint8) {
	now, roundTrip := s.first.conn.ch.now, s.first.roundTrip()
	if !s.initiator {
		best := s.best()
		best.sendDetour(&best.route, wire.DetourWant, last)
		return
	}
	s.beginStriping()
	for id := uint8(1); id <= last; id++ {
		switch p := s.find(id); {
		case p != nil && p.up:
			s.striping.closeAt[id] = now.Add(routes.StripeLinger(roundTrip))
		case p == nil && now >= s.striping.retryAt:
			if s.addStripe(id) != nil {
				s.striping.closeAt[id] = now.Add(routes.StripeTrial(roundTrip))
			}
		}
	}
}

// lapseAt returns when a stripe that came on demand goes, or zero.
func (p *path) lapseAt() clock.Instant {
	s := &p.conn.paths
	if s.striping == nil || !s.first.up { // Without path 0, the session may have no other way.
		return 0
	}
	return s.striping.closeAt[p.id]
}

// lapse closes a stripe that is no longer wanted, or that does not answer.
func (p *path) lapse() {
	s := &p.conn.paths
	if !p.up {
		s.striping.retryAt = p.conn.ch.now.Add(routes.StripeRetry)
	}
	s.closeStripe(p)
	s.reportClosed(p.id)
}

func (s *pathSet) reportClosed(id uint8) { s.first.sendDetour(&s.first.route, wire.DetourClosed, id) }

// closeStripe hands a stripe's data to the other paths, and gives up its port.
func (s *pathSet) closeStripe(p *path) {
	p.failOver()
	p.setRoute(udpx.Route{})
	p.sent.Trim()
	p.acks.Trim()
	// The caller may be ranging over the paths.
	s.all = slices.DeleteFunc(slices.Clone(s.all), func(other *path) bool { return other == p })
	s.beginStriping()
	s.striping.closed[p.id] = p
}

// isLate reports whether a packet is left over from a stripe that has closed. Only
// a new challenge of the initiator opens that again.
func (s *pathSet) isLate(h *wire.Header, f *wire.Frames) bool {
	p := s.findClosed(h.Path)
	return p != nil && (s.initiator || f.Has&wire.HasChallenge == 0 || p.acks.IsDuplicate(unit.PacketNumber(h.Number)))
}

// sharers returns how many paths count as one flow, and fill one buffer of the peer.
func (s *pathSet) sharers() int {
	if !s.isStriped() {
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
	return !p.conn.paths.isStriped() || p.conn.ch.now.Sub(p.silentSince) >= routes.SearchAfter
}

// balance ends an epoch, if it is time. If the network was the limit, the streams
// get their stripes, and the slowest stripe may look for a better route.
func (s *pathSet) balance() {
	c, now := s.first.conn, s.first.conn.ch.now
	busy := c.streams.BusyStreams()
	wantsStripes := s.stripes == onDemand && busy > 1
	if wantsStripes {
		s.beginStriping()
	}
	if s.striping == nil || !s.striping.balancer.IsDue(now, s.first.roundTrip()) {
		return
	}
	s.streamEach = wantsStripes && busy >= len(s.all)
	var loads [wire.MaxPaths]routes.Load
	for _, p := range s.all {
		loads[p.id] = routes.Load{Sent: p.bytesSent, Movable: p.up && (p.id != 0 || s.stripes != onDemand)}
	}
	_, limited := c.limit.Read(now, c.ch.Stats)
	networkIsLimit, look, slowest := s.striping.balancer.EndEpoch(now, &loads, limited[channel.LimitWindow])
	if networkIsLimit && wantsStripes {
		s.wantStripes(uint8(min(busy, wire.MaxPaths) - 1))
	}
	if look {
		s.find(slowest).leaveCongestion()
	}
}
