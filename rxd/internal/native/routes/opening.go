package routes

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// An OpeningSearch looks for a route on which a handshake gets through. It has Hellos
// without a cookie sent from spare ports, which cost the responder no state. If several
// are answered while the port in use is not, the opening starts over at the last of them.
//
// The zero value is not searching.
type OpeningSearch struct {
	At clock.Instant // of the next draw; zero: there is none

	since clock.Instant
	draws int

	port         uint16 // the first to be answered since the last draw, or zero
	spareAnswers int    // at such ports, since the last at the port in use
	answers      int    // at the port in use
}

const (
	// firstDrawAfter leaves a peer on a local network time for three Hellos.
	firstDrawAfter = 12 * time.Millisecond
	// drawAfterAnswer allows for a responder that is busy with handshakes.
	drawAfterAnswer = 50 * time.Millisecond
	// Silence is no sign of a dead route until a round trip of the Internet has
	// passed, and each draw takes an entry in every NAT on the way. So an address that
	// has never answered gets earlyDraws, and the rest of silentDraws only after that long.
	internetRoundTrip = 250 * time.Millisecond
	earlyDraws        = 3
	silentDraws       = 11
	// answersToMove is too many for chance to explain the silence of the port in use.
	answersToMove = 4
	// MaxClaims is how many ports of the responder get to try our own. Behind a
	// NAT none succeeds, and the session is known by what the NAT has chosen.
	MaxClaims = 8
)

// Start begins the search along with the first Hello.
func (s *OpeningSearch) Start(now clock.Instant) { s.since, s.At = now, now.Add(firstDrawAfter) }

// OnAnswer takes any answer at the port in use, and puts the search off. The next
// should come within answerTime, and the opening lasts for at most timeout.
func (s *OpeningSearch) OnAnswer(now clock.Instant, answerTime, timeout time.Duration) {
	if s.At != 0 {
		wait := min(drawAfterAnswer<<min(s.answers, 8), timeout) + answerTime
		*s = OpeningSearch{since: now, At: now.Add(wait), answers: s.answers + 1}
	}
}

// Advance takes the draw that is due, and returns how many came before it.
func (s *OpeningSearch) Advance(now clock.Instant, longest time.Duration) (earlier int) {
	wait, elapsed := drawWait(s.draws, longest), now.Sub(s.since)
	s.draws++
	switch silent := s.answers == 0 && s.spareAnswers == 0; {
	case silent && s.draws == earlyDraws:
		wait = max(wait, internetRoundTrip-elapsed)
	case silent && s.draws >= silentDraws:
		wait = elapsed
	}
	s.At, s.port = now.Add(wait), 0
	return s.draws - 1
}

// OnSpareAnswer takes an answer at another port than the one in use, and reports whether it
// counts. The opening then moves there, or compares the two by one more Hello from each.
func (s *OpeningSearch) OnSpareAnswer(now clock.Instant, port uint16, longest time.Duration) (counts, move bool) {
	if s.draws == 0 || s.port != 0 && port != s.port {
		return false, false
	}
	s.port = port
	s.spareAnswers++
	// The next draw waits for the comparison. A round trip takes no longer than the search has so far.
	s.At = now.Add(min(now.Sub(s.since), longest))
	return true, s.spareAnswers == answersToMove
}

// The draws of all of an endpoint's openings have a budget. Those to a host that is
// switched off wait seconds for ARP, in sockets that other sessions need.
const (
	drawCost   = 3 * time.Millisecond
	drawCredit = 1024 * drawCost
)

// DrawForOpening is Draw for an opening that has drawn so many. Half of the budget is kept
// for the first few of each, so that old ones to dead hosts cannot starve a new one.
func (s *Ports) DrawForOpening(now clock.Instant, draws int) uint16 {
	const few = 8
	paidTo, limit := max(s.paidTo, now.Add(-drawCredit)).Add(drawCost), now
	if draws >= few {
		limit = now.Add(-drawCredit / 2)
	}
	if paidTo > limit {
		return 0
	}
	s.paidTo = paidTo
	return s.Draw(now)
}
