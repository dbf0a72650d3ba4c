package recovery

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// These are the waits that a sender allows an ack which may ride on an answer.
const (
	// AckDelay covers an answer from a peer that is polling.
	AckDelay = 16 * time.Microsecond
	// TurnTime covers a slow wake-up, a time slice of another process, and a
	// caller that pauses for a millisecond or two.
	TurnTime = 4096 * time.Microsecond
)

const (
	// maxSeenRanges bounds the record of packets received. Older packets than
	// it covers count as duplicates, which makes it the replay window too.
	maxSeenRanges = 512
	// ackRepeats is how many acks report each packet. If all are lost, the
	// only harm is a needless resend.
	ackRepeats = 4
)

// Acks is what one path has received, and what it owes the peer for it. An ack
// is due when a packet that it reports can wait no longer, or at once after a gap.
// The zero value is ready.
type Acks struct {
	// Marks is for the caller to count the packets that arrive with ECN's congestion mark.
	Marks uint64

	// The caller only reads these.
	LargestAt clock.Instant // when the highest reached this host
	DueAt     clock.Instant // when an ack goes even alone; zero: none is owed

	seen  container.RangeSet[unit.PacketNumber]
	floor unit.PacketNumber // numbers below it count as seen
	// lowest[i] is the lowest number that arrived in the i-th latest
	// interval between two acks, complemented so that zero means none.
	lowest [ackRepeats]unit.PacketNumber
}

// Next returns one more than the highest number received.
func (a *Acks) Next() unit.PacketNumber {
	if n := len(a.seen); n > 0 {
		return a.seen[n-1].Hi
	}
	return a.floor
}

// IsDuplicate reports whether a packet has been received, or is too old to tell.
func (a *Acks) IsDuplicate(n unit.PacketNumber) bool {
	return n < a.Next() && (n < a.floor || a.seen.Contains(n))
}

// OnPackets records count packets from number n on, which reached this host at the given time.
func (a *Acks) OnPackets(now, arrived clock.Instant, n unit.PacketNumber, count int, has wire.Has, wait wire.AckWait) {
	next := a.Next()
	if n >= next {
		a.LargestAt = arrived
	}
	a.seen.Add(n, n+unit.PacketNumber(count))
	if len(a.seen) > maxSeenRanges {
		a.forgetOldest(len(a.seen) - maxSeenRanges*3/4)
	}
	if !has.WantsAck() {
		return
	}
	a.lowest[0] = max(a.lowest[0], ^n)
	if n != next {
		wait = wire.AckNow
	}
	a.OweBy(now.Add(wait.Duration()))
}

// OweBy makes an ack due no later than the given time. A packet must have arrived.
func (a *Acks) OweBy(at clock.Instant) {
	if a.DueAt == 0 || at < a.DueAt {
		a.DueAt = at
	}
}

// Owed reports whether the next packet should carry an ack.
func (a *Acks) Owed() bool { return a.DueAt != 0 }

// IsDue reports whether an ack is owed and may wait no longer.
func (a *Acks) IsDue(now clock.Instant) bool { return a.DueAt != 0 && a.DueAt <= now }

// Postpone stops the timer of a path that cannot send. The next ack still
// reports what is owed now.
func (a *Acks) Postpone() { a.DueAt = 0 }

// Fill describes what has been received in ack, which will be sent now.
func (a *Acks) Fill(now clock.Instant, ack *wire.Ack) {
	from := ^slices.Max(a.lowest[:])
	ack.Ranges = ack.Ranges[:0]
	for i := len(a.seen) - 1; i >= 0 && (a.seen[i].Hi > from || len(ack.Ranges) == 0); i-- {
		ack.Ranges = append(ack.Ranges, wire.Range{Lo: uint64(a.seen[i].Lo), Hi: uint64(a.seen[i].Hi)})
	}
	ack.Hold, ack.Marked = now.Sub(a.LargestAt), a.Marks
	copy(a.lowest[1:], a.lowest[:])
	a.lowest[0], a.DueAt = 0, 0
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
