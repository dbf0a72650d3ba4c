package progress

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A networkVisit makes the runtime look at the network, by blocking on a
// descriptor that it has just made ready.
type networkVisit struct {
	file      *os.File
	conn      syscall.RawConn
	step      func(uintptr) bool // v.signalThenEnd, bound once
	signalled bool
}

func (v *networkVisit) open() error {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return fmt.Errorf("make a wait descriptor: %w", err)
	}
	v.file, v.step = os.NewFile(uintptr(fd), "eventfd"), v.signalThenEnd
	v.conn, _ = v.file.SyscallConn() // It fails only for a nil file.
	return nil
}

// wait reports whether another thread was watching the network, as one does
// while a processor is idle. That thread then goes on with the caller.
func (v *networkVisit) wait() (watched bool) {
	thread := unix.Gettid()
	v.signalled = false
	_ = v.conn.Read(v.step) // It fails only once closed.
	return unix.Gettid() != thread
}

// signalThenEnd asks to block on its first call, and ends the wait on its
// second. The runtime's poller is edge-triggered, so nothing need be read.
func (v *networkVisit) signalThenEnd(fd uintptr) (done bool) {
	if v.signalled {
		return true
	}
	v.signalled = true
	signalEventfd(fd)
	return false
}

func (v *networkVisit) close() { _ = v.file.Close() }
