package rxd

import (
	"slices"

	"github.com/udpfab/udpfab/rxd/internal/match"
)

// Giving way must not change the order in which one peer's messages meet the
// receives. So while any receive is held, each peer has notes of which have taken its
// messages. A few patterns stand for all, which can only forbid too much.

// takers are those notes.
type takers []taker

// A taker stands for the receives with a pattern that have taken a peer's messages.
type taker struct {
	pattern match.Pattern
	receive uint64 // the age of the youngest
	message uint64 // the age of the youngest message that one has for good
	round   uint64 // the review that followed the latest such message
}

const maxTakers = 4

// noteTaker says that a receive has taken one of s's messages. The message's age
// is zero if it may still give way.
func (s *session) noteTaker(t taker) {
	if s.e.inbound.holds.sessions.Empty() {
		s.peer.takers = s.peer.takers[:0]
		return
	}
	if t.message != 0 {
		t.round = s.e.inbound.holds.round + 1
	}
	s.peer.takers.add(t)
}

func (all *takers) add(t taker) {
	i := slices.IndexFunc(*all, func(old taker) bool { return old.pattern == t.pattern })
	if i < 0 && len(*all) >= maxTakers {
		i = slices.IndexFunc(*all, func(old taker) bool { return old.pattern.Tagged == t.pattern.Tagged })
	}
	if i < 0 {
		*all = append(*all, t)
		return
	}
	old := &(*all)[i]
	old.pattern.Ignore |= t.pattern.Ignore | (old.pattern.Tag ^ t.pattern.Tag)
	old.receive = max(old.receive, t.receive)
	old.message = max(old.message, t.message)
	old.round = max(old.round, t.round)
}

// havePassed reports whether a later message has gone to a receive that would take m. That
// can only have happened since m began to hold one, as such a receive would have taken m before.
func (all takers) havePassed(m *message) bool {
	return slices.ContainsFunc(all, func(t taker) bool {
		return t.message > m.seq && t.round >= m.heldSince && t.pattern.Matches(m.match.Label)
	})
}

// followed reports whether a receive after r has had a message that r might have taken.
func (all takers) followed(r *receive) bool {
	return slices.ContainsFunc(all, func(t taker) bool { return t.receive > r.seq && t.pattern.Overlaps(r.match.Pattern) })
}
