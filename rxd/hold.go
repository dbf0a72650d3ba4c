package rxd

import (
	"cmp"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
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
)

// hold notes that m has begun to hold a receive that names no peer.
func (s *session) hold(m *message) {
	t, h := &s.e.inbound.holds, &s.holder
	if m.heldSince == 0 {
		m.heldSince = t.round + 1
	}
	h.held.Insert(&m.inHeld, m.seq)
	if !h.inTable.Listed() {
		h.inTable.Owner = s
		t.sessions.Insert(&h.inTable, 0)
	}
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
	sessions := slices.Collect(t.sessions.All)
	for _, s := range sessions {
		h := &s.holder
		h.review()
		matcher.SetLagging(&s.peer.source, h.busyRounds >= patientRounds || h.gaveWay > 0)
		if h.held.Empty() && h.gaveWay == 0 {
			t.sessions.Remove(&h.inTable)
		}
	}
	for _, s := range sessions {
		for gave := true; gave; {
			gave = s.giveWay()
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

// overdue returns the message of s that should give way next, or nil. That is the
// youngest, since the rest are then still matched before it.
func (s *session) overdue() *message {
	m := s.holder.held.Last()
	if m == nil || !s.peer.source.Lags() || s.peer.takers.havePassed(m) || s.e.inbound.holds.round+1 < m.heldSince+patientRounds {
		return nil
	}
	return m
}

// makeWayFor frees a receive for a message that has just begun to wait, if an overdue one holds it.
func (t *holdTable) makeWayFor(waiting *message) {
	if t.sessions.Empty() || waiting.session.peer.source.Lags() {
		return
	}
	label := waiting.match.Label
	for s := range t.sessions.All {
		if m := s.overdue(); m != nil && m.receive.match.Matches(label) {
			gave := s.giveWay()
			if gave {
				return
			}
		}
	}
}

// giveWay passes the receive of an overdue message to another peer's that waits,
// and reports whether there were such, and the first could do without it.
func (s *session) giveWay() bool {
	m, h := s.overdue(), &s.holder
	if m == nil {
		return false
	}
	r := m.receive
	waiting := s.e.inbound.matcher.PromptMessageFor(r.match.Pattern)
	if waiting == nil || waiting.session.peer.takers.followed(r) {
		return false
	}
	gave := m.spill()
	switch {
	case gave && !m.gaveWay:
		m.gaveWay = true
		h.gaveWay++
	case !gave && (m.reached == 0 || h.quietRounds >= silentRounds):
		gave = m.stop()
	}
	if !gave {
		return false
	}
	r.detach(m)
	m.matchOrQueue()
	r.resume()
	r.e.dirty = true
	return true
}
