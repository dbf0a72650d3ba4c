package progress

import (
	"context"
	"sync/atomic"

	"github.com/udpfab/udpfab/internal/clock"
)

// A bell ends one goroutine's sleep, whether that is on a channel or on a link.
type bell struct {
	rung     chan struct{}          // It holds the one token of a ring.
	parkedOn atomic.Pointer[Engine] // set while the goroutine sleeps on that engine's link
}

// ring is called at most once for each sleep.
func (b *bell) ring() {
	b.rung <- struct{}{}
	if e := b.parkedOn.Load(); e != nil {
		e.parker.Wake()
	}
}

// heard takes the token, if the bell has rung.
func (b *bell) heard() bool {
	select {
	case <-b.rung:
		return true
	default:
		return false
	}
}

// sleep waits for the bell, or the end of ctx, while the engines are polled.
//
// It counts the goroutine among their sleepers. Whoever ends the sleep counts it
// out, so that nobody is summoned for a goroutine that is about to run.
func (b *bell) sleep(ctx context.Context, engines []*Engine) error {
	if len(engines) != 1 || !engines[0].beginParking() {
		rely(engines, 1)
		return b.follow(ctx, engines)
	}
	e := engines[0]
	e.sleepers.Add(1)
	heard := b.lead(ctx, e)
	e.endParking()
	if heard {
		return nil
	}
	return b.follow(ctx, engines)
}

// awaitRelay is sleep for a goroutine that has left the lead to the next one,
// and so summons nobody.
func (b *bell) awaitRelay(ctx context.Context, engines []*Engine) error {
	for _, e := range engines {
		e.sleepers.Add(1)
	}
	return b.follow(ctx, engines)
}

// follow sleeps on the channel, while someone else polls.
func (b *bell) follow(ctx context.Context, engines []*Engine) (err error) {
	for _, e := range engines {
		e.followers.Add(1)
	}
	if ended := ctx.Done(); ended == nil {
		<-b.rung // This costs a fraction of a select.
	} else {
		select {
		case <-b.rung:
		case <-ended:
			err = ctx.Err()
		}
	}
	for _, e := range engines {
		e.followers.Add(-1)
	}
	return err
}

// lead parks on e's link and polls it, and reports whether the bell rang. It
// gives up when ctx ends, and when the work turns out to be for others who
// would do better without it.
func (b *bell) lead(ctx context.Context, e *Engine) bool {
	e.interrupt.watch(ctx, e.parker)
	for {
		b.parkedOn.Store(e)
		heard := b.heard()
		if !heard && ctx.Err() == nil && e.arm((*Parker).prepare) {
			e.parker.sleep(&e.parker.front)
		}
		b.parkedOn.Store(nil)
		if heard {
			return true
		}
		now := clock.Now()
		busy := e.tryPoll(now)
		switch {
		case b.heard():
			return true
		case ctx.Err() != nil || e.Stopped():
			return false
		case busy && (e.Crowded() || e.maySpin(now)):
			return false
		}
	}
}

// beginParking makes the caller the leader, in the parker's front seat, unless
// there is a leader or a crowd. A crowd's flushes are best left to the
// background goroutine, which runs after all of them.
func (e *Engine) beginParking() bool {
	if e.simulated() || e.Stopped() || e.Crowded() || !e.takeLead() {
		return false
	}
	e.parker.takeOver()
	return true
}

// endParking leaves the link armed for the background goroutine, which need not
// wake unless there is work.
func (e *Engine) endParking() {
	e.parker.handBack()
	asleep := e.arm(func(p *Parker, deadline clock.Instant) { p.hasten(clock.Now(), deadline) })
	e.giveUpLead()
	if !asleep {
		e.parker.Wake()
	}
}

// An interrupt wakes a parked leader when its context ends. It stays in place
// between waits, since setting one up allocates and most waits share a context.
// Only the leader uses it.
type interrupt struct {
	ended <-chan struct{}
	stop  atomic.Pointer[func() bool]
}

func (i *interrupt) watch(ctx context.Context, p *Parker) {
	if ended := ctx.Done(); ended != nil && ended != i.ended {
		i.cancel()
		i.ended = ended
		i.stop.Store(new(context.AfterFunc(ctx, p.Wake)))
	}
}

func (i *interrupt) cancel() {
	if stop := i.stop.Swap(nil); stop != nil {
		(*stop)()
	}
}
