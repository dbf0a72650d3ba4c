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
	Acked []*Packet[C] // newly, in the order sent
	Late  []LatePacket // given up as lost, and now acked

	Bytes       unit.Bytes // by which InFlight has fallen
	NewMarks    uint64     // packets newly reported with ECN's congestion mark
	Newest      bool       // no earlier ack named a higher packet
	AfterOutage bool       // it ends a silence too long to be chance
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
	if first := t.first(); ackedTo > t.ackedTo && ackedTo > first {
		if p := t.packets.At(int(ackedTo - 1 - first)); p.isOutstanding() {
			t.latestRTT = now.Sub(p.sentAt)
			t.RTT.AddTotal(t.latestRTT)
			flush := time.Duration(p.flushTime)
			t.RTT.AddNetwork(arrived.Sub(p.sentAt)+flush-ack.Hold, flush)
		}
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
	r.AfterOutage = r.Bytes > 0 && t.InOutage()
	if r.Bytes > 0 {
		t.quietSince, t.timeouts, t.probeDue = now, 0, false
	}
}

func (t *Tracker[C]) ackRange(now clock.Instant, lo, hi unit.PacketNumber, r *Report[C]) {
	first := t.first()
	for n := max(lo, first); n < hi; n++ {
		p := t.packets.At(int(n - first))
		if !p.isOutstanding() {
			continue
		}
		p.state &^= outstanding
		r.Acked = append(r.Acked, p)
		if p.kind == MTUProbe {
			continue
		}
		r.Bytes += unit.Bytes(p.size)
		if n < t.ackedTo {
			t.reorder.widen(now.Sub(p.sentAt) - t.latestRTT)
		}
	}
}

// reorderPackets is how many packets must overtake one for it to be lost at
// once, until reordering has been seen (RFC 9002, section 6.1.1).
const reorderPackets = 3

// NextLost gives up the oldest packet if it has been overtaken and its time has
// run out. Call it until it returns nil, after an ack and at LossCheckAt.
func (t *Tracker[C]) NextLost(now clock.Instant) (*Packet[C], unit.PacketNumber) {
	t.dropSettled()
	t.lossCheckAt = 0
	number := t.first()
	if t.packets.Len() == 0 || number >= t.ackedTo {
		return nil, 0
	}
	p := t.packets.At(0)
	dueAt, wait := p.sentAt.Add(t.latestRTT), t.reorder.window
	if wait == 0 && t.ackedTo-number <= reorderPackets {
		wait = max(t.RTT.Min()/4, AckDelay/2) // The quarter is from RFC 8985, section 6.2.
	}
	if dueAt.Add(wait) > now {
		t.lossCheckAt = dueAt.Add(wait)
		return nil, 0
	}
	if p.kind != MTUProbe {
		t.lossyUntil = now.Add(lossMemory)
		t.reorder.remember(lostPacket{LatePacket: LatePacket{number, p.kind}, dueAt: dueAt})
	}
	t.giveUp(p)
	return p, number
}

// LossCheckAt returns when NextLost will have a packet even without an ack, or zero.
func (t *Tracker[C]) LossCheckAt() clock.Instant { return t.lossCheckAt }

// NextAbandoned gives up the oldest packet of a path that has died. Call it
// until it returns nil, which leaves no timer running.
func (t *Tracker[C]) NextAbandoned() *Packet[C] {
	t.dropSettled()
	if t.packets.Len() == 0 {
		t.timeouts, t.lossCheckAt = 0, 0
		return nil
	}
	p := t.packets.At(0)
	t.giveUp(p)
	return p
}

func (t *Tracker[C]) giveUp(p *Packet[C]) {
	p.state &^= outstanding
	if p.kind != MTUProbe {
		t.inFlight -= unit.Bytes(p.size)
	}
}
