//go:build !windows

// Package layers tests packages stream and rpc on the simulated network.
//
// Their calls block and have deadlines, so each test runs in a testing/synctest bubble,
// whose clock the network follows. On Windows, package clock does not read that clock.
package layers

import (
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/udpx"
)

// A network is a sim.Network that goroutines share.
type network struct {
	*testing.T
	start   time.Time
	changed chan struct{}
	ended   chan struct{}

	mu   sync.Mutex // It is taken under an endpoint's lock, and never the other way round.
	sim  *sim.Network
	hook func(*sim.Datagram) (keep bool)
	dead map[netip.Addr]bool
}

// simulate runs f in a bubble, which fails the test if a goroutine is left over.
func simulate(t *testing.T, seed uint64, f func(*network)) {
	// With one processor, goroutines nearly always take their turns in the same order.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	// Pooled waiters have channels, which belong to the bubble that made them.
	runtime.GC()
	runtime.GC()
	synctest.Test(t, func(t *testing.T) {
		n := &network{
			T: t, start: time.Now(), changed: make(chan struct{}, 1), ended: make(chan struct{}),
			sim: sim.New(seed), dead: make(map[netip.Addr]bool),
		}
		n.sim.Hook = func(d *sim.Datagram) bool { return !n.dead[d.From.Addr()] && (n.hook == nil || n.hook(d)) }
		t.Cleanup(func() { close(n.ended) })
		go n.repeat(n.changed, n.ended, func() (next clock.Instant) {
			n.locked(func() { next = n.sim.Next() })
			return next
		})
		f(n)
	})
}

func (n *network) elapsed() time.Duration { return time.Since(n.start) }
func (n *network) now() clock.Instant     { return sim.Start.Add(n.elapsed()) }

// locked brings the network up to the present, and calls f.
func (n *network) locked(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sim.Run(n.now().Sub(n.sim.Now()))
	f()
}

// change is locked for an f that may add events.
func (n *network) change(f func()) {
	n.locked(f)
	signal(n.changed)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// repeat calls step at each token of wake, and at the time that it last returned.
func (n *network) repeat(wake, stop <-chan struct{}, step func() clock.Instant) {
	timer := time.NewTimer(0)
	for {
		switch next := step(); {
		case next == clock.Never:
			timer.Stop()
		case next <= n.now(): // Time has to pass, or what it waits for would never come.
			timer.Reset(time.Microsecond)
		default:
			timer.Reset(next.Sub(n.now()))
		}
		select {
		case <-wake:
		case <-timer.C:
		case <-stop:
			return
		}
	}
}

func (n *network) setFaults(f sim.Faults) { n.locked(func() { n.sim.Faults = f }) }

func (n *network) setHook(hook func(*sim.Datagram) (keep bool)) { n.locked(func() { n.hook = hook }) }

func (n *network) partition(a, b *host) (heal func()) {
	n.locked(func() { n.sim.Partition(a.sim, b.sim) })
	return func() { n.locked(func() { n.sim.Heal(a.sim, b.sim) }) }
}

// sentDuring returns how many datagrams leave while f runs.
func (n *network) sentDuring(f func()) (count int) {
	n.locked(func() { count = -n.sim.Stats.Sent })
	f()
	n.locked(func() { count += n.sim.Stats.Sent })
	return count
}

// A host is the driver of one endpoint at a time, which a goroutine polls.
type host struct {
	net      *network
	sim      *sim.Host
	opened   *link
	resumeAt clock.Instant // The network's lock guards it.
}

const port = 7000

func (n *network) newHost() *host {
	h := &host{net: n}
	n.locked(func() { h.sim = n.sim.NewHost() })
	return h
}

func (h *host) addr() netip.AddrPort { return netip.AddrPortFrom(h.sim.Addr(), port) }

// pause stops the host's endpoint from polling, sending and receiving for d.
func (h *host) pause(d time.Duration) {
	h.net.locked(func() {
		h.resumeAt = h.net.now().Add(d)
		h.sim.Stall(d)
	})
}

// awaitResume sleeps to the end of a pause.
func (h *host) awaitResume() {
	var until clock.Instant
	h.net.locked(func() { until = h.resumeAt })
	time.Sleep(until.Sub(h.net.now()))
}

// kill calls closeEndpoint, and lets none of its last words out.
func (h *host) kill(closeEndpoint func() error) {
	h.net.locked(func() { h.net.dead[h.sim.Addr()] = true })
	_ = closeEndpoint() // It may have been closed.
	h.net.locked(func() { h.net.dead[h.sim.Addr()] = false })
}

// Now implements progress.Simulation.
func (h *host) Now() clock.Instant { return h.net.now() }

// Seed implements progress.Simulation.
func (h *host) Seed() (seed [32]byte) {
	h.net.locked(func() { seed = h.sim.Seed() })
	return seed
}

// Attach implements progress.Simulation.
func (h *host) Attach(step func() clock.Instant) (wake func()) {
	woken := make(chan struct{}, 1)
	h.net.change(func() {
		h.sim.Attach(func() clock.Instant {
			signal(woken)
			return clock.Never
		})
	})
	go h.net.repeat(woken, h.opened.closed, func() (resumeAt clock.Instant) {
		h.net.locked(func() { resumeAt = h.resumeAt })
		if resumeAt > h.Now() {
			return resumeAt
		}
		return step()
	})
	return func() { signal(woken) }
}

// Open implements udpx.Driver.
func (h *host) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	l := &link{host: h, closed: make(chan struct{})}
	h.net.locked(func() { l.Link, err = h.sim.Open(cfg) })
	h.opened = l
	return l, err
}

