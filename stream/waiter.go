package stream

import (
	"sync"
	"time"
)

// A waiter is where the one goroutine that reads a connection sleeps, or the one
// that writes it. The trunk's lock guards all but turn.
type waiter struct {
	turn sync.Mutex // held for the whole of a Read or Write

	cond     sync.Cond
	asleep   bool
	deadline time.Time
	timer    *time.Timer // nil until a call has slept with a deadline
	timerAt  time.Time   // zero unless the timer is running
}

func (w *waiter) expired() bool { return !w.deadline.IsZero() && time.Until(w.deadline) <= 0 }

// sleep releases the lock until wake, the deadline or some earlier time.
func (w *waiter) sleep() {
	w.startTimer()
	w.asleep = true
	w.cond.Wait()
}

// wake reports whether a goroutine was asleep.
func (w *waiter) wake() bool {
	if !w.asleep {
		return false
	}
	w.asleep = false
	w.cond.Signal()
	return true
}

func (w *waiter) setDeadline(t time.Time) {
	w.deadline = t
	switch {
	case !w.asleep:
	case w.expired():
		w.wake()
	default:
		w.startTimer()
	}
}

// startTimer leaves alone a timer that will fire too early. Servers put off
// their deadlines with every request, which then costs nothing.
func (w *waiter) startTimer() {
	if w.deadline.IsZero() || !w.timerAt.IsZero() && !w.timerAt.After(w.deadline) {
		return
	}
	w.timerAt = w.deadline
	if w.timer == nil {
		w.timer = time.AfterFunc(time.Until(w.deadline), w.timerFired)
	} else {
		w.timer.Reset(time.Until(w.deadline))
	}
}

func (w *waiter) timerFired() {
	w.cond.L.Lock()
	defer w.cond.L.Unlock()
	w.timerAt = time.Time{}
	w.wake()
}

// close wakes the sleeper and lets go of the timer, which would keep the
// connection in memory.
func (w *waiter) close() {
	w.wake()
	if w.timer != nil {
		w.timer.Stop()
	}
}
