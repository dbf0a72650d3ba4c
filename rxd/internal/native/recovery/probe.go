package recovery

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
)

const (
	// minProbeTimeout is a few round trips of a local network, and about the
	// finest that a parked goroutine can time.
	minProbeTimeout = 100 * time.Microsecond
	// outageTimeouts is how many probe timeouts in a row suggest more than chance.
	outageTimeouts = 3
	// Probes after this many are bare pings. A peer that has no room for the
	// data drops it unacked, and would seem dead.
	dataProbes = outageTimeouts + 1
	// lossMemory is how long after a loss a silence is taken for another.
	lossMemory = time.Second
	// timerLateness allows for a peer that sleeps while it holds an ack.
	timerLateness = time.Millisecond
	// maxDoublings keeps the backoff from overflowing.
	maxDoublings = 16
)

// ProbeTimeout returns how long an ack may take, after RFC 9002, section 6.2.1.
func ProbeTimeout(r *rtt.Estimator) time.Duration {
	return max(minProbeTimeout, r.Smoothed()+max(4*r.Variance(), r.Smoothed()/4)+2*AckDelay)
}

// ProbeAt returns when the path will have been quiet for too long, or zero if
// no ack is awaited or a probe is due already. If only Patient packets await
// one, and the caller is still patient, the peer gets the time that they allowed.
func (t *Tracker[C]) ProbeAt(maxBackoff time.Duration, patient bool) clock.Instant {
	if t.inFlight == 0 || t.probeDue {
		return 0
	}
	wait := ProbeTimeout(&t.RTT) + t.reorder.window
	if patient && t.timeouts == 0 && t.ackedTo >= t.promptTo {
		wait += TurnTime + timerLateness
	}
	// maxBackoff caps the wait, or one long pause of the peer would silence us.
	// It gives way on a path so long that no ack could come in that time.
	twoTrips := 2 * t.RTT.Min()
	if t.timeouts > 0 {
		wait = max(min(wait, twoTrips), min(wait<<min(t.timeouts, maxDoublings), maxBackoff))
	} else if wait > maxBackoff {
		wait = max(maxBackoff, twoTrips)
	}
	return t.quietSince.Add(wait)
}

// OnTimeout says that ProbeAt has come. The caller then calls StartProbe, or
// gives the path up with NextAbandoned.
func (t *Tracker[C]) OnTimeout() { t.timeouts++ }

// StartProbe makes a probe due, and returns the packet whose bytes it should
// resend, if any. A packet is chosen only once, so that its bytes always have
// one copy whose loss will be noticed.
func (t *Tracker[C]) StartProbe(now clock.Instant) (p Packets[C], ok bool) {
	t.probeDue = true
	if !t.ProbeCarriesData(now) {
		return p, false
	}
	for i := range t.records.Len() {
		rec := t.records.At(i)
		if fresh := rec.outstanding &^ rec.probed; fresh != 0 && rec.kind == Data {
			p = rec.oldest(fresh)
			rec.probed |= p.set()
			return p, true
		}
	}
	return p, false
}

// ProbeDue reports whether the next packet is a probe, which ignores the window.
func (t *Tracker[C]) ProbeDue() bool { return t.probeDue }

// ProbeCarriesData reports whether a probe may have data. On a short path that
// has lost nothing lately the peer is probably just pausing, so a ping will do.
// If a packet was lost after all, that costs one short round trip.
func (t *Tracker[C]) ProbeCarriesData(now clock.Instant) bool {
	return t.timeouts <= dataProbes && (t.IsLossy(now) || t.RTT.Long())
}

// IsLossy reports whether the path has lately lost a packet.
func (t *Tracker[C]) IsLossy(now clock.Instant) bool { return now < t.lossyUntil }

// IsLastDataProbe reports whether the probe has data, and those after it will not.
func (t *Tracker[C]) IsLastDataProbe(now clock.Instant) bool {
	return t.timeouts == dataProbes && t.ProbeCarriesData(now)
}

// Timeouts returns the number of probe timeouts in a row.
func (t *Tracker[C]) Timeouts() int { return t.timeouts }

// InOutage reports whether the path has been silent for too long to blame chance.
func (t *Tracker[C]) InOutage() bool { return t.timeouts >= outageTimeouts }

// QuietSince returns when a packet was last sent or acked.
func (t *Tracker[C]) QuietSince() clock.Instant { return t.quietSince }

// OnPeerHeard limits the backoff, because any packet shows that the peer is there.
func (t *Tracker[C]) OnPeerHeard() { t.timeouts = min(t.timeouts, dataProbes+1) }

// OnPathProved ends the backoff, because the peer has answered a challenge.
func (t *Tracker[C]) OnPathProved() { t.timeouts = 0 }