// A link takes the network's lock for the calls that touch more than the link itself.
type link struct {
	udpx.Link
	host      *host
	closed    chan struct{}
	callbacks []func() // They may call the link, so they wait until the lock is free.
}

func (l *link) locked(f func()) {
	l.host.net.locked(f)
	callbacks := l.callbacks
	l.callbacks = nil
	for _, call := range callbacks {
		call()
	}
}

func (l *link) Recv(packets []udpx.Packet) (n int, err error) {
	l.locked(func() {
		if l.host.resumeAt <= l.host.Now() {
			n, err = l.Link.Recv(packets)
		}
	})
	return n, err
}

func (l *link) Reserve(r *udpx.Route, size int) (room []byte) {
	l.locked(func() { room = l.Link.Reserve(r, size) })
	return room
}

func (l *link) Commit(t udpx.Train) { l.locked(func() { l.Link.Commit(t) }) }

func (l *link) Flush(failed func(udpx.Failure)) (pending bool) {
	var sooner bool
	l.locked(func() {
		before := l.host.net.sim.Next()
		pending = l.Link.Flush(func(f udpx.Failure) { l.callbacks = append(l.callbacks, func() { failed(f) }) })
		sooner = l.host.net.sim.Next() < before
	})
	if sooner {
		signal(l.host.net.changed)
	}
	return pending
}

func (l *link) Arm(w *udpx.Waker) (ready bool) {
	l.locked(func() { ready = l.Link.Arm(w) })
	return ready
}

func (l *link) Stats() (stats udpx.LinkStats) {
	l.locked(func() { stats = l.Link.Stats() })
	return stats
}

func (l *link) Close() (err error) {
	l.locked(func() { err = l.Link.Close() })
	close(l.closed)
	return err
}

func (l *link) OpenPort() (port uint16, err error) {
	l.locked(func() { port, err = l.Link.(udpx.PortOpener).OpenPort() })
	return port, err
}

func (l *link) ClosePort(port uint16) { l.locked(func() { l.Link.(udpx.PortOpener).ClosePort(port) }) }

func (l *link) WatchICMP(report func(udpx.ICMPError, []byte)) {
	l.Link.(udpx.ICMPWatcher).WatchICMP(func(e udpx.ICMPError, quote []byte) {
		l.callbacks = append(l.callbacks, func() { report(e, quote) })
	})
}
