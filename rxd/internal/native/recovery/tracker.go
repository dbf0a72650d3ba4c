// Package recovery finds out what became of the packets on one path. A Tracker
// follows those that we send and reports each one's fate, and Acks records
// those that we receive. Neither knows what a packet carries.
//
// Loss is found by time, after RACK-TLP (RFC 8985): a packet is lost once a
// later one has been acked and a reorder window has passed. A silence draws a
// probe, whose ack then shows what was lost.
package recovery

import (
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

	records   container.Ring[Record[C]] // of the packets just below next
	next      unit.PacketNumber
	stampedTo unit.PacketNumber // packets below it have their final sentAt
	inFlight  unit.Bytes

	ackedTo    unit.PacketNumber // one more than the highest number acked
	latestRTT  time.Duration     // of the newest packet acked
	lastSample sample
	marks      uint64 // the peer's count of ECN marks

	lossCheckAt clock.Instant // when the oldest overtaken packet will count as lost
	reorder     reorderState

	promptTo   unit.PacketNumber // the packets from it on that draw an ack are all Patient
	quietSince clock.Instant     // the last send or ack
	lossyUntil clock.Instant     // until then a silence is likelier a loss than a pause
	timeouts   int               // probe timeouts in a row
	probeDue   bool              // one packet may be sent beyond the window
}

// Next returns the number of the next packet.
func (t *Tracker[C]) Next() unit.PacketNumber { return t.next }

// AckedTo returns one more than the highest number acked.
func (t *Tracker[C]) AckedTo() unit.PacketNumber { return t.ackedTo }

// InFlight returns the size of the Ping and Data packets whose fate is open.
func (t *Tracker[C]) InFlight() unit.Bytes { return t.inFlight }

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
	r.first, r.sentAt, r.size, r.count, r.kind = t.next, now, uint16(size), uint8(count), kind
	t.next = r.end()
	if kind == Untracked {
		t.dropSettled()
		return
	}
	r.outstanding = packetRange(0, count)
	if kind != MTUProbe {
		t.inFlight += unit.Bytes(size * count)
		t.quietSince, t.probeDue = now, false
		if !r.Patient {
			t.promptTo = t.next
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

// AllStamped reports whether no packet has been sent since the last Stamp.
func (t *Tracker[C]) AllStamped() bool { return t.stampedTo == t.next }

// Stamp moves the time of the latest packets to now, the end of their flush,
// because a flush can take longer than a round trip.
func (t *Tracker[C]) Stamp(now clock.Instant) {
	for i := t.records.Len() - 1; i >= 0 && t.records.At(i).first >= t.stampedTo; i-- {
		r := t.records.At(i)
		r.sentAt, r.flushTime = now, uint32(min(now.Sub(r.sentAt), time.Second))
		if r.outstanding != 0 && r.kind != MTUProbe {
			t.quietSince = now
		}
	}
	t.stampedTo = t.next
}

// Trim gives up the memory of an idle path.
func (t *Tracker[C]) Trim() {
	t.records.Trim()
	t.reorder.recent.Reset()
}
