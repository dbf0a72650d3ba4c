package channel

import (
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/observe"
)

// Traffic counts packets. rxd.Traffic documents the fields.
type Traffic struct {
	PacketsSent, PacketsReceived uint64
	BytesSent, BytesReceived     uint64
	Retransmits                  uint64
	NeedlessRetransmits          uint64
	Probes                       uint64
	CongestionEvents             uint64
	ECNMarks                     uint64
	RouteChanges                 uint64
}

// Stats are a channel's totals.
type Stats struct {
	Traffic
	Counts     observe.Counts
	limits     [LimitSocket + 1]clock.Stopwatch
	Unexpected int               // bytes charged to tickets that are not yet settled
	Drops      map[string]uint64 // packets, by a snake_case reason
}

// Drop counts a dropped packet.
func (s *Stats) Drop(reason string) {
	if s.Drops == nil {
		s.Drops = make(map[string]uint64)
	}
	s.Drops[reason]++
}

// A Limit is what keeps a session from sending what it has.
type Limit uint8

// The limits.
const (
	NoLimit       Limit = iota
	LimitWindow         // the congestion window, or pacing
	LimitCredit         // the peer holds too many unmatched messages
	LimitReceiver       // the peer's link buffer
	LimitSocket         // our own link
)

// Limited is the time spent under each Limit.
type Limited [LimitSocket + 1]time.Duration

// PeerStats describe one session.
type PeerStats struct {
	Traffic
	Limit      Limit
	Limited    Limited
	Unexpected int
	Unanswered time.Duration
	Paths      []PathStats
}

// PathStats describe one way to a peer. rxd.PathStats documents the fields.
type PathStats struct {
	Rail        int
	Remote      netip.AddrPort
	Up          bool
	RTT, MinRTT time.Duration
	Window      int
	InFlight    int
	MaxPayload  int
	BytesSent   uint64
	Fallback    string
	Mode        string
	LocalPort   uint16
}

// These reasons for Stats.Drop mean the same on every wire. docs/guarantees.md
// explains them, and those that only one wire has.
const (
	DropMalformed      = "malformed"
	DropForeign        = "foreign"
	DropOtherWire      = "other_wire"
	DropRefused        = "refused"
	DropUnknownSession = "unknown_session"
	DropDuplicate      = "duplicate"
	DropNoRoom         = "no_room"
	DropSendFailed     = "send_failed"
)

// A LimitMeter adds up the time that one session spends under each Limit. The
// zero value is under none.
type LimitMeter struct {
	limit Limit
	since clock.Instant
	spent Limited
}

// Set notes what holds the session back from now on, here and in the endpoint's totals.
func (m *LimitMeter) Set(now clock.Instant, l Limit, total *Stats) {
	if m.limit != NoLimit {
		m.spent[m.limit] += now.Sub(m.since)
		total.limits[m.limit].Stop(now)
	}
	if l != NoLimit {
		total.limits[l].Start(now)
	}
	m.limit, m.since = l, now
}

// Current returns what holds the session back now.
func (m *LimitMeter) Current() Limit { return m.limit }

// Read returns the present limit, and the time under each until now.
func (m *LimitMeter) Read(now clock.Instant, total *Stats) (Limit, Limited) {
	m.Set(now, m.limit, total)
	return m.limit, m.spent
}

// Limited returns the time under each Limit until now, summed over sessions.
func (s *Stats) Limited(now clock.Instant) (sum Limited) {
	for l, t := range s.limits {
		sum[l] = t.Read(now)
	}
	return sum
}
