package channel

import (
	"net/netip"
	"time"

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
	limits     [LimitSocket + 1]limitTotal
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
