package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// An initiator notices the silence of a peer that was sending. If its route to us has
// died, and a NAT keeps out its requests for a check, only a ping of ours can tell.
const (
	receiveIdleTime = 25 * time.Millisecond
	// After so many packets more are likely to be on their way, and one ping is cheap.
	receiveIdlePackets = 16
)

func (s *pathSet) noteData() { s.dataPackets = min(s.dataPackets+1, receiveIdlePackets) }

// receiveIdleAt returns when the initiator pings a peer that has stopped sending, or zero.
func (c *conn) receiveIdleAt() clock.Instant {
	s := &c.paths
	if s.dataPackets == 0 || !s.initiator || c.liveness.awaitsAck() || !c.canSearch() {
		return 0
	}
	if s.dataPackets < receiveIdlePackets && !c.in.bodies.any() && !c.in.insideRequest() {
		return 0
	}
	return c.liveness.heardAt.Add(receiveIdleTime + 2*s.first.roundTrip())
}

func (c *conn) pingIdleSender() {
	c.paths.dataPackets = 0
	c.paths.best().ping = true
}
