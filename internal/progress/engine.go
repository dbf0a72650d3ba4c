// Package progress decides who polls an endpoint, who parks and who wakes
// whom, and holds the producer side of completion queues and counters.
//
// A goroutine that waits does the polling itself for as long as that pays
// (spin.go, account.go). Otherwise it parks on the link if it is alone, or
// sleeps on a channel while someone else polls (bell.go). The endpoint's
// background goroutine stands by while the application polls, so the hot path
// has no hand-off.
package progress

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Poller is the work that an Engine drives. Its methods run under the
// engine's lock and never block.
type Poller interface {
	// Poll does a bounded amount of work and reports whether there was any.
	Poll(now clock.Instant) (busy bool)
	// Arm prepares to sleep: it asks the link to wake p, and returns when
	// Poll is next due. A time that is not after now means "do not sleep".
	Arm(now clock.Instant, p *Parker) clock.Instant
	// Due returns when Poll is next due, after a call that followed Arm. It
	// returns zero if that call has left work which Arm did not prepare for.
	Due() clock.Instant
}

// A Simulation is a driver that supplies time and randomness, and that calls
// its endpoints itself. They then have no background goroutine.
type Simulation interface {
	Now() clock.Instant
	Seed() [32]byte
	// Attach hands over the endpoint on the link opened last. step polls it
	// until it is idle and returns its next deadline. The endpoint calls
	// wake when a call from the application may have moved that deadline.
	Attach(step func() clock.Instant) (wake func())
}

// Options configure an Engine.
type Options struct {
	Spin       time.Duration // how long an idle link is polled; zero: while that pays; negative: never
	Manual     bool          // work only while the application polls or waits
	Simulation Simulation
}

// An Engine owns an endpoint's lock and its background goroutine.
type Engine struct {
	mu      sync.Mutex
	wanted  atomic.Int32 // goroutines blocked in Lock; pollers make way for them
	poller  Poller
	opts    Options
	account account
	core    coreUse
	relay   relay

	stopped   atomic.Bool
	led       atomic.Bool   // a waiter is the leader: it spins, or parks on the link
	sleepers  atomic.Int32  // waiters that rely on someone else to poll
	followers atomic.Int32  // waiters on a channel, and those that have been woken and have yet to run
	polls     atomic.Uint32 // by the application
	putOffAt  atomic.Int64  // since when no poll has had the lock; zero: the last one did
	standby   atomic.Bool
	summoned  atomic.Bool // the application has said that it stops polling

	parker    *Parker
	interrupt interrupt
	kick      chan struct{}
	exited    chan struct{}
	simWake   func()
}

// Start begins driving p. The engine must not be copied afterwards.
func (e *Engine) Start(p Poller, opts Options) error {
	e.poller, e.opts = p, opts
	if opts.Simulation != nil {
		e.simWake = opts.Simulation.Attach(e.step)
		return nil
	}
	parker, err := newParker(true)
	if err != nil {
		return err
	}
	if err := scheduler.join(); err != nil {
		parker.Close()
		return err
	}
	e.parker = parker
	e.kick = make(chan struct{}, 1)
	e.exited = make(chan struct{})
	go e.background()
	return nil
}

// Stop ends all polling. The caller holds the lock, and calls Join after
// releasing it.
func (e *Engine) Stop() { e.stopped.Store(true) }

// Stopped reports whether Stop was called.
func (e *Engine) Stopped() bool { return e.stopped.Load() }

// Join waits for the background goroutine of a stopped engine to exit.
func (e *Engine) Join() {
	if e.simulated() {
		return
	}
	signal(e.kick)
	e.parker.wakeAll()
	<-e.exited
	e.interrupt.cancel()
}

func (e *Engine) simulated() bool { return e.opts.Simulation != nil }

// worksByItself reports whether a background goroutine polls when nobody waits.
func (e *Engine) worksByItself() bool { return !e.opts.Manual && !e.simulated() }

// Now reads the engine's clock.
func (e *Engine) Now() clock.Instant {
	if e.simulated() {
		return e.opts.Simulation.Now()
	}
	return clock.Now()
}

// Lock takes the endpoint's lock, ahead of any poller.
func (e *Engine) Lock() {
	if e.mu.TryLock() {
		return
	}
	e.wanted.Add(1)
	e.mu.Lock()
	e.wanted.Add(-1)
}

