package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// An Allowance is what a path may send now.
type Allowance struct {
	Bytes      unit.Bytes // none unless positive; the last packet may overshoot it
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
		inNetwork := peerWindow * unit.Bytes(path.RTT.Min()/time.Microsecond) / unit.Bytes(peerWindowTime/time.Microsecond)
		if peerWindow+inNetwork < window {
			window, a.ByReceiver = max(peerWindow+inNetwork, 1), true
		}
	}
	a.Bytes = window - path.InFlight
	if bulk {
		train := window / shortTrainDivisor
		if path.RTT.Long() {
			train = window / longTrainDivisor
		}
		if a.Bytes < min(train, wire.MaxMTU) {
			a.Bytes = 0
		}
	}
	if rate := c.pacingRate(now, path); rate > 0 && a.Bytes > 0 {
		if tokens := c.pacer.refill(now, rate, c.burstTime(path), path.MTU); tokens < a.Bytes {
			return Allowance{Bytes: tokens}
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
func (c *Controller) OnSent(now clock.Instant, bytes unit.Bytes) { c.pacer.spend(now, bytes) }

// OnBlocked says that the Allowance just given held data back, and not ByReceiver.
// It returns when time alone will allow more, or zero if that takes an ack.
func (c *Controller) OnBlocked(now clock.Instant) (resumeAt clock.Instant) {
	c.blocked = true
	if now < c.restUntil {
		return c.restUntil
	}
	if c.pacer.isEmpty(now) {
		return c.pacer.resumeAt()
	}
	return 0
}

const (
	// On a long path one ack covers a quarter of the packets in flight, so that one
	// that is lost stalls nothing, and at most maxAckGroup, since each releases a
	// burst as large. Cases: asymmetric/*.
	ackGroupDivisor = 4
	maxAckGroup     = 16
	// Packets that are closer than denseSpacing share their acks without being asked.
	denseSpacing = 20 * time.Microsecond
)

// AckGroup returns how many packets the peer should answer with one ack, and for
// how long it may wait for them. With fewer than two, the choice is the peer's.
// Prompt acks serve a window best, so it asks only where they may be what queues.
func (c *Controller) AckGroup(path Conditions) (packets int, wait time.Duration) {
	if r := path.RTT; !r.Slow() && (!r.Long() || r.PeakQueue() < minStartQueue) {
		return 0, 0
	}
	inFlight, trip := int(path.InFlight/unit.Bytes(path.MTU)), path.RTT.Network()
	if trip < time.Duration(inFlight)*denseSpacing {
		return 0, 0
	}
	// The wait is twice what a group takes if the packets are evenly spread.
	return min(inFlight/ackGroupDivisor, maxAckGroup), min(2*trip/ackGroupDivisor, wire.MaxDeferWait)
}
