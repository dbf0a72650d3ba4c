package congestion

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An Allowance is what a path may send now.
type Allowance struct {
	Window     unit.Bytes // the lesser of ours and the peer's
	Bytes      unit.Bytes // none unless positive; the last packet may overshoot it
	Least      unit.Bytes // once less than this is left of Bytes, the path stops
	ByReceiver bool       // the peer's window sets it, and not ours or the pacer
}

const (
	// peerWindowTime is the round trip that the peer's window is meant for. The
	// bytes on a longer path are mostly not in the peer's buffer, so it allows
	// more. TestPeerWindowScalesWithTheRoundTrip has the figures.
	peerWindowTime = 500 * time.Microsecond

	// Bulk data waits until one part in so many of the window is free. A long
	// path waits for less, since what lies unused there is lost to other flows.
	// Cases: 100us/loss-1% and two-flows/10ms.
	shortTrainDivisor = 8
	longTrainDivisor  = 64

	// A train is a burst that nothing can pace or overtake. On a path that is slow
	// enough to queue, it holds trainTime at the rate being delivered, but enough
	// to be worth a system call. Case: 1ms/loss-0%.
	trainTime = 200 * time.Microsecond
	minTrain  = 16 << 10
)

// Allowance returns what may be sent now, given the window in the peer's latest
// ack. Bulk data waits until there is room for a train, or each ack would
// release a packet or two at a system call each.
func (c *Controller) Allowance(now clock.Instant, path Conditions, peerWindow unit.Bytes, bulk bool) Allowance {
	c.Decay(now, path)
	var a Allowance
	if now < c.restUntil {
		return a
	}
	window := c.Window()
	if peerWindow < window {
		inNetwork := peerWindow * unit.Bytes(path.RTT.Min/time.Microsecond) / unit.Bytes(peerWindowTime/time.Microsecond)
		if peerWindow+inNetwork < window {
			window, a.ByReceiver = max(peerWindow+inNetwork, 1), true
		}
	}
	a.Window, a.Bytes, a.Least = window, window-path.InFlight, 1
	if bulk {
		train := window / shortTrainDivisor
		if path.RTT.Long() {
			train = window / longTrainDivisor
		}
		a.Least = max(1, min(train, wire.MaxMTU))
		if a.Bytes < a.Least {
			a.Bytes = 0
		}
	}
	if rate := c.pacingRate(now, path); rate > 0 && a.Bytes > 0 {
		if tokens := c.pacer.refill(now, rate, c.burstTime(path), path.MTU); tokens < a.Bytes {
			return Allowance{Window: window, Bytes: tokens, Least: 1}
		}
	}
	return a
}

// MaxTrain returns how many bytes may leave in one burst. Time that the peer spends
// waiting for a core does not count: short trains would only cost it more.
func (c *Controller) MaxTrain(path Conditions) unit.Bytes {
	if path.RTT.Network() < trainTime || path.RTT.Long() {
		return wire.MaxMTU
	}
	return max(minTrain, unit.Bytes(c.delivery.rate*trainTime.Seconds()))
}

// OnSent takes the size of a train that has been sent.
func (c *Controller) OnSent(now clock.Instant, bytes unit.Bytes) {
	if c.pacer.filledAt == now {
		c.pacer.tokens -= float64(bytes)
	}
}

// OnBlocked says that the Allowance just given held data back, and not ByReceiver.
// It returns when time alone will allow more, or zero if that takes an ack.
func (c *Controller) OnBlocked(now clock.Instant) (resumeAt clock.Instant) {
	c.blocked = true
	if now < c.restUntil {
		return c.restUntil
	}
	if p := &c.pacer; p.filledAt == now && p.tokens < 1 {
		wait := (p.depth/resumeDivisor - p.tokens) / p.rate
		return now.Add(max(time.Microsecond, time.Duration(wait*float64(time.Second))))
	}
	return 0
}

const (
	// One ack covers at most a quarter of the window, so that one that is lost stalls
	// nothing, and at most maxAckBytes. An ack costs both hosts about as much as 16 KiB of data.
	ackDivisor  = 4
	maxAckBytes = 512 << 10
	// On a path that is slow enough to queue, one covers what the window delivers in
	// ackTime, or the queue of our own bursts would make a loss look like congestion.
	// Case: 1ms/loss-1%. That ends nearTarget, where a flow that timed the start of its
	// bursts would see less of the queue than smaller flows do. Case: stripes/100us.
	ackTime    = 30 * time.Microsecond
	nearTarget = targetQueue / 2
	// minAckPackets does the same for the smallest windows. Case: incast/64.
	minAckPackets = 2
	// Where acks may be what queues, one covers up to maxAckGroup packets however long
	// those take. Each releases a burst as large. Cases: asymmetric/*.
	maxAckGroup = 16
	// minAckWait is longer than a host takes between two trains.
	minAckWait = 256 * time.Microsecond
)

// An AckRate says how often a path in the middle of a transfer asks for an ack.
type AckRate struct {
	Bytes  unit.Bytes    // after so many
	AtStop bool          // and whenever the window or the pacer stops it
	Wait   time.Duration // what the packets between allow, in case the one that asks is late
}

// AckRate returns the rate for a path with this allowance, and so many bytes that wait to be sent.
func (c *Controller) AckRate(path Conditions, a *Allowance, backlog unit.Bytes) AckRate {
	r, trip, window := path.RTT, path.RTT.Network(), a.Window
	rate := AckRate{Bytes: min(window/ackDivisor, maxAckBytes), AtStop: true, Wait: max(minAckWait, trip)}
	if backlog <= a.Bytes && !r.Slow {
		rate.Bytes = maxAckBytes // No byte waits for an ack before the last.
		return rate
	}
	if trip >= trainTime && (r.Long() || r.StandingQueue() < nearTarget) {
		rate.Bytes = min(rate.Bytes, window*unit.Bytes(ackTime)/unit.Bytes(trip))
	}
	switch {
	case !r.Long():
		rate.Bytes = max(rate.Bytes, unit.Bytes(minAckPackets*path.MTU))
	case r.Slow || r.PeakQueue() >= minStartQueue:
		rate.Bytes = max(rate.Bytes, min(path.InFlight/ackDivisor, unit.Bytes(maxAckGroup*path.MTU)))
		rate.AtStop = false
	}
	return rate
}

// Demand returns the peer's window that a backlog could fill. It is zero on a path
// whose bytes are mostly in the network, which could not hand a turn on quickly.
func (c *Controller) Demand(path Conditions, backlog unit.Bytes) unit.Bytes {
	if path.RTT.Long() {
		return 0
	}
	return min(backlog, c.Window())
}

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
