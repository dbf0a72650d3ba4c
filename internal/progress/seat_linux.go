package progress

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A seat is a private epoll instance that sits in the runtime's poller, where
// one goroutine can wait for it. Data sockets stay out of that poller, where
// every packet would wake a thread even while someone spins.
//
// The front seat has the parker's descriptors. The back seat has only the front
// one, which one system call switches on or off.
type seat struct {
	epoll   int
	file    *os.File // nil until opened
	conn    syscall.RawConn
	isOver  func(uintptr) bool // s.over, bound once
	blocked bool               // in the current wait
	rung    bool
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
// the runtime has just forgotten earlier events.
func (s *seat) over(uintptr) bool {
	if s.blocked {
		return true
	}
	s.blocked = true
	return hasEvents(s.epoll)
}

// ring ends the wait by a deadline in the past, which takes no system call.
func (s *seat) ring() {
	if !s.rung {
		s.rung = true
		_ = s.file.SetReadDeadline(time.Unix(1, 0)) // It fails only once closed.
	}
}

func (s *seat) silence() {
	if s.rung {
		s.rung = false
		_ = s.file.SetReadDeadline(time.Time{})
	}
}

func (p *Parker) open() error {
	p.events.timer = -1
	if err := p.front.open(); err != nil {
		return err
	}
	return p.events.open(p.front.epoll)
}

func (p *Parker) openBackSeat() error {
	if err := p.back.open(); err != nil {
		return err
	}
	return epollControl(p.back.epoll, unix.EPOLL_CTL_ADD, p.front.epoll, unix.EPOLLIN)
}

func (p *Parker) connectBackSeat(on bool) {
	var events uint32
	if on {
		events = unix.EPOLLIN
	}
	if !p.closed {
		_ = epollControl(p.back.epoll, unix.EPOLL_CTL_MOD, p.front.epoll, events) // It needs no memory, so it cannot fail.
	}
}

func (p *Parker) close() {
	p.events.close()
	for _, file := range []*os.File{p.back.file, p.front.file} {
		if file != nil {
			_ = file.Close()
		}
	}
}
