package progress

import (
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A relay decides whether a lone waiter leaves the lead to a goroutine that is
// about to run, instead of keeping it and giving way.
//
// A server that starts a goroutine for each request is the case in point. Its
// handler soon waits for its own send, and can poll meanwhile. A leader that
// gave way instead would sit in the runtime's global queue, from where another
// thread takes it to another core.
//
// If that goroutine never waits, nobody polls until the background goroutine's
// next tick. So the lead is passed only after a long run of goroutines that came
// at once, and one that does not come ends that for a much longer run.
type relay struct {
	offeredAt atomic.Int64 // when a lone waiter began; zero: another has come since, or it is done
	passed    atomic.Bool  // that waiter left the lead free
	trust     atomic.Int32
}

const (
	// relayTime is how soon the next goroutine must come to wait. It leaves
	// room for a process whose caches have gone cold.
	relayTime = 100 * time.Microsecond
	// fullTrust is how many must come in time before the lead is passed.
	fullTrust = 64
	// noTrust follows a pass that nobody took. At most one wait in about that
	// many is therefore held up by one.
	noTrust = -1024
)

func (r *relay) isTrusted() bool { return r.trust.Load() >= fullTrust }

// offer notes that a lone waiter has begun, and whether it leaves the lead free.
func (r *relay) offer(now clock.Instant, pass bool) {
	r.passed.Store(pass)
	r.offeredAt.Store(int64(now))
}

// take notes that another goroutine has come to wait.
func (r *relay) take(now clock.Instant) {
	at := clock.Instant(r.offeredAt.Swap(0))
	if at != 0 && now.Sub(at) <= relayTime && !r.isTrusted() {
		r.trust.Add(1)
	}
}

// withdraw notes that a waiter which kept the lead is done with it.
func (r *relay) withdraw() {
	if r.offeredAt.Swap(0) != 0 && r.trust.Load() > 0 {
		r.trust.Store(0)
	}
}

// isPassing reports whether the lead has been left for a goroutine that has yet to come.
func (r *relay) isPassing() bool { return r.offeredAt.Load() != 0 && r.passed.Load() }

// expire ends a pass that nobody has taken in time.
func (r *relay) expire(now clock.Instant) {
	at := r.offeredAt.Load()
	if at == 0 || !r.passed.Load() || now.Sub(clock.Instant(at)) <= relayTime {
		return
	}
	r.offeredAt.CompareAndSwap(at, 0)
	r.trust.Store(noTrust)
}

// A role is how a goroutine begins its wait.
type role uint8

const (
	amongOthers role = iota
	alone            // It has offered the lead, but keeps it.
	passing          // It has left the lead to the next.
)

// beginWait takes up the last waiter's offer, or makes one.
func (e *Engine) beginWait() role {
	r := &e.relay
	switch {
	case r.offeredAt.Load() != 0:
		r.take(clock.Now())
		return amongOthers
	case !e.worksByItself() || e.led.Load() || e.sleepers.Load() > 0 || e.Crowded():
		return amongOthers
	}
	now := clock.Now()
	pass := r.isTrusted() && scheduler.hasRunnable()
	r.offer(now, pass)
	if pass {
		return passing
	}
	return alone
}
