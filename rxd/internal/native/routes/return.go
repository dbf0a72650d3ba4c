package routes

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Return brings a path back from a spare port, on a link whose own port is faster.
// Random loss can make a route look dead, and a dead one may be mended. So the own
// port is challenged at growing intervals, and the path moves back at an answer.
//
// The intervals start again only after a long stay. A route that carries challenges
// and loses data therefore costs little.
type Return struct {
	last  clock.Instant // of a challenge, or of leaving
	tries uint8
}

const (
	// The wait doubles from SearchAfter up to returnEvery.
	returnEvery    = 10 * time.Second
	maxReturnTries = 10
)

// OnLeft takes the path's move from the own port.
func (r *Return) OnLeft(now clock.Instant) {
	if now.Sub(r.last) > returnEvery {
		r.tries = 0
	}
	r.last = now
}

// At returns when the next challenge is due. That is zero unless the peer has been
// heard since the last, so that an idle session stays quiet.
func (r *Return) At(heardAt clock.Instant, roundTrip time.Duration) clock.Instant {
	if heardAt <= r.last {
		return 0
	}
	return r.last.Add(backOff(SearchAfter+2*roundTrip, int(r.tries), returnEvery))
}

// OnTried follows a challenge.
func (r *Return) OnTried(now clock.Instant) {
	r.last = now
	r.tries = min(r.tries+1, maxReturnTries)
}
