package congestion

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

func TestUnrelatedLatePacketUndoesNothing(t *testing.T) {
	f := newFlow(t, shortRTT)
	f.run(4, 0)
	f.run(2, 3*emptyQueue)
	if !f.lose(1) {
		t.Fatal("a loss behind a queue cut nothing")
	}
	f.run(2, 0)
	window := f.window
	if f.lose(1) {
		t.Fatal("a loss with no queue cut the window")
	}
	f.OnLatePacket(f.path.Next - 1)
	if f.window != window || f.threshold > window {
		t.Errorf("the window went from %v to %v, with a threshold of %v", window, f.window, f.threshold)
	}
}

func TestCutStandsOnceOtherSignsAgree(t *testing.T) {
	for name, agree := range map[string]func(*flow){
		"a mark":  func(f *flow) { f.OnECN(f.now, f.path, f.path.Next-1) },
		"a queue": func(f *flow) { f.run(3, 2*targetQueue) },
	} {
		f := newFlow(t, shortRTT)
		f.run(4, 3*emptyQueue)
		lost := f.path.Next - 2
		f.lose(2)
		agree(f)
		window := f.window
		f.OnLatePacket(lost)
		if f.window != window {
			t.Errorf("after %s, a late packet took the window from %v to %v", name, window, f.window)
		}
	}
}

func TestTimeoutsShrinkTheWindowUnlessThePeerOnlyPaused(t *testing.T) {
	const probes = 10
	for lost, collapses := range map[unit.PacketNumber]bool{0: false, 1: false, probes - 1: true} {
		f := newFlow(t, shortRTT)
		before, firstProbe := f.run(4, 0), f.path.Next
		for range probes {
			f.OnTimeout(f.path)
			f.path.Next++
		}
		if f.window != minPackets*mtu {
			t.Fatalf("%d timeouts left %v of %v", probes, f.window, before)
		}
		f.OnAck(f.now, f.path, mtu, f.path.Next)
		for i := range lost {
			f.OnLoss(f.now, f.path, firstProbe+i)
		}
		if collapses && (f.window != minPackets*mtu || f.threshold < before/2) || !collapses && f.window < before {
			t.Errorf("with %d probes lost, a window of %v became %v, with a threshold of %v", lost, before, f.window, f.threshold)
		}
	}
}

func TestUnusedWindowDecays(t *testing.T) {
	f := newFlow(t, shortRTT)
	before, usedAt := f.run(5, 0), f.now
	for _, c := range []struct {
		idle time.Duration
		want float64
	}{{idleTime / 2, before}, {idleTime, before / 2}, {2 * idleTime, before / 4}, {time.Hour, initialWindow}} {
		f.Allowance(usedAt.Add(c.idle), f.path, maxWindow, true)
		if f.window != c.want {
			t.Errorf("after %v a window of %v is %v, want %v", c.idle, before, f.window, c.want)
		}
	}
}

func TestEndlessMarksAreDoubtedForAWhile(t *testing.T) {
	for _, base := range []time.Duration{shortRTT, longRTT} {
		f := newFlow(t, base)
		for marks := 0; f.UsesECN(f.now); marks++ {
			if marks > 30 {
				t.Fatalf("at %v it still believes them, with a window of %v", base, f.window)
			}
			f.path.Next++
			f.OnECN(f.now, f.path, f.path.Next-1)
		}
		f.path.Next++
		if f.OnECN(f.now, f.path, f.path.Next-1) || f.window != initialWindow || !f.UsesECN(f.now.Add(markDoubtTime)) {
			t.Errorf("at %v the window is %v, and the doubt lasts %v", base, f.window, f.marks.doubtUntil.Sub(f.now))
		}
	}
}

func TestLeastRoundTripRisesOnlyForADelayThatIgnoresTheLoad(t *testing.T) {
	const extra = 5 * time.Millisecond
	rerouted, queued := newFlow(t, shortRTT), newFlow(t, shortRTT)
	rerouted.run(2, 0)
	queued.run(2, 0)
	for i := range 40 {
		rerouted.run(1, extra)
		queued.run(1, extra+time.Duration(i%10)*extra/20)
	}
	if got := rerouted.path.RTT.Min; got != shortRTT+extra {
		t.Errorf("on a longer route it is %v", got)
	}
	if got := queued.path.RTT.Min; got != shortRTT {
		t.Errorf("behind another flow's sawtooth it is %v", got)
	}
}

func TestLossesOfADeadRouteAreNoRateLimit(t *testing.T) {
	for _, mended := range []bool{false, true} {
		f := newFlow(t, shortRTT)
		f.run(4, 0)
		if mended {
			f.OnRouteMended(f.path)
		}
		f.run(1, 0)
		for range 4 * epochPackets {
			f.OnLoss(f.now, f.path, 0)
		}
		f.run(1, 0)
		if policed := f.Mode(f.now) == Policed; policed == mended {
			t.Errorf("with the route mended %v, the mode is %v", mended, f.Mode(f.now))
		}
	}
}
