package recovery

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// TurnTime is how long an ack waits for a reply while the two sides take turns.
// It covers a slow wake-up, a time slice of another process, and a caller that
// pauses for a millisecond or two.
const TurnTime = 4 * time.Millisecond

const (
	// steadyTurns is how many replies in a row make a conversation. The peer may
	// have counted a turn more than we have, so we expect holds a little sooner.
	steadyTurns   = 4
	expectedTurns = steadyTurns - 2
	// An ack that waited in vain may have held the peer up. Acks then wait no
	// more for restFactor times as long, which bounds that harm at 1% of the
	// time. restGrace of that is forgiven, so that a rare pause changes nothing.
	restFactor = 100
	restGrace  = time.Second
)

// turns notices that a path carries a conversation, in which each packet of data
// is soon answered by another. Every ack can then ride on the answer.
type turns struct {
	count        int           // answers in a row that came within TurnTime
	unansweredAt clock.Instant // when data arrived that we have not answered; zero: none has
	restUntil    clock.Instant
}

func (t *turns) steady(now clock.Instant) bool { return t.count >= steadyTurns && now >= t.restUntil }

// onData takes the peer's data. If the data before it has been acked and not
// answered, the peer does not wait for answers.
func (t *turns) onData(now clock.Instant, earlierAcked bool) {
	switch {
	case t.unansweredAt == 0:
		t.unansweredAt = now
	case earlierAcked:
		t.count = 0
	}
}

// onAnswer takes data of our own.
func (t *turns) onAnswer(now clock.Instant) {
	switch {
	case t.unansweredAt == 0:
	case now.Sub(t.unansweredAt) < TurnTime:
		t.count = min(t.count+1, steadyTurns)
	default:
		t.count = 0
	}
	t.unansweredAt = 0
}

// onMiss takes an ack that went alone after waiting for an answer. One that the
// peer had to ask for is not forgiven: that peer cannot afford to wait.
func (t *turns) onMiss(now clock.Instant, waited time.Duration) {
	from := now
	if waited >= TurnTime {
		from = max(t.restUntil, now.Add(-restGrace))
	}
	t.restUntil = from.Add(restFactor * min(waited, TurnTime))
}
