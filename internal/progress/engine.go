// Package progress decides who polls an endpoint, who sleeps and who wakes
// whom, and holds the producer side of completion queues and counters.
//
// A goroutine that waits does the polling itself for as long as that pays
// (spin.go, account.go), and otherwise sleeps (waiter.go) while the endpoint's
// background goroutine polls (lead.go). Pollers share their processor with the
// program's goroutines (stint.go). When those keep them from it, a timer polls
// in their place (watchdog.go).
package progress

import (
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

// An Engine owns an endpoint's lock and its background goroutine. Engines share no state.
type Engine struct {
	mu       sync.Mutex
	wanted   atomic.Int32 // goroutines blocked in Lock; pollers make way for them
	putOffAt instant      // since when no poll has had the lock; zero: the last one did
	sentAt   instant      // when a call last sent for itself; zero: a wait has begun or ended since
	batched  int          // calls of a crowd since the last poll
	poller   Poller
	opts     Options

	stopped  atomic.Bool
	leader   atomic.Int64  // the ticket of the waiter that polls; zero: there is none
	sleepers atomic.Int32  // waiters that rely on someone else to poll
	woken    atomic.Int32  // waiters that have been woken and have yet to run
	sleptAt  instant       // when a waiter last went to sleep
	polledAt instant       // when the last poll began
	ledAt    instant       // when the last one of a leader that has left did
	looks    atomic.Uint32 // polls by an application that does not wait

	accounts [parking]account
	stint    stint
	watchdog watchdog
	parker   *Parker
	exited   chan struct{}
	simWake  func()
}

// An instant is a clock.Instant that goroutines share.
type instant struct{ nanos atomic.Int64 }

func (i *instant) load() clock.Instant   { return clock.Instant(i.nanos.Load()) }
func (i *instant) store(t clock.Instant) { i.nanos.Store(int64(t)) }

// Start begins driving p. The engine must not be copied afterwards.
func (e *Engine) Start(p Poller, opts Options) (err error) {
	e.poller, e.opts = p, opts
	if opts.Simulation != nil {
		e.simWake = opts.Simulation.Attach(e.step)
		return nil
	}
	if e.parker, err = newParker(true); err != nil {
		return err
	}
	if err := e.stint.network.open(); err != nil {
		e.parker.Close()
		return err
	}
	e.exited = make(chan struct{})
	e.watchdog.start(e)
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
	e.parker.Wake()
	e.parker.summon()
	<-e.exited
	e.watchdog.stop()
	e.stint.network.close()
	e.parker.Close()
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
	e.stint.beforeLock()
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
	if due <= clock.Now() {
		return false
	}
	e.parker.hasten(due)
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

const (
	// burstTime is how long after a call has sent the next ones leave that to a poll. It
	// is the time of a few send calls, so that a loop of writes spends most of its time writing.
	burstTime = 50 * time.Microsecond
	// maxBatch is how many calls of a crowd share a flush. If all did, each side
	// would be idle while the other worked through them.
	maxBatch = 32
)

// Batches reports whether a call should leave its sending to the next poll, which
// gathers the work of many into one system call. It should if there is a crowd and
// its poller is awake, or if the call closely follows one that sent, with no wait between.
// The caller holds the lock. It then calls either UnlockBatched, or Sent once it has sent.
func (e *Engine) Batches(now clock.Instant) bool {
	switch {
	case !e.worksByItself():
		return false
	case e.hasCrowd(now) && !e.parker.armed.Load():
		e.batched++
		return e.batched%maxBatch != 0
	}
	return now.Sub(e.sentAt.load()) < burstTime
}

// Sent notes that a call has sent for itself.
func (e *Engine) Sent(now clock.Instant) { e.sentAt.store(now) }

// UnlockBatched is UnlockChanged for a call that has left its sending to the
// next poll, and may not wait. It makes sure that the poll comes soon.
func (e *Engine) UnlockBatched() {
	e.UnlockChanged()
	e.attend()
}

// arm readies the link and the timer for a sleep. It reports
// false if there is work now. The caller holds the lock.
func (e *Engine) arm(setTimer func(*Parker, clock.Instant)) bool {
	if e.stopped.Load() {
		return false
	}
	// This is set before Arm looks for work, so that no Notify falls between.
	e.parker.armed.Store(true)
	deadline := e.poller.Arm(clock.Now(), e.parker)
	if deadline <= clock.Now() {
		e.parker.armed.Store(false)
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
	since := e.putOffAt.load()
	switch {
	case e.wanted.Load() == 0 && e.mu.TryLock():
	case since == 0:
		e.putOffAt.store(now)
		return false
	case now.Sub(since) > patience:
		e.Lock()
	default:
		return false
	}
	if since != 0 {
		e.putOffAt.store(0)
	}
	return true
}

// poll polls once and reports whether there was work. The caller holds the lock.
func (e *Engine) poll(now clock.Instant) bool {
	e.polledAt.store(now)
	e.batched = 0
	return !e.stopped.Load() && e.poller.Poll(now)
}

// tryPoll polls once and reports whether there was work. If the lock is in
// demand it gives way instead.
func (e *Engine) tryPoll(now clock.Instant) bool {
	if !e.tryLock(now) {
		yield()
		return false
	}
	busy := e.poll(now)
	e.mu.Unlock()
	if busy {
		e.Notify()
	}
	return busy
}

// Poll polls once for the application and reports whether there was work.
func (e *Engine) Poll(now clock.Instant) bool {
	looks := e.looks.Add(1)
	if e.simulated() {
		return e.tryPoll(now)
	}
	e.stint.beforeLock()
	e.resumePolling(now)
	busy := e.tryPoll(now)
	if !busy && looks%idlePollsPerTurn == 0 {
		e.stint.giveWay(now)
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
