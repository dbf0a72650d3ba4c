package rxd_test

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
)

// These networks each need a rule of congestion control that no row of the table does.

// The queue drains between the bursts, but too briefly for a window to grow back. A sender
// that backs off from each burst gets 35 Mbit/s.
func TestSimCompetesWithBursts(t *testing.T) {
	tableCase{
		name: "bursts", rtt: 100 * time.Microsecond, limit: sim.Limit{Rate: 1e9, Queue: 256 << 10},
		disturb: sendBursts(200_000, 2200*time.Microsecond), duration: 400 * time.Millisecond, atLeast: 100,
	}.run(t)
}

// The round trip rises from 100 µs to between 50 and 100 ms, and never levels off. A sender
// that goes on taking that for a queue gets 1 Mbit/s.
func TestSimFindsALongerRouteWhoseDelayWanders(t *testing.T) {
	const oneWay, period = 25 * time.Millisecond, 180 * time.Millisecond
	tableCase{
		name: "wander", rtt: 100 * time.Microsecond, limit: sim.Limit{Rate: 1e8, Queue: 256 << 10}, duration: time.Second, atLeast: 40,
		before: func(r *tableRun) {
			reroute(2*oneWay, 0, 0)(r)
			var wander func()
			var elapsed time.Duration
			wander = func() {
				elapsed += period / 60
				r.way(0).Delay = oneWay + min(elapsed%period, period-elapsed%period)*(4*oneWay/time.Millisecond)/(period/time.Millisecond)
				r.After(period/60, wander)
			}
			wander()
			r.run(25 * time.Second)
		},
	}.run(t)
}
