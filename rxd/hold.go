package rxd

import (
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// A message holds its receive while it arrives. If that receive names no peer, a
// slow or dead sender would thus keep all others waiting. So a session that keeps
// holding receives lags: its waiting messages come after everyone else's. And a
// message that has been arriving for long gives way to another peer's that waits.

// A holdTable follows the sessions that hold such receives.
type holdTable struct {
	sessions container.List[session] // those that hold one, or lag
	reviewAt clock.Instant           // zero: there are none
	round    uint64                  // counts the reviews
}

// A holder is one session's part of that.
type holder struct {
	held    container.List[message]
	gaveWay int // messages that have, and are still arriving

	busyRounds, quietRounds int    // reviews in a row at which it held any, and none of those had grown
	reached                 uint64 // the sum of theirs, at the last review
	inTable                 container.Node[session]
}

const (
	reviewEvery = 50 * time.Millisecond
	// A session lags, and a message gives way, from so many reviews on.
	patientRounds = 2
	// A message loses what has arrived of it only after so many reviews with no byte.
	silentRounds = 20
	// Only so many of a session's latest messages are considered, which bounds the work.
	maxCandidates = 8
)

// hold notes that m has begun to hold a receive that names no peer.
func (s *session) hold(m *message) {
	t, h := &s.e.inbound.holds, &s.holder
	if m.heldSince == 0 {
		m.heldSince = t.round + 1
	}
	h.held.Insert(&m.inHeld, m, m.seq)
	t.sessions.Add(&h.inTable, s)
	s.noteTaker(taker{pattern: m.receive.match.Pattern, receive: m.receive.seq})
	if t.reviewAt == 0 {
		t.reviewAt = s.e.engine.Now().Add(reviewEvery)
	}
}

// deadline returns when reviewHolds has work, or clock.Never.
func (t *holdTable) deadline() clock.Instant { return cmp.Or(t.reviewAt, clock.Never) }

func (e *Endpoint) reviewHolds(now clock.Instant) {
	t, matcher := &e.inbound.holds, &e.inbound.matcher
	t.round++
	for n := t.sessions.Front(); n != nil; {
		s, h := n.Owner, &n.Owner.holder
		n = t.sessions.After(n) // The session may leave the list below.
		h.review()
		matcher.SetLagging(&s.peer.source, h.busyRounds >= patientRounds || h.gaveWay > 0)
		if h.held.Empty() && h.gaveWay == 0 {
			t.sessions.Remove(&h.inTable)
		}
	}
	for s := range t.sessions.All {
		for gave := true; gave; {
			gave = s.giveWay(nil)
		}
	}
	t.reviewAt = 0
	if !t.sessions.Empty() {
		t.reviewAt = now.Add(reviewEvery)
	}
}

func (h *holder) review() {
	var reached uint64
	for m := range h.held.All {
		reached += m.reached
	}
	h.busyRounds++
	h.quietRounds++
	if h.held.Empty() {
		h.busyRounds = 0
	}
	if reached != h.reached {
		h.reached, h.quietRounds = reached, 0
	}
}

// overdue yields the messages of s that have held their receive for too long, and
// that can be matched anew without falling behind a later one. The loop must end
// once one of them has given way.
func (s *session) overdue(yield func(*message) bool) {
	held, round := s.holder.held, s.e.inbound.holds.round
	if held.Empty() || !s.peer.source.Lags() {
		return
	}
	later := make([]*message, 0, maxCandidates)
	for node := &held.Last().inHeld; node != nil && len(later) < maxCandidates; node = held.Before(node) {
		m := node.Owner
		passed := s.peer.takers.havePassed(m) ||
			slices.ContainsFunc(later, func(l *message) bool { return l.receive.match.Matches(m.match.Label) })
		if !passed && round+1 >= m.heldSince+patientRounds && !yield(m) {
			return
		}
		later = append(later, m)
	}
}

// makeWayFor frees a receive for a message that has just begun to wait, if an overdue one holds it.
func (t *holdTable) makeWayFor(waiting *message) {
	if t.sessions.Empty() || waiting.session.peer.source.Lags() {
		return
	}
	for s := range t.sessions.All {
		gave := s.giveWay(waiting)
		if gave {
			return
		}
	}
}

// giveWay passes one overdue message's receive to another peer's message, and
// reports whether it could. Unless hint is nil, that receive must match it.
func (s *session) giveWay(hint *message) bool {
	for m := range s.overdue {
		r := m.receive
		if hint != nil && !r.match.Matches(hint.match.Label) {
			continue
		}
		waiting := s.e.inbound.matcher.PromptMessageFor(r.match.Pattern)
		if waiting == nil || waiting.session.peer.takers.followed(r) {
			continue
		}
		released := m.releaseReceive()
		if released {
			r.detach(m)
			m.matchOrQueue()
			r.resume()
			s.e.dirty = true
			return true
		}
	}
	return false
}

// releaseReceive lets m do without its receive, unless it would then never arrive.
func (m *message) releaseReceive() bool {
	h, spilled := &m.session.holder, m.spill()
	if !spilled {
		return (m.reached == 0 || h.quietRounds >= silentRounds) && m.stop()
	}
	if !m.gaveWay {
		m.gaveWay = true
		h.gaveWay++
	}
	return true
}

// stopGivingWay is for a message that is no longer arriving, or no longer wanted.
func (m *message) stopGivingWay() {
	if m.gaveWay {
		m.gaveWay = false
		m.session.holder.gaveWay--
	}
}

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
	all := &s.peer.takers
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
