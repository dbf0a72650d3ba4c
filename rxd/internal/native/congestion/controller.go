// Package congestion decides how much one path may send. Events go in through
// the On methods of a Controller, and an Allowance comes out. It knows nothing
// of streams, sockets or clocks.
//
// On a long path the controller is CUBIC (RFC 9438), paced. On a short one it
// also keeps the queue short by backing off on delay, and it takes a loss for
// congestion only if there was a queue; the policer covers heavy loss without
// one. If the queue stays or keeps surging although we back off, a loss-based
// flow is filling it, and we then compete on its terms for a while.
//
// Each constant names its source. A "case" is a row of the simulator's table,
// rxd/testdata/congestion.txt, which shows what changing the constant does.
package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Conditions are what the controller is told about its path with an event.
type Conditions struct {
	RTT        *rtt.Estimator
	MTU        int               // the size of a full packet
	InFlight   unit.Bytes        // sent, and neither acked nor lost
	Next       unit.PacketNumber // of the next packet to be sent
	Siblings   int               // further paths of the same flow, which may share a bottleneck with this one
	StreamEach bool              // there is a busy stream for each of those paths, which on TCP would be a flow
}

// A Controller is one path's congestion window and pacer. Call Reset first.
type Controller struct {
	window     float64 // in bytes
	threshold  float64 // the window at which slow start ends
	formerRate float64 // bytes a second before the route grew longer, until slow start ends

	// A window grows only while it is in use (RFC 9002, section 7.8). These
	// say whether it held data back in this round and in the one before.
	blocked, wasBlocked bool
	mode                Mode

	recoverTo unit.PacketNumber // packets below it were sent before the last cut
	meterFrom unit.PacketNumber // losses below it say nothing of what the path delivers now
	undo      undo
	paceUntil clock.Instant // a short path is paced until then
	restUntil clock.Instant // no data is sent until then
	decayAt   clock.Instant // when the window will have gone unused for too long

	cubic    cubic
	delay    delayState
	pacer    pacer
	delivery deliveryMeter
	policer  policer
	base     *baseWatch // nil until a round has had a queue, as in most idle sessions
	marks    markTrust
	outage   outage
}

// An undo is the state before a cut, kept in case its losses were only late
// packets (RFC 9438, section 4.9).
type undo struct {
	window, threshold, peak float64           // window is zero if there is nothing to undo
	from                    unit.PacketNumber // the first loss; those it covers end at recoverTo
	losses                  int64             // that have not turned up
}

const (
	// initialWindow is about twice that of RFC 9002, section 7.2, which saves
	// a round trip. Case: 50ms/loss-0%.
	initialWindow = 32 << 10
	// maxWindow fills 10 Gbit/s at a round trip of 200 ms. It only bounds the
	// record of sent packets; TestWindowHasACeiling reaches it.
	maxWindow = 256 << 20
	// cautiousDivisor slows slow start once a queue is forming. It is
	// CSS_GROWTH_DIVISOR of RFC 9406, section 4.3.
	cautiousDivisor = 4
	// fillingDivisor has the window grow by an eighth a round while the queue
	// is empty. Case: 1ms/loss-1%.
	fillingDivisor = 8
	// paceTime is how long a short path is paced after a cut, so that its trains
	// do not overrun the same buffer again. Case: shallow/100us.
	paceTime = 100 * time.Millisecond
	// minPackets is the least window that a cut leaves (RFC 9002, section 7.2).
	// Below it, each loss would cost a timeout.
	minPackets = 2
	// minShortPackets is the least that delay leaves on a short path, so that a
	// crowd of senders fits one queue. Case: incast/64.
	minShortPackets = 0.5
)

// Reset forgets all that is known, for a path that is new or leads through another network.
func (c *Controller) Reset() {
	*c = Controller{mode: SlowStart, window: initialWindow, threshold: maxWindow}
}

// StartAsStripe shrinks a new window to its part of a flow that has so many further paths.
func (c *Controller) StartAsStripe(siblings int) { c.window = initialWindow * share(siblings) }

