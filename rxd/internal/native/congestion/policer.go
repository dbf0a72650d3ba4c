package congestion

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A policer handles heavy loss on a short path that shows no queue: a rate
// limiter, or a buffer too small to measure. It holds the sending rate to what
// was delivered. If that does not cure the loss, the loss is not ours, and its
// level is tolerated for a while.
type policer struct {
	rate      float64       // bytes a second; zero: no limit
	growth    float64       // the part by which a good epoch raises rate
	cause     float64       // the loss that the limit was set for, until an epoch shows it cured
	strikes   int           // limits in a row that have been set for it
	tolerance float64       // a level of loss that no limit cured
	until     clock.Instant // when rate and tolerance lapse
}

const (
	// heavyLoss is over three standard deviations above 5% in an epoch, so a
	// link that loses that much at random is not policed. Case: 100us/loss-5%.
	heavyLoss = 0.12

	// A limit grows by minGrowth an epoch, and that doubles with each epoch of
	// little loss. It is lifted at liftRatio times what is delivered, since it
	// then holds nothing back. Case: policer/100us.
	minGrowth = 0.03
	liftRatio = 4

	// A limit has cured the loss if it leaves less than one part in cureDivisor.
	// Chance alone can take a loss just below heavyLoss. Cases: small-first/*.
	cureDivisor = 3

	// After maxStrikes limits in a row have not helped, toleranceMargin times
	// the loss is tolerated, up to maxTolerance. A limit or a tolerance lasts for
	// policeTime. TestPolicerGivesUpOnLossThatItCannotCure goes through these.
	maxStrikes      = 3
	toleranceMargin = 1.5
	maxTolerance    = 0.6
	policeTime      = time.Second
)

// limit returns the most bytes a second that may be sent, or zero for any rate.
func (p *policer) limit(now clock.Instant) float64 {
	if now >= p.until {
		return 0
	}
	return p.rate
}

// toleratedLoss returns the level from which loss counts as heavy.
func (p *policer) toleratedLoss() float64 { return max(heavyLoss, p.tolerance) }

// judge sets, raises or lifts the limit after an epoch, which has delivered so many
// bytes a second and lost such a part of its packets.
func (p *policer) judge(now clock.Instant, rate, loss float64) {
	switch {
	case p.strikes == 0 && loss < p.toleratedLoss(), p.strikes > 0 && loss < p.cause/cureDivisor:
		p.strikes, p.growth = 0, 2*p.growth
		if loss >= heavyLoss/2 {
			p.growth = minGrowth
		}
		p.rate *= 1 + min(p.growth, 1)
		if p.rate > liftRatio*rate {
			p.rate = 0
		}
	case p.strikes == maxStrikes:
		p.rate, p.strikes = 0, 0
		p.tolerance = min(maxTolerance, toleranceMargin*max(loss, p.cause))
		p.until = now.Add(policeTime)
	default:
		if p.strikes == 0 {
			p.cause = loss
		}
		p.strikes++
		p.rate, p.growth = rate, minGrowth/2 // The first good epoch doubles it.
		p.until = now.Add(policeTime)
	}
}

// epochPackets is the least number of packets in an epoch. With fewer, chance
// alone would often turn a loss of 5% into heavyLoss. Case: 100us/loss-5%.
const epochPackets = 128

// A deliveryMeter measures what a short path delivers and loses, an epoch at a
// time. An epoch is a whole number of rounds.
type deliveryMeter struct {
	start            clock.Instant // zero in the first epoch, whose start is unknown
	delivered        unit.Bytes
	arrivals, losses int64 // packets
	spoiled          bool  // an outage or a pause in sending fell in this epoch

	rate    float64 // bytes a second in the last valid epoch
	typical float64 // the same, averaged over about typicalEpochs
}

const typicalEpochs = 16

// lossExceeds reports whether the epoch so far has lost more than the given
// part, even if all that it still lacks were to arrive.
func (m *deliveryMeter) lossExceeds(part float64) bool {
	return float64(m.losses) > part*float64(max(epochPackets, m.arrivals+m.losses))
}

// endEpoch has the policer judge the epoch so far, if that can be trusted, and starts the
// next. The rate of small packets says nothing of what the path could carry.
func (c *Controller) endEpoch(now clock.Instant, mtu int) {
	if now >= c.policer.until {
		c.policer = policer{}
	}
	m := &c.delivery
	if m.start != 0 && !m.spoiled && now > m.start && int64(m.delivered) >= m.arrivals*int64(mtu)/2 {
		m.rate = float64(m.delivered) / now.Sub(m.start).Seconds()
		m.typical = cmp.Or(m.typical, m.rate)
		m.typical += (m.rate - m.typical) / typicalEpochs
		c.policer.judge(now, m.rate, float64(m.losses)/float64(m.arrivals+m.losses))
	}
	*m = deliveryMeter{start: now, rate: m.rate, typical: m.typical}
}
