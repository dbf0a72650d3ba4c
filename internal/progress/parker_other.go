//go:build !linux

package progress

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
)

// A seat is where one goroutine sleeps.
type seat struct {
	wake chan struct{}
	rung atomic.Bool
	shut atomic.Bool
}

func (s *seat) wait() { <-s.wake }

func (s *seat) ring() {
	s.rung.Store(true)
	container.Signal(s.wake)
}

func (s *seat) silence() {
	s.rung.Store(false)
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

func (p *Parker) open(bool) error {
	p.seat.wake = make(chan struct{}, 1)
	p.events.timer = time.AfterFunc(time.Hour, p.Wake)
	p.events.timer.Stop()
	return nil
}

func (*Parker) connectSeat(bool) {}

func (p *Parker) close() {
	p.events.timer.Stop()
	p.seat.ring()
}

// Watch works on Linux only.
func (*Parker) Watch(int, bool) error { return errors.ErrUnsupported }

// Mute has nothing to do where no descriptor is watched.
func (*Parker) Mute() {}

// processTime counts the process as always running, since Go offers no portable measure.
func processTime() time.Duration { return time.Duration(clock.Now()) }

// yieldCore does nothing, since Go offers no such call here.
func yieldCore() {}
