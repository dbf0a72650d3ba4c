package routes

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
)

// A Balancer moves a sender's stripes until no two share a congested route. Four
// draws among four routes find all of them only one time in ten.
//
// Stripes that share a route are slower than those that do not, so the slowest
// looks for a better one. Those looks become rare once they stop paying.
type Balancer struct {
	// As the current epoch began:
	since   clock.Instant
	sent    [wire.MaxPaths]uint64
	limited time.Duration

	rest   int     // epochs since the last look
	rate   float64 // of all stripes together, lately
	futile int     // looks since that last changed
}

// A Load is what a stripe has carried.
type Load struct {
	Sent    uint64 // bytes, since it was added
	Movable bool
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

// StripeRetry is how long no stripe is added on demand after one has not answered.
const StripeRetry = time.Minute

// StripeTrial returns how long a new stripe has to answer, and to be wanted again.
func StripeTrial(roundTrip time.Duration) time.Duration { return time.Second + 2*epoch(roundTrip) }

// StripeLinger returns how long a stripe outlasts its being wanted. Stripes that lift
// the limit are then lost for two epochs or so, which is under a hundredth of that.
func StripeLinger(roundTrip time.Duration) time.Duration { return 5*time.Second + 2*epoch(roundTrip) }

func epoch(roundTrip time.Duration) time.Duration { return max(minEpoch, epochRoundTrips*roundTrip) }

// IsDue reports whether the epoch is over.
func (b *Balancer) IsDue(now clock.Instant, roundTrip time.Duration) bool {
	return now.Sub(b.since) >= epoch(roundTrip)
}

// EndEpoch takes the load of each path by its id, and for how long congestion windows
// have ever held the session back. It reports whether the network was the limit, and not the
// hosts or the program, which more routes would not help; and whether the slowest should look.
func (b *Balancer) EndEpoch(now clock.Instant, loads *[wire.MaxPaths]Load, limited time.Duration) (networkIsLimit, look bool, slowest uint8) {
	const none = ^uint64(0)
	least, total := none, uint64(0)
	for id, load := range loads {
		sent := load.Sent - min(b.sent[id], load.Sent)
		b.sent[id] = load.Sent
		total += sent
		if load.Movable && sent <= least {
			slowest, least = uint8(id), sent
		}
	}
	length := now.Sub(b.since)
	networkIsLimit = limited-b.limited > length/2
	b.since, b.limited = now, limited
	look = networkIsLimit && least != none && b.judge(float64(total)/length.Seconds())
	return networkIsLimit, look, slowest
}

// judge takes an epoch in which the network was the limit, and reports whether to look.
func (b *Balancer) judge(rate float64) (look bool) {
	if rate > worthwhileGain*b.rate || rate < b.rate/worthwhileGain {
		b.rate, b.futile = rate, 0
	}
	b.rest++
	if b.rest < 1<<min(max(b.futile-freeLooks, 0), maxRestDoublings) {
		return false
	}
	b.rest = 0
	b.futile++
	return true
}
