package handshake

import (
	"cmp"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// Retries times the repeats of a Hello. The zero value has sent none.
type Retries struct {
	At clock.Instant // when the Hello is repeated; zero: that is not planned

	sentAt    clock.Instant // when the initiator first said what it now awaits an answer to
	wait      time.Duration
	roundTrip time.Duration // of the first cookie, doubled; zero until that has come
}

const firstWait = 2 * time.Millisecond

// AnswerTime returns how long an answer should take.
func (r *Retries) AnswerTime() time.Duration { return max(r.roundTrip, firstWait) }

// Waited returns how long the responder has owed its answer.
func (r *Retries) Waited(now clock.Instant) time.Duration { return now.Sub(r.sentAt) }

// OnSent plans the next repeat, and doubles the wait after it up to longest.
func (r *Retries) OnSent(now clock.Instant, random uint64, longest time.Duration) {
	r.sentAt = cmp.Or(r.sentAt, now)
	wait := cmp.Or(r.wait, firstWait)
	// The jitter keeps a crowd that started together from retrying together.
	jitter := time.Duration(random % uint64(wait/4+1))
	r.At = now.Add(wait - jitter)
	r.wait = min(2*wait, longest)
}

// LongestInSilence returns the bound for OnSent while an address has said nothing at
// all. It may not be a peer's, so it gets few Hellos, though some just before the timeout.
func (r *Retries) LongestInSilence(now clock.Instant, timeout time.Duration) time.Duration {
	if r.sentAt == 0 {
		return 0
	}
	waited := r.Waited(now)
	return min(waited/2, (timeout-waited-r.wait)/2)
}

// OnFirstCookie starts the backoff over from the round trip that the cookie has shown.
func (r *Retries) OnFirstCookie(now clock.Instant, longest time.Duration) {
	r.roundTrip = min(2*r.Waited(now), longest)
	r.wait, r.sentAt = r.AnswerTime(), 0
}

// OnProgress starts the backoff over, in a handshake of many packets.
func (r *Retries) OnProgress(now clock.Instant) {
	r.wait = r.AnswerTime()
	r.At = now.Add(r.wait)
}

// OnSpoken is OnProgress for an initiator that has only now had more to say.
func (r *Retries) OnSpoken(now clock.Instant) {
	r.sentAt = now
	r.OnProgress(now)
}
