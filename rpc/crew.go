package rpc

import (
	"cmp"
	"context"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/session"
)

// A crew is what the sessions of one engine share, under its lock: the goroutines that
// run their handlers, and room to build and read frames in.
//
// A worker that is used again has a stack that is large enough already. An idle one
// polls, so on a quiet server the goroutine that takes a request from the network also runs it.
// On a busy one a worker goes from one call to the next without sleeping.
type crew struct {
	engine   session.Engine
	life     context.Context         // the node's
	ready    container.Ring[*served] // calls that wait for a worker
	summoned bool                    // a worker is on its way to them
	idle     []*worker               // the latest last
	sweepDue bool

	reading, writing []byte
}

type worker struct {
	waiter    progress.Waiter
	dismissed bool
}

// sweepInterval is how often the idle workers are let go.
const sweepInterval = time.Second

// summon sees to it that a worker is on its way to the calls that are ready. Each that takes
// a call summons the next, so none waits for another's handler to return.
func (c *crew) summon() {
	if c.summoned || c.ready.Len() == 0 {
		return
	}
	c.summoned = true
	last := len(c.idle) - 1
	if last < 0 {
		go c.work()
		return
	}
	c.idle[last].waiter.Finish()
	c.idle = c.idle[:last]
}

func (c *crew) work() {
	var s *served
	defer func() {
		if s != nil && s.phase == running {
			s.onPanic(cmp.Or(recover(), any("runtime.Goexit")))
		}
	}()
	for w := new(worker); !w.dismissed; w.waiter.Reset() {
		c.engine.Lock()
		c.summoned = false
		s = c.next(w)
		c.engine.Unlock()
		for s != nil {
			status, reply := s.runHandler()
			s = s.answer(w, &status, reply)
		}
		_ = c.engine.Wait(context.Background(), &w.waiter) // That context never ends.
	}
}

// next returns the call that a worker serves next, or nil if it is to wait.
func (c *crew) next(w *worker) *served {
	if c.ready.Len() > 0 {
		s := *c.ready.At(0)
		c.ready.Pop()
		c.summon()
		return s
	}
	c.idle = append(c.idle, w)
	if !c.sweepDue {
		c.sweepDue = true
		go c.sweep()
	}
	return nil
}

// sweep dismisses the workers that are idle after sweepInterval, or when the node has closed.
func (c *crew) sweep() {
	session.Pause(c.life, sweepInterval, nil)
	c.engine.Lock()
	defer c.engine.Unlock()
	for _, w := range c.idle {
		w.dismissed = true
		w.waiter.Finish()
	}
	c.idle = nil
	c.sweepDue = false
}
