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
	return max(minProbeTimeout, r.Smoothed+max(4*r.Variance, r.Smoothed/4)+2*AckDelay)
}

// ProbeAt returns when the path will have been quiet for too long, or zero if
// no ack is awaited or a probe is due already. If only Patient packets await
// one, and the caller is still patient, the peer gets the time that they allowed.
func (t *Tracker[C]) ProbeAt(maxBackoff time.Duration, patient bool) clock.Instant {
	if t.InFlight == 0 || t.ProbeDue {
		return 0
	}
	wait := ProbeTimeout(&t.RTT) + t.reorder.window
	if patient && t.Timeouts == 0 && t.AckedTo >= t.promptTo {
		wait += TurnTime + timerLateness
	}
	// maxBackoff caps the wait, or one long pause of the peer would silence us.
	// It gives way on a path so long that no ack could come in that time.
	twoTrips := 2 * t.RTT.Min
	if t.Timeouts > 0 {
		wait = max(min(wait, twoTrips), min(wait<<min(t.Timeouts, maxDoublings), maxBackoff))
	} else if wait > maxBackoff {
		wait = max(maxBackoff, twoTrips)
	}
	return t.QuietSince.Add(wait)
}

// OnTimeout says that ProbeAt has come. The caller then calls StartProbe, or
// gives the path up with NextAbandoned.
func (t *Tracker[C]) OnTimeout() { t.Timeouts++ }

// StartProbe makes a probe due, and returns the packet whose bytes it should
// resend, if any. A packet is chosen only once, so that its bytes always have
// one copy whose loss will be noticed.
func (t *Tracker[C]) StartProbe(now clock.Instant) (p Packets[C], ok bool) {
	t.ProbeDue = true
	if !t.ProbeCarriesData(now) {
		return p, false
	}
	for i := range t.records.Len() {
		rec := t.records.At(i)
		if fresh := rec.outstanding &^ rec.probed; fresh != 0 && rec.Kind == Data {
			p = rec.oldest(fresh)
			rec.probed |= p.set()
			return p, true
		}
	}
	return p, false
}

// ProbeCarriesData reports whether a probe may have data. On a short path that
// has lost nothing lately the peer is probably just pausing, so a ping will do.
// If a packet was lost after all, that costs one short round trip.
func (t *Tracker[C]) ProbeCarriesData(now clock.Instant) bool {
	return t.Timeouts <= dataProbes && (t.IsLossy(now) || t.RTT.Long())
}

// IsLossy reports whether the path has lately lost a packet.
func (t *Tracker[C]) IsLossy(now clock.Instant) bool { return now < t.lossyUntil }

// IsLastDataProbe reports whether the probe has data, and those after it will not.
func (t *Tracker[C]) IsLastDataProbe(now clock.Instant) bool {
	return t.Timeouts == dataProbes && t.ProbeCarriesData(now)
}

// InOutage reports whether the path has been silent for too long to blame chance.
func (t *Tracker[C]) InOutage() bool { return t.Timeouts >= outageTimeouts }

// OnPeerHeard limits the backoff, because any packet shows that the peer is there.
func (t *Tracker[C]) OnPeerHeard() { t.Timeouts = min(t.Timeouts, dataProbes+1) }

// OnPathProved ends the backoff, because the peer has answered a challenge.
func (t *Tracker[C]) OnPathProved() { t.Timeouts = 0 }
