package hostnet

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A PollSet finds the sockets that have something to read with one system call,
// however many there are. The zero value is empty.
type PollSet struct {
	epoll  int
	isOpen bool
	events [32]unix.EpollEvent
}

// Add watches fd for input, with any further flags of epoll.
func (p *PollSet) Add(fd int, flags uint32) error {
	if !p.isOpen {
		epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
		}
		p.epoll, p.isOpen = epoll, true
	}
	event := unix.EpollEvent{Events: unix.EPOLLIN | flags, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &event))
}

// Remove is needed because a child between fork and exec may keep the socket open.
func (p *PollSet) Remove(fd int) {
	if p.isOpen {
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, fd, nil) // It fails only if fd is not in the set.
	}
}

// Ready returns up to limit sockets. Successive calls take turns among them all.
// It never blocks, so it skips the scheduler's bookkeeping.
func (p *PollSet) Ready(limit int) []unix.EpollEvent {
	if !p.isOpen {
		return nil
	}
	limit = min(limit, len(p.events))
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events)), uintptr(limit), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return p.events[:n]
}

// Arm has watch ask for a wake-up when a socket is ready, and reports true if it could not.
func (p *PollSet) Arm(watch func(fd int, write bool) error) (failed bool) {
	return p.isOpen && watch(p.epoll, false) != nil
}

// Close empties the set and frees its descriptor.
func (p *PollSet) Close() {
	if p.isOpen {
		_ = unix.Close(p.epoll)
	}
	p.isOpen = false
}
