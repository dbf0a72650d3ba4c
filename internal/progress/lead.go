package progress

import (
	"context"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// This file decides who is in charge of an engine. That is the leader, a waiter
// that polls, if there is one. Otherwise it is the background goroutine, which
// polls or is parked on the link. The exception is an application that has just
// polled and will probably do so again: only the watchdog stands behind that.

func (e *Engine) led() bool { return e.leader.Load() != 0 }

// needsPolling is false for an engine that works only for waiters, and has none.
func (e *Engine) needsPolling() bool { return !e.opts.Manual || e.sleepers.Load() > 0 }

// crowdTime is how long the sleepers count as active after one has gone to sleep.
// A server's idle connections are sleepers too, and must cost a lone caller nothing.
const crowdTime = 10 * time.Millisecond

// activeSleepers counts the waiters that do not poll, unless all have long been idle.
func (e *Engine) activeSleepers(now clock.Instant) int32 {
	if now.Sub(e.sleptAt.load()) > crowdTime {
		return 0
	}
	return e.sleepers.Load() + e.woken.Load()
}

// hasCrowd reports whether several goroutines besides the caller use the engine.
func (e *Engine) hasCrowd(now clock.Instant) bool { return e.activeSleepers(now) > 1 }

// takeLead makes the caller the leader, unless there is one or no way of waiting pays.
func (e *Engine) takeLead(now clock.Instant, ticket int64) bool {
	if e.simulated() {
		return e.leader.CompareAndSwap(0, ticket)
	}
	if e.led() || e.firstWay(spinning, now) == parking || !e.leader.CompareAndSwap(0, ticket) {
		return false
	}
	e.sentAt.store(0)
	e.watchdog.alone.Store(false)
	e.parker.shutGate()
	return true
}

// giveUpLead leaves someone else in charge. A leader that is likely to be back
// soon spares itself the system calls of that, unless others depend on it.
func (e *Engine) giveUpLead(ticket int64, backSoon bool) {
	e.leader.CompareAndSwap(ticket, 0)
	e.ledAt.store(e.polledAt.load())
	switch {
	case e.simulated() || e.led() || !e.needsPolling():
	case backSoon && !e.opts.Manual && (e.sleepers.Load() == 0 || e.activeSleepers(e.polledAt.load()) == 0):
		e.watchdog.standGuard()
	case e.woken.Load() > 0:
		e.parker.summon() // They are about to make work.
	default:
		e.Lock()
		e.parkAndUnlock((*Parker).hasten)
	}
}

// parkAndUnlock has the background goroutine woken by the next work, which may be now.
func (e *Engine) parkAndUnlock(setTimer func(*Parker, clock.Instant)) {
	e.watchdog.alone.Store(false)
	armed := e.arm(setTimer)
	e.Unlock()
	if armed {
		e.parker.openGate()
	} else {
		e.parker.summon()
	}
}

// attend makes sure that someone is in charge, without counting on the application.
func (e *Engine) attend() {
	if !e.simulated() && !e.led() && !e.parker.isWatching() {
		e.parker.summon()
	}
}

// background polls whenever the application does not.
func (e *Engine) background() {
	defer close(e.exited)
	var application activity
	relieved := func() bool {
		if e.led() {
			return true
		}
		return e.sleepers.Load() == 0 && (e.opts.Manual || application.isPolling(e.looks.Load(), e.polledAt.load()))
	}
	for engines := []*Engine{e}; !e.Stopped(); {
		s, now := spin{e: e}, clock.Now()
		application = activity{e.looks.Load(), now}
		if relieved() || s.run(context.Background(), now, engines, relieved) {
			e.standBy()
		} else {
			e.Lock()
			e.parkAndUnlock((*Parker).prepare)
		}
		if e.Stopped() {
			return
		}
		summoned := e.parker.seat.rung.Load()
		e.parker.sleep()
		if !summoned {
			e.stint.resume(clock.Now())
		}
	}
}

// standBy leaves the polling to the application.
func (e *Engine) standBy() {
	e.parker.shutGate()
	if e.led() {
		return
	}
	e.watchdog.standGuard()
	if e.sleepers.Load() > 0 {
		e.attend() // One has come meanwhile.
	}
}

// An activity follows the polls of an application that does not wait.
type activity struct {
	looks uint32 // the engine's count at the start of the window
	since clock.Instant
}

// The application counts as polling if it does so activeLooks times in
// activeWindow. One that only looks in now and then is not relied on.
const (
	activeLooks  = 4
	activeWindow = 250 * time.Microsecond
)

func (a *activity) isPolling(looks uint32, now clock.Instant) bool {
	if now.Sub(a.since) > activeWindow {
		*a = activity{looks, now}
	}
	return looks-a.looks >= activeLooks
}
