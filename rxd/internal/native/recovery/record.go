package recovery

import (
	"math/bits"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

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

	sentAt    clock.Instant // the end of their flush, once that is known
	flushTime uint32        // nanoseconds from their building until sentAt
	size      uint16
	count     uint8
	kind      Kind
}

// Size returns the length of each packet.
func (r *Record[C]) Size() int { return int(r.size) }

// SentAt returns when the packets left.
func (r *Record[C]) SentAt() clock.Instant { return r.sentAt }

// Kind returns what OnSent was told.
func (r *Record[C]) Kind() Kind { return r.kind }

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
