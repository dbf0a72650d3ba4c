package progress

import (
	"runtime"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// untilTrusted has goroutines come after a delay, and returns how many it took
// for r to pass the lead, or the limit.
func untilTrusted(r *relay, delay time.Duration, limit int) (n int) {
	for now := clock.Instant(1); !r.isTrusted() && n < limit; n++ {
		r.offer(now, false)
		now = now.Add(delay)
		r.take(now)
		r.withdraw()
	}
	return n
}

func TestLeadIsPassedOnlyToGoroutinesThatComeAtOnce(t *testing.T) {
	const limit = 10_000
	var r relay
	if n := untilTrusted(&r, time.Millisecond, limit); n != limit {
		t.Errorf("%d slow goroutines earned its trust", n)
	}
	if n := untilTrusted(&r, time.Microsecond, limit); n != fullTrust {
		t.Errorf("quick goroutines earned its trust after %d, want %d", n, fullTrust)
	}
	r.offer(1, false)
	r.withdraw()
	if n := untilTrusted(&r, time.Microsecond, limit); n != fullTrust {
		t.Errorf("after an offer that nobody took it trusts again after %d, want %d", n, fullTrust)
	}
	r.offer(1, true)
	r.expire(clock.Instant(time.Millisecond))
	if n := untilTrusted(&r, time.Microsecond, limit); n < 1000 {
		t.Errorf("after a pass that nobody took it trusts again after %d, want over 1000", n)
	}
}

func TestBackgroundPollsForAPassThatNobodyTakes(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // A new goroutine stays runnable until we block.
	a := startAlarms(t, Options{})
	var w Waiter
	for a.relay.trust.Load() >= 0 { // It may take a second try to find the goroutine runnable.
		a.relay.trust.Store(fullTrust)
		before := a.fired.Load()
		a.set(time.Millisecond)
		go func() {
			for a.fired.Load() == before {
				time.Sleep(time.Millisecond)
			}
			w.Finish()
		}()
		if err := w.Wait(t.Context(), &a.Engine); err != nil {
			t.Fatal(err)
		}
		w.Reset()
	}
	if n := a.sleepers.Load(); n != 0 {
		t.Errorf("%d sleepers are left", n)
	}
}
