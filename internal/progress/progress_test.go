package progress

import (
	"context"
	"errors"
	"math/bits"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// An alarms is an endpoint whose operations complete at given times.
type alarms struct {
	Engine
	queue Queue[int]
	batch Batch[int]
	tally Tally
	due   []clock.Instant
	polls atomic.Int64
	fired atomic.Int64
}

func startAlarms(t *testing.T, opts Options) *alarms {
	a := new(alarms)
	a.batch.Queue, a.batch.Source = &a.queue, &a.Engine
	if err := a.Start((*alarmPoller)(a), opts); err != nil {
		t.Fatal(err)
	}
	a.queue.Bind(&a.Engine)
	t.Cleanup(a.close)
	return a
}

func (a *alarms) close() {
	a.Lock()
	a.Stop()
	a.Unlock()
	a.Join()
	a.queue.Unbind(&a.Engine)
}

func (a *alarms) set(d time.Duration) {
	a.Lock()
	a.due = append(a.due, a.Now().Add(d))
	slices.Sort(a.due)
	a.UnlockChanged()
}

type alarmPoller alarms

func (a *alarmPoller) Poll(now clock.Instant) (busy bool) {
	a.polls.Add(1)
	for ; len(a.due) > 0 && a.due[0] <= now; a.due, busy = a.due[1:], true {
		*a.batch.Add(&a.tally) = int(a.fired.Add(1))
	}
	a.batch.Publish()
	return busy
}

func (a *alarmPoller) Arm(clock.Instant, *Parker) clock.Instant {
	if len(a.due) == 0 {
		return clock.Never
	}
	return a.due[0]
}

func (a *alarmPoller) Due() clock.Instant { return a.Arm(0, nil) }

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func TestBackgroundWorksThenSleeps(t *testing.T) {
	a := startAlarms(t, Options{})
	a.set(time.Hour)
	for range 100 {
		a.queue.Read(nil) // so that it must take over from the application
	}
	a.set(3 * time.Millisecond)
	eventually(t, "the alarm", func() bool { return a.fired.Load() == 1 })
	eventually(t, "polling to stop", func() bool {
		before := a.polls.Load()
		time.Sleep(20 * time.Millisecond)
		return a.polls.Load() == before
	})
}

func TestManualWorksOnlyForWaiters(t *testing.T) {
	a := startAlarms(t, Options{Manual: true})
	a.set(0)
	if time.Sleep(10 * time.Millisecond); a.polls.Load() != 0 {
		t.Error("it polled by itself")
	}
	a.set(2 * time.Millisecond)
	for range 2 {
		if _, err := a.queue.Wait(t.Context(), make([]int, 1)); err != nil {
			t.Fatal(err)
		}
	}
}

// TestNoWakeUpIsLost has waiters cross the line between spinning and sleeping
// at every moment, some of them giving up as they do.
func TestNoWakeUpIsLost(t *testing.T) {
	for _, procs := range []int{1, 4} {
		for _, opts := range []Options{{}, {Spin: -1}, {Spin: 20 * time.Microsecond, Manual: true}} {
			old := runtime.GOMAXPROCS(procs)
			a := startAlarms(t, opts)
			for _, waiters := range []int{1, 16} {
				var wg sync.WaitGroup
				for w := range waiters {
					wg.Go(func() { waitRounds(t, a, w) })
				}
				wg.Wait()
			}
			if got := a.tally.Read(); got != 17*rounds {
				t.Errorf("GOMAXPROCS %d, %+v: %d entries were read, want %d", procs, opts, got, 17*rounds)
			}
			a.close()
			runtime.GOMAXPROCS(old)
		}
	}
}

const rounds = 150

func waitRounds(t *testing.T, a *alarms, seed int) {
	patient, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	for i := range rounds {
		a.set(time.Duration((i*7+seed*13)%200) * time.Microsecond)
		n := 0
		if i%3 == 0 {
			hasty, cancel := context.WithTimeout(patient, time.Duration(i)*time.Microsecond)
			n, _ = a.queue.Wait(hasty, make([]int, 1))
			cancel()
		}
		if n == 0 {
			if _, err := a.queue.Wait(patient, make([]int, 1)); err != nil {
				t.Errorf("round %d: %v", i, err)
				return
			}
		}
	}
}

func TestLastUnbindEndsWaits(t *testing.T) {
	a := startAlarms(t, Options{})
	ended := make(chan error)
	go func() {
		_, err := a.queue.Wait(t.Context(), make([]int, 1))
		ended <- err
	}()
	eventually(t, "the waiter to sleep", func() bool { return a.sleepers.Load() == 1 })
	a.close()
	if err := <-ended; !errors.Is(err, net.ErrClosed) {
		t.Errorf("Wait: %v", err)
	}
}

func TestTriggersFireInOrderOnce(t *testing.T) {
	var c Counter
	var fired []int
	trigger := func(id int, threshold uint64) *Trigger {
		tr := &Trigger{Threshold: threshold, Fire: func() { fired = append(fired, id) }}
		c.Set(tr)
		return tr
	}
	trigger(4, 3)
	trigger(2, 2)
	trigger(3, 2)
	c.Unset(trigger(8, 1))
	trigger(9, 5)
	trigger(1, 0)
	c.Add(3)
	c.Add(1)
	if !slices.Equal(fired, []int{1, 2, 3, 4}) {
		t.Errorf("fired: %v", fired)
	}
}

func TestSettingOrUnsettingATriggerMovesFewOthers(t *testing.T) {
	const many = 2000
	var c Counter
	triggers := make([]Trigger, many)
	places := make([]container.HeapPlace, many)
	wantFewMoved := func(step string) {
		t.Helper()
		moved := 0
		for i := range triggers {
			if triggers[i].place != places[i] {
				places[i] = triggers[i].place
				moved++
			}
		}
		if limit := bits.Len(many) + 1; moved == 0 || moved > limit {
			t.Fatalf("%s moved %d triggers, want 1 to %d", step, moved, limit)
		}
	}
	rng := rand.New(rand.NewPCG(1, 0))
	for _, i := range rng.Perm(many) {
		triggers[i].Threshold = uint64(i) + 1
		c.Set(&triggers[i])
		wantFewMoved("Set")
	}
	for _, i := range rng.Perm(many) {
		c.Unset(&triggers[i])
		wantFewMoved("Unset")
	}
}

func TestParker(t *testing.T) {
	p, err := NewParker()
	if err != nil {
		t.Fatal(err)
	}
	p.Wake() // before the Park that it ends
	p.Park(clock.Never)
	time.AfterFunc(time.Millisecond, p.Wake)
	p.Park(clock.Now().Add(time.Hour))
	deadline, parks := clock.Now().Add(5*time.Millisecond), 0
	for ; clock.Now() < deadline; parks++ {
		p.Park(deadline) // sooner than the timer that is set
	}
	if parks > 3 {
		t.Errorf("a sleep took %d parks", parks)
	}
	p.Close()
	p.Wake()
}
