package recovery

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A Report is what one ack has shown. Fates come as lists, and not through
// calls, so that a packet costs no indirect call. Reuse a Report to avoid allocation.
type Report[C any] struct {
	Acked []Packets[C] // newly, in the order sent
	Late  []LatePacket // given up as lost, and now acked

	Bytes    unit.Bytes // by which InFlight has fallen
	NewMarks uint64     // packets newly reported with ECN's congestion mark
	Newest   bool       // no earlier ack named a higher packet

	RoundTrip time.Duration // as RTT has taken it; zero if the ack times no packet
}

// Clear empties the lists, so that a Report keeps no Tracker's memory alive.
func (r *Report[C]) Clear() {
	clear(r.Acked)
	r.Acked, r.Late = r.Acked[:0], r.Late[:0]
}

// HasSent reports whether an ack names only packets that have been sent.
func (t *Tracker[C]) HasSent(ack *wire.Ack) bool {
	return unit.PacketNumber(ack.Ranges[0].Hi) <= t.next
}

// OnAck takes an ack that HasSent has passed, and that reached this host at the
// given time. It fills in r, which must be clear. Call NextLost afterwards.
func (t *Tracker[C]) OnAck(now, arrived clock.Instant, ack *wire.Ack, r *Report[C]) {
	ackedTo := unit.PacketNumber(ack.Ranges[0].Hi)
	r.RoundTrip = 0
	if ackedTo > t.ackedTo {
		r.RoundTrip = t.sampleRTT(now, arrived, ack.Hold, ackedTo-1)
	}

	r.Bytes = 0
	for i := len(ack.Ranges) - 1; i >= 0; i-- {
		lo, hi := unit.PacketNumber(ack.Ranges[i].Lo), unit.PacketNumber(ack.Ranges[i].Hi)
		t.ackRange(now, lo, hi, r)
		if t.reorder.recent.Len() > 0 {
			r.Late = t.reorder.appendLate(r.Late, now, lo, hi)
		}
	}
	t.inFlight -= r.Bytes
	r.Newest = ackedTo >= t.ackedTo
	t.ackedTo = max(t.ackedTo, ackedTo)
	r.NewMarks = max(ack.Marked, t.marks) - t.marks
	t.marks += r.NewMarks
	if r.Bytes > 0 {
		t.quietSince, t.timeouts, t.probeDue = now, 0, false
	}
}

// A sample is a packet that has been timed.
type sample struct {
	number          unit.PacketNumber
	sentAt, arrived clock.Instant
}

// sampleRTT times packet n, if this is its first ack. The peer held that ack for
// a while, and it then arrived at the given time.
func (t *Tracker[C]) sampleRTT(now, arrived clock.Instant, held time.Duration, n unit.PacketNumber) time.Duration {
	arrived = arrived.Add(-held)
	i := t.find(n)
	if i == t.records.Len() {
		return 0
	}
	rec := t.records.At(i)
	if n < rec.first || rec.outstanding&rec.within(n, n+1) == 0 {
		return 0
	}
	t.latestRTT = now.Sub(rec.sentAt)
	total := t.latestRTT
	if rec.Patient && held < total {
		total -= held
	}
	// The timers count the hold, which may be a wait for a core, unless the peer's own timer ended it.
	if !rec.Patient || held < TurnTime {
		t.RTT.AddTotal(t.latestRTT)
	}
	flush := time.Duration(rec.flushTime)
	t.RTT.AddNetwork(arrived.Sub(rec.sentAt)+flush, flush)
	if last := &t.lastSample; rec.sentAt == last.sentAt && rec.Size() >= wire.BaseMTU {
		t.RTT.AddSpacing(rec.sentAt, arrived.Sub(last.arrived)/time.Duration(n-last.number))
	}
	t.lastSample = sample{number: n, sentAt: rec.sentAt, arrived: arrived}
	return total
}

func (t *Tracker[C]) ackRange(now clock.Instant, lo, hi unit.PacketNumber, r *Report[C]) {
	for i := t.find(lo); i < t.records.Len() && t.records.At(i).first < hi; i++ {
		rec := t.records.At(i)
		for named := rec.within(lo, hi); named&rec.outstanding != 0; {
			p := Packets[C]{Record: rec}
			p.From, p.Count = (named & rec.outstanding).firstRun()
			rec.outstanding &^= p.set()
			r.Acked = append(r.Acked, p)
			if rec.kind == MTUProbe {
				continue
			}
			r.Bytes += unit.Bytes(rec.Size() * p.Count)
			if p.Number() < t.ackedTo {
				t.reorder.widen(now.Sub(rec.sentAt) - t.latestRTT)
			}
		}
	}
}

// oldest returns the first packet whose fate is open, if there is one.
func (t *Tracker[C]) oldest() (p Packets[C], ok bool) {
	t.dropSettled()
	if t.records.Len() == 0 {
		return p, false
	}
	rec := t.records.At(0)
	return rec.oldest(rec.outstanding), true
}

// reorderPackets is how many packets must overtake one for it to be lost at
// once, until reordering has been seen (RFC 9002, section 6.1.1).
const reorderPackets = 3

// NextLost gives up the oldest packet if it has been overtaken and its time has
// run out. Call it until it finds none, after an ack and at LossCheckAt.
func (t *Tracker[C]) NextLost(now clock.Instant) (lost Packets[C], ok bool) {
	t.lossCheckAt = 0
	p, ok := t.oldest()
	if !ok || p.Number() >= t.ackedTo {
		return lost, false
	}
	number := p.Number()
	dueAt, wait := p.sentAt.Add(t.latestRTT), t.reorder.window
	if wait == 0 && t.ackedTo-number <= reorderPackets {
		wait = max(t.RTT.Min()/4, AckDelay/2) // The quarter is from RFC 8985, section 6.2.
	}
	if dueAt.Add(wait) > now {
		t.lossCheckAt = dueAt.Add(wait)
		return lost, false
	}
	if p.kind != MTUProbe {
		t.lossyUntil = now.Add(lossMemory)
		t.reorder.remember(lostPacket{LatePacket: LatePacket{number, p.kind}, dueAt: dueAt})
	}
	t.giveUp(p)
	return p, true
}

// LossCheckAt returns when NextLost will have a packet even without an ack, or zero.
func (t *Tracker[C]) LossCheckAt() clock.Instant { return t.lossCheckAt }

// NextAbandoned gives up the oldest packet of a path that has died. Call it
// until it finds none, which leaves no timer running.
func (t *Tracker[C]) NextAbandoned() (p Packets[C], ok bool) {
	p, ok = t.oldest()
	if ok {
		t.giveUp(p)
	} else {
		t.timeouts, t.lossCheckAt = 0, 0
	}
	return p, ok
}

// giveUp takes a single packet.
func (t *Tracker[C]) giveUp(p Packets[C]) {
	p.outstanding &^= p.set()
	if p.kind != MTUProbe {
		t.inFlight -= unit.Bytes(p.size)
	}
}
