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
	// The caller only reads these.
	Smoothed, Variance time.Duration // the total time's average, and its mean deviation
	Min                time.Duration // the least time in the network; zero until measured
	LatestQueue        time.Duration // how far the latest sample was above Min
	Slow               bool          // a single packet, or its ack, takes longer than a short path may queue

	sampled    bool          // the total time is more than a guess
	contrary   uint8         // bursts in a row whose spacing has said otherwise than Slow
	contraryAt clock.Instant // when the last of them was sent
	queue      time.Duration // the average of LatestQueue
}

// Guess sets the total time until the next sample, which replaces it outright.
func (e *Estimator) Guess(d time.Duration) {
	e.sampled, e.Smoothed, e.Variance = false, d, d/2
}

// AddTotal takes a sample of the total time, with the gains of RFC 6298, section 2.
func (e *Estimator) AddTotal(d time.Duration) {
	if !e.sampled {
		e.Guess(d)
		e.sampled = true
		return
	}
	e.Variance += ((e.Smoothed - d).Abs() - e.Variance) / 4
	e.Smoothed += (d - e.Smoothed) / 8
}

// AddNetwork takes a sample of the time in the network. The packet left at some
// point of a system call that lasted slack, and d counts from the call's start.
// So d bounds the minimum from above, and d-slack bounds the queue from below.
func (e *Estimator) AddNetwork(d, slack time.Duration) {
	if d <= 0 {
		return // A wall clock has stepped, or the peer overstates how long it held the ack.
	}
	if e.Min == 0 || d < e.Min {
		e.Min = d
	}
	e.LatestQueue = max(0, d-slack-e.Min)
	e.queue += (e.LatestQueue - e.queue) / 4
}

// AddSpacing takes the time, for each packet, between two acks of one burst.
func (e *Estimator) AddSpacing(sentAt clock.Instant, d time.Duration) {
	switch {
	case e.Slow && d >= quickSpacing, !e.Slow && d < slowSpacing:
		e.contrary = 0
	case sentAt != e.contraryAt:
		e.contrary++
		e.contraryAt = sentAt
	}
	if e.contrary == spacingBursts {
		e.Slow, e.contrary = !e.Slow, 0
	}
}

// RaiseMin moves some of what has counted as queue into the minimum.
func (e *Estimator) RaiseMin(by time.Duration) {
	e.Min += by
	e.queue, e.LatestQueue = max(0, e.queue-by), max(0, e.LatestQueue-by)
}

// ForgetMin starts the minimum afresh, for a path that now takes another route.
func (e *Estimator) ForgetMin() { e.Min, e.Slow = 0, false }

// Network returns the average time in the network.
func (e *Estimator) Network() time.Duration { return e.Min + e.queue }

// StandingQueue returns a low estimate of the queue, which one slow sample cannot raise.
func (e *Estimator) StandingQueue() time.Duration { return min(e.queue, e.LatestQueue) }

// PeakQueue returns a high estimate of the queue, which one quick sample cannot lower.
func (e *Estimator) PeakQueue() time.Duration { return max(e.queue, e.LatestQueue) }

// Long reports whether the path reaches beyond a local network, or is too slow to pass for one.
func (e *Estimator) Long() bool { return e.Min >= LongPath || e.Slow }
