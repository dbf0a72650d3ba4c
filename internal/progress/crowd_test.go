package progress

import (
	"context"
	"errors"
	"net"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

func (q *Queue[T]) asleep() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.filled.asleep
}

func TestAnEntryWakesOneWaiter(t *testing.T) {
	const waiters = 100
	var q Queue[int]
	var tally Tally
	var wg sync.WaitGroup
	for range waiters {
		wg.Go(func() { _, _ = q.Wait(t.Context(), make([]int, 1)) })
	}
	eventually(t, "all to sleep", func() bool { return q.asleep() == waiters })

	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // The woken stay awake until we block.
	batch := Batch[int]{Queue: &q}
	batch.Add(&tally)
	batch.Publish()
	if n := q.asleep(); n != waiters-1 {
		t.Errorf("one entry woke %d waiters", waiters-n)
	}
	for range waiters - 1 {
		batch.Add(&tally)
	}
	batch.Publish()
	wg.Wait() // Each passes the rest on.
}

func TestASuccessWakesOnlyThoseThatItSatisfies(t *testing.T) {
	const waiters = 100
	var c Counter
	asleep := func() int {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.changed.asleep
	}
	var wg sync.WaitGroup
	for i := range uint64(waiters) {
		wg.Go(func() { _ = c.Wait(t.Context(), i+1) })
	}
	eventually(t, "all to sleep", func() bool { return asleep() == waiters })
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	c.Add(3)
	if n := asleep(); n != waiters-3 {
		t.Errorf("three successes woke %d waiters", waiters-n)
	}
	c.Add(waiters)
	wg.Wait()
	if c.triggers.Len() != 0 {
		t.Errorf("%d triggers are left", c.triggers.Len())
	}
}

func TestWaitsDoNotPollIdleEndpoints(t *testing.T) {
	var q Queue[int]
	all := make([]*alarms, 50)
	for i := range all {
		all[i] = startAlarms(t, Options{})
		all[i].Lock()
		all[i].batch.Queue = &q
		all[i].Unlock()
		q.Bind(&all[i].Engine)
	}
	busy, idle := all[len(all)-1], all[2*maxPolled:len(all)-1]
	for _, a := range idle {
		eventually(t, "an idle endpoint to park", a.parker.isWatching)
		a.polls.Store(0)
	}
	const waits = 300
	for range waits {
		busy.set(10 * time.Microsecond)
		if _, err := q.Wait(t.Context(), make([]int, 1)); err != nil {
			t.Fatal(err)
		}
	}
	var leastPolled int64 = waits
	for _, a := range idle {
		leastPolled = min(leastPolled, a.polls.Load())
	}
	if n := len(q.group.engines()); leastPolled >= waits || n > maxPolled {
		t.Errorf("the waiter polls %d endpoints, and polled each idle one %d times or more", n, leastPolled)
	}
	idle[0].set(0)
	if _, err := q.Wait(t.Context(), make([]int, 1)); err != nil {
		t.Errorf("an entry of an endpoint that is not polled: %v", err)
	}
}

// TestWaitIsEnded ends a wait in each way but by the waiter's own poll, as it spins and as it sleeps.
func TestWaitIsEnded(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*alarms, *Waiter, context.CancelFunc)
		want error
	}{
		"by another call":  {func(_ *alarms, w *Waiter, _ context.CancelFunc) { w.Finish() }, nil},
		"by its context":   {func(_ *alarms, _ *Waiter, cancel context.CancelFunc) { cancel() }, context.Canceled},
		"as it all closes": {func(a *alarms, w *Waiter, _ context.CancelFunc) { a.close(); w.Finish() }, nil},
	} {
		for _, spin := range []time.Duration{-1, time.Hour} {
			a := startAlarms(t, Options{Spin: spin})
			ctx, cancel := context.WithCancel(t.Context())
			var w Waiter
			ended := make(chan error)
			go func() { ended <- w.Wait(ctx, &a.Engine) }()
			eventually(t, "the wait to begin", func() bool { return a.sleepers.Load() == 1 || spin > 0 && a.led() })
			c.end(a, &w, cancel)
			if err := <-ended; !errors.Is(err, c.want) || a.sleepers.Load() != 0 || a.woken.Load() != 0 {
				t.Errorf("%s, Spin %v: the wait ended with %v and left %d sleepers and %d woken, want %v and none",
					name, spin, err, a.sleepers.Load(), a.woken.Load(), c.want)
			}
			cancel()
			a.close()
		}
	}
}

