package progress

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/container"
)

// A Trigger is a call that waits for a counter to reach a threshold.
type Trigger struct {
	Threshold uint64
	// Fire runs under the counter's lock, and perhaps an endpoint's.
	Fire func()

	place container.HeapPlace
}

// A Counter counts successes and failures. The zero value is ready.
type Counter struct {
	group  Group
	ok     atomic.Uint64
	failed atomic.Uint64
	shown  atomic.Uint64 // failed, when the application last heard of it

	mu       sync.Mutex
	err      error // the first failure that no Wait has returned
	last     error // the failure that Wait returned last
	changed  wakeList
	triggers container.Heap[uint64, *Trigger]
}

// Bind makes waiters on c drive e.
func (c *Counter) Bind(e *Engine) {
	if c.group.include(e) {
		c.mu.Lock()
		c.changed.wakeAll()
		c.mu.Unlock()
	}
}

// Poll drives the bound engines once.
func (c *Counter) Poll() { c.group.poll() }

// Value returns the number of successes.
func (c *Counter) Value() uint64 { return c.ok.Load() }

// Errors returns the number of failures.
func (c *Counter) Errors() uint64 { return c.failed.Load() }

// Report is Errors for the application, which has thereby heard of those failures.
func (c *Counter) Report() uint64 {
	for {
		shown, failed := c.shown.Load(), c.failed.Load()
		if shown == failed || c.shown.CompareAndSwap(shown, failed) {
			return failed
		}
	}
}

// Reported returns the number of failures that Report or Wait has told of.
func (c *Counter) Reported() uint64 { return c.shown.Load() }

// Add counts n successes.
func (c *Counter) Add(n uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for v := c.ok.Add(n); c.triggers.Due(v); {
		_, t := c.triggers.Pop()
		t.Fire()
	}
}

// Fail counts one failure.
func (c *Counter) Fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failed.Add(1)
	if c.err == nil {
		c.err = err
	}
	c.changed.wakeAll()
}

// Set fires t when the counter reaches its threshold, which may be now.
func (c *Counter) Set(t *Trigger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.Threshold <= c.ok.Load() {
		t.Fire()
		return
	}
	c.triggers.Set(&t.place, t.Threshold, t)
}

// Unset withdraws t, if it has not fired.
func (c *Counter) Unset(t *Trigger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.triggers.Remove(&t.place)
}

// Wait blocks until there are threshold successes, or a failure to report.
func (c *Counter) Wait(ctx context.Context, threshold uint64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	failed := c.failed.Load()
	done := func() bool { return c.ok.Load() >= threshold || c.failed.Load() != failed }
	for spun := false; ; spun = !spun {
		switch {
		case c.ok.Load() >= threshold:
			return nil
		case c.err != nil:
			c.last, c.err = c.err, nil
			c.Report()
			return c.last
		case c.failed.Load() != failed:
			return c.last // another waiter took it
		case !spun:
			c.mu.Unlock()
			spinUntil(ctx, c.group.engines(), done)
			c.mu.Lock()
		default:
			if err := c.sleep(ctx, threshold); err != nil {
				return err
			}
		}
	}
}

// sleep waits for the threshold or a failure. It sets a trigger, so that a
// success wakes only the waiters that it satisfies.
func (c *Counter) sleep(ctx context.Context, threshold uint64) error {
	w := sleepers.Get().(*sleeper)
	defer sleepers.Put(w)
	c.triggers.Set(&w.trigger.place, threshold, &w.trigger)
	defer c.triggers.Remove(&w.trigger.place)
	return c.changed.await(ctx, c.group.engines(), &c.mu, w)
}
