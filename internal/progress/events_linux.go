package progress

import (
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
)

// events are the descriptors and the timer that end a parker's sleep.
//
// The timer is a timerfd. The runtime's timers are up to a millisecond late in
// an idle process, and setting one wakes a thread.
type events struct {
	epoll   int
	timer   int
	timerAt clock.Instant // when it fires or fired; zero: it is not set

	watched   bool // Watch has been called, so events that fire once may be waiting
	followed  []followed
	following atomic.Bool // len(followed) > 0, for a look without the parker's lock
}

// A followed descriptor stays in the epoll instance from one sleep to the next.
type followed struct {
	fd      int
	events  uint32
	renewed bool // since the last sleep
}

func (v *events) open(epoll int) (err error) {
	v.epoll = epoll
	v.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return err
	}
	// It is edge-triggered, so that an expired timer needs no reading.
	return v.control(v.timer, unix.EPOLLIN|unix.EPOLLET)
}

// control sets the events of fd, which may be new to the epoll instance.
func (v *events) control(fd int, events uint32) error {
	err := epollControl(v.epoll, unix.EPOLL_CTL_MOD, fd, events)
	if errors.Is(err, unix.ENOENT) {
		err = epollControl(v.epoll, unix.EPOLL_CTL_ADD, fd, events)
	}
	return os.NewSyscallError("epoll_ctl", err)
}

func eventsFor(write bool) uint32 {
	if write {
		return unix.EPOLLIN | unix.EPOLLOUT
	}
	return unix.EPOLLIN
}

// Watch asks for one wake-up when fd is readable, or writable too if write is set.
func (p *Parker) Watch(fd int, write bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return os.ErrClosed
	}
	p.events.watched = true
	return p.events.control(fd, eventsFor(write)|unix.EPOLLONESHOT)
}

// Follow is Watch without a system call, as long as it is repeated before each
// sleep. The caller must call Mute before it closes fd.
func (p *Parker) Follow(fd int, write bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return os.ErrClosed
	}
	v := &p.events
	i := slices.IndexFunc(v.followed, func(f followed) bool { return f.fd == fd })
	if i < 0 {
		i = len(v.followed)
		v.followed = append(v.followed, followed{fd: fd})
		v.following.Store(true)
	}
	f, want := &v.followed[i], eventsFor(write)
	if f.events != want {
		if err := v.control(fd, want); err != nil {
			return err
		}
	}
	f.events, f.renewed = want, true
	return nil
}

// Mute undoes every Follow, for someone who now polls: a followed socket wakes
// a thread for each packet. If there was any, it wakes the sleeper that may
// have relied on it.
func (p *Parker) Mute() {
	v := &p.events
	if !v.following.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range v.followed {
		_ = epollControl(v.epoll, unix.EPOLL_CTL_DEL, f.fd, 0) // It fails only if Follow did.
	}
	v.followed = v.followed[:0]
	v.following.Store(false)
	p.wake()
}

// farTimer is how far off a timer may be left to fire in vain. Only an endpoint
// that is nearly idle gets no work before then.
const farTimer = 1500 * time.Microsecond

// prepare readies the events for a sleep.
func (v *events) prepare(deadline clock.Instant) {
	v.dropLapsed()
	// Setting the timer costs a system call, and work mostly arrives before it
	// fires. So it is left alone unless it would fire late, or in vain and soon.
	now := clock.Now()
	switch {
	case v.timerAt <= now || deadline < v.timerAt:
		v.setTimer(now, deadline)
	case v.timerAt.Sub(now) < min(deadline.Sub(now)/2, farTimer):
		v.setTimer(now, deadline)
	}
}

// dropLapsed leaves each descriptor whose Follow was not repeated with the one
// wake-up that a Watch would have had. Nobody may be reading it any more.
func (v *events) dropLapsed() {
	kept := v.followed[:0]
	for _, f := range v.followed {
		if f.renewed {
			f.renewed = false
			kept = append(kept, f)
		} else {
			v.watched = true
			_ = v.control(f.fd, f.events|unix.EPOLLONESHOT) // It fails only if Follow did.
		}
	}
	v.followed = kept
}

// hasten sets the timer, unless it is yet to fire and will do so in time.
func (v *events) hasten(now, deadline clock.Instant) {
	if v.timerAt <= now || deadline < v.timerAt {
		v.setTimer(now, deadline)
	}
}

func (v *events) setTimer(now, deadline clock.Instant) {
	switch {
	case deadline != clock.Never:
		setTimerfd(v.timer, max(int64(deadline-now), 1))
		v.timerAt = deadline
	case v.timerAt != 0:
		setTimerfd(v.timer, 0)
		v.timerAt = 0
	}
}

// useUp takes the events that fire once, after a sleep. They would otherwise
// end the next one too. An expired timer needs no taking: prepare clears it.
func (v *events) useUp() {
	if v.watched && v.timer >= 0 {
		hasEvents(v.epoll)
	}
}

func (v *events) close() {
	if v.timer >= 0 {
		_ = unix.Close(v.timer)
	}
	v.timer, v.followed = -1, nil
}
