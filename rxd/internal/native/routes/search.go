package routes

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Search looks for another route for a path, when its own is silent or congested.
// A challenge goes out from one spare port after another, and the path moves to the
// first that is answered. To the peer that looks like a NAT choosing a new port.
//
// The zero value is not searching.
type Search struct {
	// Token is the value of its challenges, which the caller chooses.
	Token uint64

	// The caller only reads these.
	Since   clock.Instant // when it was prepared
	At      clock.Instant // of the next step; zero: there is no search
	FoundAt clock.Instant // when Port was answered; zero: none has been
	Port    uint16        // the first to be answered
	Draws   uint16        // the steps so far
	Racing  bool          // the route in use works, and the search is a race against it

	futileMoves uint8 // off a silent route, since the last ack
}

const (
	// SearchAfter is the silence, beyond two round trips, that starts a search.
	// It is longer than most pauses of a busy peer, and leaves time for twelve draws.
	SearchAfter = 10 * time.Millisecond
	// maxFutileMoves is enough doublings to take SearchAfter to the longest backoff.
	maxFutileMoves = 7
	// An answer at a new port may only mean that the peer has woken. So the old
	// route gets about one probe timeout, within these bounds, to answer too.
	minSecondChance = 2 * time.Millisecond
	maxSecondChance = 10 * time.Millisecond
	// RacePorts is how many ports a congested path challenges from at once, beside its own.
	RacePorts = 4
	// It moves if one is answered sooner by a part of the round trip, and by more than noise.
	leadDivisor = 8
	minLead     = 100 * time.Microsecond
	// raceTime is how long the answers may take, beyond two round trips.
	raceTime = 10 * time.Millisecond
)

// Stop ends the search.
func (s *Search) Stop() { *s = Search{futileMoves: s.futileMoves} }

// OnSilence prepares a search, which begins if the path stays silent. Each move
// that has brought no ack doubles the wait: the round trip may have grown, and
// we would otherwise always have left a port before its ack arrived.
func (s *Search) OnSilence(now clock.Instant, roundTrip, longest time.Duration) {
	s.Stop()
	s.Since = now
	s.At = now.Add(BackOff(SearchAfter+2*roundTrip, int(s.futileMoves), longest))
}

// OnAck takes an ack on the path, which shows that its last move was of use.
func (s *Search) OnAck() { s.futileMoves = 0 }

// StartRace begins a race, whose challenges all leave now.
func (s *Search) StartRace(now clock.Instant, roundTrip time.Duration) {
	s.Stop()
	s.Since, s.Racing = now, true
	s.At = now.Add(raceTime + 2*roundTrip)
}

// OnDrawn follows a step that has tried a port.
func (s *Search) OnDrawn(now clock.Instant, roundTrip, longest time.Duration) {
	s.At = now.Add(max(drawWait(int(s.Draws), longest), roundTrip))
	s.Draws++
}

// OnSpareAnswer takes an answer at a new port. It reports whether the old route
// should now be pinged, as its last chance.
func (s *Search) OnSpareAnswer(now clock.Instant, port uint16, probeTimeout time.Duration) (ping bool) {
	if s.FoundAt != 0 {
		return false
	}
	s.Port, s.FoundAt = port, now
	if !s.Racing {
		s.At = now.Add(min(max(probeTimeout, minSecondChance), maxSecondChance))
	}
	return !s.Racing
}

// HasWinner reports whether a race has found a clearly quicker port, if the one in use is answered now.
func (s *Search) HasWinner(now clock.Instant) bool {
	return s.FoundAt != 0 && now.Sub(s.FoundAt) >= max(minLead, now.Sub(s.Since)/leadDivisor)
}

// OnMoved ends a search whose path has moved.
func (s *Search) OnMoved() {
	if !s.Racing {
		s.futileMoves = min(s.futileMoves+1, maxFutileMoves)
	}
	s.Stop()
}
