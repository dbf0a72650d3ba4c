package progress

import (
	"context"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A spin is one goroutine's stretch of polling. It decides what to do between
// polls, and when to stop.
type spin struct {
	e          *Engine       // whose settings and account apply
	idleSince  clock.Instant // zero: the last poll found work
	yieldAt    clock.Instant // when other processes next get a turn
	handedOver bool          // another thread had the core just before this poll
	untilTurn  int           // idle polls before other goroutines next get one
}

// idlePollsPerTurn is how many idle polls pass between two turns for other
// goroutines. Together they take far less than the runtime needs to wake another
// thread for a goroutine that has become runnable.
const idlePollsPerTurn = 8

func (e *Engine) adapts() bool { return e.opts.Spin == 0 }

// maySpin reports whether idle polls are worth making. On a contended core they
// are not for a crowd: its other peers may be the ones that wait for the core.
func (e *Engine) maySpin(now clock.Instant) bool {
	if !e.adapts() {
		return e.opts.Spin > 0
	}
	return e.account.allowsSpin(now) && (!e.Crowded() || !e.core.isContended(now))
}

func (e *Engine) spinLimit() time.Duration {
	if e.adapts() {
		return maxSpin
	}
	return e.opts.Spin
}

// foundWork follows a busy poll, which began at the given time.
func (s *spin) foundWork(now clock.Instant) {
	if s.idleSince != 0 && s.e.adapts() {
		s.e.account.settle(now, now.Sub(s.idleSince), true, s.e.core.isContended(now))
		s.e.core.noteSpin(s.handedOver)
	}
	s.idleSince = 0
	s.untilTurn = 0 // The work may have made a goroutine runnable.
}

// foundNothing follows an idle poll, and reports whether to poll again.
func (s *spin) foundNothing(now clock.Instant) bool {
	e := s.e
	if s.idleSince == 0 {
		if !e.maySpin(now) {
			return false
		}
		s.idleSince, s.yieldAt = now, now.Add(yieldInterval)
	}
	if idle := now.Sub(s.idleSince); idle >= e.spinLimit() {
		if e.adapts() {
			e.account.settle(now, idle, false, e.core.isContended(now))
		}
		s.idleSince = 0
		return false
	}
	s.handedOver = false
	if e.adapts() && (now >= s.yieldAt || e.core.isShared()) {
		s.handedOver = e.core.yield(now)
		s.yieldAt = now.Add(yieldInterval)
	}
	return true
}

// giveWay lets other goroutines run, if it is their turn, and returns the time
// after that. The time that they take is no cost of spinning.
func (s *spin) giveWay(now clock.Instant) clock.Instant {
	if s.untilTurn > 0 {
		s.untilTurn--
		return now
	}
	if scheduler.giveWay(now) {
		after := clock.Now()
		if s.idleSince != 0 {
			s.idleSince = s.idleSince.Add(after.Sub(now))
		}
		now = after
	}
	s.untilTurn = idlePollsPerTurn
	return now
}

// Spin polls the engines until done reports true, and reports whether it did.
// It gives up when ctx ends, when they have stopped or had no work for their
// spin time, and at once if each has another spinner or should not spin.
func Spin(ctx context.Context, engines []*Engine, done func() bool) bool {
	if !slices.ContainsFunc(engines, lacksLeader) {
		return done()
	}
	now := engines[0].Now()
	var room, otherRoom [4]*Engine
	mine, others := room[:0], otherRoom[:0]
	for _, e := range engines {
		if e.beginSpin(now) {
			mine = append(mine, e)
		} else {
			others = append(others, e)
		}
	}
	if len(mine) == 0 {
		return done()
	}
	rely(others, 1) // Their spinners may leave first.
	var ok bool
	if mine[0].simulated() {
		ok = drain(ctx, mine, done)
	} else {
		ok = pollUntil(ctx, now, mine, done)
	}
	rely(others, -1)
	for _, e := range mine {
		e.giveUpLead()
	}
	return ok
}

// beginSpin takes the lead, if that is free and spinning is worth while.
func (e *Engine) beginSpin(now clock.Instant) bool {
	if e.simulated() {
		return e.takeLead()
	}
	if !e.maySpin(now) || !e.takeLead() {
		return false
	}
	e.parker.Mute()
	return true
}

func pollUntil(ctx context.Context, now clock.Instant, engines []*Engine, done func() bool) bool {
	// The engine with the longest limit decides, so that each gets its own at least.
	s := spin{e: engines[0]}
	for _, e := range engines[1:] {
		if e.spinLimit() > s.e.spinLimit() {
			s.e = e
		}
	}
	for i := 1; ; i++ {
		// The first turn comes before any poll, for the sake of the handler
		// that this goroutine has just started, or of callers that are about
		// to post and can share one flush.
		now = s.giveWay(now)
		// A peer that shares the core cannot have answered before it has run.
		skip := i == 1 && s.e.core.isShared() && !s.e.Crowded()
		busy := !skip && pollEach(engines, now)
		if busy {
			s.foundWork(now)
		}
		if done() {
			return true
		}
		if !busy && !s.foundNothing(now) {
			return false
		}
		if (busy || i%16 == 0) && (ctx.Err() != nil || !slices.ContainsFunc(engines, running)) {
			return false
		}
		now = clock.Now()
	}
}

// drain is pollUntil for simulated engines, whose time stands still meanwhile.
func drain(ctx context.Context, engines []*Engine, done func() bool) bool {
	for {
		busy := pollEach(engines, engines[0].Now())
		if done() {
			return true
		}
		if !busy || ctx.Err() != nil {
			return false
		}
	}
}

func pollEach(engines []*Engine, now clock.Instant) (busy bool) {
	for _, e := range engines {
		e.polls.Add(1)
		busy = e.tryPoll(now) || busy
	}
	return busy
}

func lacksLeader(e *Engine) bool { return !e.led.Load() }

func running(e *Engine) bool { return !e.Stopped() }
