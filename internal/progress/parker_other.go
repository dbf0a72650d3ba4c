//go:build !linux

package progress

import (
	"errors"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// A seat is where one goroutine sleeps.
type seat struct {
	wake chan struct{}
	rung bool
}

func (s *seat) wait() { <-s.wake }

func (s *seat) ring() {
	s.rung = true
	signal(s.wake)
}

func (s *seat) silence() {
	s.rung = false
	select {
	case <-s.wake:
	default:
	}
}

// events has only a timer here. Links call Wake instead of Watch.
type events struct {
	timer   *time.Timer
	timerAt clock.Instant
}

func (v *events) prepare(deadline clock.Instant) {
	v.timerAt = deadline
	v.timer.Reset(deadline.Sub(clock.Now()))
}

func (v *events) hasten(now, deadline clock.Instant) {
	if v.timerAt <= now || deadline < v.timerAt {
		v.prepare(deadline)
	}
}

func (*events) useUp() {}

func (p *Parker) open() error {
	p.front.wake, p.back.wake = make(chan struct{}, 1), make(chan struct{}, 1)
	p.events.timer = time.AfterFunc(time.Hour, p.Wake)
	p.events.timer.Stop()
	return nil
}

func (*Parker) openBackSeat() error  { return nil }
func (*Parker) connectBackSeat(bool) {}

func (p *Parker) close() {
	p.events.timer.Stop()
	p.front.ring()
}

// Watch works on Linux only.
func (*Parker) Watch(int, bool) error { return errors.ErrUnsupported }

// Mute has nothing to do where no descriptor is watched.
func (*Parker) Mute() {}

// yieldCore does nothing, since Go offers no such call here.
func yieldCore() {}
