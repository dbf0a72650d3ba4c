package rtt

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

const us = time.Microsecond

func TestFirstSampleReplacesAGuess(t *testing.T) {
	var e Estimator
	e.Guess(time.Second)
	e.AddTotal(80 * us)
	e.AddTotal(160 * us)
	if e.Smoothed != 90*us || e.Variance != 50*us {
		t.Errorf("got %v ± %v, want 90µs ± 50µs", e.Smoothed, e.Variance)
	}
}

func TestQueueIgnoresOddSamples(t *testing.T) {
	var e Estimator
	e.AddNetwork(20*us, 0)
	e.AddNetwork(-time.Second, 0)
	e.AddNetwork(1020*us, 1000*us) // The extra time was spent in our own system call.
	if e.Min != 20*us || e.PeakQueue() != 0 {
		t.Errorf("got a minimum of %v and a queue of %v, want 20µs and none", e.Min, e.PeakQueue())
	}
	e.AddNetwork(time.Second, 0)
	e.AddNetwork(20*us, 0)
	if e.StandingQueue() != 0 || e.PeakQueue() == 0 {
		t.Errorf("one slow sample left a queue of %v to %v, want only the second raised", e.StandingQueue(), e.PeakQueue())
	}
}

func TestForgetMinLetsAPathBecomeLong(t *testing.T) {
	var e Estimator
	e.AddNetwork(20*us, 0)
	e.ForgetMin()
	e.AddNetwork(LongPath, 0)
	if !e.Long() || e.Network() != LongPath {
		t.Errorf("got %v in the network, want a long path of %v", e.Network(), LongPath)
	}
}

func TestOnlySeveralSlowBurstsMakeAPathSlow(t *testing.T) {
	var e Estimator
	for range 2 * spacingBursts {
		e.AddSpacing(1, slowSpacing)
	}
	if e.Slow {
		t.Error("one burst made it slow")
	}
	for i := range clock.Instant(spacingBursts) {
		e.AddSpacing(2+i, slowSpacing)
	}
	if !e.Slow || !e.Long() {
		t.Error("several bursts did not make it slow, and so long")
	}
	for i := range clock.Instant(spacingBursts) {
		e.AddSpacing(100+i, quickSpacing/2)
	}
	if e.Slow {
		t.Error("it stayed slow after quick bursts")
	}
}
