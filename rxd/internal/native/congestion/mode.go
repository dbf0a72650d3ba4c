package congestion

import (
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A Mode names the rule that governs a path's sending.
type Mode uint8

// The modes. Those from Filling on belong to short paths.
const (
	SlowStart     Mode = iota // the window doubles each round
	CautiousStart             // a queue is forming, so it grows by a quarter
	Recovering                // it has been cut, and waits for an ack of what was sent since
	Cubic                     // the path is long, and it follows CUBIC's curve
	Filling                   // the queue is empty, so it grows by an eighth
	Steady                    // the queue is within the target, and it grows as CUBIC does
	Draining                  // the queue is above the target, so it shrinks each round
	Competing                 // others keep the queue full, so delay is ignored
	Policed                   // heavy loss holds the rate to what is delivered, whatever the window
)

var modeNames = [...]string{
	SlowStart: "slow-start", CautiousStart: "cautious-start", Recovering: "recovering", Cubic: "cubic",
	Filling: "filling", Steady: "steady", Draining: "draining", Competing: "competing", Policed: "policed",
}

func (m Mode) String() string { return modeNames[m] }

// Mode returns the mode that the latest event left. The policer caps the rate
// while the window goes on in a mode of its own, so it is reported first.
func (c *Controller) Mode(now clock.Instant) Mode {
	if c.policer.limit(now) > 0 {
		return Policed
	}
	return c.mode
}

// chooseMode returns the window's mode after an ack.
func (c *Controller) chooseMode(now clock.Instant, r *rtt.Estimator, ackedTo unit.PacketNumber) Mode {
	switch {
	case ackedTo <= c.recoverTo:
		return Recovering
	case c.window < c.threshold && (c.delay.queuedRounds > 0 || c.pastFormerRate(r)):
		return CautiousStart
	case c.window < c.threshold:
		return SlowStart
	case r.Long():
		return Cubic
	case r.PeakQueue() < emptyQueue:
		return Filling
	case now < c.delay.competeUntil:
		return Competing
	case r.StandingQueue() < targetQueue:
		return Steady
	}
	return Draining
}
