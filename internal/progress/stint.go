package progress

import (
	"runtime"
	"sync/atomic"
	"time"
	_ "unsafe" // for go:linkname

	"github.com/udpfab/udpfab/internal/clock"
)

// yield lets the goroutines that are queued on this processor run, and gives
// the caller a new time slice.
//
// runtime.Gosched does not do. It takes the scheduler's lock, wakes a thread for
// any idle processor, and puts the caller behind every goroutine of the process.
// The runtime keeps this function for outside users (go.dev/issue/67401).
//
//go:linkname yield runtime.goyield
func yield()

// yieldToAll is yield that reaches the global queue too, where a goroutine that
// has called Gosched waits. The runtime looks there once in so many turns.
func yieldToAll() {
	const turnsPerGlobalLook = 61
	for range turnsPerGlobalLook {
		yield()
	}
}

// renewSlice gives the caller a new time slice without putting it in a queue.
// A timer makes a goroutine the next to run, though in what is left of its
// predecessor's slice. But one that is locked to its thread starts its own.
func renewSlice() {
	runtime.LockOSThread()
	time.Sleep(time.Nanosecond)
	runtime.UnlockOSThread()
}

// A stint is the time for which an engine's pollers keep their processor.
//
// The runtime looks at the process's other sockets when a processor has nothing
// else to do, and otherwise only every 10 ms. So at the end of each stint a poller
// makes a visit: it blocks until the runtime has looked. How long that takes also
// shows how busy the program is, without asking the scheduler.
type stint struct {
	end       instant
	computing atomic.Bool // goroutines use up their time slices, so a turn for them is long
	jammed    atomic.Bool // so many do that one who is preempted is gone for jamDelay
	renewals  atomic.Uint32
	leftAt    instant // when the current visit began; zero: there is none
	network   networkVisit
}

const (
	// shortStint is how long the process's other sockets may go unpolled. A
	// visit takes a few microseconds, so this costs pollers about 2%.
	shortStint = 250 * time.Microsecond
	// longStint is the runtime's own time slice. It applies while another thread
	// watches the network, and while the program's goroutines take as long.
	longStint = 10 * time.Millisecond
	// computeDelay is a wait for a processor that the kernel's time slices seldom explain.
	computeDelay = 5 * time.Millisecond
	// jamDelay is far below the default PeerTimeout, so that a jam is known in time.
	jamDelay = 250 * time.Millisecond
	// maxRenewals in a row are allowed, so that a loop of calls cannot keep a processor for ever.
	maxRenewals = 64
)

// begin starts a stint for a poller that has waited so long for its processor.
func (s *stint) begin(now clock.Instant, delay time.Duration, watched bool) {
	computing := delay > computeDelay
	s.computing.Store(computing)
	if computing || watched {
		s.end.store(now.Add(longStint))
	} else {
		s.end.store(now.Add(shortStint))
	}
}

// resume starts a stint, if the last is over, after pollers have left the processor free.
func (s *stint) resume(now clock.Instant) {
	if now >= s.end.load() {
		s.computing.Store(false)
		s.end.store(now.Add(shortStint))
	}
}

// holdsOn reports whether a poller should go without turns for other goroutines.
// In a jam it needs them, for the new time slice.
func (s *stint) holdsOn(now clock.Instant) bool {
	return s.computing.Load() && now < s.end.load() && !s.jammed.Load()
}

// giveWay lets other goroutines run, and returns the time after that.
func (s *stint) giveWay(now clock.Instant) clock.Instant {
	yield()
	if now >= s.end.load() && !s.visit() {
		runtime.Gosched()
		s.end.store(clock.Now().Add(longStint))
	}
	return clock.Now()
}

// visit blocks until the runtime has looked at the network, and then begins a
// stint. It reports false if an earlier visitor still waits for a processor.
func (s *stint) visit() bool {
	left := clock.Now()
	if !s.leftAt.nanos.CompareAndSwap(0, int64(left)) {
		return false
	}
	watched := s.network.wait()
	now := clock.Now()
	s.begin(now, now.Sub(left), watched)
	s.jammed.Store(now.Sub(left) > jamDelay)
	s.leftAt.store(0)
	return true
}

// checkJam notices a jam from how long the current visitor has waited. If there
// is none and a jam is suspected, the caller becomes one.
func (s *stint) checkJam(now clock.Instant, suspected bool) {
	switch left := s.leftAt.load(); {
	case left != 0 && now.Sub(left) > jamDelay:
		s.jammed.Store(true)
	case suspected || s.jammed.Load():
		s.visit()
	}
}

// beforeLock keeps the caller from being preempted while it holds the engine's
// lock in a jam. Nobody could poll until every other goroutine had run.
func (s *stint) beforeLock() {
	switch {
	case !s.jammed.Load():
	case s.renewals.Add(1)%maxRenewals == 0:
		yield()
	default:
		renewSlice()
	}
}
