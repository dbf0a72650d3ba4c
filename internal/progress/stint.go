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
	holdUntil instant     // pollers give other goroutines no turn before then
	long      atomic.Bool // keeping the processor delays no socket
	leftAt    instant     // when the current visit began; zero: there is none
	network   networkVisit

	jammed    atomic.Bool // a goroutine that is preempted is gone for jamDelay or more
	renewedAt instant
	renewals  atomic.Uint32
}

const (
	// shortStint is how long the process's other sockets may go unpolled. A
	// visit takes a few microseconds, so this costs pollers about 2%.
	shortStint = 250 * time.Microsecond
	// longStint is the runtime's own time slice. It applies while another thread
	// watches the network, and while the program's goroutines take as long.
	longStint = 10 * time.Millisecond
	// A timer that is computeDelay late has waited for a goroutine that computes. The
	// kernel's time slices seldom explain that, and another engine's holdTime does not.
	computeDelay = 5 * time.Millisecond
	holdTime     = 4 * time.Millisecond
	// jamDelay is far below the default PeerTimeout, so that a jam is known in time.
	jamDelay = 250 * time.Millisecond
	// maxRenewals in a row are allowed, so that a loop of calls cannot keep a processor for ever.
	maxRenewals = 16
)

func (s *stint) begin(now clock.Instant) {
	if s.long.Load() {
		s.end.store(now.Add(longStint))
	} else {
		s.end.store(now.Add(shortStint))
	}
}

// resume starts a stint, if the last is over, after pollers have left the processor free.
func (s *stint) resume(now clock.Instant) {
	if now >= s.end.load() {
		s.begin(now)
	}
}

// holdOn starts a stint among goroutines that compute, where any turn may take a time slice.
func (s *stint) holdOn(now clock.Instant) {
	s.long.Store(true)
	s.begin(now)
	if !s.jammed.Load() { // In a jam pollers need their turns, for the new time slice.
		s.holdUntil.store(now.Add(holdTime))
	}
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
	s.long.Store(s.network.wait())
	now := clock.Now()
	s.begin(now)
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
//
// That takes two changes of thread, so it is done only twice in a time slice. If
// more goroutines than that use the lock, they would stop at it and so end the jam.
func (s *stint) beforeLock() {
	if !s.jammed.Load() || clock.Now().Sub(s.renewedAt.load()) < longStint/2 {
		return
	}
	s.renewedAt.store(clock.Now())
	if s.renewals.Add(1)%maxRenewals == 0 {
		yield()
	} else {
		renewSlice()
	}
}
