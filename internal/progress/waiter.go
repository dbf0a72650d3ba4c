package progress

import (
	"context"
	"sync/atomic"
)

// A Waiter lets one goroutine wait for one operation of an endpoint, with no
// lock. The zero value is ready.
type Waiter struct {
	state   atomic.Uint32
	engines [1]*Engine
	rung    chan struct{}
}

const (
	waiterAwake = iota
	waiterAsleep
	waiterDone
)

// Done reports whether Finish has been called.
func (w *Waiter) Done() bool { return w.state.Load() == waiterDone }

// Reset prepares for another operation, once the last is done.
func (w *Waiter) Reset() { w.state.Store(waiterAwake) }

// Finish ends the wait. The caller must not use w afterwards.
func (w *Waiter) Finish() {
	if w.state.Swap(waiterDone) == waiterAsleep {
		ring(w.engines[:], w.rung)
	}
}

// Wait drives e until Finish is called. It returns ctx's error if that ends
// first. The caller must then see to it that Finish is called, under e's lock.
func (w *Waiter) Wait(ctx context.Context, e *Engine) error {
	if w.Done() {
		return nil
	}
	if w.engines[0] != e {
		w.engines[0] = e
	}
	if spinUntil(ctx, w.engines[:], w.Done) {
		return nil
	}
	return w.sleep(ctx)
}

// sleep sleeps while someone else polls, unless Finish has been called.
func (w *Waiter) sleep(ctx context.Context) error {
	if w.rung == nil {
		w.rung = make(chan struct{}, 1)
	}
	if !w.state.CompareAndSwap(waiterAwake, waiterAsleep) {
		return nil
	}
	rely(w.engines[:], 1)
	if err := awaitRing(ctx, w.rung); err != nil {
		if w.state.CompareAndSwap(waiterAsleep, waiterAwake) {
			rely(w.engines[:], -1)
			return err
		}
		<-w.rung // Finish came as ctx ended.
	}
	resumed(w.engines[:])
	return nil
}