// startOver drops the limits that were learnt from signals now known to be false.
func (c *Controller) startOver() {
	c.window, c.threshold = max(c.window, initialWindow), maxWindow
	c.cubic, c.undo, c.policer = cubic{}, undo{}, policer{}
	c.delay.queuedRounds, c.delay.competeUntil = 0, 0
}

// Window returns the congestion window.
func (c *Controller) Window() unit.Bytes { return unit.Bytes(c.window) }

// OnAck takes an ack that newly covers some bytes. ackedTo is one more than the
// highest packet number acked so far.
func (c *Controller) OnAck(now clock.Instant, path Conditions, bytes unit.Bytes, ackedTo unit.PacketNumber) {
	if c.outage.window > 0 {
		// The window comes back, for onOutageLoss to take again.
		c.window, c.outage.window, c.outage.to = c.outage.window, 0, path.Next
		c.OnRouteMended(path)
	}
	if c.blocked || c.wasBlocked || float64(path.InFlight+bytes) >= c.window/2 {
		c.decayAt = now.Add(idlePeriod(path)) // The window has just been needed.
	}
	c.delivery.delivered += bytes
	c.delivery.arrivals += (int64(bytes) + int64(path.MTU) - 1) / int64(path.MTU)
	if path.InFlight == 0 && !c.blocked {
		c.delivery.spoiled = true // The sender has run dry, so the rate is its own and not the path's.
	}
	c.delay.round.queue = min(c.delay.round.queue, path.RTT.LatestQueue)
	c.delay.round.acked += bytes
	if ackedTo > c.delay.roundTo {
		c.endRound(now, path)
	}
	c.mode = c.chooseMode(now, path.RTT, ackedTo)
	if c.blocked || c.wasBlocked {
		c.grow(now, path, float64(bytes))
	}
}

// grow applies the mode's rule to newly acked bytes.
func (c *Controller) grow(now clock.Instant, path Conditions, acked float64) {
	switch c.mode {
	case SlowStart:
		c.window += acked
	case CautiousStart:
		c.window += acked / cautiousDivisor
	case Filling:
		c.window += min(acked, c.window) / fillingDivisor
		c.cubic.restart()
	case Cubic, Competing, Steady:
		c.window = c.cubic.grow(now, path, c.window, acked, c.mode != Steady)
	}
	c.window = min(c.window, maxWindow)
}

// OnLoss takes a lost packet and reports whether it cut the window.
func (c *Controller) OnLoss(now clock.Instant, path Conditions, number unit.PacketNumber) (cut bool) {
	if number >= c.meterFrom {
		c.delivery.losses++
	}
	c.delay.round.signals++
	if c.lossMeansCongestion(path.RTT) {
		cut = c.cutForLoss(now, path, number)
	}
	cut = c.onOutageLoss(now, path, number) || cut
	if c.undoCovers(number) {
		c.undo.losses++
	}
	return cut
}

// cutForLoss is a cut that can be undone.
func (c *Controller) cutForLoss(now clock.Instant, path Conditions, number unit.PacketNumber) bool {
	before := undo{window: c.window, threshold: c.threshold, peak: c.cubic.peak, from: number}
	if !c.cut(now, path, number, c.leastAfterLoss(path)) {
		return false
	}
	c.undo = before
	return true
}

func (c *Controller) leastAfterLoss(path Conditions) float64 {
	return min(c.window, minPackets*float64(path.MTU))
}

// undoCovers reports whether a packet's loss is among those that the last cut answered.
func (c *Controller) undoCovers(number unit.PacketNumber) bool {
	return c.undo.window > 0 && c.undo.from <= number && number < c.recoverTo
}

// lossMeansCongestion tells a full buffer from a faulty link. A fast port's
// whole buffer may hold less than emptyQueue, so with heavy loss a trace of a
// queue is enough.
func (c *Controller) lossMeansCongestion(r *rtt.Estimator) bool {
	queue := r.StandingQueue()
	return r.Long() || queue >= emptyQueue || queue >= traceOfQueue && c.delivery.lossExceeds(c.policer.toleratedLoss())
}

