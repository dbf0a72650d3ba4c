package progress

import (
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A watchdog polls when nobody else has. The application may have stopped
// polling, or the poller may be in a run queue behind goroutines that compute.
//
// It runs from a timer. A goroutine that the network wakes goes to the back of
// the global queue, but one that a timer starts is the next on its processor.
// Each tick is a new goroutine, so one that is held up does not stop the rest.
type watchdog struct {
	// The spare fires only if a tick was pushed down its processor's queue by
	// another timer that fired with it.
	timer, spare *time.Timer
	period       atomic.Int64 // a time.Duration
	alone        atomic.Bool  // nobody else would notice if the application stopped polling
	due          instant
	restedAt     instant      // when the last tick ended
	cpuTime      atomic.Int64 // a time.Duration: the process's, at the last tick
}

const (
	// minTick is as fine as the runtime's timers are in an idle process.
	minTick = time.Millisecond
	// lateTick is more than they are late there.
	lateTick = 2 * time.Millisecond
	// The period doubles while the ticks are not needed: up to busyTick while
	// others poll, and then up to idleTick.
	busyTick = 16 * time.Millisecond
	idleTick = 512 * time.Millisecond
	// neglect is how long after the last poll a tick steps in.
	neglect = 400 * time.Microsecond
	// maxRescue bounds the polling of one tick, well within a time slice.
	maxRescue = 2 * time.Millisecond
)

func (w *watchdog) start(e *Engine) {
	e.Lock() // No tick can poll before both timers are in place.
	defer e.Unlock()
	w.timer = time.AfterFunc(time.Hour, e.tick)
	w.spare = time.AfterFunc(time.Hour, e.tick)
	w.set(clock.Now(), busyTick)
}

func (w *watchdog) stop() {
	w.timer.Stop()
	w.spare.Stop()
}

func (w *watchdog) set(now clock.Instant, period time.Duration) {
	w.period.Store(int64(period))
	w.due.store(now.Add(period))
	w.timer.Reset(period)
	w.spare.Reset(period + idleTick)
}

// standGuard is for an engine that is left to the application's next poll.
func (w *watchdog) standGuard() {
	w.alone.Store(true)
	w.hurry()
}

// hurry has the next tick come within minTick.
func (w *watchdog) hurry() {
	if time.Duration(w.period.Load()) != minTick {
		w.set(clock.Now(), minTick)
	}
}

// programComputes reports whether the process has used enough of the time since
// the last tick to have kept a poller that was woken from running.
func (w *watchdog) programComputes(elapsed time.Duration) bool {
	total := processTime()
	used := total - time.Duration(w.cpuTime.Swap(int64(total)))
	return used >= min(elapsed/2, computeDelay)
}

func (e *Engine) tick() {
	if e.Stopped() {
		return
	}
	w, now := &e.watchdog, clock.Now()
	period, delay := time.Duration(w.period.Load()), now.Sub(w.due.load())
	if !w.programComputes(period+delay) && e.parker.isWatching() {
		// Only other processes can be holding the poller up, and ticks would add to their load.
		w.set(now, min(2*period, idleTick))
		return
	}
	polledAt := e.polledAt.load()
	limit := idleTick
	if polledAt > w.restedAt.load() {
		limit = busyTick
	}
	w.set(now, min(2*period, limit))
	if delay > computeDelay {
		e.stint.holdOn(now)
	}
	if e.needsPolling() && now.Sub(polledAt) > neglect && e.rescue(delay) || w.alone.Load() && !e.opts.Manual {
		w.hurry()
	}
	w.restedAt.store(clock.Now())
	e.stint.checkJam(now, delay > lateTick)
}

// rescue polls in place of those who should have, for a tick that came after
// the given delay. It reports whether that was needed.
func (e *Engine) rescue(delay time.Duration) (needed bool) {
	if delay > lateTick {
		renewSlice() // It runs in the rest of a slice that has just been used up.
	}
	if !e.mu.TryLock() {
		return true
	}
	e.leader.Store(0) // The next goroutine to wait need not rely on one that does not run.
	now := clock.Now()
	for end := now.Add(maxRescue); e.poll(now); now = clock.Now() {
		needed = true
		if now >= end || e.wanted.Load() > 0 {
			break
		}
	}
	e.parkAndUnlock((*Parker).prepare)
	return needed
}
