// Package rtt estimates a path's round trip, for loss recovery and congestion control.
package rtt

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// LongPath is the least round trip of a long path. From there on the 400 µs of
// queue that a short path allows itself is lost in the jitter. The simulator's
// table has the cases 1ms/* and 10ms/* on either side.
const LongPath = 2 * time.Millisecond

const (
	// A path is slow once packets that left together are acked slowSpacing apart,
	// as below 30 Mbit/s or behind a thin return link, and until that is under
	// quickSpacing. Its queue cannot be kept short without starving it, so it counts
	// as long. The verdict changes after spacingBursts in a row, since a crowd's
	// packets may come between those of one burst. Cases: asymmetric/*.
	slowSpacing   = 400 * time.Microsecond
	quickSpacing  = slowSpacing / 4
	spacingBursts = 6
)

// An Estimator keeps two views of a path. The total time until an ack is in
// hand, with every wait in both hosts, sets the timers. The time in the network
// alone shows congestion. The zero value has no samples.
type Estimator struct {
	sampled            bool
	smoothed, variance time.Duration // of the total time

	least         time.Duration // in the network; zero until measured
	queue, latest time.Duration // network time above least: smoothed, and as last sampled

	slow       bool          // a single packet takes longer than a short path may queue
	contrary   uint8         // bursts in a row whose spacing has said otherwise
	contraryAt clock.Instant // when the last of them was sent
}

// Guess sets the total time until the next sample, which replaces it outright.
func (e *Estimator) Guess(d time.Duration) {
	e.sampled, e.smoothed, e.variance = false, d, d/2
}

// AddTotal takes a sample of the total time, with the gains of RFC 6298, section 2.
func (e *Estimator) AddTotal(d time.Duration) {
	if !e.sampled {
		e.Guess(d)
		e.sampled = true
		return
	}
	e.variance += ((e.smoothed - d).Abs() - e.variance) / 4
	e.smoothed += (d - e.smoothed) / 8
}

// AddNetwork takes a sample of the time in the network. The packet left at some
// point of a system call that lasted slack, and d counts from the call's start.
// So d bounds the minimum from above, and d-slack bounds the queue from below.
func (e *Estimator) AddNetwork(d, slack time.Duration) {
	if d <= 0 {
		return // A wall clock has stepped, or the peer overstates how long it held the ack.
	}
	if e.least == 0 || d < e.least {
		e.least = d
	}
	e.latest = max(0, d-slack-e.least)
	e.queue += (e.latest - e.queue) / 4
}

// AddSpacing takes the time, for each packet, between two acks of one burst.
func (e *Estimator) AddSpacing(sentAt clock.Instant, d time.Duration) {
	switch {
	case e.slow && d >= quickSpacing, !e.slow && d < slowSpacing:
		e.contrary = 0
	case sentAt != e.contraryAt:
		e.contrary++
		e.contraryAt = sentAt
	}
	if e.contrary == spacingBursts {
		e.slow, e.contrary = !e.slow, 0
	}
}

// RaiseMin moves some of what has counted as queue into the minimum.
func (e *Estimator) RaiseMin(by time.Duration) {
	e.least += by
	e.queue, e.latest = max(0, e.queue-by), max(0, e.latest-by)
}

// ForgetMin starts the minimum afresh, for a path that now takes another route.
func (e *Estimator) ForgetMin() { e.least, e.slow = 0, false }

// Smoothed returns the average total time.
func (e *Estimator) Smoothed() time.Duration { return e.smoothed }

// Variance returns the total time's mean deviation.
func (e *Estimator) Variance() time.Duration { return e.variance }

// Min returns the least time in the network, or zero if there is no sample.
func (e *Estimator) Min() time.Duration { return e.least }

// Network returns the average time in the network.
func (e *Estimator) Network() time.Duration { return e.least + e.queue }

// LatestQueue returns how far the latest sample was above Min.
func (e *Estimator) LatestQueue() time.Duration { return e.latest }

// StandingQueue returns a low estimate of the queue, which one slow sample cannot raise.
func (e *Estimator) StandingQueue() time.Duration { return min(e.queue, e.latest) }

// PeakQueue returns a high estimate of the queue, which one quick sample cannot lower.
func (e *Estimator) PeakQueue() time.Duration { return max(e.queue, e.latest) }

// Slow reports whether single packets, or their acks, take long to pass.
func (e *Estimator) Slow() bool { return e.slow }

// Long reports whether the path reaches beyond a local network, or is too slow to pass for one.
func (e *Estimator) Long() bool { return e.least >= LongPath || e.slow }
