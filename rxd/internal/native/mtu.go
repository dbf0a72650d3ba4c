package native

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/recovery"
)

// An mtuState finds the largest packet that a path carries, by padded probes
// (RFC 8899), and notices when large packets or whole trains stop arriving.
// It searches only while there is enough data to fill packets.
type mtuState struct {
	size     int
	ceiling  int // what the link and the peer allow; zero: no search is on
	tooBig   int // the smallest size that failed, or ceiling+1
	probing  int // the size of the probe in flight
	failures int // of the size being tried
	searchAt clock.Instant
	filledAt clock.Instant // when a packet was last full
	limit    int           // tooBig of the last search, if that ended below the ceiling

	overBase, overMin suspicion // of packets above the base size, and of the rest above the least
	trains            suspicion
	trainsOffAt       clock.Instant // zero: trains are in use
}

const (
	// A size is too big once this many probes are lost: MAX_PROBES of RFC 8899, section 5.1.2.
	probeTries = 3
	// Large packets, and then trains, are given up after this many strikes. Trains
	// take more, so that a smaller size gets its chance first.
	sizeStrikes  = 3
	trainStrikes = 5
	// Packets of the base size take more than one outage can give: a packet and its probes.
	baseStrikes = 6
	// The search ends when it is this close.
	mtuPrecision = 16
	// A size or a train that failed is tried again after this long.
	retryTime = 10 * time.Second
)

// commonMTUs are tried before bisecting: jumbo frames, Ethernet and the least of
// IPv6, under both families.
var commonMTUs = [...]int{8972, 8952, 1472, 1452, 1252, 1232, wire.BaseMTU}

// A suspicion counts the round trips in which packets of some class were lost
// while none arrived.
type suspicion struct {
	strikes  uint16
	lostSize uint16        // of the latest
	from     clock.Instant // only packets sent after it can add a strike
}

// strike counts a lost packet, once a round trip.
func (s *suspicion) strike(lost *sentRecord, roundTrip time.Duration) {
	s.lostSize = uint16(lost.Size())
	if sentAt := lost.SentAt; sentAt > s.from {
		s.strikes, s.from = s.strikes+1, sentAt.Add(roundTrip)
	}
}

// acquit takes a packet that has arrived, which outweighs all losses before it if it
// is as large as the latest of them, or has the given size.
func (s *suspicion) acquit(acked *sentRecord, enough int) {
	if acked.Size() >= min(int(s.lostSize), enough) {
		s.strikes, s.from = 0, max(s.from, acked.SentAt)
	}
}

// wantsProbe holds only ahead of a burst. At its end a probe would meet the
// fullest queue, and its loss would be blamed on its size.
func (m *mtuState) wantsProbe(now clock.Instant) bool {
	return m.probing == 0 && m.filledAt > m.searchAt && m.filledAt < now
}

// nextProbe returns the size to try, or zero if the search is over.
func (m *mtuState) nextProbe(now clock.Instant) int {
	if m.tooBig > m.ceiling && m.size < m.ceiling {
		return m.ceiling
	}
	for _, size := range commonMTUs {
		if m.size < size && size < m.tooBig {
			return size
		}
	}
	if m.tooBig-m.size > mtuPrecision {
		return (m.size + m.tooBig) / 2
	}
	m.limit = 0
	if m.size < m.ceiling {
		m.limit = m.tooBig
	}
	m.ceiling, m.searchAt = 0, now.Add(retryTime)
	return 0
}

func (m *mtuState) onAck(s *sentRecord) {
	if s.Ranges.inTrain {
		m.trains.acquit(s, 0)
	}
	if s.Size() > wire.MinMTU {
		m.overMin.acquit(s, m.size)
	}
	if s.Size() > wire.BaseMTU {
		m.overBase.acquit(s, m.size)
	}
	if s.Kind == recovery.MTUProbe && s.Size() == m.probing {
		m.size, m.probing, m.failures = m.probing, 0, 0
	}
}

// onLoss takes a lost packet, and reports whether the losses are now explained by
// something that the path does not carry.
func (m *mtuState) onLoss(now clock.Instant, s *sentRecord, roundTrip time.Duration) (explained bool) {
	if s.Kind == recovery.MTUProbe {
		if s.Size() == m.probing {
			m.failures++
			if m.failures == probeTries {
				m.tooBig, m.failures = m.probing, 0
			}
			m.probing = 0
		}
		return false
	}
	explained = m.suspectSize(s, roundTrip)
	if s.Ranges.inTrain {
		m.trains.strike(s, roundTrip)
		if m.trains.strikes == trainStrikes {
			m.trainsOffAt, m.trains.strikes = now, 0
			explained = true
		}
	}
	return explained
}

// suspectSize takes a lost packet, and reports whether the path has now turned to
// a smaller size. Messages may never fill a packet, so every size counts.
func (m *mtuState) suspectSize(s *sentRecord, roundTrip time.Duration) (shrunk bool) {
	if s.Size() <= wire.MinMTU || s.Size() > m.size {
		return false
	}
	suspect, strikes, safeSize := &m.overMin, baseStrikes, wire.MinMTU
	if s.Size() > wire.BaseMTU {
		suspect, strikes, safeSize = &m.overBase, sizeStrikes, wire.BaseMTU
	}
	suspect.strike(s, roundTrip)
	if int(suspect.strikes) < strikes {
		return false
	}
	m.startFrom(safeSize)
	return true
}

// fallBack returns to the base size, if the path has been using more.
func (m *mtuState) fallBack() {
	if m.size > wire.BaseMTU {
		m.startFrom(wire.BaseMTU)
	}
}

// startFrom turns to a smaller size, and searches again. If the alarm was false,
// that costs one round trip.
func (m *mtuState) startFrom(size int) {
	m.size, m.ceiling, m.probing, m.failures, m.searchAt = size, 0, 0, 0, 0
	m.overBase.strikes, m.overMin.strikes, m.limit = 0, 0, 0
	if size < wire.BaseMTU {
		m.trains.strikes, m.trainsOffAt = 0, 0 // The trains that vanished were of packets too large.
	}
}

func (m *mtuState) useTrains(now clock.Instant) bool {
	if m.trainsOffAt != 0 && now.Sub(m.trainsOffAt) > retryTime {
		m.trainsOffAt = 0
	}
	return m.trainsOffAt == 0
}

// describeFallback says what the path has been found not to carry.
func (p *path) describeFallback() string {
	if p.isBlackHole() {
		return fmt.Sprintf("no data arrives, even in packets of %d bytes", wire.MinMTU)
	}
	m := &p.mtu
	var notes []string
	if m.trainsOffAt != 0 {
		notes = append(notes, "GSO trains vanish on this path, so packets go singly")
	}
	// Nothing is known of the sizes between the one in use and the one that failed.
	if failed := cmp.Or(m.limit, wire.BaseMTU); failed > m.size {
		notes = append(notes, fmt.Sprintf("packets of %d bytes do not arrive", failed))
	}
	return strings.Join(notes, "; ")
}
