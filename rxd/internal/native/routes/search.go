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

	since   clock.Instant
	at      clock.Instant // of the next step; zero: there is no search
	foundAt clock.Instant
	draws   uint16
	port    uint16 // that was answered first
	found   bool
	racing  bool // the old route works, and the search is a race against it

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

// At returns when the next step is due, or zero.
func (s *Search) At() clock.Instant { return s.at }

// Since returns when the search was prepared.
func (s *Search) Since() clock.Instant { return s.since }

// Draws returns how many steps the search has taken.
func (s *Search) Draws() int { return int(s.draws) }

// IsRace reports whether the route in use works, and is only congested.
func (s *Search) IsRace() bool { return s.racing }

// Found returns the port that was answered first, if one has been.
func (s *Search) Found() (port uint16, ok bool) { return s.port, s.found }

// Stop ends the search.
func (s *Search) Stop() { *s = Search{futileMoves: s.futileMoves} }

// OnSilence prepares a search, which begins if the path stays silent. Each move
// that has brought no ack doubles the wait: the round trip may have grown, and
// we would otherwise always have left a port before its ack arrived.
func (s *Search) OnSilence(now clock.Instant, roundTrip, longest time.Duration) {
	s.Stop()
	s.since = now
	s.at = now.Add(backOff(SearchAfter+2*roundTrip, int(s.futileMoves), longest))
}

// OnAck takes an ack on the path, which shows that its last move was of use.
func (s *Search) OnAck() { s.futileMoves = 0 }

// StartRace begins a race, whose challenges all leave now.
func (s *Search) StartRace(now clock.Instant, roundTrip time.Duration) {
	s.Stop()
	s.since, s.racing = now, true
	s.at = now.Add(raceTime + 2*roundTrip)
}

// OnDrawn follows a step that has tried a port.
func (s *Search) OnDrawn(now clock.Instant, roundTrip, longest time.Duration) {
	s.at = now.Add(max(drawWait(s.Draws(), longest), roundTrip))
	s.draws++
}

// OnSpareAnswer takes an answer at a new port. It reports whether the old route
// should now be pinged, as its last chance.
func (s *Search) OnSpareAnswer(now clock.Instant, port uint16, probeTimeout time.Duration) (ping bool) {
	if s.found {
		return false
	}
	s.found, s.port, s.foundAt = true, port, now
	if !s.racing {
		s.at = now.Add(min(max(probeTimeout, minSecondChance), maxSecondChance))
	}
	return !s.racing
}

// HasWinner reports whether a race has found a clearly quicker port, if the one in use is answered now.
func (s *Search) HasWinner(now clock.Instant) bool {
	return s.found && now.Sub(s.foundAt) >= max(minLead, now.Sub(s.since)/leadDivisor)
}

// OnMoved ends a search whose path has moved.
func (s *Search) OnMoved() {
	if !s.racing {
		s.futileMoves = min(s.futileMoves+1, maxFutileMoves)
	}
	s.Stop()
}
