package congestion

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// markTrust tells a congested queue from a device that marks every packet. A
// queue stops marking once its flows have slowed down enough.
type markTrust struct {
	strikes    int           // cuts in a row that reached the least window
	doubtUntil clock.Instant // until then marks are neither asked for nor believed
}

const (
	// minMarkedPackets is the least that marks leave on a short path. Thousands of
	// such windows fit one queue, so a crowd's marks end above it. Case: incast/ecn.
	minMarkedPackets = 1.0 / 16
	// After markStrikes, the path does without ECN for markDoubtTime. That is safe,
	// since a real queue then drops instead. Cases: all-marked/*.
	markStrikes   = 8
	markDoubtTime = time.Minute
)

// UsesECN reports whether packets should ask for marks.
func (c *Controller) UsesECN(now clock.Instant) bool { return now >= c.marks.doubtUntil }

// OnECN takes news of congestion marks, in an ack whose highest packet is
// number, and reports whether it cut the window. A mark is never undone.
// Call it before OnAck, so that marked packets earn no growth.
func (c *Controller) OnECN(now clock.Instant, path Conditions, number unit.PacketNumber) (cut bool) {
	if !c.UsesECN(now) {
		return false
	}
	c.undo = undo{}
	c.delay.round.signals++
	floor := minMarkedPackets * float64(path.MTU)
	if path.RTT.Long() {
		floor = minPackets * float64(path.MTU)
	}
	if !c.cut(now, path, number, floor) {
		return false
	}
	if c.window > floor {
		c.marks.strikes = 0
		return true
	}
	c.marks.strikes++
	if c.marks.strikes == markStrikes {
		c.marks = markTrust{doubtUntil: now.Add(markDoubtTime)}
		c.startOver()
	}
	return true
}
