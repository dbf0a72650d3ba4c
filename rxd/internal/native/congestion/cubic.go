package congestion

import (
	"math"

	"github.com/udpfab/udpfab/internal/clock"
)

// These come from RFC 9438.
const (
	cubicBeta = 0.7                                   // the part of a window that a cut leaves: section 4.6
	cubicC    = 0.4                                   // the curve's scale: section 5.1
	renoAlpha = 3 * (1 - cubicBeta) / (1 + cubicBeta) // packets a round that match Reno: section 4.3
	maxGrowth = 1.5                                   // in one round: section 4.2
)

// smallWindow is the number of packets below which a short path's window grows
// more slowly. Many senders into one queue would otherwise each add a packet a
// round. Case: incast/8.
const smallWindow = 24

// cubic is the curve that a window follows between two cuts.
type cubic struct {
	peak       float64       // W_max: the window that the curve levels off at
	reno       float64       // W_est: what Reno would have reached
	start      clock.Instant // zero: the curve begins at the next ack
	timeToPeak float64       // K, in seconds from start
}

// restart has the curve begin anew from whatever the window then is.
func (c *cubic) restart() { c.start = 0 }

// grow returns the window after an ack. byLoss says that delay does not hold it back.
func (c *cubic) grow(now clock.Instant, path Conditions, window, acked float64, byLoss bool) float64 {
	mtu := float64(path.MTU)
	// A window goes with the square root of alpha, and the fourth root of the scale.
	weight := share(path.Siblings)
	lossWeight := weight * weight // Delay shrinks all stripes together, but a loss may hit only one.
	if path.StreamEach {
		// A full queue often hits them all, and they should have one flow's share even then.
		// Otherwise they get about the square root of their number, which is still below TCP's.
		lossWeight = weight
	}
	scale := cubicC * lossWeight * lossWeight
	if c.start == 0 {
		c.start, c.reno, c.peak = now, window, max(c.peak, window)
		c.timeToPeak = math.Cbrt((c.peak - window) / mtu / scale)
	}
	alpha := renoAlpha * weight
	if byLoss {
		alpha = renoAlpha * lossWeight
	}
	if !path.RTT.Long() {
		alpha *= min(1, window/weight/mtu/smallWindow)
	}
	c.reno += alpha * mtu * acked / window
	t := (now.Sub(c.start) + path.RTT.Smoothed).Seconds() - c.timeToPeak
	target := min(c.peak+scale*t*t*t*mtu, maxGrowth*window)
	return max(c.reno, window+max(0, target-window)*min(1, acked/window))
}

// stripesWeight is how many flows the stripes of one count as. Case: stripes/*.
const stripesWeight = 1.2

// share returns how much of an ordinary flow's window a path should have.
func share(siblings int) float64 { return min(1, stripesWeight/float64(siblings+1)) }
