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

func newCongestion() congestion { return congestion{window: initialWindow, threshold: maxWindow} }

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

// lost answers the loss of packet seq when next is the first one not yet sent,
// and reports whether the window fell. It falls once a round trip at most, and not below least.
func (cc *congestion) lost(seq, next uint64, least int) bool {
	if seq < cc.recovery {
		return false
	}
	cc.window = max(cc.window*7/10, min(cc.window, least))
	cc.threshold, cc.credit, cc.recovery = cc.window, 0, next
	return true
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

// addDoubtful takes a sample that spans a retry. If an ack was lost it measures
// our own timeout, which would then feed on itself. So it counts only when there
// are no others, as on a path that has grown slower than the timeout.
func (r *rtt) addDoubtful(sample time.Duration) {
	r.doubtful++
	if r.smoothed == 0 || r.doubtful > maxDoubtful {
		r.update(sample)
	}
}

func (r *rtt) add(sample time.Duration) {
	r.doubtful = 0
	r.update(sample)
}

func (r *rtt) update(sample time.Duration) {
	sample = max(sample, 1)
	if r.smoothed == 0 {
		r.smoothed, r.variation, r.least = sample, sample/2, sample
		return
	}
	// A peer that paused says little about the path.
	sample = min(sample, 2*r.timeout())
	r.least = min(r.least, sample)
	r.variation += ((r.smoothed - sample).Abs() - r.variation) / 4
	r.smoothed += (sample - r.smoothed) / 8
}

// queuelessTrip is a round trip too short to hold a queue worth backing off from.
const queuelessTrip = 400 * time.Microsecond

// leastWindow returns what losses may leave of the window. Without a queue they
// are likely the link's fault, and in a small window most would cost a timeout.
// A plain peer needs the whole window again after each, so it gains nothing.
func (c *conn) leastWindow() int {
	if c.extended && c.tx.rtt.smoothed < queuelessTrip {
		return initialWindow
	}
	return minWindow
}

func (r *rtt) timeout() time.Duration {
	if r.smoothed == 0 {
		return initialTimeout
	}
	return max(r.smoothed+max(4*r.variation, r.smoothed/4)+ackDelay, minTimeout)
}
