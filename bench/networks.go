package main

import (
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
)

// A network makes the hosts of a trial, and whatever lies between them.
type network func(*trial)

// connect makes the case's network.
func (t *trial) connect() {
	if t.benchCase.network != nil {
		t.benchCase.network(t)
	} else {
		t.pair(testnet.Config{})
	}
	t.chooseCongestionControl()
}

func (t *trial) pair(cfg testnet.Config) *testnet.Pair {
	cfg.StaticNeighbours = true
	p := testnet.NewPair(t, cfg)
	t.client, t.server = p.A, p.B
	return p
}

// oneHost has both sides in one host, on loopback.
func oneHost(t *trial) { t.server = t.pair(testnet.Config{}).A }

func offloadsOff(t *trial) { t.pair(testnet.Config{PerPacket: true}) }

func jumboFrames(t *trial) { t.pair(testnet.Config{MTU: 9000}) }

func lossy(percent int) network {
	return func(t *trial) { t.pair(testnet.Config{PerPacket: true}).Loss(float64(percent) / 100) }
}

func reordering(t *trial) {
	t.pair(testnet.Config{Middle: true, PerPacket: true}).Shape(testnet.Shape{Reorder: 0.2})
}

// bottleneck shapes the way to the server. The way back has only the delay.
func bottleneck(rate float64, queue int, roundTrip time.Duration) network {
	return func(t *trial) {
		p := t.pair(testnet.Config{Middle: true})
		p.From(p.A).Shape(testnet.Shape{Rate: rate, Queue: queue, Delay: roundTrip / 2})
		p.From(p.B).Shape(testnet.Shape{Delay: roundTrip / 2})
		for _, h := range []*testnet.Host{p.A, p.B} {
			// TCP's default buffers would be too small for a long path.
			h.Sysctl("net.ipv4.tcp_wmem", "4096 16384 33554432")
			h.Sysctl("net.ipv4.tcp_rmem", "4096 131072 33554432")
		}
	}
}

var shortPath = bottleneck(1e9, 128_000, 0)

// longPath has a 50 ms round trip and a queue of as much again.
func longPath(rate float64) network { return bottleneck(rate, int(rate/8/20), 50*time.Millisecond) }

// rails shapes one rail to each rate, with a queue of 2 ms.
func (t *trial) rails(rates ...float64) *testnet.Pair {
	p := t.pair(testnet.Config{Middle: true, Rails: len(rates)})
	for i, rate := range rates {
		p.Rail(i).Shape(testnet.Shape{Rate: rate, Queue: int(rate / 8 * (2 * time.Millisecond).Seconds())})
	}
	return p
}

func cutRail(t *trial) {
	p := t.rails(1e9, 1e9)
	t.midway = func() { p.Rail(0).Partition() }
}

// spines has so many equal routes between the hosts, each of the given rate.
func (t *trial) spines(count int, rate float64) *testnet.Spines {
	s := testnet.NewSpines(t, testnet.Config{Rails: count})
	s.LimitEach(rate, 256<<10)
	t.client, t.server = s.A, s.B
	return s
}

func fourSpines(t *trial) { t.spines(4, 500e6) }

// blackHole is fourSpines, of which the one that a leaf uses begins to drop all that it sends.
func blackHole(leaf func(*testnet.Spines) *testnet.Host) network {
	return func(t *trial) {
		s := t.spines(4, 500e6)
		t.midway = func() { s.From(leaf(s)).Rail(s.Busiest(leaf(s))).Partition() }
	}
}
