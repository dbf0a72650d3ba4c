package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// This file shrinks a window that nothing has confirmed: because the peer is
// silent, or because we are.

// An outage is a run of probe timeouts. It is persistent congestion (RFC 9002,
// section 7.6) if its probes were lost, and only a pause of the peer if they
// arrived. Which it was shows only afterwards.
type outage struct {
	window   float64           // from before it; zero: none is under way
	from, to unit.PacketNumber // the probes of the latest that has ended
	lost     int               // of those
}

const (
	// outageLosses is how many probes must be lost, since one may be by chance.
	outageLosses = 2
	// An unused window halves in idleTime, or in idleRounds if that is longer.
	// The first is Linux's least retransmission timeout, by which its TCP does
	// the same (RFC 2861). Case: idle/10ms.
	idleTime   = 200 * time.Millisecond
	idleRounds = 4
)

// OnTimeout takes each probe timeout in a row from the one that suggests an
// outage, before its probe is sent. Each halves the window.
func (c *Controller) OnTimeout(path Conditions) {
	if c.outage.window == 0 {
		c.outage = outage{window: c.window, from: path.Next}
	}
	c.window = max(c.window/2, c.leastAfterLoss(path))
}

// OnRouteMended says that the path works again, perhaps by another route. What it
// lost meanwhile is reported only later, and the policer must not take that for
// a rate limit.
func (c *Controller) OnRouteMended(path Conditions) {
	c.meterFrom, c.delivery.spoiled = path.Next, true
}

// onOutageLoss takes any lost packet. Once the probes of an outage prove lost, the
// path starts slowly, up to what a cut would have left. Cases: outage/*.
func (c *Controller) onOutageLoss(now clock.Instant, path Conditions, number unit.PacketNumber) (cut bool) {
	o := &c.outage
	if number < o.from || number >= o.to {
		return false
	}
	o.lost++
	if o.lost != outageLosses {
		return false
	}
	cut = c.cutForLoss(now, path, number)
	c.window = c.leastAfterLoss(path)
	return cut
}

// OnBlackHole says that no data has arrived for many rounds. None is sent until
// retryAt, and slow start leads back from there.
func (c *Controller) OnBlackHole(path Conditions, retryAt clock.Instant) {
	c.restUntil = retryAt
	c.threshold = max(c.threshold, c.window)
	c.window = c.leastAfterLoss(path)
}

func idlePeriod(path Conditions) time.Duration { return max(idleTime, idleRounds*path.RTT.Smoothed) }

// Decay shrinks a window that has gone unused, as far as the initial one. Slow
// start then leads back to where it was. Allowance does this by itself.
func (c *Controller) Decay(now clock.Instant, path Conditions) {
	for now >= c.decayAt && c.window > initialWindow {
		c.threshold = max(c.threshold, c.window)
		c.window = max(c.window/2, initialWindow)
		c.decayAt = c.decayAt.Add(idlePeriod(path))
		c.undo = undo{}
		c.cubic.restart()
	}
}
