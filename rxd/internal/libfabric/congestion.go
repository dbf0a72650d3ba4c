package libfabric

import "time"

// Windows, in packets.
const (
	minWindow     = 8
	initialWindow = 32
	maxWindow     = 1024
)

// congestion is a window that grows as in Reno and falls as in CUBIC.
type congestion struct {
	window    int
	threshold int    // where slow start ends
	credit    int    // packets acknowledged towards the next increase
	recovery  uint64 // losses before this sequence number have been answered
}

// acked grows the window, up to limit, for n packets that arrived.
func (cc *congestion) acked(n, limit int) {
	switch {
	case cc.window >= limit:
	case cc.window < cc.threshold:
		cc.window = min(cc.window+n, cc.threshold, limit)
	default:
		cc.credit += n
		if cc.credit >= cc.window {
			cc.window, cc.credit = cc.window+1, 0
		}
	}
}

const (
	initialTimeout = time.Millisecond
	// minTimeout leaves a parked peer time to wake. Firing early costs one probe.
	minTimeout = 250 * time.Microsecond
)

// An rtt estimates the round trip as RFC 6298 does.
type rtt struct {
	smoothed, variation, least time.Duration
	doubtful                   int // samples in a row that spanned a retry
}

// maxDoubtful is more samples in a row than the loss of acks would spoil.
const maxDoubtful = 6

// add takes a sample, which is doubtful if it spans a retry. If an ack was lost, such a one
// measures our own timeout, which would then feed on itself. So it counts only when there
// are no others, as on a path that has grown slower than the timeout.
func (r *rtt) add(sample time.Duration, doubtful bool) {
	r.doubtful++
	if !doubtful {
		r.doubtful = 0
	}
	sample = max(sample, 1)
	switch {
	case r.smoothed == 0:
		r.smoothed, r.variation, r.least = sample, sample/2, sample
	case !doubtful || r.doubtful > maxDoubtful:
		sample = min(sample, 2*r.timeout()) // A peer that paused says little about the path.
		r.least = min(r.least, sample)
		r.variation += ((r.smoothed - sample).Abs() - r.variation) / 4
		r.smoothed += (sample - r.smoothed) / 8
	}
}

// queuelessTrip is a round trip too short to hold a queue worth backing off from.
const queuelessTrip = 400 * time.Microsecond

func (r *rtt) timeout() time.Duration {
	if r.smoothed == 0 {
		return initialTimeout
	}
	return max(r.smoothed+max(4*r.variation, r.smoothed/4)+ackDelay, minTimeout)
}

// congested answers the loss of packet seq. The window falls once a round trip at most.
func (c *conn) congested(seq uint64) {
	t, cc := &c.tx, &c.tx.cc
	if seq == t.acked && !c.mayBeHeldBack() {
		c.sending.OnSetback(c.e.now, seq, c.e.PeerTimeout/8)
	}
	if seq < cc.recovery {
		return
	}
	// Without a queue, losses are likely the link's fault, and in a small window most would cost
	// a timeout. A plain peer needs the whole window again after each, so it gains nothing.
	least := minWindow
	if c.extended && t.rtt.smoothed < queuelessTrip {
		least = initialWindow
	}
	cc.window = max(cc.window*7/10, min(cc.window, least))
	cc.threshold, cc.credit, cc.recovery = cc.window, 0, t.next()
	c.traffic.CongestionEvents++
	c.e.Stats.CongestionEvents++
}
