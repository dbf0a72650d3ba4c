package recovery

import (
	"sort"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A Report is what one ack has shown, beside the fates of packets.
type Report struct {
	Bytes    unit.Bytes // by which InFlight has fallen
	NewMarks uint64     // packets newly reported with ECN's congestion mark
	Newest   bool       // no earlier ack named a higher packet

	RoundTrip time.Duration // as RTT has taken it; zero if the ack times no packet
}

// HasSent reports whether an ack names only packets that have been sent.
func (t *Tracker[C]) HasSent(ack *wire.Ack) bool {
	return unit.PacketNumber(ack.Ranges[0].Hi) <= t.Next
}

// OnAck takes an ack that HasSent has passed, and that reached this host at the
// given time. It calls acked with the packets newly acked, in the order sent, and late with
// each that had been given up as lost. Those must not use t. Call NextLost afterwards.
func (t *Tracker[C]) OnAck(now, arrived clock.Instant, ack *wire.Ack, acked func(Packets[C]), late func(unit.PacketNumber, Kind)) (r Report) {
	ackedTo := unit.PacketNumber(ack.Ranges[0].Hi)
	// A late packet draws an ack of its own, which shows how late it was. An ack that names
	// a newer packet may stand in for a lost one, so only the wait until the last ack is certain.
	missingUntil := now
	if ackedTo > t.AckedTo {
		missingUntil = t.lastSample.arrived
		r.RoundTrip = t.sampleRTT(now, arrived, ack.Hold, ackedTo-1)
	}
	for i := len(ack.Ranges) - 1; i >= 0; i-- {
		lo, hi := unit.PacketNumber(ack.Ranges[i].Lo), unit.PacketNumber(ack.Ranges[i].Hi)
		r.Bytes += t.ackRange(missingUntil, lo, hi, acked)
		if t.reorder.recent.Len() > 0 {
			t.reorder.findLate(missingUntil, lo, hi, late)
		}
	}
	t.InFlight -= r.Bytes
	r.Newest = ackedTo >= t.AckedTo
	t.AckedTo = max(t.AckedTo, ackedTo)
	r.NewMarks = max(ack.Marked, t.marks) - t.marks
	t.marks += r.NewMarks
	if r.Bytes > 0 {
		t.QuietSince, t.Timeouts, t.ProbeDue = now, 0, false
	}
	return r
}

// A sample is a packet that has been timed.
type sample struct {
	number          unit.PacketNumber
	sentAt, arrived clock.Instant
}

// maxHostWait is the most that the timers count of a packet's waits in the two hosts. A longer
// one was a pause of a process, which says nothing of how long the next answer will take.
const maxHostWait = 25 * time.Millisecond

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
	t.latestRTT = now.Sub(rec.SentAt)
	total := t.latestRTT
	if rec.Patient && held < total {
		total -= held
	}
	// The timers count the hold, which may be a wait for a core, unless the peer's own timer ended it.
	if !rec.Patient || held < TurnTime {
		t.RTT.AddTotal(min(t.latestRTT, max(arrived.Sub(rec.SentAt), 0)+maxHostWait))
	}
	flush := time.Duration(rec.flushTime)
	t.RTT.AddNetwork(arrived.Sub(rec.SentAt)+flush, flush)
	if last := &t.lastSample; rec.SentAt == last.sentAt && rec.Size() >= wire.BaseMTU {
		t.RTT.AddSpacing(rec.SentAt, arrived.Sub(last.arrived)/time.Duration(n-last.number))
	}
	t.lastSample = sample{number: n, sentAt: rec.SentAt, arrived: arrived}
	return total
}

