package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// receiveIdle notices the silence of a peer that was sending. If its route to us has
// died, and a NAT keeps out its requests for a check, only a ping of ours can tell.
type receiveIdle struct {
	packets int // with data, since the last such ping
}

const (
	receiveIdleTime = 25 * time.Millisecond
	// After so many packets more are likely to be on their way, and one ping is cheap.
	receiveIdlePackets = 16
)

func (r *receiveIdle) onData() { r.packets = min(r.packets+1, receiveIdlePackets) }

// receiveIdleAt returns when the initiator pings a peer that has stopped sending, or zero.
func (c *conn) receiveIdleAt() clock.Instant {
	s := &c.paths
	if s.receiveIdle.packets == 0 || !s.initiator || c.liveness.awaitsAck() || !c.canSearch() {
		return 0
	}
	if s.receiveIdle.packets < receiveIdlePackets && !c.in.bodies.any() && !c.in.insideRequest() {
		return 0
	}
	return c.liveness.heardAt.Add(receiveIdleTime + 2*s.first.roundTrip())
}

func (c *conn) pingIdleSender() {
	c.paths.receiveIdle = receiveIdle{}
	c.paths.best().ping = true
}
