package native

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// Stripes are paths between the same two addresses, from different ports of the
// initiator. They may take different routes, or share any part of one.

// agreeOnRoutes takes the peer's part of the handshake. The initiator's wish for
// stripes counts, and the responder's if it has none. Rails take their place.
func (s *pathSet) agreeOnRoutes(theirs *wire.Params) {
	ch := s.first.conn.ch
	s.peerDetours, s.peerPort, s.spread = theirs.Features&wire.FeatureRoutes != 0, theirs.Port, nil
	if !s.peerDetours || len(ch.info.Rails) > 1 || len(theirs.Rails) > 1 {
		return
	}
	wish := cmp.Or(int(theirs.Paths), ch.opts.Paths)
	if s.initiator {
		wish = cmp.Or(ch.opts.Paths, int(theirs.Paths))
	}
	if wish > 1 {
		s.spread = &spread{stripes: min(wish, wire.MaxPaths)}
		s.first.cc.StartAsStripe(s.spread.stripes - 1)
	}
}

// addStripes gives the initiator of a session that has opened its further paths.
func (s *pathSet) addStripes() {
	ch := s.first.conn.ch
	for s.spread != nil && len(s.all) < s.spread.stripes {
		id, route := uint8(len(s.all)), s.first.route
		route.Port = ch.ports.draw(ch.now)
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
	if s.spread == nil {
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
	return p.conn.paths.spread == nil || p.conn.ch.now.Sub(p.silentSince) >= detourAfter
}

// A spread moves a sender's stripes until no two share a congested route. Four
// draws among four routes find all of them only one time in ten.
//
// Stripes that share a route are slower than those that do not, so the slowest
// looks for a better one. Those looks become rare once they stop paying.
type spread struct {
	stripes int

	// As the current epoch began:
	since   clock.Instant
	sent    [wire.MaxPaths]uint64
	limited time.Duration

	rest   int     // epochs since the last look
	rate   float64 // of all stripes together, lately
	futile int     // looks since that last changed
}

const (
	// An epoch is long enough to measure a rate, and for windows to settle after a move.
	minEpoch        = 20 * time.Millisecond
	epochRoundTrips = 16
	// One more route among seven adds this much.
	worthwhileGain = 1.12
	// With one free route among four, freeLooks all but surely find it.
	freeLooks = 6
	// The longest rest is 2^maxRestDoublings epochs, or about 10 s.
	maxRestDoublings = 9
)

// review ends the epoch if it is time, and may move a path.
func (s *spread) review(c *conn) {
	now := c.ch.now
	length := now.Sub(s.since)
	if length < max(minEpoch, epochRoundTrips*c.paths.first.roundTrip()) {
		return
	}
	var slowest *path
	var least, total uint64
	for _, p := range c.paths.all {
		sent := p.bytesSent - s.sent[p.id]
		s.sent[p.id] = p.bytesSent
		total += sent
		if p.up && (slowest == nil || sent <= least) {
			slowest, least = p, sent
		}
	}
	_, spent := c.stats.limit.Read(now, c.stats.total)
	limited := spent[channel.LimitWindow]
	heldBack := limited-s.limited > length/2
	s.since, s.limited = now, limited
	if !heldBack {
		return // The network is not what limits the session.
	}
	look := s.judge(float64(total) / length.Seconds())
	if look {
		slowest.leaveCongestion()
	}
}

// judge takes an epoch in which the network was the limit, and reports whether to look.
func (s *spread) judge(rate float64) (look bool) {
	if rate > worthwhileGain*s.rate || rate < s.rate/worthwhileGain {
		s.rate, s.futile = rate, 0
	}
	s.rest++
	if s.rest < 1<<min(max(s.futile-freeLooks, 0), maxRestDoublings) {
		return false
	}
	s.rest = 0
	s.futile++
	return true
}
