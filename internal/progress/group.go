package progress

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A Group holds the engines that the readers of one queue or counter poll.
//
// Those are only the few that have been in use most lately, so an idle endpoint
// costs a reader nothing. Each of the others has its background goroutine. An
// engine that does no work by itself is always polled.
type Group struct {
	mu      sync.Mutex
	list    atomic.Pointer[[]*Engine] // oldest first; replaced whole, so that reading takes no lock
	swapDue atomic.Int64              // a clock.Instant
}

const (
	// maxPolled keeps a round of idle polls far shorter than a wake-up.
	maxPolled = 4
	// swapInterval keeps many busy endpoints from displacing each other at
	// every result, which would allocate each time.
	swapInterval = 10 * time.Millisecond
)

func (g *Group) engines() []*Engine {
	if p := g.list.Load(); p != nil {
		return *p
	}
	return nil
}

// include has e polled, if it can be. It reports whether e is new and needs
// that, so that sleepers must now rely on it too.
func (g *Group) include(e *Engine) (needsPolling bool) {
	polled := g.engines()
	if slices.Contains(polled, e) {
		return false
	}
	if e.worksByItself() && len(polled) >= maxPolled && clock.Now() < clock.Instant(g.swapDue.Load()) {
		return false
	}
	g.edit(func(list []*Engine) []*Engine {
		list = slices.DeleteFunc(list, func(x *Engine) bool { return x == e || x.Stopped() })
		oldest := slices.IndexFunc(list, (*Engine).worksByItself)
		if len(list) >= maxPolled && oldest >= 0 {
			list[oldest].attend()
			list = slices.Delete(list, oldest, oldest+1)
			g.swapDue.Store(int64(clock.Now().Add(swapInterval)))
		}
		return append(list, e)
	})
	return !e.worksByItself()
}

func (g *Group) remove(e *Engine) {
	g.edit(func(list []*Engine) []*Engine {
		return slices.DeleteFunc(list, func(x *Engine) bool { return x == e })
	})
}

func (g *Group) edit(f func([]*Engine) []*Engine) {
	g.mu.Lock()
	defer g.mu.Unlock()
	list := f(slices.Clone(g.engines()))
	g.list.Store(&list)
}

// poll polls each engine once.
func (g *Group) poll() {
	for _, e := range g.engines() {
		e.Poll(e.Now())
	}
}
