// Package recovery finds out what became of the packets on one path. A Tracker
// follows those that we send and reports each one's fate, and Acks records
// those that we receive. Neither knows what a packet carries.
//
// Loss is found by time, after RACK-TLP (RFC 8985): a packet is lost once a
// later one has been acked and a reorder window has passed. A silence draws a
// probe, whose ack then shows what was lost.
package recovery

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A Kind says how a sent packet is followed.
type Kind uint8

// The kinds.
const (
	Untracked Kind = iota // it draws no ack, and so has no fate
	MTUProbe              // it has a fate, but is outside the window and the timers
	Ping                  // it draws an ack, and has nothing to resend
	Data                  // it draws an ack, and its cargo must arrive
)

// A Packet is the record of a sent packet. Its Cargo is the caller's note of
// what to do when it is acked or lost.
type Packet[C any] struct {
	Cargo C

	sentAt    clock.Instant // the end of its flush, once that is known
	flushTime uint32        // nanoseconds from its building until sentAt
	size      uint16
	kind      Kind
	state     packetState
}

type packetState uint8

const (
	outstanding packetState = 1 << iota // it draws an ack, and is neither acked nor lost
	probed
)

func (p *Packet[C]) isOutstanding() bool { return p.state&outstanding != 0 }

// Size returns the packet's length.
func (p *Packet[C]) Size() int { return int(p.size) }

// Kind returns what OnSent was told.
func (p *Packet[C]) Kind() Kind { return p.kind }

// Probed reports whether a probe has already resent the packet's cargo.
func (p *Packet[C]) Probed() bool { return p.state&probed != 0 }

// A Tracker follows the packets sent on one path. The zero value is ready. The
// Packets that it returns are good until the next call that changes it.
type Tracker[C any] struct {
	RTT rtt.Estimator

	packets   container.Ring[Packet[C]] // those just below next
	next      unit.PacketNumber
	stampedTo unit.PacketNumber // packets below it have their final sentAt
	inFlight  unit.Bytes

	ackedTo   unit.PacketNumber // one more than the highest number acked
	latestRTT time.Duration     // of the newest packet acked
	marks     uint64            // the peer's count of ECN marks

	lossCheckAt clock.Instant // when the oldest overtaken packet will count as lost
	reorder     reorderState

	quietSince clock.Instant // the last send or ack
	lossyUntil clock.Instant // until then a silence is likelier a loss than a pause
	timeouts   int           // probe timeouts in a row
	probeDue   bool          // one packet may be sent beyond the window
}

// Next returns the number of the next packet.
func (t *Tracker[C]) Next() unit.PacketNumber { return t.next }

// AckedTo returns one more than the highest number acked.
func (t *Tracker[C]) AckedTo() unit.PacketNumber { return t.ackedTo }

// InFlight returns the size of the Ping and Data packets whose fate is open.
func (t *Tracker[C]) InFlight() unit.Bytes { return t.inFlight }

func (t *Tracker[C]) first() unit.PacketNumber { return t.next - unit.PacketNumber(t.packets.Len()) }

// Begin returns the record of the next packet, for the caller to fill in its
// Cargo. OnSent must follow.
func (t *Tracker[C]) Begin() *Packet[C] { return t.packets.Push() }

// OnSent completes the record that Begin returned.
func (t *Tracker[C]) OnSent(now clock.Instant, p *Packet[C], kind Kind, size int) {
	t.next++
	p.sentAt, p.size, p.kind = now, uint16(size), kind
	if kind == Untracked {
		t.dropSettled()
		return
	}
	p.state = outstanding
	if kind != MTUProbe {
		t.inFlight += unit.Bytes(size)
		t.quietSince, t.probeDue = now, false
	}
}

// dropSettled forgets the oldest packets, as far as their fate is known.
func (t *Tracker[C]) dropSettled() {
	for t.packets.Len() > 0 {
		front, n := t.packets.Front(), 0
		for n < len(front) && !front[n].isOutstanding() {
			n++
		}
		if n == 0 {
			return
		}
		t.packets.PopFront(n) // A whole run is cleared in one step.
	}
}

// AllStamped reports whether no packet has been sent since the last Stamp.
func (t *Tracker[C]) AllStamped() bool { return t.stampedTo == t.next }

// Stamp moves the time of the latest packets to now, the end of their flush,
// because a flush can take longer than a round trip.
func (t *Tracker[C]) Stamp(now clock.Instant) {
	first := t.first()
	for n := max(t.stampedTo, first); n < t.next; n++ {
		p := t.packets.At(int(n - first))
		p.sentAt, p.flushTime = now, uint32(min(now.Sub(p.sentAt), time.Second))
		if p.isOutstanding() && p.kind != MTUProbe {
			t.quietSince = now
		}
	}
	t.stampedTo = t.next
}

// Trim gives up the memory of an idle path.
func (t *Tracker[C]) Trim() {
	t.packets.Trim()
	t.reorder.recent.Reset()
}
