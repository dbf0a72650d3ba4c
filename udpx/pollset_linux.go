package udpx

import (
	"os"

	"golang.org/x/sys/unix"
)

// A pollSet finds the sockets that have something to read with one system call,
// however many there are. The zero value is empty.
type pollSet struct {
	epoll  int
	isOpen bool
	events [recvSlots]unix.EpollEvent
}

func (p *pollSet) add(fd int) error {
	if !p.isOpen {
		epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
		}
		p.epoll, p.isOpen = epoll, true
	}
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &event))
}

// remove is needed because a child between fork and exec may keep the socket open.
func (p *pollSet) remove(fd int) {
	if p.isOpen {
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, fd, nil) // It fails only if add did.
	}
}

// ready returns up to limit sockets. Successive calls take turns among them all.
func (p *pollSet) ready(limit int) []unix.EpollEvent {
	if !p.isOpen {
		return nil
	}
	return p.events[:pollEvents(p.epoll, p.events[:min(limit, len(p.events))])]
}

// arm asks for a wake-up when one is ready, and reports true if it could not.
func (p *pollSet) arm(w *Waker) (failed bool) { return p.isOpen && w.Watch(p.epoll, false) != nil }

func (p *pollSet) close() {
	if p.isOpen {
		_ = unix.Close(p.epoll)
	}
	p.isOpen = false
}
