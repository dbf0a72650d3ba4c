package udpx

import (
	"os"

	"golang.org/x/sys/unix"
)

// A spareWatch finds the spare ports that have something to read with one system
// call, however many there are. The portable path has no need of it.
type spareWatch struct {
	epoll  int
	isOpen bool
	byFD   map[int32]*spare
	events [16]unix.EpollEvent
	found  []*spare
}

func (v *spareWatch) add(s *spare) error {
	l, ok := s.socket.(*socketLink)
	if !ok {
		return nil
	}
	if !v.isOpen {
		fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
		}
		v.epoll, v.isOpen, v.byFD = fd, true, make(map[int32]*spare)
	}
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(l.fd)}
	if err := unix.EpollCtl(v.epoll, unix.EPOLL_CTL_ADD, l.fd, &event); err != nil {
		return os.NewSyscallError("epoll_ctl", err)
	}
	v.byFD[event.Fd] = s
	return nil
}

// remove is needed because a child between fork and exec may keep the socket open.
func (v *spareWatch) remove(s *spare) {
	if l, ok := s.socket.(*socketLink); ok {
		_ = unix.EpollCtl(v.epoll, unix.EPOLL_CTL_DEL, l.fd, nil) // add succeeded, so this does.
		delete(v.byFD, int32(l.fd))
	}
}

// ready returns the spares that Recv should ask.
func (v *spareWatch) ready(all []*spare) []*spare {
	if !v.isOpen {
		return all
	}
	v.found = v.found[:0]
	for _, event := range v.events[:pollEvents(v.epoll, v.events[:])] {
		s := v.byFD[event.Fd]
		if l := s.socket.(*socketLink); event.Events&unix.EPOLLERR != 0 && l.icmp != nil {
			l.readErrors()
		}
		v.found = append(v.found, s)
	}
	return v.found
}

func (v *spareWatch) arm(all []*spare, w *Waker) (ready bool) {
	if !v.isOpen {
		return armEach(all, w)
	}
	for _, s := range all {
		if s.unsent && w.Watch(s.socket.(*socketLink).fd, true) != nil {
			return true
		}
	}
	return w.Watch(v.epoll, false) != nil
}

func (v *spareWatch) close() {
	if v.isOpen {
		_ = unix.Close(v.epoll)
	}
	*v = spareWatch{}
}
