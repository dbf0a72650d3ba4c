package congestion

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

const (
	// The pacer runs ahead of a window a round trip by these factors, so that it
	// never leaves the window unused (RFC 9002, section 7.7). In slow start the
	// window doubles within the round.
	pacingGain    = 1.25
	slowStartGain = 2
	// A cut leaves a hole in a long path's acks, after which the pacer alone sets
	// the rate. Running far ahead would overflow a small buffer again. Case: shallow/20ms.
	longGain = 1.1

	// The bucket holds this much time. On a short path that is little enough to
	// fit a switch's buffer, and on a long one enough to ride out a late timer.
	// Cases: shallow/100us and shallow/20ms.
	shortBurst = 100 * time.Microsecond
	longBurst  = 2 * time.Millisecond
	// An empty bucket waits for one part in resumeDivisor of its depth, so that
	// it wakes for a short train and not for each packet. Case: shallow/20ms.
	resumeDivisor = 4
)

// pacingRate returns bytes a second, or zero to send unpaced. A short path is
// paced only after a cut, or to enforce a window of less than a packet.
func (c *Controller) pacingRate(now clock.Instant, path Conditions) float64 {
	limit := c.policer.limit(now)
	belowPacket := c.window < float64(path.MTU) && c.threshold < maxWindow
	if !path.RTT.Long() && now >= c.paceUntil && !belowPacket {
		return limit
	}
	gain := pacingGain
	if path.RTT.Long() {
		gain = longGain
	}
	if c.window < c.threshold && !c.pastFormerRate(path.RTT) {
		gain = slowStartGain
		limit = cmp.Or(limit, c.formerRate)
	}
	rate := gain * c.window / max(path.RTT.Network(), time.Microsecond).Seconds()
	if limit > 0 {
		return min(rate, limit)
	}
	return rate
}

// burstTime returns how much time the pacer's bucket holds.
func (c *Controller) burstTime(path Conditions) time.Duration {
	switch {
	case !path.RTT.Long():
		return shortBurst
	case c.formerRate > 0:
		return longBurst / 2 // At the bottleneck's own rate, the whole burst stays in its buffer.
	}
	return longBurst
}

// A pacer is a token bucket, in bytes. It may go into debt by one packet. It
// applies only at an instant at which it was refilled, so unpaced sends leave no debt.
type pacer struct {
	tokens, rate, depth float64
	filledAt            clock.Instant
}

// refill returns how many bytes may be sent now at the given rate.
func (p *pacer) refill(now clock.Instant, rate float64, burst time.Duration, mtu int) unit.Bytes {
	p.rate, p.depth = rate, max(float64(mtu), rate*burst.Seconds())
	p.tokens = min(p.depth, p.tokens+rate*now.Sub(p.filledAt).Seconds())
	p.filledAt = now
	return unit.Bytes(p.tokens)
}

func (p *pacer) spend(now clock.Instant, bytes unit.Bytes) {
	if p.filledAt == now {
		p.tokens -= float64(bytes)
	}
}

func (p *pacer) isEmpty(now clock.Instant) bool { return p.filledAt == now && p.tokens < 1 }

// resumeAt returns when there will be enough for a short train.
func (p *pacer) resumeAt() clock.Instant {
	wait := (p.depth/resumeDivisor - p.tokens) / p.rate
	return p.filledAt.Add(max(time.Microsecond, time.Duration(wait*float64(time.Second))))
}
