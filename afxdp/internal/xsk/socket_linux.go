package xsk

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket is an AF_XDP socket on one queue.
type socket struct {
	fd    int
	queue *queue
	ring  ring[unix.XDPDesc] // to receive or to send by

	refilled      int // chunks given back since the driver was last woken
	lacksRecvfrom bool

	mayBusyPoll bool // SO_BUSY_POLL is set, and nothing has shown it to be useless
	hasPoller   bool // the driver has been seen to offer its poll function
}

// register makes mem the socket's UMEM, which locks it in memory. With metadata,
// each frame that is sent can have a request for the device before it.
func (s *socket) register(mem []byte, chunk int, metadata bool) error {
	reg := unix.XDPUmemReg{Addr: uint64(uintptr(unsafe.Pointer(&mem[0]))), Len: uint64(len(mem)), Size: uint32(chunk)}
	if metadata {
		reg.Flags, reg.Tx_metadata_len = unix.XDP_UMEM_TX_METADATA_LEN, metadataLen
	}
	return outwait(unix.ENOBUFS, func() error {
		value := unsafe.String((*byte)(unsafe.Pointer(&reg)), unsafe.Sizeof(reg))
		return unix.SetsockoptString(s.fd, unix.SOL_XDP, unix.XDP_UMEM_REG, value)
	})
}

// canBusyPoll reports whether a kick would reach the driver's poll function.
// Call it only after a frame has arrived: older kernels do not know until then.
func (s *socket) canBusyPoll() bool {
	if s.mayBusyPoll && !s.hasPoller {
		id, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_INCOMING_NAPI_ID)
		s.hasPoller = err == nil && id != 0
		s.mayBusyPoll = s.hasPoller
	}
	return s.hasPoller
}

func (s *socket) bind(addr *unix.SockaddrXDP) error {
	if err := outwait(unix.EBUSY, func() error { return unix.Bind(s.fd, addr) }); err != nil {
		return fmt.Errorf("bind to queue %d: %w", addr.QueueID, err)
	}
	return nil
}

// outwait repeats f while it fails with busy, for a second at most. The kernel
// frees a closed socket's queue and memory some tens of milliseconds late.
func outwait(busy unix.Errno, f func() error) error {
	for start := time.Now(); ; time.Sleep(2 * time.Millisecond) {
		if err := f(); !errors.Is(err, busy) || time.Since(start) > time.Second {
			return err
		}
	}
}

// kick is a sendto or recvfrom without data, which makes the kernel look at
// the transmit or fill ring. It does not block.
func (s *socket) kick(call uintptr) unix.Errno {
	_, _, errno := unix.RawSyscall6(call, uintptr(s.fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

// runReceiver has the driver look at the fill ring. That fails only while the NIC
// is down or resetting. Linux 5.10 has no recvfrom on AF_XDP, and does it in poll.
func (s *socket) runReceiver() {
	if !s.lacksRecvfrom {
		s.lacksRecvfrom = s.kick(unix.SYS_RECVFROM) == unix.EOPNOTSUPP
	}
	if s.lacksRecvfrom {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLIN}}, 0)
	}
}

func (s *socket) close() {
	s.ring.unmap()
	_ = unix.Close(s.fd)
}

func getsockopt[T any](fd, option int, value *T) error {
	size := uint32(unsafe.Sizeof(*value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, uintptr(option),
		uintptr(unsafe.Pointer(value)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return fmt.Errorf("read AF_XDP option %d: %w", option, errno)
	}
	return nil
}
