package progress

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// scheduler is how polling goroutines share the Go scheduler with the rest of
// the process.
//
// A plain runtime.Gosched does not do. With an idle processor it wakes another
// thread, which costs more than a round trip. With none it never lets the
// runtime look at the network, so the process's other sockets wait for the
// check that comes every 10 ms. So pollers ask the runtime what is needed.
var scheduler = goScheduler{samples: [...]metrics.Sample{
	{Name: "/sched/goroutines/runnable:goroutines"},
	{Name: "/sched/goroutines/running:goroutines"},
	{Name: "/sched/gomaxprocs:threads"},
}}

type goScheduler struct {
	asking    sync.Mutex
	samples   [3]metrics.Sample
	busySince clock.Instant // since when no processor has been seen idle; zero: one was

	visiting atomic.Bool // a goroutine waits for the runtime to look at the network

	mu      sync.Mutex // held for the whole of a visit
	engines int
	network *networkVisit // open while there are engines
}

// networkInterval is how long the process's other sockets may go unpolled. A
// visit takes a few microseconds, so this costs pollers about 2%.
const networkInterval = 250 * time.Microsecond

// join counts an engine in, and leave counts it out.
func (s *goScheduler) join() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.engines == 0 {
		s.network, err = openNetworkVisit()
	}
	if err == nil {
		s.engines++
	}
	return err
}

func (s *goScheduler) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.engines--
	if s.engines == 0 {
		s.network.close()
	}
}

// giveWay lets other goroutines run, if any can or may be waiting for the
// network, and reports whether it did.
func (s *goScheduler) giveWay(now clock.Instant) bool {
	if s.visiting.Load() {
		// The runtime looks at the network only once nobody is runnable, so
		// every poller must block until the visit is over.
		s.mu.Lock()
		s.mu.Unlock() //nolint:staticcheck // Blocking is all that is wanted.
		return true
	}
	if !s.asking.TryLock() {
		return false
	}
	runnable, networkStarved := s.ask(now)
	s.asking.Unlock()
	switch {
	case networkStarved:
		s.visitNetwork()
	case runnable:
		runtime.Gosched()
	}
	return networkStarved || runnable
}

// hasRunnable reports whether a goroutine waits for a processor.
func (s *goScheduler) hasRunnable() bool {
	if s.visiting.Load() || !s.asking.TryLock() {
		return false
	}
	defer s.asking.Unlock()
	runnable, _ := s.read()
	return runnable
}

// read reports whether any goroutine waits for a processor, and whether any processor is idle.
func (s *goScheduler) read() (runnable, idle bool) {
	metrics.Read(s.samples[:])
	waiting, running, procs := s.samples[0].Value.Uint64(), s.samples[1].Value.Uint64(), s.samples[2].Value.Uint64()
	return waiting > 0, running < procs
}

// ask reports whether any goroutine waits for a processor, and whether the
// network is due a visit. An idle processor watches the network by itself.
func (s *goScheduler) ask(now clock.Instant) (runnable, networkStarved bool) {
	runnable, idle := s.read()
	switch {
	case idle:
		s.busySince = 0
	case s.busySince == 0:
		s.busySince = now
	case now.Sub(s.busySince) >= networkInterval:
		s.busySince, networkStarved = 0, true
	}
	return runnable, networkStarved
}

func (s *goScheduler) visitNetwork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.engines > 0 {
		s.visiting.Store(true)
		s.network.wait()
		s.visiting.Store(false)
	}
}
