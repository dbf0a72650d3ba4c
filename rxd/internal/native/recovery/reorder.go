package recovery

import (
	"sort"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A reorderState learns how late a packet can be on a path and still arrive.
type reorderState struct {
	window time.Duration // zero until packets have been seen out of order
	losses int           // since they last were
	recent container.Ring[lostPacket]
}

// A LatePacket is one that was given up too soon.
type LatePacket struct {
	Number unit.PacketNumber
	Kind   Kind
}

// A lostPacket is remembered for a while, in case it was only late.
type lostPacket struct {
	LatePacket
	dueAt clock.Instant // when it would have been acked in order
	found bool
}

const (
	maxRecentLosses = 1024
	// maxReorder bounds the window, since every real loss waits for it.
	maxReorder = 50 * time.Millisecond
	// The window halves after this many losses with no sign of reordering.
	calmLosses = 64
)

// widen makes room, with a margin, for a packet that came late by the given time.
func (s *reorderState) widen(late time.Duration) {
	s.window = min(maxReorder, max(s.window, late+late/4+AckDelay))
	s.losses = 0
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

// appendLate appends the lost packets that an acked range shows for the first time to have arrived.
func (s *reorderState) appendLate(late []LatePacket, now clock.Instant, lo, hi unit.PacketNumber) []LatePacket {
	i := sort.Search(s.recent.Len(), func(i int) bool { return s.recent.At(i).Number >= lo })
	for ; i < s.recent.Len() && s.recent.At(i).Number < hi; i++ {
		if p := s.recent.At(i); !p.found {
			p.found = true
			s.widen(now.Sub(p.dueAt))
			late = append(late, p.LatePacket)
		}
	}
	return late
}
