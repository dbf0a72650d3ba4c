package progress

// These system calls skip the scheduler's bookkeeping. In an idle process that
// bookkeeping wakes the runtime's monitor thread, at the cost of a context switch.

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// yieldCore lets any other thread that wants this core have it.
func yieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// processTime returns the processor time that the process has used.
func processTime() time.Duration {
	var t unix.Timespec
	_, _, _ = unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_PROCESS_CPUTIME_ID, uintptr(unsafe.Pointer(&t)), 0)
	return time.Duration(t.Nano())
}

// hasEvents takes an epoll instance's events, and reports whether it had any
// or could not tell.
func hasEvents(epoll int) bool {
	var events [8]unix.EpollEvent
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events)), uintptr(len(events)), 0, 0, 0)
	return errno != 0 || n > 0
}

// setTimerfd has a timerfd fire after the given nanoseconds, or never for zero.
// It could fail only for bad arguments.
func setTimerfd(fd int, nanos int64) {
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(nanos)}
	_, _, _ = unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(fd), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
}

func epollControl(epoll, op, fd int, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	if _, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(epoll), uintptr(op), uintptr(fd), uintptr(unsafe.Pointer(&event)), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// signalEventfd adds one to an eventfd, which would take centuries to fill.
func signalEventfd(fd uintptr) {
	one := uint64(1)
	_, _, _ = unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
}
