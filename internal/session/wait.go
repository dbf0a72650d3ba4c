package session

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/progress"
)

// A Seat is where one goroutine at a time waits for a change under an engine's lock, and polls meanwhile.
type Seat struct {
	Turn   sync.Mutex  // Those who may want the seat at once hold it for the whole of their calls.
	taken  atomic.Bool // It changes under the lock.
	waiter progress.Waiter
}

// IsTaken reports whether a goroutine waits. It needs no lock.
func (s *Seat) IsTaken() bool { return s.taken.Load() }

// Wait releases the lock of e until Wake is called or ctx ends.
func (s *Seat) Wait(ctx context.Context, e Engine) {
	s.Take()
	s.Sleep(ctx, e)
	e.Lock()
	s.Wake()
}

// Take is the start of Wait. From then on, Wake ends the wait.
func (s *Seat) Take() {
	s.waiter.Reset()
	s.taken.Store(true)
}

// Sleep follows Take, and returns without the lock. If ctx ends, the seat stays taken.
func (s *Seat) Sleep(ctx context.Context, e Engine) {
	e.Unlock()
	_ = e.Wait(ctx, &s.waiter) // The caller looks at ctx.
}

// Wake ends the wait, if there is one. It needs the lock.
func (s *Seat) Wake() {
	if s.taken.Load() {
		s.taken.Store(false)
		s.waiter.Finish()
	}
}

// Await reports whether isDone comes true before ctx ends. It asks less and less often,
// so that no connection or call has to tell a Shutdown when it ends.
func Await(ctx context.Context, isDone func() bool) bool {
	const minPause, maxPause = 100 * time.Microsecond, 50 * time.Millisecond
	for pause := minPause; !isDone(); pause = min(pause+pause/4, maxPause) {
		if !Pause(ctx, pause, nil) {
			return false
		}
	}
	return true
}

// Pause waits for so long, or until nudged has a value. It reports false if ctx has ended.
func Pause(ctx context.Context, d time.Duration, nudged <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-nudged:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
