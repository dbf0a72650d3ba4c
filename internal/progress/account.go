package progress

import (
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// An account decides whether an endpoint spins, by how spinning has lately paid.
//
// A spin that ends with work earns the wake-ups that it saved, and every spin
// pays for the time that it took. So spinning stops when messages are far apart,
// and when the peer is kept from its core. Waiters then park for long enough
// that the next try is a small share of their time.
//
// The zero value allows spinning. Two goroutines may settle at once, and one
// of their entries is then lost, which does no harm.
type account struct {
	profit   atomic.Int64 // a time.Duration, since spinning last resumed
	resumeAt atomic.Int64 // a clock.Instant

	timelySpins atomic.Int32 // since then, counted up to usefulSpins
	futileTries atomic.Int32 // in a row
}

const (
	// wakeUpsCost is about what parking at both ends adds to a round trip. A spin
	// that takes longer has waited for a peer that was parked, and has saved
	// little, as the benchmark "call-light" shows.
	wakeUpsCost = 60 * time.Microsecond
	// maxSpin covers a round trip on a local network to a peer that has parked.
	maxSpin = 200 * time.Microsecond
	// overdraft is what a try may lose: enough for a few spins.
	overdraft = 500 * time.Microsecond
	// maxProfit bounds what is wasted when a busy endpoint turns quiet.
	maxProfit = 10 * time.Millisecond
	// restFactor times a loss passes before the next try, so tries take 1%.
	restFactor = 100
	// Many processes may share a contended core, and their tries would add up to all
	// of it. So there the rest doubles with each futile try, up to about a second.
	// A try is futile if fewer than usefulSpins find work in time. Case: "fetch-60".
	maxRestDoublings = 4
	usefulSpins      = 16
)

func (a *account) allowsSpin(now clock.Instant) bool { return now >= clock.Instant(a.resumeAt.Load()) }

// settle records a spin that took the given time, and perhaps ended with work.
// Time beyond maxSpin went to another thread, and is not charged.
func (a *account) settle(now clock.Instant, took time.Duration, foundWork, contended bool) {
	profit := time.Duration(a.profit.Load()) - min(took, maxSpin)
	if foundWork {
		profit += wakeUpsCost
	}
	if foundWork && took < maxSpin && a.timelySpins.Load() < usefulSpins {
		a.timelySpins.Add(1)
	}
	if profit < -overdraft {
		a.endTry(now, -profit, contended)
		profit = 0
	}
	a.profit.Store(int64(min(profit, maxProfit)))
}

func (a *account) endTry(now clock.Instant, loss time.Duration, contended bool) {
	var doublings int32
	if contended && a.timelySpins.Load() < usefulSpins {
		doublings = min(a.futileTries.Load()+1, maxRestDoublings)
	}
	a.futileTries.Store(doublings)
	a.timelySpins.Store(0)
	a.resumeAt.Store(int64(now.Add(restFactor * loss << doublings)))
}
