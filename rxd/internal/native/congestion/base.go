package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A round is what the controller saw in one round trip.
type round struct {
	queue   time.Duration // the least
	acked   unit.Bytes
	blocked bool  // the window held data back
	signals int32 // losses and marks
}

// A baseWatch ages the least round trip. When a route grows longer, the extra
// time looks like a queue. A plain windowed minimum would also swallow a real
// queue, and a crowd would then raise its target without end. So the watch looks
// for a plateau: a delay that stays the same whatever we send.
type baseWatch struct {
	plateau plateau

	// A route with much jitter shows no plateau. These follow the rounds in a
	// row that have been too slow for a short path.
	slowSince clock.Instant
	slowQueue time.Duration // the least in them
}

// A plateau is a run of rounds with nearly the same queue.
type plateau struct {
	since              clock.Instant
	rounds             int
	least, most        time.Duration
	lightest, heaviest unit.Bytes
	acked              unit.Bytes
	signals            int32
	blocked            bool
}

const (
	// A plateau counts once it has lasted this long. A loss-based flow's queue
	// rarely stands still for so long. Cases: reroute/*.
	plateauTime   = 100 * time.Millisecond
	plateauRounds = 4
	// Its round trips differ by at most one part in plateauDivisor, or by noise.
	plateauDivisor = 16
	plateauNoise   = emptyQueue / 2
	// A buffer that a crowd keeps full is level too, but it drops or marks more
	// than one packet in plateauPackets. Case: incast/64.
	plateauPackets = 50
	// Up to lightPackets a round are too few to be the cause of a queue. A load
	// that doubles to heavyPackets is more than chance gives one of a crowd.
	lightPackets = 4
	heavyPackets = 12
	// A rise by less than one part in riseDivisor of the least round trip changes nothing.
	riseDivisor = 8
	// baseLifetime is how long the least round trip outlives all evidence for it.
	// TestSimFindsALongerRouteWhoseDelayWanders, in package rxd, has a route that needs it.
	baseLifetime = 10 * time.Second
)

// watchBase takes a round, and returns by how much the least round trip has risen, if that is now known.
func (c *Controller) watchBase(now clock.Instant, path Conditions, r round) (rise time.Duration) {
	base := path.RTT.Min
	if r.queue < max(emptyQueue, base/riseDivisor) {
		if c.base != nil {
			*c.base = baseWatch{}
		}
		return 0
	}
	if c.base == nil {
		c.base = new(baseWatch)
	}
	w := c.base
	w.plateau.add(now, path, r)
	if w.slowSince == 0 || base+r.queue < rtt.LongPath {
		w.slowSince, w.slowQueue = now, r.queue
	}
	w.slowQueue = min(w.slowQueue, r.queue)
	switch {
	case w.plateau.isRoute(now, path.MTU):
		rise = w.plateau.least
	case !path.RTT.Long() && now.Sub(w.slowSince) >= baseLifetime:
		rise = w.slowQueue
	default:
		return 0
	}
	*w = baseWatch{}
	return rise
}

// add takes a round, which begins a new plateau unless it fits this one.
func (p *plateau) add(now clock.Instant, path Conditions, r round) {
	spread := max(p.most, r.queue) - min(p.least, r.queue)
	isLevel := spread <= max(plateauNoise, (path.RTT.Min+r.queue)/plateauDivisor)
	if p.rounds == 0 || !isLevel || p.hasLasted(now) && p.isCongested(path.MTU) {
		*p = plateau{since: now, least: r.queue, lightest: r.acked}
	}
	p.rounds++
	p.least, p.most = min(p.least, r.queue), max(p.most, r.queue)
	p.lightest, p.heaviest = min(p.lightest, r.acked), max(p.heaviest, r.acked)
	p.acked += r.acked
	p.signals += r.signals
	p.blocked = p.blocked || r.blocked
}

func (p *plateau) hasLasted(now clock.Instant) bool {
	return p.rounds >= plateauRounds && now.Sub(p.since) >= plateauTime
}

func (p *plateau) isCongested(mtu int) bool {
	return unit.Bytes(p.signals)*plateauPackets*unit.Bytes(mtu) > p.acked
}

// isRoute reports whether the delay belongs to the route and not to a queue.
func (p *plateau) isRoute(now clock.Instant, mtu int) bool {
	switch {
	case !p.hasLasted(now) || p.isCongested(mtu):
		return false
	case p.blocked && p.least < targetQueue:
		return false // That is the queue that flows like ours keep on purpose.
	case p.heaviest <= unit.Bytes(lightPackets*mtu):
		return !p.blocked
	}
	return p.heaviest >= max(2*p.lightest, unit.Bytes(heavyPackets*mtu))
}

// onLongerRoute starts again much as a new session would.
//
// Slow start sends at twice the rate that it has reached, which overflows a small
// buffer at half of a long path's capacity. The new route is likely as fast as the
// old. So that rate caps the pace until the window has reached it, and from there
// the start is cautious. Case: reroute/100us-50ms.
func (c *Controller) onLongerRoute(path Conditions, rise time.Duration) {
	path.RTT.RaiseMin(rise)
	c.startOver()
	if path.RTT.Long() {
		c.formerRate, c.delivery = c.delivery.typical, deliveryMeter{}
	}
}

// pastFormerRate reports whether slow start has regained the rate of a former route.
func (c *Controller) pastFormerRate(r *rtt.Estimator) bool {
	return c.formerRate > 0 && c.window >= c.formerRate*r.Min.Seconds()
}
