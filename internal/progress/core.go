package progress

import (
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A coreUse decides when a spinning goroutine yields its core to other threads,
// by what has lately come of that.
//
// If the peer runs on the same core, a yield is what brings its answer, and is
// cheaper than parking. If a process that never sleeps does, a yield loses a
// whole time slice. The zero value yields now and then.
type coreUse struct {
	handOvers atomic.Int32 // spins in a row that found their work right after another thread had run
	resumeAt  atomic.Int64 // a clock.Instant, before which nobody yields
}

const (
	// yieldInterval is longer than most waits for a peer that has a core of its
	// own. Yielding sooner only lets the runtime's idle threads interrupt us.
	yieldInterval = 30 * time.Microsecond
	// A yield that takes slowYield has let another thread run. It is several
	// times what one costs when nobody takes it.
	slowYield = 5 * time.Microsecond
	// A yield that takes lostYield has gone to a thread that used up its time
	// slice, which is never under 750 µs.
	lostYield = 700 * time.Microsecond
	// maxYieldRest bounds how long one lost yield stops the others, and
	// yieldGrace is the rest that is forgiven, so that a rare one stops none.
	maxYieldRest = time.Second
	yieldGrace   = 200 * time.Millisecond
	// sharedCoreSpins is how many hand-overs in a row are more than chance.
	sharedCoreSpins = 2
)

// isShared reports whether the peer seems to need this very core.
func (c *coreUse) isShared() bool { return c.handOvers.Load() >= sharedCoreSpins }

// isContended reports whether threads that use up their time slices have lately wanted this core.
func (c *coreUse) isContended(now clock.Instant) bool { return now < clock.Instant(c.resumeAt.Load()) }

// yield gives up the core unless that has lately cost too much, and reports
// whether another thread ran.
func (c *coreUse) yield(now clock.Instant) (handedOver bool) {
	if c.isContended(now) {
		c.noteSpin(false)
		return false
	}
	yieldCore()
	took := clock.Now().Sub(now)
	c.noteYield(now, took)
	return took >= slowYield
}

func (c *coreUse) noteYield(now clock.Instant, took time.Duration) {
	if took >= lostYield {
		from := max(clock.Instant(c.resumeAt.Load()), now.Add(-yieldGrace))
		c.resumeAt.Store(int64(from.Add(min(restFactor*took, maxYieldRest))))
	}
}

// noteSpin records whether a spin found its work right after another thread had run.
func (c *coreUse) noteSpin(handedOver bool) {
	switch n := c.handOvers.Load(); {
	case handedOver && n < sharedCoreSpins:
		c.handOvers.Store(n + 1)
	case !handedOver && n > 0:
		c.handOvers.Store(0)
	}
}
