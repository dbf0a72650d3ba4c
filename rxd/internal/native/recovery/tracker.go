// Package recovery finds out what became of the packets on one path. A Tracker
// follows those that we send and reports each one's fate, and Acks records
// those that we receive. Neither knows what a packet carries.
//
// Loss is found by time, after RACK-TLP (RFC 8985): a packet is lost once a
// later one has been acked and a reorder window has passed. A silence draws a
// probe, whose ack then shows what was lost.
package recovery

import (
	"math/bits"
	"sort"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A Tracker follows the packets sent on one path. The zero value is ready. The
// Packets that it returns are good until the next call that changes it.
type Tracker[C any] struct {
	RTT rtt.Estimator

	// The caller only reads these.
	Next        unit.PacketNumber // of the next packet
	AckedTo     unit.PacketNumber // one more than the highest number acked
	InFlight    unit.Bytes        // of the Ping and Data packets whose fate is open
	LossCheckAt clock.Instant     // when NextLost will have a packet even without an ack, or zero
	QuietSince  clock.Instant     // the last send or ack
	Timeouts    int               // probe timeouts in a row
	ProbeDue    bool              // the next packet is a probe, which ignores the window

	records   container.Ring[Record[C]] // of the packets just below Next
	stampedTo unit.PacketNumber         // packets below it have their final SentAt
	promptTo  unit.PacketNumber         // the packets from it on that draw an ack are all Patient

	latestRTT  time.Duration // of the newest packet acked
	lastSample sample
	marks      uint64 // the peer's count of ECN marks
	reorder    reorderState
	lossyUntil clock.Instant // until then a silence is likelier a loss than a pause
}

// find returns the index of the oldest record that has packet n or a later one.
func (t *Tracker[C]) find(n unit.PacketNumber) int {
	if t.records.Len() == 0 || n < t.records.At(0).end() {
		return 0
	}
	return sort.Search(t.records.Len(), func(i int) bool { return n < t.records.At(i).end() })
}

// Begin returns the record of the next packets, for the caller to fill in its
// Ranges and Patient. OnSent must follow.
func (t *Tracker[C]) Begin() *Record[C] { return t.records.Push() }

// OnSent completes the record that Begin returned, for up to MaxRun packets of the given size.
func (t *Tracker[C]) OnSent(now clock.Instant, r *Record[C], kind Kind, size, count int) {
	r.first, r.SentAt, r.size, r.count, r.Kind = t.Next, now, uint16(size), uint8(count), kind
	t.Next = r.end()
	if kind == Untracked {
		t.dropSettled()
		return
	}
	r.outstanding = packetRange(0, count)
	if kind != MTUProbe {
		t.InFlight += unit.Bytes(size * count)
		t.QuietSince, t.ProbeDue = now, false
		if !r.Patient {
			t.promptTo = t.Next
		}
	}
}

// dropSettled forgets the oldest records, as far as their fate is known.
func (t *Tracker[C]) dropSettled() {
	for t.records.Len() > 0 {
		front, n := t.records.Front(), 0
		for n < len(front) && front[n].outstanding == 0 {
			n++
		}
		if n == 0 {
			return
		}
		t.records.PopFront(n) // They are all cleared in one step.
	}
}

// Stamp moves the time of the latest packets to now, the end of their flush,
// because a flush can take longer than a round trip.
func (t *Tracker[C]) Stamp(now clock.Instant) {
	for i := t.records.Len() - 1; i >= 0 && t.records.At(i).first >= t.stampedTo; i-- {
		r := t.records.At(i)
		r.SentAt, r.flushTime = now, uint32(min(now.Sub(r.SentAt), time.Second))
		if r.outstanding != 0 && r.Kind != MTUProbe {
			t.QuietSince = now
		}
	}
	t.stampedTo = t.Next
}

// Trim gives up the memory of an idle path.
func (t *Tracker[C]) Trim() {
	t.records.Trim()
	t.reorder.recent.Reset()
}

// A Kind says how a sent packet is followed.
type Kind uint8

// The kinds.
const (
	Untracked Kind = iota // it draws no ack, and so has no fate
	MTUProbe              // it has a fate, but is outside the window and the timers
	Ping                  // it draws an ack, and has nothing to resend
	Data                  // it draws an ack, and its bytes must arrive
)

// MaxRun is the most packets that one Record stands for.
const MaxRun = 64

// A Record stands for a run of packets of one kind and size that were sent
// together, so that a train costs about as much to follow as a single packet.
// Its Ranges are the caller's note of what to do when they are acked or lost.
type Record[C any] struct {
	Ranges C
	// Patient packets let the peer hold their ack for TurnTime.
	Patient bool

	first       unit.PacketNumber
	outstanding packetSet // they draw an ack, and are neither acked nor lost
	probed      packetSet // a probe has resent their bytes

	SentAt    clock.Instant // the end of their flush, once that is known
	flushTime uint32        // nanoseconds from their building until SentAt
	size      uint16
	count     uint8
	Kind      Kind
}

// Size returns the length of each packet.
func (r *Record[C]) Size() int { return int(r.size) }

func (r *Record[C]) end() unit.PacketNumber { return r.first + unit.PacketNumber(r.count) }

// within returns the packets that are numbered from lo up to hi, a range that overlaps r.
func (r *Record[C]) within(lo, hi unit.PacketNumber) packetSet {
	return packetRange(int(max(lo, r.first)-r.first), int(min(hi, r.end())-r.first))
}

// oldest returns the first packet of a set that is not empty.
func (r *Record[C]) oldest(s packetSet) Packets[C] {
	return Packets[C]{Record: r, From: s.lowest(), Count: 1}
}

// Packets are neighbours in one Record that have met the same fate.
type Packets[C any] struct {
	*Record[C]
	From, Count int // From is the place of the first in the Record
}

// Number returns the number of the first packet.
func (p Packets[C]) Number() unit.PacketNumber { return p.first + unit.PacketNumber(p.From) }

// Probed returns how many of the packets have had their bytes resent by a probe.
func (p Packets[C]) Probed() int { return bits.OnesCount64(uint64(p.probed & p.set())) }

func (p Packets[C]) set() packetSet { return packetRange(p.From, p.From+p.Count) }

// A packetSet has a bit for each packet of a Record.
type packetSet uint64

func packetRange(from, to int) packetSet { return 1<<uint(to) - 1<<uint(from) }

func (s packetSet) lowest() int { return bits.TrailingZeros64(uint64(s)) }

// firstRun returns the lowest packets that lie side by side in a set that is not empty.
func (s packetSet) firstRun() (from, count int) {
	from = s.lowest()
	return from, (^(s >> uint(from))).lowest()
}
