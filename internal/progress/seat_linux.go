package progress

import (
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A seat is a private epoll instance that sits in the runtime's poller, where
// one goroutine can wait for it. Data sockets stay out of that poller, where
// every packet would wake a thread even while someone spins.
type seat struct {
	epoll   int
	file    *os.File // nil until opened
	conn    syscall.RawConn
	isOver  func(uintptr) bool // s.over, bound once
	blocked bool               // in the current wait
	rung    atomic.Bool
	shut    atomic.Bool // the gate; it changes under the parker's lock
}

func (s *seat) open() (err error) {
	s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	err = unix.SetNonblock(s.epoll, true)
	if err != nil {
		_ = unix.Close(s.epoll)
		return err
	}
	s.file, s.isOver = os.NewFile(uintptr(s.epoll), "epoll"), s.over
	s.conn, err = s.file.SyscallConn()
	return err
}

func (s *seat) wait() {
	s.blocked = false
	_ = s.conn.Read(s.isOver) // It fails when the seat is rung or closed.
}

// over reports whether the wait is over. It must look before blocking, since
// the runtime has just forgotten earlier events. The look is needed behind a shut
// gate too, since it clears the kernel's list of what was ready. Opening the gate
// wakes nobody while the events are still on that list (ep_modify).
func (s *seat) over(uintptr) bool {
	if s.blocked {
		return true
	}
	s.blocked = true
	return hasEvents(s.epoll)
}

// ring ends the wait by a deadline in the past, which takes no system call.
func (s *seat) ring() {
	if !s.rung.Swap(true) {
		_ = s.file.SetReadDeadline(time.Unix(1, 0)) // It fails only once closed.
	}
}

func (s *seat) silence() {
	if s.rung.Swap(false) {
		_ = s.file.SetReadDeadline(time.Time{})
	}
}

// open puts the events in the seat's own epoll instance, unless there is a gate.
// They then have another inside it, which one system call switches on or off.
func (p *Parker) open(gated bool) error {
	p.events.epoll, p.events.timer = -1, -1
	if err := p.seat.open(); err != nil {
		return err
	}
	if !gated {
		return p.events.open(p.seat.epoll)
	}
	inner, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	if err := p.events.open(inner); err != nil {
		return err
	}
	return epollControl(p.seat.epoll, unix.EPOLL_CTL_ADD, inner, unix.EPOLLIN)
}

func (p *Parker) connectSeat(on bool) {
	var events uint32
	if on {
		events = unix.EPOLLIN
	}
	if !p.closed {
		_ = epollControl(p.seat.epoll, unix.EPOLL_CTL_MOD, p.events.epoll, events) // It needs no memory, so it cannot fail.
	}
}

func (p *Parker) close() {
	p.events.close()
	if p.events.epoll >= 0 && p.events.epoll != p.seat.epoll {
		_ = unix.Close(p.events.epoll)
	}
	if p.seat.file != nil {
		_ = p.seat.file.Close()
	}
}
