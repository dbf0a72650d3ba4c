package progress

import (
	"runtime"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

const (
	// standbyTick is how often the background goroutine checks that the
	// application still polls. The runtime's timers are no finer when idle.
	standbyTick = time.Millisecond

	// The application counts as polling if it does so activePolls times in
	// activeWindow. One that only looks in now and then is not relied on.
	activePolls  = 4
	activeWindow = 250 * time.Microsecond
)

// background polls whenever the application does not.
func (e *Engine) background() {
	defer close(e.exited)
	defer scheduler.leave()
	defer e.parker.Close()
	tick := time.NewTimer(standbyTick)
	tick.Stop()

	var application activity
	s := spin{e: e}
	for !e.stopped.Load() {
		now := clock.Now()
		e.relay.expire(now)
		active := application.isPolling(e, now)
		switch {
		case e.parker.takenOver():
			s = spin{e: e}
			e.sleepInBackSeat()
		case e.needed() || !active && !e.opts.Manual:
			e.serve(&s, now)
		case e.opts.Manual:
			s = spin{e: e}
			e.standBy(nil)
		default:
			s = spin{e: e}
			tick.Reset(standbyTick)
			e.standBy(tick.C)
			tick.Stop()
		}
	}
}

// An activity follows the application's polls of one engine.
type activity struct {
	polls uint32 // the engine's count at the start of the window
	since clock.Instant
}

func (a *activity) isPolling(e *Engine, now clock.Instant) bool {
	polls := e.polls.Load()
	if e.summoned.Load() {
		e.summoned.Store(false)
		a.polls = polls
	}
	active := polls-a.polls >= activePolls || e.led.Load()
	if active || now.Sub(a.since) > activeWindow {
		a.polls, a.since = polls, now
	}
	return active
}

// needed reports whether goroutines are asleep with no leader to wake them.
// A leader that leaves sleepers behind summons the background goroutine.
func (e *Engine) needed() bool { return e.sleepers.Load() > 0 && !e.led.Load() && !e.relay.isPassing() }

// standBy waits for a summons or a tick.
func (e *Engine) standBy(tick <-chan time.Time) {
	e.parker.Mute()
	e.standby.Store(true)
	if !e.needed() && !e.summoned.Load() {
		select {
		case <-e.kick:
		case <-tick:
		}
	}
	e.standby.Store(false)
}

// summon calls the background goroutine back from standing by.
func (e *Engine) summon() {
	if e.standby.Load() {
		signal(e.kick)
	}
}

// serve polls once, and parks if there was no work and spinning does not pay.
func (e *Engine) serve(s *spin, now clock.Instant) {
	if e.tryPoll(now) {
		s.foundWork(now)
		// Those that were woken go first: to post and share the next flush, or
		// to take over the spinning.
		if e.Crowded() || e.maySpin(now) {
			s.giveWay(now)
		}
		return
	}
	if !s.foundNothing(now) {
		s.idleSince = 0
		e.park()
		return
	}
	e.parker.Mute()
	s.giveWay(now)
}

// park sleeps until the link, a timer or a call has work.
func (e *Engine) park() {
	if e.arm((*Parker).prepare) {
		e.sleepInBackSeat()
	} else {
		runtime.Gosched()
	}
}

func (e *Engine) sleepInBackSeat() {
	e.parker.sleep(&e.parker.back)
	if e.Crowded() {
		scheduler.giveWay(clock.Now()) // Callers that are about to post can share one flush.
	}
}

// release tells the background goroutine that the application stops polling.
func (e *Engine) release() {
	e.summoned.Store(true)
	e.summon()
}
