package progress

import (
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A way is how a poller waits for work. It tries them in this order.
type way int

const (
	spinning way = iota // It polls again at once.
	yielding            // It offers its core to other threads between polls, since the peer may need it.
	parking             // It stops polling, and the background goroutine sleeps on the link.
)

// ways has how long each way is tried, and about what it saves if work comes in that time.
var ways = [parking]struct{ limit, saving time.Duration }{
	spinning: {30 * time.Microsecond, 40 * time.Microsecond},   // covers a peer that polls
	yielding: {150 * time.Microsecond, 100 * time.Microsecond}, // covers one that has to wake, or the resend of a lost packet
}

// firstWay returns the first way from w on that is allowed now.
func (e *Engine) firstWay(w way, now clock.Instant) way {
	for w < parking && !e.allows(w, now) {
		w++
	}
	return w
}

func (e *Engine) allows(w way, now clock.Instant) bool {
	switch {
	case e.opts.Spin != 0:
		return w == spinning && e.opts.Spin > 0
	case w == spinning && e.hasCrowd(now):
		return false // A crowd's other peers may be the ones that wait for the core.
	}
	return e.accounts[w].allows(now)
}

func (e *Engine) limit(w way) time.Duration {
	if w == spinning && e.opts.Spin > 0 {
		return e.opts.Spin
	}
	return ways[w].limit
}

// An account decides whether pollers wait in one way, by how that has lately paid.
//
// A wait that ends with work earns what it saved, and every wait pays for the
// time that it took. So such waits stop when messages are far apart, and when
// they keep the source of the work from running. They stop for long enough that
// the next try is a small share of the time.
//
// The zero value allows them. Two goroutines may settle at once, and one of
// their entries is then lost, which does no harm.
type account struct {
	profit      atomic.Int64 // a time.Duration, since the last rest
	futileTries atomic.Int32 // in a row, that never had a profit as large as the overdraft
	resumeAt    instant
}

const (
	// overdraft is what a try may lose: enough for a few waits.
	overdraft = 500 * time.Microsecond
	// maxProfit bounds what is wasted when a busy endpoint turns quiet.
	maxProfit = 10 * time.Millisecond
	// restFactor times a loss passes before the next try, so tries take 1%.
	restFactor = 100
	// Many processes may share a core, and their tries would add up to all of it.
	// So the rest doubles with each futile try, up to maxRest.
	maxRestDoublings = 4
	maxRest          = time.Second
)

func (a *account) allows(now clock.Instant) bool { return now >= a.resumeAt.load() }

// settle records what a wait has gained, or lost if that is negative.
func (a *account) settle(now clock.Instant, gain time.Duration) {
	profit := min(time.Duration(a.profit.Load())+gain, maxProfit)
	switch futile := a.futileTries.Load(); {
	case profit < -overdraft:
		a.resumeAt.store(now.Add(min(-profit*restFactor<<futile, maxRest)))
		a.futileTries.Store(min(futile+1, maxRestDoublings))
		profit = 0
	case profit > overdraft && futile > 0:
		a.futileTries.Store(0)
	}
	a.profit.Store(int64(profit))
}
