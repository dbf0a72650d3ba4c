package native

import (
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
	"github.com/udpfab/udpfab/udpx"
)

// A pathSet is a session's paths. At least one is always up.
type pathSet struct {
	all     []*path // in the order of their ids
	first   *path   // path 0
	peerMTU int     // the largest packet that the peer can receive

	initiator   bool      // we opened the session, so it is we who change ports
	peerPort    uint16    // its own, as it says
	stripes     uint8     // how many paths were agreed on, or onDemand
	streamEach  bool      // they came on demand, and we had a busy stream for each as the last epoch ended
	dataPackets uint8     // that have come since pingIdleSender, up to receiveIdlePackets
	striping    *striping // nil until there may be stripes
}

// reset leaves only path 0, as new.
func (s *pathSet) reset(c *conn, route udpx.Route) {
	s.releasePorts()
	s.first = newPath(c, 0, route)
	s.first.up = true
	s.all = []*path{s.first}
}

// find returns the path with an id, or nil.
func (s *pathSet) find(id uint8) *path {
	for _, p := range s.all {
		if p.id == id {
			return p
		}
	}
	return nil
}

// add makes a path, which is not up, and starts it from what the first has learnt.
func (s *pathSet) add(id uint8, route udpx.Route) *path {
	p := newPath(s.first.conn, id, route)
	if former := s.findClosed(id); former != nil {
		// Its numbers go on, since a nonce must not repeat and a replay must not pass.
		p.sent, p.acks = former.sent, former.acks
		p.sent.RTT.ForgetMin()
		s.striping.closed[id] = nil
	}
	p.sent.RTT.Guess(s.first.sent.RTT.Smoothed)
	p.peerWindow = s.first.peerWindow
	if s.stripes == onDemand {
		// It starts behind a queue, which it must not take for the length of its route.
		p.sent.RTT.AddNetwork(s.first.sent.RTT.Min, 0)
	}
	if s.stripes != 1 {
		p.startAsStripe()
	}
	s.all = append(s.all, p)
	slices.SortFunc(s.all, func(a, b *path) int { return cmp.Compare(a.id, b.id) })
	return p
}

// best returns the quickest path that is up. A later path must be quicker by a
// quarter, so that small messages do not flit between equals and arrive out of order.
func (s *pathSet) best() *path {
	best := s.first
	for _, p := range s.all[1:] {
		if p.up && (!best.up || p.delay() < best.delay()*3/4) {
			best = p
		}
	}
	return best
}

// probeTimeout returns how long an answer of the peer may take.
func (c *conn) probeTimeout() time.Duration { return recovery.ProbeTimeout(&c.paths.best().sent.RTT) }

// delay ranks a path. One that is unmeasured comes last, and each timeout doubles it.
func (p *path) delay() time.Duration {
	if p.sent.RTT.Min == 0 {
		return time.Hour
	}
	return p.sent.RTT.Network() << min(p.sent.Timeouts, 8)
}

// hasWork is path.hasWork for the set. With several paths it does not look, as
// news on one can be work for another.
func (s *pathSet) hasWork(now clock.Instant) bool { return len(s.all) > 1 || s.first.hasWork(now) }

func (s *pathSet) anyInFlight() bool {
	return slices.ContainsFunc(s.all, func(p *path) bool { return p.sent.InFlight > 0 })
}

// window returns the congestion windows of the paths in use, together.
func (s *pathSet) window() (n unit.Bytes) {
	for _, p := range s.all {
		if p.up {
			n += p.cc.Window()
		}
	}
	return n
}

// pingOthers asks the idle paths for an ack, which tells a silent path from a silent peer.
func (s *pathSet) pingOthers(silent *path) {
	for _, p := range s.all {
		if p != silent && p.up && p.sent.InFlight == 0 {
			p.ping = true
		}
	}
}

// canSpare reports whether a path that has timed out should give its data to
// the others. Its first timeout only has them pinged.
func (s *pathSet) canSpare(silent *path) bool {
	return silent.sent.Timeouts > 1 && slices.ContainsFunc(s.all, func(p *path) bool {
		return p != silent && p.up && (silent.sent.InOutage() || p.acks.LargestAt > silent.sent.QuietSince)
	})
}
