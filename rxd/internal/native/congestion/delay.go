package congestion

import (
	"math"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// delayState watches the queue a round at a time. A round ends when a packet
// that was sent after its start is acked.
type delayState struct {
	roundTo      unit.PacketNumber // the first packet sent in this round
	round        round             // so far
	queuedRounds int               // rounds in a row that had too long a queue
	windowBefore float64           // the window at the first of them
	surges       surges
	competeUntil clock.Instant
}

// These end slow start on a long path, after RFC 9406, sections 4.2 and 4.3.
const (
	minStartQueue     = 4 * time.Millisecond // MIN_RTT_THRESH
	startQueueDivisor = 8                    // MIN_RTT_DIVISOR
	cautiousRounds    = 5                    // CSS_ROUNDS
)

// These steer a short path.
const (
	// targetQueue is the delay that we keep to. Case: incast/8.
	targetQueue = 400 * time.Microsecond
	// Below emptyQueue the delay may be noise, so there is room to grow and a
	// loss is not congestion. Case: 1ms/loss-1%.
	emptyQueue = targetQueue / 4
	// traceOfQueue is the least delay that heavy loss can be blamed on.
	// TestShortPathCutsForLossOnlyWithAQueue has both sides of it.
	traceOfQueue = emptyQueue / 4
	// gentlestBackOff is what a round just above the target leaves of the window,
	// so that the queue falls below the target instead of nearing it. Case: incast/8.
	gentlestBackOff = 0.95
	// minNetworkPackets is the least that backing off leaves in the network.
	// TestBusyHostsKeepTheirWindow shows what it is for.
	minNetworkPackets = 0.125
	// Backing off for competeRounds drains any queue of our own making, since
	// they can leave as little as 1.4% of the window. Case: incast/64.
	competeRounds = 12
	// competeTime is long beside the few milliseconds that it takes to find out
	// again. TestShortPathYieldsToAQueueAndThenCompetes sees it lapse.
	competeTime = 2 * time.Second
)

func (c *Controller) endRound(now clock.Instant, path Conditions) {
	r := c.delay.round
	r.blocked = c.blocked
	c.delay.roundTo, c.delay.round = path.Next, round{queue: math.MaxInt64}
	c.wasBlocked, c.blocked = c.blocked, false
	if !c.wasBlocked {
		c.cubic.restart() // Time spent with nothing to send earns no growth (RFC 9438, section 5.8).
	}
	if rise := c.watchBase(now, path, r); rise > 0 {
		c.onLongerRoute(path, rise)
		return
	}
	if path.RTT.Long() {
		c.endLongRound(path, r.queue)
		return
	}
	if c.delivery.arrivals+c.delivery.losses >= epochPackets {
		c.endEpoch(now, path.MTU)
	}
	c.endShortRound(now, path, r.queue)
}

// endLongRound uses delay only to leave slow start before the buffer overflows.
func (c *Controller) endLongRound(path Conditions, queue time.Duration) {
	d := &c.delay
	if queue < max(minStartQueue, path.RTT.Min/startQueueDivisor) {
		d.queuedRounds = 0
		return
	}
	d.queuedRounds++
	if d.queuedRounds == cautiousRounds {
		c.threshold = min(c.threshold, c.window)
	}
}

// endShortRound backs off from a queue, or starts to compete if that is futile.
func (c *Controller) endShortRound(now clock.Instant, path Conditions, queue time.Duration) {
	d := &c.delay
	if queue < targetQueue || now < d.competeUntil {
		d.queuedRounds = 0
		return
	}
	d.queuedRounds++
	if d.queuedRounds == 1 {
		// Shrinking a part of the window that is not in use would drain nothing.
		c.window = min(c.window, max(2*float64(path.InFlight), initialWindow))
		d.windowBefore = c.window
	}
	surging := queue >= surgeQueue && d.surges.add(now)
	if surging || d.queuedRounds > competeRounds {
		// Take back what backing off gave away, less the cut that a loss would have made.
		d.competeUntil = now.Add(competeTime)
		c.resize(path, max(c.window, d.windowBefore*cubicBeta))
		return
	}

	// A window is spread over the whole round trip. When busy hosts take up most
	// of that, little of the window is in the network, so the floor is scaled up
	// by the ratio of the two times.
	network := float64(queue + path.RTT.Min)
	packets := max(minShortPackets, minNetworkPackets*float64(path.RTT.Smoothed)/network)
	floor := min(c.window, initialWindow, packets*float64(path.MTU)*share(path.Siblings))
	// This part of what is in the network stands in the queue beyond the target.
	excess := float64(queue-targetQueue) / network
	c.resize(path, max(floor, c.window*max(cubicBeta, gentlestBackOff-excess)))
}

// surges counts how often the queue has lately run far past the target. A bursty
// loss-based flow does that all the time, even if the queue drains in between.
type surges struct {
	count    int
	latestAt clock.Instant
}

const (
	// With a higher surgeQueue only some of a crowd of senders would compete,
	// and they would starve the rest. Case: incast/64.
	surgeQueue = targetQueue * 3 / 2
	// We compete after competeSurges that are at least surgeGap apart, so that
	// one burst counts once, and at most surgeMemory. Without that, bursts can leave us
	// a sixth as much: see TestSimCompetesWithBursts in package rxd.
	surgeGap      = 10 * time.Millisecond
	surgeMemory   = 60 * time.Millisecond
	competeSurges = 6
)

// add takes a surge and reports whether there have been enough to compete.
func (s *surges) add(now clock.Instant) bool {
	since := now.Sub(s.latestAt)
	if since < surgeGap {
		return false
	}
	if since > surgeMemory {
		s.count = 0
	}
	s.count++
	s.latestAt = now
	return s.count >= competeSurges
}
