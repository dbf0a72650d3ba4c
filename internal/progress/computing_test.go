package progress

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// computeUntil has so many goroutines compute on one processor until done
// reports true or all have had a time slice. It returns how many had one.
func computeUntil(goroutines int64, done func() bool) int64 {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var started atomic.Int64
	var wg sync.WaitGroup
	for range goroutines {
		wg.Go(func() {
			if done() {
				return
			}
			for started.Add(1); started.Load() < goroutines && !done(); {
			}
		})
	}
	wg.Wait()
	return started.Load()
}

// manyGoroutines is far more than a processor's own queue holds.
const manyGoroutines = 2000

func TestWorkIsDoneAheadOfGoroutinesThatCompute(t *testing.T) {
	for name, opts := range map[string]Options{"default": {}, "never spinning": {Spin: -1}, "always spinning": {Spin: time.Hour}} {
		a := startAlarms(t, opts)
		var w Waiter
		var wg sync.WaitGroup
		wg.Go(func() { _ = w.Wait(t.Context(), &a.Engine) })
		eventually(t, "the wait to begin", func() bool { return a.led() || a.sleepers.Load() > 0 })
		const alarms = 3
		for i := range alarms {
			a.set(time.Duration(i+1) * 50 * time.Millisecond)
		}
		if n := computeUntil(manyGoroutines, func() bool { return a.fired.Load() == alarms }); n == manyGoroutines {
			t.Errorf("%s: the work waited for all %d goroutines", name, n)
		}
		w.Finish()
		wg.Wait()
		a.close()
	}
}

func TestAJamIsNoticedAndForgotten(t *testing.T) {
	a := startAlarms(t, Options{})
	if n := computeUntil(manyGoroutines, a.stint.jammed.Load); n == manyGoroutines {
		t.Errorf("it went unnoticed while all %d goroutines ran", n)
	}
	eventually(t, "the jam to end", func() bool { return !a.stint.jammed.Load() })
}

// A goroutine that spends its life under the lock would be preempted there in every time slice.
func TestLockHolderKeepsItsProcessorInAJam(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // The collector stops goroutines anywhere.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var e Engine
	e.stint.jammed.Store(true)
	var lockedAt instant
	var over atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for !over.Load() {
			// If the lock has been held for a whole slice, the kernel took the core.
			if at := lockedAt.load(); at != 0 && clock.Now().Sub(at) < longStint/2 {
				t.Error("another goroutine ran while the lock was held")
				return
			}
			yield()
		}
	})
	for range 100 {
		e.Lock()
		start := clock.Now()
		for lockedAt.store(start); clock.Now().Sub(start) < time.Millisecond; {
		}
		lockedAt.store(0)
		e.Unlock()
	}
	over.Store(true)
	wg.Wait()
}

// TestPollerReachesTheGlobalQueue counts polls: gRPC's writer, for one, calls Gosched before each flush.
func TestPollerReachesTheGlobalQueue(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	a := startAlarms(t, Options{Spin: time.Hour})
	const tries = 20
	prompt := 0
	for range tries {
		var w Waiter
		var polls int64
		go func() {
			for start := clock.Now(); clock.Now().Sub(start) <= emptyTurn; {
			}
			before := a.polls.Load()
			runtime.Gosched()
			polls = a.polls.Load() - before
			w.Finish()
		}()
		if err := w.Wait(t.Context(), &a.Engine); err != nil {
			t.Fatal(err)
		}
		if polls <= 3*idlePollsPerTurn {
			prompt++
		}
	}
	if prompt < tries/2 {
		t.Errorf("it ran within three turns in %d tries of %d", prompt, tries)
	}
}

// Among many processes on few cores, each tick costs about as much as a message.
func TestWatchdogRestsWhileTheProgramDoesNotCompute(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the process's time is read only on Linux")
	}
	a := startAlarms(t, Options{Spin: -1})
	for i := range 2000 {
		a.set(time.Duration(i) * busyTick / 2)
	}
	eventually(t, "a long tick in spite of the work", func() bool {
		time.Sleep(busyTick)
		return a.fired.Load() > 10 && time.Duration(a.watchdog.period.Load()) > 2*busyTick
	})
}