// cut answers the congestion that a packet met, once for each window
// (RFC 9002, section 7.3.2), and reports whether it did.
func (c *Controller) cut(now clock.Instant, path Conditions, number unit.PacketNumber, floor float64) bool {
	if number < c.recoverTo {
		return false
	}
	peak := c.window
	if peak < c.cubic.peak {
		// A flow that fell short of its last peak aims lower still, to make way
		// for a newcomer (RFC 9438, section 4.7).
		peak *= (1 + cubicBeta) / 2
	}
	c.resize(path, max(c.window*cubicBeta, floor))
	c.cubic.peak = peak
	c.mode, c.recoverTo = Recovering, path.Next
	c.paceUntil = now.Add(paceTime)
	return true
}

// resize sets the window and leaves slow start. What came before can no longer be undone.
func (c *Controller) resize(path Conditions, window float64) {
	c.window = window
	if path.RTT.Long() {
		c.window = max(window, minPackets*float64(path.MTU))
	}
	c.threshold, c.cubic.peak, c.formerRate = c.window, c.window, 0
	c.cubic.restart()
	c.undo = undo{}
}

// OnLatePacket takes a packet that was reported lost and has arrived after all.
// Once all the losses behind a cut have, the cut is taken back.
func (c *Controller) OnLatePacket(number unit.PacketNumber) {
	c.delivery.losses = max(0, c.delivery.losses-1)
	if !c.undoCovers(number) {
		return
	}
	u := &c.undo
	u.losses--
	if u.losses == 0 {
		c.window, c.threshold, c.cubic.peak = max(c.window, u.window), u.threshold, u.peak
		c.cubic.restart()
		c.undo = undo{}
	}
}

// OnLossExplained says that the recent losses came from the size of packets or
// trains. The policer may have taken them for a rate limit, and starts afresh.
func (c *Controller) OnLossExplained() { c.delivery, c.policer = deliveryMeter{}, policer{} }

// A Mode names the rule that governs a path's sending.
type Mode uint8

// The modes. Those from Filling on belong to short paths.
const (
	SlowStart     Mode = iota // the window doubles each round
	CautiousStart             // a queue is forming, so it grows by a quarter
	Recovering                // it has been cut, and waits for an ack of what was sent since
	Cubic                     // the path is long, and it follows CUBIC's curve
	Filling                   // the queue is empty, so it grows by an eighth
	Steady                    // the queue is within the target, and it grows as CUBIC does
	Draining                  // the queue is above the target, so it shrinks each round
	Competing                 // others keep the queue full, so delay is ignored
	Policed                   // heavy loss holds the rate to what is delivered, whatever the window
)

var modeNames = [...]string{
	SlowStart: "slow-start", CautiousStart: "cautious-start", Recovering: "recovering", Cubic: "cubic",
	Filling: "filling", Steady: "steady", Draining: "draining", Competing: "competing", Policed: "policed",
}

func (m Mode) String() string { return modeNames[m] }

// Mode returns the mode that the latest event left. The policer caps the rate
// while the window goes on in a mode of its own, so it is reported first.
func (c *Controller) Mode(now clock.Instant) Mode {
	if c.policer.limit(now) > 0 {
		return Policed
	}
	return c.mode
}

// chooseMode returns the window's mode after an ack.
func (c *Controller) chooseMode(now clock.Instant, r *rtt.Estimator, ackedTo unit.PacketNumber) Mode {
	switch {
	case ackedTo <= c.recoverTo:
		return Recovering
	case c.window < c.threshold && (c.delay.queuedRounds > 0 || c.pastFormerRate(r)):
		return CautiousStart
	case c.window < c.threshold:
		return SlowStart
	case r.Long():
		return Cubic
	case r.PeakQueue() < emptyQueue:
		return Filling
	case now < c.delay.competeUntil:
		return Competing
	case r.StandingQueue() < targetQueue:
		return Steady
	}
	return Draining
}