func (t *Tracker[C]) ackRange(missingUntil clock.Instant, lo, hi unit.PacketNumber, acked func(Packets[C])) (bytes unit.Bytes) {
	for i := t.find(lo); i < t.records.Len() && t.records.At(i).first < hi; i++ {
		rec := t.records.At(i)
		for named := rec.within(lo, hi); named&rec.outstanding != 0; {
			p := Packets[C]{Record: rec}
			p.From, p.Count = (named & rec.outstanding).firstRun()
			rec.outstanding &^= p.set()
			acked(p)
			if rec.Kind == MTUProbe {
				continue
			}
			bytes += unit.Bytes(rec.Size() * p.Count)
			if p.Number() < t.AckedTo {
				t.reorder.widen(missingUntil.Sub(rec.SentAt) - t.latestRTT)
			}
		}
	}
	return bytes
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
	t.LossCheckAt = 0
	p, ok := t.oldest()
	if !ok || p.Number() >= t.AckedTo {
		return lost, false
	}
	number := p.Number()
	dueAt, wait := p.SentAt.Add(t.latestRTT), t.reorder.window
	if wait == 0 && t.AckedTo-number <= reorderPackets {
		wait = max(t.RTT.Min/4, AckDelay/2) // The quarter is from RFC 8985, section 6.2.
	}
	if dueAt.Add(wait) > now {
		t.LossCheckAt = dueAt.Add(wait)
		return lost, false
	}
	if p.Kind != MTUProbe {
		t.lossyUntil = now.Add(lossMemory)
		t.reorder.remember(lostPacket{number: number, kind: p.Kind, dueAt: dueAt})
	}
	t.giveUp(p)
	return p, true
}

// NextAbandoned gives up the oldest packet of a path that has died. Call it
// until it finds none, which leaves no timer running.
func (t *Tracker[C]) NextAbandoned() (p Packets[C], ok bool) {
	p, ok = t.oldest()
	if ok {
		t.giveUp(p)
	} else {
		t.Timeouts, t.LossCheckAt = 0, 0
	}
	return p, ok
}

// giveUp takes a single packet.
func (t *Tracker[C]) giveUp(p Packets[C]) {
	p.outstanding &^= p.set()
	if p.Kind != MTUProbe {
		t.InFlight -= unit.Bytes(p.size)
	}
}

// A reorderState learns how late a packet can be on a path and still arrive.
type reorderState struct {
	window time.Duration // zero until packets have been seen out of order
	losses int           // since a packet last needed over half of the window
	recent container.Ring[lostPacket]
}

// A lostPacket is remembered for a while, in case it was only late.
type lostPacket struct {
	number unit.PacketNumber
	kind   Kind
	dueAt  clock.Instant // when it would have been acked in order
	found  bool
}

const (
	maxRecentLosses = 1024
	// maxReorder bounds the window, since every real loss waits for it.
	maxReorder = 50 * time.Millisecond
	// The window halves after this many losses in which half of it would have done.
	calmLosses = 64
)

// widen makes room, with a margin, for a packet that came late by the given time.
func (s *reorderState) widen(late time.Duration) {
	needed := max(late+late/4, 0) + AckDelay
	if needed > s.window/2 {
		s.losses = 0
	}
	s.window = min(maxReorder, max(s.window, needed))
}

func (s *reorderState) remember(p lostPacket) {
	for s.recent.Len() == maxRecentLosses || s.recent.Len() > 0 && s.recent.At(0).dueAt.Add(2*maxReorder) < p.dueAt {
		s.recent.Pop()
	}
	*s.recent.Push() = p
	s.losses++
	if s.losses == calmLosses {
		s.window, s.losses = s.window/2, 0
	}
}

// findLate calls late with the lost packets that an acked range shows for the first time to have arrived.
func (s *reorderState) findLate(missingUntil clock.Instant, lo, hi unit.PacketNumber, late func(unit.PacketNumber, Kind)) {
	i := sort.Search(s.recent.Len(), func(i int) bool { return s.recent.At(i).number >= lo })
	for ; i < s.recent.Len() && s.recent.At(i).number < hi; i++ {
		if p := s.recent.At(i); !p.found {
			p.found = true
			s.widen(missingUntil.Sub(p.dueAt))
			late(p.number, p.kind)
		}
	}
}
