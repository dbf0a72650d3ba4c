package rpc

import (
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
	sessions int
	ready    container.Ring[*served] // calls that wait for a worker
	summoned bool                    // a worker is on its way to them
	idle     []*worker               // the latest last
	unneeded int                     // how many have been idle since the last sweep
	sweeper  *time.Timer
	sweepDue bool

	reading, writing []byte
}

type worker struct {
	waiter    progress.Waiter
	dismissed bool
}

// sweepInterval is how long, at least, a worker is kept without use.
const sweepInterval = 500 * time.Millisecond

func (n *Node) crewOf(e session.Engine) *crew {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.crews[e] == nil {
		n.crews[e] = &crew{engine: e}
	}
	return n.crews[e]
}

// run has a worker serve a call.
func (c *crew) run(s *served) {
	*c.ready.Push() = s
	c.summon()
}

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
	w := c.idle[last]
	c.idle[last] = nil
	c.idle = c.idle[:last]
	c.unneeded = min(c.unneeded, last)
	w.waiter.Finish()
}

func (c *crew) work() {
	for w := new(worker); !w.dismissed; w.waiter.Reset() {
		c.engine.Lock()
		c.summoned = false
		s := c.next(w)
		c.engine.Unlock()
		for s != nil {
			s = s.serve(w)
		}
		_ = c.engine.Wait(context.Background(), &w.waiter) // That context never ends.
	}
}

// next returns the call that a worker serves next, or nil if it is to wait.
func (c *crew) next(w *worker) *served {
	if c.ready.Len() == 0 {
		c.rest(w)
		return nil
	}
	s := *c.ready.At(0)
	c.ready.Pop()
	c.summon()
	return s
}

// rest takes back a worker that is about to wait.
func (c *crew) rest(w *worker) {
	c.idle = append(c.idle, w)
	switch {
	case c.sessions == 0:
		c.dismiss()
	case c.sweeper == nil:
		c.sweeper = time.AfterFunc(sweepInterval, c.sweep)
	case !c.sweepDue:
		c.sweeper.Reset(sweepInterval)
	}
	c.sweepDue = c.sessions > 0
}

// sweep lets go of the workers that have had no use since it last ran.
func (c *crew) sweep() {
	c.engine.Lock()
	defer c.engine.Unlock()
	c.dismissOldest(c.unneeded)
	c.sweepDue = len(c.idle) > 0
	if c.sweepDue {
		c.sweeper.Reset(sweepInterval)
	}
}

func (c *crew) dismiss() {
	c.dismissOldest(len(c.idle))
	if c.sweeper != nil {
		c.sweeper.Stop()
	}
	c.sweepDue = false
}

func (c *crew) dismissOldest(count int) {
	for _, w := range c.idle[:count] {
		w.dismissed = true
		w.waiter.Finish()
	}
	clear(c.idle[:count])
	c.idle = c.idle[count:]
	c.unneeded = len(c.idle)
}