// Unlock releases the lock after a call that only looked.
func (e *Engine) Unlock() { e.mu.Unlock() }

// UnlockChanged releases the lock after a call that may have made work or
// moved a deadline. A deadline alone does not wake a parked goroutine: its
// timer is moved while it sleeps.
func (e *Engine) UnlockChanged() {
	wake := e.simulated() || e.parker.armed.Load() && !e.moveTimer()
	e.mu.Unlock()
	if wake {
		e.Notify()
	}
}

// moveTimer has the parked goroutine wake in time for the poller's next work.
// It reports false if that work is due already.
func (e *Engine) moveTimer() bool {
	if e.stopped.Load() {
		return false
	}
	due := e.poller.Due()
	if due == clock.Never {
		return true
	}
	now := clock.Now()
	if due <= now {
		return false
	}
	e.parker.hasten(now, due)
	return true
}

// Notify makes sure that Poll runs again. It does not take the engine's lock,
// so it may be called from under any other.
func (e *Engine) Notify() {
	if e.simulated() {
		e.simWake()
	} else {
		e.parker.wakeIfArmed()
	}
}

// Crowded reports whether other goroutines are asleep on this endpoint. A
// caller that is about to wait can then leave its flush to the next poll,
// which gathers the work of many into one system call.
func (e *Engine) Crowded() bool { return e.followers.Load() > 1 }

// takeLead makes the caller the one waiter that polls, unless there is one.
func (e *Engine) takeLead() bool { return !e.led.Load() && e.led.CompareAndSwap(false, true) }

func (e *Engine) giveUpLead() {
	e.led.Store(false)
	if e.sleepers.Load() > 0 {
		e.summon()
	}
}

// minPark is the shortest sleep that is worth arming a timer and waking again.
const minPark = 15 * time.Microsecond

// arm readies the link and the timer for a sleep. It reports false if there is
// work now, or so soon that sleeping does not pay.
func (e *Engine) arm(setTimer func(*Parker, clock.Instant)) bool {
	e.Lock()
	defer e.Unlock()
	if e.stopped.Load() {
		return false
	}
	// This is set before Arm looks for work, so that no Notify falls between.
	e.parker.armed.Store(true)
	deadline := e.poller.Arm(clock.Now(), e.parker)
	if wait := deadline.Sub(clock.Now()); wait <= 0 || wait <= minPark && e.opts.Spin >= 0 {
		return false
	}
	setTimer(e.parker, deadline)
	return true
}

// patience is how long pollers make way for other calls. Those may never let
// up, as when they retry after ErrAgain, which only a poll can cure.
const patience = 100 * time.Microsecond

// tryLock takes the lock for a poll, unless someone else has or wants it. Once
// every poll has been put off for too long, one poller waits its turn instead.
func (e *Engine) tryLock(now clock.Instant) bool {
	since := e.putOffAt.Load()
	switch {
	case e.wanted.Load() == 0 && e.mu.TryLock():
		if since != 0 {
			e.putOffAt.Store(0)
		}
		return true
	case since == 0:
		e.putOffAt.Store(int64(now))
	case now.Sub(clock.Instant(since)) > patience && e.putOffAt.CompareAndSwap(since, 0):
		e.Lock()
		return true
	}
	return false
}

// tryPoll polls once and reports whether there was work. If the lock is in
// demand it gives way instead.
func (e *Engine) tryPoll(now clock.Instant) bool {
	if !e.tryLock(now) {
		runtime.Gosched()
		return false
	}
	busy := !e.stopped.Load() && e.poller.Poll(now)
	e.mu.Unlock()
	if busy {
		e.Notify()
	}
	return busy
}

// giveWayEvery is how many of the application's polls pass between two turns
// for other goroutines. A turn costs about as much as a poll, and delays the
// reaction to a packet.
const giveWayEvery = 32

// Poll polls once for the application and reports whether there was work.
func (e *Engine) Poll(now clock.Instant) bool {
	polls := e.polls.Add(1)
	busy := e.tryPoll(now)
	if !busy && !e.simulated() && polls%giveWayEvery == 0 {
		scheduler.giveWay(now)
	}
	return busy
}

// step is a simulation's way in.
func (e *Engine) step() clock.Instant {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.stopped.Load() {
		return clock.Never
	}
	now := e.Now()
	for e.poller.Poll(now) {
	}
	return e.poller.Arm(now, nil)
}

// signal leaves a token in a channel of capacity one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
