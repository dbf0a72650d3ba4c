package channel

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/udpx"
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

// LengthAt returns how long the setbacks at a position have gone on, or zero if the latest was at another.
func (s *Stall) LengthAt(position uint64) time.Duration {
	if position != s.position {
		return 0
	}
	return s.length
}

// Timers holds a channel's sessions, each under a time that is no later than its deadline.
// Deadlines move later with nearly every packet. Those moves are skipped, and cost one
// early look instead.
type Timers[S any] struct {
	container.Heap[clock.Instant, *S]
	ranAt clock.Instant
}

// First returns the earliest of the times, or clock.Never.
func (t *Timers[S]) First() clock.Instant {
	if t.Len() == 0 {
		return clock.Never
	}
	at, _ := t.Min()
	return at
}

// OnRun is called whenever the channel runs, and notices if it has not been running: its
// process was stopped, its machine was starved, or its application did not poll it. That time
// says nothing about a peer, which was not asked, and may have been stopped too.
//
// It returns how much of the time since the last call must not count against any peer. Some of each
// pause does count, so that an endpoint which only ever runs for moments still gives up on a dead peer.
func (t *Timers[S]) OnRun(now clock.Instant, peerTimeout time.Duration) time.Duration {
	excused := time.Duration(now-t.ranAt) - peerTimeout/8 // With Sub, this would not be inlined.
	t.ranAt = now
	if excused <= 0 || now.Sub(t.First()) <= peerTimeout/32 {
		return 0
	}
	return excused
}

// Complaints are the ICMP errors that a session has drawn since its peer last
// answered. The zero value has none.
//
// Anybody on the way can forge one, so they end a session only if the peer is
// then asked and stays silent.
type Complaints struct {
	latest *udpx.ICMPError
	since  clock.Instant
	closed int // how many came from the peer's own host, and say that its port is closed
}

const (
	// failFastWait lets a peer that is there, or another route, prove an error wrong.
	failFastWait = 100 * time.Millisecond
	// closedPortWait leaves time for many probes. It is a wait, and not a count of
	// errors, because Linux sends six and then only one a second.
	closedPortWait = 300 * time.Millisecond
	// closedPortErrors includes the error that asking draws, so that a single one
	// cannot end the session of a peer that is only pausing.
	closedPortErrors = 2
)

// Add takes an error, and reports whether it is the first.
func (c *Complaints) Add(now clock.Instant, e *udpx.ICMPError) (first bool) {
	first = c.latest == nil
	if first {
		c.since = now
	}
	c.latest = e
	if e.Kind == udpx.PortClosed && e.From == e.To.Addr() {
		c.closed++
	}
	return first
}

// Since returns when the first error came.
func (c *Complaints) Since() clock.Instant { return c.since }

// ReachedHost reports whether the peer's host has spoken, so that the route works.
func (c *Complaints) ReachedHost() bool { return c.closed > 0 }

// FailFastAt returns when an opening with Config.FailFast ends, or zero.
func (c *Complaints) FailFastAt() clock.Instant {
	if c.latest == nil {
		return 0
	}
	return c.since.Add(failFastWait)
}

// PeerGoneAt returns when an open session's peer counts as gone, or zero. An
// answer takes up to answerTime. Other errors than a closed port may pass, as
// routes mend, so they leave it to the timeout (RFC 1122, section 4.2.3.9).
func (c *Complaints) PeerGoneAt(answerTime time.Duration) clock.Instant {
	if c.closed < closedPortErrors {
		return 0
	}
	return c.since.Add(max(closedPortWait, 3*answerTime))
}

// Explain adds the latest error, if there is one, to why a session ended.
func (c *Complaints) Explain(e *PeerError) {
	if c.latest != nil && e.Cause == nil {
		e.Reason += "; " + c.latest.Error()
		e.Cause = c.latest
	}
}
