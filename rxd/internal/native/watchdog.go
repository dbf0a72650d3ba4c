package native

import (
	"fmt"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A watchdog ends a session in which nothing moves although the peer answers,
// as when a path carries pings and no data. It times only what the peer's
// endpoint owes by itself, and never a wait for the peer's application.
//
// Arriving packets drive it. If none arrives, liveness ends the session.
type watchdog struct {
	lookAt clock.Instant
	// These grow when a body's first missing byte does.
	bodyBytesAcked, bodyBytesTaken unit.Offset

	stalls *stalls // nil while the session is idle
}

type stalls struct {
	lanes           [laneCount]channel.Stall
	bodies, inbound channel.Stall
	streams         channel.Stall
}

const (
	// looksPerTimeout is how often it looks in a PeerTimeout.
	looksPerTimeout = 16
	// At most one part in gapDivisor of a PeerTimeout counts between two looks.
	// A longer gap is a pause or a partition, and a peer that owes is pinged sooner.
	gapDivisor = 4
)

// findStall returns why the session cannot go on, or nil.
func (c *conn) findStall() error {
	w, now, timeout := &c.watchdog, c.ch.now, c.ch.PeerTimeout
	w.lookAt = now.Add(timeout / looksPerTimeout)
	if w.stalls == nil {
		if !c.needsPeer() && c.in.earlyBytes == 0 {
			return nil
		}
		w.stalls = new(stalls)
	}
	isStuck := func(s *channel.Stall, waiting bool, position unit.Offset) bool {
		if !waiting {
			*s = channel.Stall{}
			return false
		}
		s.OnSetback(now, uint64(position), timeout/gapDivisor)
		return s.LengthAt(uint64(position)) >= timeout
	}
	sending := isStuck(&w.stalls.bodies, c.hasUnackedBody(), w.bodyBytesAcked)
	for i := range c.out.lanes {
		l := &c.out.lanes[i]
		sending = isStuck(&w.stalls.lanes[i], l.AwaitsAck(), l.Acked.Base) || sending
	}
	if c.streams != nil {
		sending = isStuck(&w.stalls.streams, c.streams.AwaitsAck(), unit.Offset(c.streams.Progress)) || sending
	}
	// What the peer owes may be waiting for its turn behind anything else.
	moved := c.in.lanes[wire.Requests].next + c.in.lanes[wire.Control].next + w.bodyBytesTaken + w.bodyBytesAcked
	receiving := isStuck(&w.stalls.inbound, c.isOwedBytes(), moved)
	if !sending && !receiving {
		return nil
	}
	err := c.peerError(channel.ErrUnreachable, fmt.Sprintf("it answers pings, but has taken none of the data resent to it in %v", timeout))
	if !sending {
		err.Reason = fmt.Sprintf("it answers pings, but none of the data that it owes has arrived in %v; "+
			"the path from it may drop large packets", timeout)
	}
	if p := c.paths.best(); p.tooBig != nil {
		err.Reason, err.Cause = err.Reason+"; "+p.tooBig.Error(), p.tooBig
	} else if p.mtu.size == wire.MinMTU {
		err.Reason += fmt.Sprintf("; even packets of %d bytes do not arrive, so the path's MTU may be below 576", wire.MinMTU)
	}
	return err
}

func (c *conn) hasUnackedBody() bool {
	for _, a := range c.initiator.awaited {
		if a.body != nil && a.body.AwaitsAck() {
			return true
		}
	}
	for _, b := range c.target.reads {
		if b.AwaitsAck() {
			return true
		}
	}
	return false
}

// isOwedBytes reports whether the peer has begun something, or been asked for
// something, that it can finish without its application.
func (c *conn) isOwedBytes() bool {
	if (c.in.insideRequest() || c.in.bodies.any()) || c.in.lanes[wire.Control].partial != nil || c.in.earlyBytes > 0 || c.target.write.inProgress() {
		return true
	}
	in := &c.initiator
	for _, a := range in.awaited {
		if a.op != nil && a.replyCost > 0 && a.op != in.writing && endOf(a.op) <= in.lane().Acked.Base {
			return true
		}
	}
	return false
}
