package progress

import (
	"fmt"
	"os"
	"syscall"
	"time"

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

// maxVisit ends a visit in a process that always has a runnable goroutine. The
// runtime then checks its timers, though not the network.
const maxVisit = 50 * time.Microsecond

func openNetworkVisit() (*networkVisit, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("make a wait descriptor: %w", err)
	}
	v := &networkVisit{file: os.NewFile(uintptr(fd), "eventfd")}
	v.step = v.signalThenEnd
	v.conn, _ = v.file.SyscallConn() // It fails only for a nil file.
	return v, nil
}

func (v *networkVisit) wait() {
	v.signalled = false
	_ = v.file.SetReadDeadline(time.Now().Add(maxVisit))
	_ = v.conn.Read(v.step) // It fails at the deadline.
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
