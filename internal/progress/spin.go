package progress

import (
	"context"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A spin is one goroutine's stretch of polling. While there is no work it goes
// through the ways to wait that are allowed, and then gives up.
type spin struct {
	e      *Engine // whose settings and accounts apply
	ticket int64   // of a leader; zero for the background goroutine
	way    way
	since  clock.Instant // when it began to wait in that way; zero: the last poll found work
}

const (
	// idlePollsPerTurn is how many idle polls pass between two turns for other
	// goroutines. Together they take far less than the runtime needs to wake another
	// thread for a goroutine that has become runnable.
	idlePollsPerTurn = 8
	// A turn that takes emptyTurn has let another goroutine run.
	emptyTurn = time.Microsecond
)

// run polls until done reports true, and reports whether it did.
func (s *spin) run(ctx context.Context, now clock.Instant, engines []*Engine, done func() bool) bool {
	var othersRan, anyRan bool // in the last turn, and in any since the last work
	for idle := 0; ; now = clock.Now() {
		// The first turn comes before any poll, for the sake of the handler that
		// this goroutine has just started, or of callers that can share one flush.
		if idle%idlePollsPerTurn == 0 || s.way != spinning {
			now, othersRan = s.giveWay(now, idle == idlePollsPerTurn && anyRan)
			anyRan = othersRan || anyRan && idle > 0
			if idle == 0 && othersRan && s.e.hasCrowd(now) {
				now, _ = s.giveWay(now, false) // for those that they have started, to share the flush
			}
			if done() || ctx.Err() != nil || !slices.ContainsFunc(engines, s.polls) {
				return done()
			}
			if s.way == yielding {
				yieldCore()
				now = clock.Now()
			}
		}
		busy := pollEach(engines, now)
		if busy {
			s.foundWork(now)
		}
		switch {
		case done():
			return true
		case busy:
			idle = 0
		case s.chooseWay(now):
			idle++
		default:
			s.e.stint.holdUntil.store(0) // Holding on may have kept the work from coming.
			return false
		}
	}
}

// foundWork follows a busy poll, which began at the given time.
func (s *spin) foundWork(now clock.Instant) {
	if s.since != 0 {
		s.e.accounts[s.way].settle(now, ways[s.way].saving-s.cost(now))
	}
	s.way, s.since = spinning, 0
}

// cost is what the current wait is charged. Only a yield is to blame for overrunning its limit.
func (s *spin) cost(now clock.Instant) time.Duration {
	if s.way == yielding {
		return now.Sub(s.since)
	}
	return min(now.Sub(s.since), ways[s.way].limit)
}

// chooseWay follows an idle poll, and reports whether to poll again.
func (s *spin) chooseWay(now clock.Instant) bool {
	if s.since != 0 {
		if now.Sub(s.since) < s.e.limit(s.way) {
			return true
		}
		s.e.accounts[s.way].settle(now, -s.cost(now))
		s.way++
	}
	s.way, s.since = s.e.firstWay(s.way, now), now
	if s.way == parking {
		return false
	}
	s.e.parker.shutGate()
	return true
}

// giveWay gives other goroutines a turn, those in the global queue too if toAll
// is set, and returns the time after that. What they take is no cost of waiting.
func (s *spin) giveWay(now clock.Instant, toAll bool) (after clock.Instant, othersRan bool) {
	if now < s.e.stint.holdUntil.load() && s.e.woken.Load() == 0 {
		return now, false
	}
	last := now
	if toAll {
		yieldToAll()
		last = clock.Now()
	}
	after = s.e.stint.giveWay(last)
	if s.since != 0 {
		s.since = s.since.Add(after.Sub(now))
	}
	return after, after.Sub(last) > emptyTurn
}

// polls reports whether e is still this spin's to poll.
func (s *spin) polls(e *Engine) bool { return !e.Stopped() && e.leader.Load() == s.ticket }

// spinUntil polls the engines until done reports true, and reports whether it did.
// It gives up when ctx ends, when they have stopped or had no work for a while,
// and at once if each has another poller or is better off without this one.
func spinUntil(ctx context.Context, engines []*Engine, done func() bool) bool {
	if !slices.ContainsFunc(engines, func(e *Engine) bool { return !e.led() }) {
		return done()
	}
	now := engines[0].Now()
	s := spin{ticket: int64(now)}
	var room, otherRoom [4]*Engine
	mine, others := room[:0], otherRoom[:0]
	for _, e := range engines {
		if !e.takeLead(now, s.ticket) {
			others = append(others, e)
			continue
		}
		mine = append(mine, e)
		// The engine with the longest limit decides, so that each gets its own at least.
		if s.e == nil || e.limit(spinning) > s.e.limit(spinning) {
			s.e = e
		}
	}
	if len(mine) == 0 {
		return done()
	}
	cameSoon := now.Sub(s.e.ledAt.load()) < shortStint
	s.e.resumePolling(now)
	if !s.e.hasCrowd(now) && s.e.firstWay(spinning, now) == yielding {
		s.way, s.since = yielding, now // A peer that shares the core cannot have answered yet.
	}
	rely(others, 1) // Their leaders may leave first.
	var ok bool
	if s.e.simulated() {
		ok = drain(ctx, mine, done)
	} else {
		ok = s.run(ctx, now, mine, done)
	}
	rely(others, -1)
	for _, e := range mine {
		e.giveUpLead(s.ticket, ok && cameSoon)
	}
	return ok
}

// resumePolling starts a stint unless the last poll was only just now, since the
// processor has otherwise been free meanwhile.
func (e *Engine) resumePolling(now clock.Instant) {
	if now.Sub(e.polledAt.load()) >= shortStint {
		e.stint.resume(now)
	}
}

// drain is a spin for simulated engines, whose time stands still meanwhile.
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
		busy = e.tryPoll(now) || busy
	}
	return busy
}
