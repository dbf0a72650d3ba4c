package progress

import (
	"context"
	"sync"

	"github.com/udpfab/udpfab/internal/container"
)

// rely counts a waiter in or out of those that need someone else to poll.
func rely(engines []*Engine, delta int32) {
	for _, e := range engines {
		e.sleepers.Add(delta)
		if delta > 0 {
			e.sleptAt.store(e.Now())
			e.attend()
		}
	}
}

// ring wakes a sleeper, which calls resumed once it runs. It is counted out at
// once, so that nobody is summoned for a goroutine that is about to run.
func ring(engines []*Engine, rung chan struct{}) {
	for _, e := range engines {
		e.sleepers.Add(-1)
		e.woken.Add(1)
		e.sentAt.store(0)
	}
	rung <- struct{}{}
}

func resumed(engines []*Engine) {
	for _, e := range engines {
		e.woken.Add(-1)
	}
}

// awaitRing sleeps until the ring, or the end of ctx.
func awaitRing(ctx context.Context, rung chan struct{}) error {
	ended := ctx.Done()
	if ended == nil {
		<-rung // This costs a fraction of a select.
		return nil
	}
	select {
	case <-rung:
		return nil
	case <-ended:
		return ctx.Err()
	}
}

// A wakeList wakes the goroutines that sleep on it. Its owner's lock guards it.
// The zero value is ready.
type wakeList struct {
	sleepers container.List[sleeper]
	asleep   int
}

// A sleeper is a goroutine in a wakeList's list.
type sleeper struct {
	inList  container.Node[sleeper] // until it is woken
	list    *wakeList
	rung    chan struct{}
	engines []*Engine // that it relies on
	trigger Trigger   // for one that waits for a counter
}

var sleepers = sync.Pool{New: func() any {
	w := new(sleeper)
	w.rung = make(chan struct{}, 1)
	w.trigger.Fire = w.rouse
	return w
}}

// sleep releases mu, sleeps until it is woken or ctx ends, and takes mu again.
// It returns nil if it was woken, even as ctx ended.
func (s *wakeList) sleep(ctx context.Context, engines []*Engine, mu sync.Locker) error {
	w := sleepers.Get().(*sleeper)
	defer sleepers.Put(w)
	return s.await(ctx, engines, mu, w)
}

// await is sleep for a sleeper that the caller has prepared.
func (s *wakeList) await(ctx context.Context, engines []*Engine, mu sync.Locker, w *sleeper) error {
	w.list, w.engines = s, append(w.engines, engines...)
	s.sleepers.Add(&w.inList, w)
	s.asleep++
	mu.Unlock()
	rely(engines, 1)
	err := awaitRing(ctx, w.rung)
	mu.Lock()
	switch {
	case w.inList.Listed():
		w.leave()
		rely(engines, -1)
		return err
	case err != nil:
		<-w.rung
	}
	resumed(engines)
	return nil
}

func (w *sleeper) leave() {
	w.list.sleepers.Remove(&w.inList)
	w.list.asleep--
	clear(w.engines)
	w.list, w.engines = nil, w.engines[:0]
}

// rouse wakes w, unless that has been done.
func (w *sleeper) rouse() {
	if w.inList.Listed() {
		ring(w.engines, w.rung)
		w.leave()
	}
}

// wakeOne wakes the newest sleeper, whose stack is the likeliest to be in the cache.
func (s *wakeList) wakeOne() {
	if w := s.sleepers.Last(); w != nil {
		w.rouse()
	}
}

// wakeAll wakes all sleepers.
func (s *wakeList) wakeAll() {
	for s.asleep > 0 {
		s.wakeOne()
	}
}
