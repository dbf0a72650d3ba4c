package progress

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// spinShare has work arrive at a steady gap for ten seconds, and returns the
// share of the waits that spun and the share of the time that spinning took.
func spinShare(a *account, now *clock.Instant, gap time.Duration, contended bool) (waits, elapsed float64) {
	const duration = 10 * time.Second
	var spins int
	var spun time.Duration
	for range duration / gap {
		if a.allowsSpin(*now) {
			took := min(gap, maxSpin)
			a.settle(now.Add(took), took, gap < maxSpin, contended)
			spins, spun = spins+1, spun+took
		}
		*now = now.Add(gap)
	}
	return float64(spins) / float64(duration/gap), spun.Seconds() / duration.Seconds()
}

func TestSpinningFollowsWhatPays(t *testing.T) {
	var a account
	now := clock.Instant(1)
	for range 2 {
		if waits, _ := spinShare(&a, &now, 40*time.Microsecond, false); waits < 0.99 {
			t.Errorf("with quick replies %.3f of the waits spun, want nearly all", waits)
		}
		if _, elapsed := spinShare(&a, &now, time.Millisecond, false); elapsed == 0 || elapsed > 0.012 {
			t.Errorf("with slow replies spinning took %.4f of the time, want tries that take about 0.01", elapsed)
		}
	}
}

func TestFutileTriesBecomeRareOnAContendedCore(t *testing.T) {
	var a account
	now := clock.Instant(1)
	if _, elapsed := spinShare(&a, &now, time.Millisecond, true); elapsed == 0 || elapsed > 0.001 {
		t.Errorf("spinning took %.4f of the time, want tries that take under 0.001", elapsed)
	}
	if _, elapsed := spinShare(&a, &now, 70*time.Microsecond, true); elapsed < 0.03 {
		t.Errorf("with replies that nearly pay, spinning took %.4f of the time, want frequent tries", elapsed)
	}
}

func TestOneLongPauseDoesNotEndSpinning(t *testing.T) {
	var a account
	a.settle(1, time.Second, true, false)
	if !a.allowsSpin(1) {
		t.Error("it has stopped")
	}
}

func TestYieldsStopBesideABusyProcess(t *testing.T) {
	var c coreUse
	now := clock.Instant(time.Hour)
	c.noteYield(now, time.Millisecond)
	if c.isContended(now) {
		t.Error("one lost yield stopped them")
	}
	const slice, duration = 3 * time.Millisecond, 10 * time.Second
	var lost time.Duration
	for end := now.Add(duration); now < end; now = now.Add(slice) {
		if !c.isContended(now) {
			c.noteYield(now, slice)
			lost += slice
		}
	}
	if lost == 0 || lost > duration/80 {
		t.Errorf("yields lost %v of %v, want tries that take about 1%%", lost, duration)
	}
}

func TestSharedCoreNeedsARunOfHandOvers(t *testing.T) {
	var c coreUse
	for i, step := range []struct{ handedOver, shared bool }{{true, false}, {false, false}, {true, false}, {true, true}, {true, true}, {false, false}} {
		c.noteSpin(step.handedOver)
		if c.isShared() != step.shared {
			t.Errorf("after spin %d: shared is %v", i, c.isShared())
		}
	}
}

func TestExplicitSpinIgnoresTheAccount(t *testing.T) {
	for spin, want := range map[time.Duration]bool{0: false, -1: false, time.Hour: true} {
		e := Engine{opts: Options{Spin: spin}}
		for range 10 {
			e.account.settle(1, maxSpin, false, false)
		}
		if got := e.maySpin(1); got != want || want && e.spinLimit() != spin {
			t.Errorf("Spin %v: it may spin: %v, for %v", spin, got, e.spinLimit())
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
	p.hasten(clock.Now(), clock.Now().Add(time.Millisecond))
	rescue := time.AfterFunc(20*time.Second, p.Wake)
	p.sleep(&p.front)
	if !rescue.Stop() {
		t.Error("the new deadline did not end the sleep")
	}
}
