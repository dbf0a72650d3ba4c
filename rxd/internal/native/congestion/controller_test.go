package congestion

import (
	"math"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/rtt"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

const (
	start    = clock.Instant(time.Hour)
	shortRTT = 20 * time.Microsecond
	longRTT  = 50 * time.Millisecond
	mtu      = wire.BaseMTU
)

// A flow drives a Controller through its events alone, as a sender that always fills its window.
type flow struct {
	Controller
	t       *testing.T
	path    Conditions
	now     clock.Instant
	base    time.Duration
	ackedTo unit.PacketNumber
}

func newFlow(t *testing.T, base time.Duration) *flow {
	f := &flow{t: t, now: start, base: base, path: Conditions{RTT: new(rtt.Estimator), MTU: mtu}}
	f.Reset()
	f.path.RTT.AddNetwork(base, 0)
	f.path.RTT.AddTotal(base)
	return f
}

// run has so many windows acked behind a queue, and returns the window then.
func (f *flow) run(rounds int, queue time.Duration) float64 {
	for range rounds {
		packets := max(1, f.Window()/mtu)
		f.path.Next += unit.PacketNumber(packets)
		f.path.InFlight = packets * mtu
		f.now = f.now.Add(f.base + queue)
		for range packets {
			f.ackedTo++
			f.OnBlocked(f.now)
			f.path.RTT.AddNetwork(f.base+queue, 0)
			f.OnAck(f.now, f.path, mtu, f.ackedTo)
		}
	}
	return float64(f.Window())
}

// lose reports the packet that was sent so many ago.
func (f *flow) lose(ago unit.PacketNumber) (cut bool) {
	return f.OnLoss(f.now, f.path, f.path.Next-ago)
}

func (f *flow) wantMode(why string, want Mode) {
	f.t.Helper()
	if got := f.Mode(f.now); got != want {
		f.t.Fatalf("%s: the mode is %v, want %v", why, got, want)
	}
}

func TestSlowStartDoublesOnlyAFullWindow(t *testing.T) {
	if got := newFlow(t, longRTT).run(3, 0) / initialWindow; got < 7 || got > 8 {
		t.Errorf("three rounds grew it %.1f times, want nearly 8", got)
	}
	idle := newFlow(t, longRTT)
	idle.OnAck(start, idle.path, initialWindow, 1)
	if idle.Window() != initialWindow {
		t.Errorf("a window that limited nothing grew to %v", idle.Window())
	}
}

func TestWindowHasACeiling(t *testing.T) {
	f := newFlow(t, longRTT)
	f.OnBlocked(start)
	f.OnAck(start, f.path, 1<<33, 1)
	if f.Window() != maxWindow {
		t.Errorf("the window is %d, want %d", f.Window(), maxWindow)
	}
}

func TestLongPathLeavesSlowStartOnDelay(t *testing.T) {
	f := newFlow(t, longRTT)
	f.run(3, longRTT/4)
	f.wantMode("a queue is forming", CautiousStart)
	for i := range time.Duration(cautiousRounds) {
		f.run(1, longRTT/2+i*longRTT/8) // A queue grows with the window, unlike a longer route.
	}
	f.wantMode("it has stayed", Cubic)
}

func TestLongPathCutsOncePerWindowAndRecovers(t *testing.T) {
	f := newFlow(t, longRTT)
	peak := f.run(4, 0)
	first, second := f.lose(3), f.lose(2)
	if !first || second || math.Abs(f.window-peak*cubicBeta) > 1 {
		t.Fatalf("two losses in a window of %v left %v, want one cut", peak, f.window)
	}
	f.wantMode("it was cut", Recovering)
	if soon, later := f.run(10, 0), f.run(200, 0); soon > peak || later < peak {
		t.Errorf("from a peak of %v it came to %v, and later %v", peak, soon, later)
	}
}

func TestCutIsUndoneOnceAllItsLossesTurnUp(t *testing.T) {
	f := newFlow(t, longRTT)
	peak := f.run(2, 0)
	f.lose(2)
	f.lose(1)
	f.OnLatePacket(f.path.Next - 2)
	if f.window >= peak {
		t.Error("it was undone with a loss still standing")
	}
	f.OnLatePacket(f.path.Next - 1)
	if f.window != peak {
		t.Errorf("the window is %v, want %v again", f.window, peak)
	}
}

func TestShortPathCutsForLossOnlyWithAQueue(t *testing.T) {
	for _, c := range []struct {
		queue  time.Duration
		losses int
		want   bool
	}{{0, 1, false}, {300 * time.Microsecond, 1, true}, {40 * time.Microsecond, 1, false}, {40 * time.Microsecond, 60, true}, {10 * time.Microsecond, 60, false}} {
		f, cut := newFlow(t, shortRTT), false
		f.run(2, c.queue)
		for range c.losses {
			cut = f.lose(1) || cut
		}
		if cut != c.want {
			t.Errorf("%d losses behind a queue of %v: cut is %v, want %v", c.losses, c.queue, cut, c.want)
		}
	}
}

func TestShortPathYieldsToAQueueAndThenCompetes(t *testing.T) {
	const queue = 4 * targetQueue
	f := newFlow(t, shortRTT)
	f.run(3, 0)
	before := f.run(2, queue)
	least := f.run(competeRounds-3, queue)
	f.wantMode("the queue is long", Draining)
	if later := f.run(6, queue); least > before/2 || later < 2*least {
		t.Errorf("behind a standing queue the window went from %v to %v and then %v", before, least, later)
	}
	f.wantMode("backing off did not drain it", Competing)
	for until := f.now.Add(competeTime); f.now < until && f.Mode(f.now) != Draining; {
		f.lose(1) // The other flow overflows the buffer, and starts again.
		f.run(2, 2*queue)
		f.run(2, queue)
	}
	f.wantMode("it is time to try again", Draining)
	f.run(2, targetQueue/2)
	f.wantMode("the queue is within the target", Steady)
	f.run(16, 0)
	f.wantMode("the queue is empty", Filling)
}

func TestShortPathCompetesWithSurges(t *testing.T) {
	for gap, want := range map[time.Duration]Mode{15 * time.Millisecond: Competing, 100 * time.Millisecond: Draining} {
		f := newFlow(t, shortRTT)
		for range competeSurges {
			f.run(3, targetQueue/2)
			f.now = f.now.Add(gap)
			f.run(2, 2*targetQueue)
		}
		f.wantMode("surges every "+gap.String(), want)
	}
}

func TestBusyHostsKeepTheirWindow(t *testing.T) {
	idle, busy := newFlow(t, shortRTT), newFlow(t, shortRTT)
	busy.path.RTT.Guess(100 * time.Millisecond)
	if a, b := idle.run(10, 2*targetQueue), busy.run(10, 2*targetQueue); b < 4*a {
		t.Errorf("a queue left %v of the window between busy hosts, want far more than the %v between idle ones", b, a)
	}
}

func TestOnlyAQueueInTheNetworkShortensTrains(t *testing.T) {
	busy, queued := newFlow(t, shortRTT), newFlow(t, shortRTT)
	for range 100 {
		busy.path.RTT.AddTotal(10 * time.Millisecond)
		queued.path.RTT.AddNetwork(shortRTT+2*trainTime, 0)
	}
	if b, q := busy.MaxTrain(busy.path), queued.MaxTrain(queued.path); b != wire.MaxMTU || q != minTrain {
		t.Errorf("trains hold %d bytes to a busy host and %d through a queue, want %d and %d", b, q, wire.MaxMTU, minTrain)
	}
}

func TestLongPathUsesNearlyAllOfItsWindow(t *testing.T) {
	for base, want := range map[time.Duration]bool{longRTT: true, shortRTT: false} {
		f := newFlow(t, base)
		f.path.InFlight = unit.Bytes(f.run(3, 0) * 0.97)
		if a := f.Allowance(f.now, f.path, maxWindow, true); a.Bytes > 0 != want {
			t.Errorf("at %v, with 3%% of the window free, bulk data may have %d bytes", base, a.Bytes)
		}
	}
}

// The larger products here do not fit in 32 bits.
func TestPeerWindowScalesWithTheRoundTrip(t *testing.T) {
	const peerWindow = 4 << 20
	for base, want := range map[time.Duration]unit.Bytes{peerWindowTime: 2 * peerWindow, 3 * time.Millisecond: 7 * peerWindow} {
		f := newFlow(t, base)
		f.OnBlocked(start)
		f.OnAck(start, f.path, maxWindow, 1)
		if got := f.Allowance(start, f.path, peerWindow, true); got.Bytes != want || !got.ByReceiver {
			t.Errorf("at %v the allowance is %+v, want %d by the receiver", base, got, want)
		}
	}
}

func TestLongPathIsPaced(t *testing.T) {
	f := newFlow(t, longRTT)
	var sent unit.Bytes
	for now := start; now != 0 && now < start.Add(time.Second); now = f.OnBlocked(now) {
		for burst := 0; f.Allowance(now, f.path, maxWindow, true).Bytes > 0; burst++ {
			if burst > 3 {
				t.Fatal("it allows more than a few packets at once")
			}
			f.OnSent(now, mtu)
			sent += mtu
		}
	}
	if want := slowStartGain * initialWindow / longRTT.Seconds(); math.Abs(float64(sent)/want-1) > 0.01 {
		t.Errorf("it sent %d bytes in a second, want %v", sent, want)
	}
}

// epoch has a thousand packets sent in a millisecond, and returns the policer's limit then.
func (f *flow) epoch(lost int) float64 {
	f.now = f.now.Add(time.Millisecond)
	f.path.Next += 1000
	for range lost {
		f.lose(1)
	}
	f.path.InFlight = mtu // The sender never runs dry.
	f.OnAck(f.now, f.path, unit.Bytes(1000-lost)*mtu, f.path.Next)
	return f.pacingRate(f.now, f.path)
}

func TestPolicerGivesUpOnLossThatItCannotCure(t *testing.T) {
	f := newFlow(t, shortRTT)
	f.epoch(0)
	if limit := f.epoch(50); limit != 0 {
		t.Errorf("5%% loss set a limit of %v", limit)
	}
	if limit := f.epoch(300); math.Abs(limit/(7e5*mtu)-1) > 0.01 {
		t.Errorf("the limit is %v, want the %v bytes a second delivered", limit, 7e5*mtu)
	}
	f.wantMode("loss is heavy", Policed)
	for range maxStrikes {
		f.epoch(300)
	}
	if limit := f.epoch(400); limit != 0 {
		t.Errorf("loss that no limit cures left one of %v", limit)
	}
	f.now = f.now.Add(time.Second)
	f.epoch(300)
	f.wantMode("the tolerance has lapsed", Policed)
	f.OnLossExplained()
	f.wantMode("the loss had another cause", SlowStart)
}
