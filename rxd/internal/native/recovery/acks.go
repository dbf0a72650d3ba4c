package recovery

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// AckDelay is how long an ack waits for a reply to ride on, outside a conversation.
const AckDelay = 20 * time.Microsecond

const (
	// While more of a transfer is on its way, an ack waits as long as packets
	// keep coming, up to these limits. An ack costs both hosts about as much
	// as 16 KiB of data.
	maxAckHold   = 3 * AckDelay
	maxOwedBytes = 256 << 10
	// bulkBytes is more than a request is likely to have, so no reply is awaited.
	bulkBytes = 16 << 10
	// maxSeenRanges bounds the record of packets received. Older packets than
	// it covers count as duplicates, which makes it the replay window too.
	maxSeenRanges = 512
	// ackRepeats is how many acks report each packet. If all are lost, the
	// only harm is a needless resend.
	ackRepeats = 4
)

// Acks is what one path has received, and what it owes the peer for it. The
// zero value is ready.
type Acks struct {
	seen      container.RangeSet[unit.PacketNumber]
	floor     unit.PacketNumber // numbers below it count as seen
	largestAt clock.Instant     // when the highest reached this host
	marks     uint64

	// lowest[i] is the lowest number that arrived in the i-th latest
	// interval between two acks, complemented so that zero means none.
	lowest [ackRepeats]unit.PacketNumber

	owed        unit.Bytes    // in packets that wait for an ack
	owedSince   clock.Instant // when the first of them came
	askedAt     clock.Instant // when the last of them came
	dueAt       clock.Instant
	twoWay      bool // replies have been coming within AckDelay
	heldForTurn bool // the ack that is owed waits for TurnTime
	turns       turns

	// The peer needs no ack until the packets below deferTo have come, or until deferUntil.
	deferTo    unit.PacketNumber
	deferUntil clock.Instant
}

// Next returns one more than the highest number received.
func (a *Acks) Next() unit.PacketNumber {
	if n := len(a.seen); n > 0 {
		return a.seen[n-1].Hi
	}
	return a.floor
}

// LargestAt returns when the packet with the highest number arrived.
func (a *Acks) LargestAt() clock.Instant { return a.largestAt }

// IsDuplicate reports whether a packet has been received, or is too old to tell.
func (a *Acks) IsDuplicate(n unit.PacketNumber) bool {
	return n < a.Next() && (n < a.floor || a.seen.Contains(n))
}

// OnPacket records a packet, which reached this host at the given time. With
// more, the peer has further bytes to send right behind it.
func (a *Acks) OnPacket(now, arrived clock.Instant, n unit.PacketNumber, size int, has wire.Has, more bool) {
	a.onPackets(now, arrived, n, 1, size, has, more)
}

// OnRun is OnPacket for the count packets from Next on, which each have a chunk and nothing else.
func (a *Acks) OnRun(now, arrived clock.Instant, count, size int, more bool) {
	a.onPackets(now, arrived, a.Next(), count, size, wire.HasBody, more)
}

func (a *Acks) onPackets(now, arrived clock.Instant, n unit.PacketNumber, count, size int, has wire.Has, more bool) {
	next := a.Next()
	if n >= next {
		a.largestAt = arrived
	}
	a.seen.Add(n, n+unit.PacketNumber(count))
	if len(a.seen) > maxSeenRanges {
		a.forgetOldest(len(a.seen) - maxSeenRanges*3/4)
	}
	if !has.WantsAck() {
		return
	}
	a.lowest[0] = max(a.lowest[0], ^n)
	if has&wire.HasPing == 0 {
		a.turns.onData(now, a.owed == 0)
	}
	if a.owed == 0 {
		a.owedSince = now
	}
	a.owed += unit.Bytes(count * size)
	a.askedAt = now
	switch {
	case n != next || has&wire.HasPing != 0 || a.owed >= maxOwedBytes || a.IsDue(now):
		a.dueAt = now
	case more && a.Next() < a.deferTo:
		a.dueAt = a.deferUntil
	case more:
		a.dueAt = min(now.Add(AckDelay), a.owedSince.Add(maxAckHold))
	case a.owed > bulkBytes:
		a.dueAt = now
	case a.turns.steady(now):
		a.dueAt, a.heldForTurn = a.owedSince.Add(TurnTime), true
	case !a.twoWay:
		a.dueAt = now
	case a.dueAt == 0 || a.dueAt == a.deferUntil:
		a.dueAt = now.Add(AckDelay)
	}
}

// OnDefer takes the Defer frame of packet n, before the packet itself.
func (a *Acks) OnDefer(now clock.Instant, n unit.PacketNumber, d wire.Defer) {
	a.deferTo, a.deferUntil = n+unit.PacketNumber(d.Packets), now.Add(d.Wait)
}

// InConversation reports whether the two sides have been taking turns, so that
// the peer may be holding its ack for TurnTime.
func (a *Acks) InConversation() bool { return a.turns.count >= expectedTurns }

// OnMarks counts packets that arrived with ECN's congestion mark.
func (a *Acks) OnMarks(count int) { a.marks += uint64(count) }

// Owed reports whether the next packet should carry an ack.
func (a *Acks) Owed() bool { return a.dueAt != 0 }

// DueAt returns when the ack goes even alone, or zero if none is owed.
func (a *Acks) DueAt() clock.Instant { return a.dueAt }

// IsDue reports whether an ack is owed and may wait no longer.
func (a *Acks) IsDue(now clock.Instant) bool { return a.dueAt != 0 && a.dueAt <= now }

// Hurry makes the ack that is owed due now.
func (a *Acks) Hurry(now clock.Instant) { a.dueAt = now }

// Postpone stops the timer of a path that cannot send. The next ack still
// reports what is owed now.
func (a *Acks) Postpone() { a.dueAt = 0 }

// Fill describes what has been received in ack, which will be sent now.
func (a *Acks) Fill(now clock.Instant, ack *wire.Ack) {
	from := ^slices.Max(a.lowest[:])
	ack.Ranges = ack.Ranges[:0]
	for i := len(a.seen) - 1; i >= 0 && (a.seen[i].Hi > from || len(ack.Ranges) == 0); i-- {
		ack.Ranges = append(ack.Ranges, wire.Range{Lo: uint64(a.seen[i].Lo), Hi: uint64(a.seen[i].Hi)})
	}
	ack.Hold, ack.Marked = now.Sub(a.largestAt), a.marks
	copy(a.lowest[1:], a.lowest[:])
	a.lowest[0], a.owed, a.dueAt = 0, 0, 0
}

// OnSent learns from each packet sent whether acks are worth delaying.
func (a *Acks) OnSent(now clock.Instant, hasData bool) {
	switch {
	case hasData:
		a.turns.onAnswer(now)
	case a.heldForTurn:
		a.turns.onMiss(now, now.Sub(a.owedSince))
	}
	a.heldForTurn = false
	soon := now.Sub(a.askedAt) < AckDelay
	if hasData && soon {
		a.twoWay = true
	} else if !hasData && !soon {
		a.twoWay = false
	}
}

// Trim gives up the memory of an idle path, and keeps only the newest range.
func (a *Acks) Trim() {
	if n := len(a.seen); n > 1 && !a.Owed() {
		a.forgetOldest(n - 1)
		a.seen = slices.Clone(a.seen)
	}
}

func (a *Acks) forgetOldest(ranges int) {
	a.floor = a.seen[ranges].Lo
	a.seen = slices.Delete(a.seen, 0, ranges)
}
