package progress

import (
	"context"
	"sync"
)

// rely counts a waiter in or out of those that need someone else to poll.
func rely(engines []*Engine, delta int32) {
	for _, e := range engines {
		e.sleepers.Add(delta)
		if delta > 0 && !e.led.Load() {
			e.summon()
		}
	}
}

// A Signal wakes the goroutines that sleep on it. Its owner's lock guards it.
// The zero value is ready.
type Signal struct {
	newest *sleeper
	asleep int
}

// A sleeper is a goroutine in a Signal's list.
type sleeper struct {
	older, newer *sleeper
	signal       *Signal // whose list it is in; nil once it has been woken
	bell         bell
	engines      []*Engine // that it relies on
	trigger      Trigger   // for one that waits for a counter
}

var sleepers = sync.Pool{New: func() any {
	w := new(sleeper)
	w.bell.rung = make(chan struct{}, 1)
	w.trigger.Fire = w.rouse
	return w
}}

// Sleep releases mu, sleeps until it is woken or ctx ends, and takes mu again.
// It returns nil if it was woken, even as ctx ended.
func (s *Signal) Sleep(ctx context.Context, engines []*Engine, mu sync.Locker) error {
	w := sleepers.Get().(*sleeper)
	defer sleepers.Put(w)
	s.add(w)
	return s.await(ctx, engines, mu, w)
}

// await is Sleep for a sleeper that has been added.
func (s *Signal) await(ctx context.Context, engines []*Engine, mu sync.Locker, w *sleeper) error {
	w.engines = append(w.engines, engines...)
	mu.Unlock()
	err := w.bell.sleep(ctx, engines)
	mu.Lock()
	switch {
	case w.signal != nil:
		s.remove(w)
		return err
	case err != nil:
		<-w.bell.rung
	}
	return nil
}

func (s *Signal) add(w *sleeper) {
	if s.newest != nil {
		s.newest.newer = w
	}
	w.older, w.signal = s.newest, s
	s.newest = w
	s.asleep++
}

func (s *Signal) remove(w *sleeper) {
	if w.older != nil {
		w.older.newer = w.newer
	}
	if w.newer != nil {
		w.newer.older = w.older
	} else {
		s.newest = w.older
	}
	w.older, w.newer, w.signal = nil, nil, nil
	s.asleep--
	rely(w.engines, -1)
	clear(w.engines)
	w.engines = w.engines[:0]
}

// rouse wakes w, unless that has been done.
func (w *sleeper) rouse() {
	if w.signal != nil {
		w.signal.remove(w)
		w.bell.ring()
	}
}

// wakeOne wakes the newest sleeper, whose stack is the likeliest to be in the cache.
func (s *Signal) wakeOne() {
	if s.newest != nil {
		s.newest.rouse()
	}
}

// Broadcast wakes all sleepers.
func (s *Signal) Broadcast() {
	for s.newest != nil {
		s.wakeOne()
	}
}
