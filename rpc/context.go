package rpc

import (
	"context"
	"sync"
	"time"
)

// A handlerContext is the context of one served call. Most handlers never wait
// on theirs, so it makes its channel and timer only when asked for them.
type handlerContext struct {
	node     *Node
	deadline time.Time // zero: none

	mu     sync.Mutex
	err    error
	inner  context.Context // supplies the channel and the timer; nil until needed
	cancel context.CancelFunc
}

// handlerKey finds out whether a context descends from that of a node's handler.
type handlerKey struct{ node *Node }

func (c *handlerContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *handlerContext) Done() <-chan struct{} { return c.waitable().Done() }

// AfterFunc lets package context derive from c without starting a goroutine.
func (c *handlerContext) AfterFunc(f func()) (stop func() bool) {
	return context.AfterFunc(c.waitable(), f)
}

func (c *handlerContext) Err() error { return c.end(nil) }

func (c *handlerContext) Value(key any) any {
	if key == (handlerKey{c.node}) {
		return c
	}
	return nil
}

func (c *handlerContext) waitable() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner != nil {
		return c.inner
	}
	if c.deadline.IsZero() {
		c.inner, c.cancel = context.WithCancel(context.Background())
	} else {
		c.inner, c.cancel = context.WithDeadline(context.Background(), c.deadline)
	}
	if c.err != nil {
		c.cancel()
	}
	return c.inner
}

// end ends the context with err, unless that is nil or it has ended already. It returns the context's error.
func (c *handlerContext) end(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	if !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		err = context.DeadlineExceeded
	}
	c.err = err
	if err != nil && c.cancel != nil {
		c.cancel()
	}
	return err
}
