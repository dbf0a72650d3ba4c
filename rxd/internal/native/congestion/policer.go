package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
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

// lapse forgets a verdict whose time is up.
func (p *policer) lapse(now clock.Instant) {
	if now >= p.until {
		*p = policer{}
	}
}

// judge sets, raises or lifts the limit after an epoch.
func (p *policer) judge(now clock.Instant, e epoch) {
	switch {
	case p.strikes == 0 && e.loss < p.toleratedLoss(), p.strikes > 0 && e.loss < p.cause/cureDivisor:
		p.relax(e)
	case p.strikes == maxStrikes:
		p.rate, p.strikes = 0, 0
		p.tolerance = min(maxTolerance, toleranceMargin*max(e.loss, p.cause))
		p.until = now.Add(policeTime)
	default:
		if p.strikes == 0 {
			p.cause = e.loss
		}
		p.strikes++
		p.rate, p.growth = e.rate, minGrowth/2 // The first good epoch doubles it.
		p.until = now.Add(policeTime)
	}
}

func (p *policer) relax(e epoch) {
	p.strikes = 0
	if e.loss < heavyLoss/2 {
		p.growth *= 2
	} else {
		p.growth = minGrowth
	}
	p.rate *= 1 + min(p.growth, 1)
	if p.rate > liftRatio*e.rate {
		p.rate = 0
	}
}
