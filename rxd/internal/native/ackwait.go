package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/congestion"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Only the sender knows whether more follows a packet, and whether anything waits
// for its ack. So each packet says how long that ack may wait, and the receiver
// obeys. This file makes that choice.

// A sequel is what follows a packet on its path.
type sequel uint8

const (
	goesOn   sequel = iota // further bytes, at once
	heldBack               // further bytes, once the window or the pacer allows
	runsDry                // nothing
)

// An ackWaits is what a path remembers in order to choose the waits.
type ackWaits struct {
	unasked unit.Bytes // sent in the middle of a transfer, since a packet last asked for an ack

	// In a conversation, each packet of data is soon answered by another.
	answers      uint8         // in a row that came within TurnTime
	unansweredAt clock.Instant // when we sent data that has had no answer; zero: there is none
	heldSince    clock.Instant // when we let the ack of such data wait for the answer; zero: we have not
	restUntil    clock.Instant // no such ack waits for TurnTime until then
}

const (
	// steadyAnswers is how many answers in a row make a conversation.
	steadyAnswers = 4
	// An ack that waited in vain may have held us up. Acks then wait no more for
	// restFactor times as long, which bounds that harm at 1% of the time.
	// restGrace of that is forgiven, so that a rare pause changes nothing.
	restFactor = 100
	restGrace  = time.Second
	// maxPatientBytes is the most in flight that waits for an answer. More is likely
	// part of a transfer, whose next bytes wait for the ack.
	maxPatientBytes = 16 << 10
)

var (
	ackSoon  = wire.AckWaitOf(recovery.AckDelay)
	ackLater = wire.AckWaitOf(recovery.TurnTime)
)

// chooseAckWait returns the wait for a packet of data with the given size, and sets
// s.Patient. Unless it is awaited, it has only records of the control lane.
func (p *path) chooseAckWait(s *sentRecord, size int, awaited bool, next sequel, rate *congestion.AckRate) wire.AckWait {
	c, w := p.conn, &p.waits
	now := c.ch.now
	if awaited && next == runsDry {
		w.onTurnSent(now, p.sent.InFlight == 0)
	}
	urgent, earlier := p.ping, w.unasked
	w.unasked = 0
	switch {
	case urgent, next == heldBack && rate.AtStop, next != runsDry && earlier+unit.Bytes(size) >= rate.Bytes:
		return wire.AckNow
	case next != runsDry:
		w.unasked = earlier + unit.Bytes(size)
		return wire.AckWaitOf(rate.Wait)
	}

	// A held ack would hide a loss for as long.
	mayHold := earlier == 0 && p.sent.InFlight < maxPatientBytes && !p.sent.IsLossy(now) && !c.ch.draining
	switch {
	case !awaited && mayHold:
		s.Patient = true
		return ackLater
	case !awaited && earlier == 0:
		return ackSoon
	case w.answers == steadyAnswers && now >= w.restUntil && mayHold && p.hasNothingElseToDo(now):
		s.Patient = true
		if w.heldSince == 0 {
			w.heldSince = now
		}
		return ackLater
	case w.answers > 0:
		return ackSoon
	}
	return wire.AckNow
}

// packetsBeforeAsking returns how many full packets can go before one must ask for an ack.
func (w *ackWaits) packetsBeforeAsking(rate *congestion.AckRate, mtu int) int {
	return int(max(0, rate.Bytes-w.unasked-1) / unit.Bytes(mtu))
}

// onTurnSent takes the last of our data for now. If the data before it has been acked
// and not answered, the peer is not one that answers.
func (w *ackWaits) onTurnSent(now clock.Instant, earlierAcked bool) {
	switch {
	case w.unansweredAt == 0:
		w.unansweredAt = now
	case earlierAcked:
		w.answers = 0
	}
}

// onAnswer takes data of the peer's.
func (w *ackWaits) onAnswer(now clock.Instant) {
	switch {
	case w.unansweredAt == 0:
	case now.Sub(w.unansweredAt) < recovery.TurnTime:
		w.answers = min(w.answers+1, steadyAnswers)
	default:
		w.answers = 0
	}
	w.unansweredAt = 0
}

// onAllAcked ends the wait for a held ack. One that came alone has waited in vain,
// and that is not forgiven if we had to ask for it, because we could not afford to wait.
func (w *ackWaits) onAllAcked(now clock.Instant, alone bool) {
	if w.heldSince != 0 && alone {
		from, waited := now, now.Sub(w.heldSince)
		if waited >= recovery.TurnTime {
			from = max(w.restUntil, now.Add(-restGrace))
		}
		w.restUntil = from.Add(restFactor * min(waited, recovery.TurnTime))
	}
	w.heldSince = 0
}

// isPatient reports whether the path can still wait for the acks that it let the peer
// hold. While we hold one too, each side may be waiting for the other.
func (p *path) isPatient() bool {
	return p.waits.heldSince == 0 || !p.acks.Owed() && p.hasNothingElseToDo(p.waits.heldSince)
}

// hasNothingElseToDo reports whether a send may wait for its ack from the given time on.
func (p *path) hasNothingElseToDo(since clock.Instant) bool {
	c := p.conn
	return c.limit.Current() == channel.NoLimit && since >= c.ch.focus.sharedUntil
}

// A focus knows whether the endpoint has lately exchanged data with one peer
// only. With several, a send that waits for its ack may be holding up the
// program's next send, or its next client.
type focus struct {
	on          *conn
	sharedUntil clock.Instant
}

// focusMemory is longer than the pauses between the turns of a conversation.
const focusMemory = 10 * time.Millisecond

// onData takes data that c has sent or received.
func (f *focus) onData(now clock.Instant, c *conn) {
	if f.on == c {
		return
	}
	if f.on != nil && now >= f.sharedUntil {
		f.on.Activate() // It may be waiting patiently, and must set its timer anew.
	}
	f.on, f.sharedUntil = c, now.Add(focusMemory)
}