func TestIdleSleepersAreNoCrowd(t *testing.T) {
	a := startAlarms(t, Options{})
	waiters := make([]Waiter, 100)
	var wg sync.WaitGroup
	for i := range waiters {
		wg.Go(func() { _ = waiters[i].Wait(t.Context(), &a.Engine) })
	}
	eventually(t, "all to sleep", func() bool { return int(a.sleepers.Load()) == len(waiters) })
	if last := a.sleptAt.load(); !a.hasCrowd(last) || a.hasCrowd(last.Add(time.Second)) {
		t.Errorf("they are a crowd at first: %v; a second later: %v", a.hasCrowd(last), a.hasCrowd(last.Add(time.Second)))
	}
	for i := range waiters {
		waiters[i].Finish()
	}
	wg.Wait()
}

func TestACrowdSendsBeforeItsLastCall(t *testing.T) {
	e := policyEngine(t, Options{})
	now := clock.Now()
	e.sleepers.Store(2)
	e.sleptAt.store(now)
	sends := 0
	for range 3 * maxBatch {
		if !e.Batches(now) {
			sends++
		}
	}
	if sends != 3 {
		t.Errorf("%d of %d calls sent, want 3", sends, 3*maxBatch)
	}
}

func TestABurstIsBatchedUntilAWait(t *testing.T) {
	a := startAlarms(t, Options{Spin: time.Hour})
	now := a.Now()
	first := a.Batches(now)
	a.Sent(now)
	second, late := a.Batches(now), a.Batches(now.Add(burstTime))
	spinUntil(t.Context(), []*Engine{&a.Engine}, func() bool { return true })
	if answer := a.Batches(now); first || !second || late || answer {
		t.Errorf("batched: the first send %v, the second %v, a late one %v, one after a wait %v; want only the second", first, second, late, answer)
	}
}

func TestBackgroundTakesOverFromALeader(t *testing.T) {
	a := startAlarms(t, Options{Spin: -1})
	a.set(time.Millisecond)
	a.set(5 * time.Millisecond)
	if _, err := a.queue.Wait(t.Context(), make([]int, 1)); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the second alarm", func() bool { return a.fired.Load() == 2 })
}

// TestPollerLetsTheRuntimeSeeTheNetwork counts turns, not time: a socket that
// is readable must be noticed within a few, on a single processor.
func TestPollerLetsTheRuntimeSeeTheNetwork(t *testing.T) {
	a := startAlarms(t, Options{})
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	read := make(chan struct{}, 1)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer conn.Close()
	wg.Go(func() {
		for b := make([]byte, 1); ; read <- struct{}{} {
			if _, err := conn.Read(b); err != nil {
				return
			}
		}
	})
	const tries, fewTurns = 20, 20
	prompt := 0
	for range tries {
		runtime.Gosched() // The reader blocks again.
		if _, err := conn.WriteTo([]byte{1}, conn.LocalAddr()); err != nil {
			t.Fatal(err)
		}
		for turn := 0; turn < fewTurns && len(read) == 0; turn++ {
			a.stint.giveWay(clock.Now().Add(longStint))
		}
		prompt += len(read)
		<-read
	}
	if prompt < tries/2 {
		t.Errorf("%d of %d datagrams were read within %d turns", prompt, tries, fewTurns)
	}
}

// The background goroutine may have been polling for a transfer, which must not wait for the watchdog.
func TestALeaderThatComesSeldomHandsBack(t *testing.T) {
	a := startAlarms(t, Options{Spin: time.Hour})
	const tries = 20
	left := 0 // A background goroutine that is just standing down can leave it so too.
	for range tries {
		time.Sleep(2 * shortStint)
		spinUntil(t.Context(), []*Engine{&a.Engine}, func() bool { return true })
		if a.watchdog.alone.Load() && a.parker.seat.shut.Load() && !a.parker.seat.rung.Load() {
			left++
		}
	}
	if left > tries/4 {
		t.Errorf("the engine was left to the watchdog in %d tries of %d", left, tries)
	}
}
