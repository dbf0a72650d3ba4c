package channel

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Stall measures how long something has been tried in vain. It counts the time
// between setbacks, and only so much of each interval, so that neither a pause
// of ours nor a wait for its turn can pass for failure. The zero value is ready.
type Stall struct {
	position uint64
	latest   clock.Instant // zero: there has been no setback at position
	length   time.Duration
}

// OnSetback notes a try that left the work at a position, which progress would
// have changed. At most limit of the time since the last try counts.
func (s *Stall) OnSetback(now clock.Instant, position uint64, limit time.Duration) {
	if s.latest == 0 || position != s.position {
		*s = Stall{position: position, latest: now}
		return
	}
	s.length += min(now.Sub(s.latest), limit)
	s.latest = now
}

// Length returns how long the setbacks at the latest position have gone on.
func (s *Stall) Length() time.Duration { return s.length }

// LengthAt is Length, or zero if the work has since moved on to another position.
func (s *Stall) LengthAt(position uint64) time.Duration {
	if position != s.position {
		return 0
	}
	return s.length
}

// A PauseDetector notices that the endpoint has not been running: its process was
// stopped, its machine was starved, or its application did not poll it. That time
// says nothing about a peer, which was not asked, and may have been stopped too.
type PauseDetector struct {
	ranAt clock.Instant
}

// OnRun is called whenever the channel runs, with a way to ask when its first
// timer is due. It returns how much of the time since the last call must not count
// against any peer. Some of each pause does count, so that an endpoint which
// only ever runs for moments still gives up on a dead peer.
func (d *PauseDetector) OnRun(now clock.Instant, peerTimeout time.Duration, firstTimer func() clock.Instant) time.Duration {
	excused := now.Sub(d.ranAt) - peerTimeout/8
	d.ranAt = now
	if excused <= 0 || now.Sub(firstTimer()) <= peerTimeout/32 {
		return 0
	}
	return excused
}
