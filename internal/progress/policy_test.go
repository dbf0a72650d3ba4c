package progress

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// waitShares has work arrive at a steady gap for the given time, and returns
// the share of that time which each way of waiting took.
func waitShares(e *Engine, now *clock.Instant, gap, duration time.Duration) (shares [parking + 1]float64) {
	const pollTime = 5 * time.Microsecond
	for range duration / gap {
		s, end := spin{e: e}, now.Add(gap)
		for ; *now < end && s.chooseWay(*now); *now = now.Add(pollTime) {
			shares[s.way] += pollTime.Seconds() / duration.Seconds()
		}
		if s.way < parking {
			s.foundWork(*now)
		}
		*now = end
	}
	return shares
}

// policyEngine has accounts and options, and nothing that runs.
func policyEngine(t *testing.T, opts Options) *Engine {
	p, err := newParker(true)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return &Engine{opts: opts, parker: p}
}

func TestWaitsFollowWhatPays(t *testing.T) {
	e, now := policyEngine(t, Options{}), clock.Instant(time.Hour)
	for _, c := range []struct {
		gap  time.Duration
		want way
	}{
		{20 * time.Microsecond, spinning}, {time.Millisecond, parking}, {50 * time.Microsecond, yielding},
		{400 * time.Microsecond, parking}, {20 * time.Microsecond, spinning},
	} {
		waitShares(e, &now, c.gap, 2*maxRest)
		for w, share := range waitShares(e, &now, c.gap, 2*maxRest) {
			// Tries take 1%, and less when they are futile.
			if wanted := way(w) == c.want; wanted && c.want != parking && share < 0.9 || !wanted && share > 0.003 {
				t.Errorf("work every %v: way %d took %.4f of the time, want way %d", c.gap, w, share, c.want)
			}
		}
	}
}

func TestOneLongPauseDoesNotEndSpinning(t *testing.T) {
	s := spin{e: policyEngine(t, Options{})}
	s.chooseWay(1)
	s.foundWork(clock.Instant(time.Second))
	if !s.e.allows(spinning, clock.Instant(time.Second)) {
		t.Error("it has stopped")
	}
}

func TestYieldsStopBesideABusyProcess(t *testing.T) {
	const slice, duration = 3 * time.Millisecond, 10 * time.Second
	e := policyEngine(t, Options{})
	var lost time.Duration
	for now := clock.Instant(1); now < clock.Instant(duration); now = now.Add(slice) {
		if e.allows(yielding, now) {
			s := spin{e: e, way: yielding, since: now}
			s.foundWork(now.Add(slice))
			lost += slice
		}
	}
	if lost == 0 || lost > duration/100 {
		t.Errorf("yields lost %v of %v, want tries that take under 1%%", lost, duration)
	}
}

func TestExplicitSpinIgnoresTheAccount(t *testing.T) {
	for spin, want := range map[time.Duration]bool{0: false, -1: false, time.Hour: true} {
		e := Engine{opts: Options{Spin: spin}}
		e.accounts[spinning].settle(1, -time.Second)
		if got := e.allows(spinning, 1); got != want || want && e.limit(spinning) != spin {
			t.Errorf("Spin %v: it may spin: %v, for %v", spin, got, e.limit(spinning))
		}
	}
}

func TestSleepEndsThoughAnEarlierTimerHasFired(t *testing.T) {
	p, err := NewParker()
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	p.Park(clock.Now()) // The sleep takes the timer's event.
	p.hasten(clock.Now().Add(time.Millisecond))
	rescue := time.AfterFunc(20*time.Second, p.Wake)
	p.sleep()
	if !rescue.Stop() {
		t.Error("the new deadline did not end the sleep")
	}
}

func TestWhatCameBehindTheShutGateEndsTheSleepOnceItOpens(t *testing.T) {
	p := policyEngine(t, Options{}).parker
	p.prepare(clock.Now().Add(time.Millisecond))
	p.sleep() // The kernel now has the events listed as ready.
	p.shutGate()
	go func() {
		p.prepare(clock.Now().Add(10 * time.Millisecond))
		time.Sleep(50 * time.Millisecond)
		p.openGate()
	}()
	rescue := time.AfterFunc(5*time.Second, p.summon)
	p.sleep()
	if !rescue.Stop() {
		t.Error("the sleep went on")
	}
}
