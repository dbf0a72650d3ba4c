package native

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// liveness decides when a session pings its peer, gives up on it, frees its
// buffers, and lapses. Hearing from the peer does not show that the peer hears
// us, so only an ack stops the timeout.
type liveness struct {
	heardAt   clock.Instant // the latest packet
	ackedAt   clock.Instant // the latest ack; an old packet that arrives late cannot move it
	usedAt    clock.Instant // the latest frame of a stream, in either direction
	askedAt   clock.Instant // since when an ack is owed; zero: none is
	peerLease time.Duration // how long the peer remembers a silent session
	sendErr   error         // from the link, since the peer last acked
	excused   time.Duration // of the time since heardAt, what was a pause of ours
	watched   bool          // the application waits on the peer
	trimmed   bool          // the buffers have been freed since heardAt
}

// trimTime is how long a session is idle before it gives up its buffers.
const trimTime = time.Second

// leaseFor returns how long a silent session is remembered. A peer uses a
// session unchecked for half of it, and may then need a whole timeout to get through.
func leaseFor(peerTimeout time.Duration) time.Duration { return 6 * peerTimeout }

// leaseFresh reports whether the peer is sure still to have the session.
func (l *liveness) leaseFresh(now clock.Instant) bool { return now.Sub(l.ackedAt) <= l.peerLease/2 }

func (l *liveness) awaitsAck() bool { return l.askedAt != 0 }

func (l *liveness) unanswered(now clock.Instant) time.Duration {
	return now.Sub(cmp.Or(l.askedAt, now))
}

func (l *liveness) onPacket(now clock.Instant) { l.heardAt, l.excused, l.trimmed = now, 0, false }

// excuse keeps a pause of ours, which has just ended, from counting as the peer's silence.
func (l *liveness) excuse(now clock.Instant, pause time.Duration) {
	l.excused = min(l.excused+pause, now.Sub(l.heardAt))
	if l.awaitsAck() {
		l.askedAt = min(l.askedAt.Add(pause), now)
	}
}

// onAsked starts the timeout, unless it is running.
func (l *liveness) onAsked(now clock.Instant) {
	if l.askedAt == 0 {
		l.askedAt = now
	}
}

// onAcked stops the timeout, or starts it over if more is in flight.
func (l *liveness) onAcked(now clock.Instant, moreInFlight bool) {
	l.askedAt, l.ackedAt, l.sendErr = 0, now, nil
	if moreInFlight {
		l.askedAt = now
	}
}

// nextAlarm returns what is due next, and when, if nothing arrives until then.
func (c *conn) nextAlarm() (act func(*conn), at clock.Instant) {
	l := &c.liveness
	switch {
	case l.awaitsAck():
		return (*conn).timeOut, l.askedAt.Add(c.ch.PeerTimeout) // This is the common case, and needs no look at the streams.
	case c.state == opening:
		return nil, 0 // Before the first Hello there is nothing to time.
	}
	waits, hasStreams := c.waitsOnPeer(), c.streams.Len() > 0 || c.keptOpen
	pingAfter, lease := l.pingInterval(&c.ch.Config, waits, hasStreams), c.idleLimit()
	switch trimAfter := min(trimTime, lease); {
	case !waits && !hasStreams && !l.trimmed && trimAfter <= pingAfter:
		return (*conn).trim, l.heardAt.Add(trimAfter)
	case pingAfter != never:
		return (*conn).keepAlive, l.heardAt.Add(pingAfter)
	}
	return (*conn).lapse, l.heardAt.Add(lease + l.excused)
}

func (c *conn) alarmAt() clock.Instant {
	_, at := c.nextAlarm()
	return at
}

func (c *conn) soundAlarm() {
	act, _ := c.nextAlarm()
	act(c)
}

func (c *conn) keepAlive() {
	c.paths.best().ping = true
	c.liveness.onAsked(c.ch.now)
	c.streams.Trim()
}

func (c *conn) lapse() {
	if c.IsPrivate() { // The peer counts on a longer lease.
		c.sendGoodbye()
	}
	c.endInOrder("the session lapsed while idle")
}

// While streams are idle, each ping waits pingBackoff times as long as they have been. A
// peer that dies in mid-conversation is then noticed at once, and an idle crowd costs little.
// The longest wait is the shortest that RFC 8085, section 3.5, allows.
const (
	firstIdlePing = 500 * time.Millisecond
	pingBackoff   = 4
	lastIdlePing  = 15 * time.Second
)

const never = time.Duration(math.MaxInt64)

// pingInterval returns the silence after which the peer is pinged, or never.
// Pings that are sent at all come often enough to keep the peer's lease fresh.
func (l *liveness) pingInterval(cfg *channel.Config, waits, hasStreams bool) time.Duration {
	interval := never
	if waits {
		interval = min(cfg.PeerTimeout/16, l.peerLease/4)
	}
	if hasStreams {
		backedOff := max(pingBackoff*l.heardAt.Sub(l.usedAt), min(firstIdlePing, cfg.PeerTimeout/16))
		interval = min(interval, backedOff, lastIdlePing, cfg.PeerTimeout/8, l.peerLease/4)
	}
	if cfg.KeepAlive > 0 {
		interval = min(interval, cfg.KeepAlive, l.peerLease/4)
	}
	return interval
}

// timeoutReason says what is known of why the peer has not answered.
func (c *conn) timeoutReason() string {
	l, peerTimeout := &c.liveness, c.ch.PeerTimeout
	reason := fmt.Sprintf("no answer in %v", peerTimeout)
	if l.heardAt != 0 && c.ch.now.Sub(l.heardAt) < peerTimeout/2 {
		reason = fmt.Sprintf("its packets arrive, but it has acked none of ours in %v", peerTimeout)
	}
	if l.sendErr != nil {
		reason += fmt.Sprintf("; sending failed: %v", l.sendErr)
	}
	return reason
}

// An initiator notices the silence of a peer that was sending. If its route to us has
// died, and a NAT keeps out its requests for a check, only a ping of ours can tell.
const (
	receiveIdleTime = 25 * time.Millisecond
	// After so many packets more are likely to be on their way, and one ping is cheap.
	receiveIdlePackets = 16
)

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
