package xsk

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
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

// A ring is a queue shared with the kernel, with one producer and one consumer.
// Its indices run freely and wrap. Each side loads the other's index before it
// touches entries and stores its own afterwards; the atomics order the two.
//
// A ring that we produce into has room for every chunk that can be in it, so
// put does not look for space.
type ring[T any] struct {
	producer, consumer, flags *atomic.Uint32

	entries []T    // a power of two of them
	next    uint32 // our own index, which may be ahead of the published one
	mapping []byte
}

// open makes and maps a ring of at least size entries. Its kind is the socket option that makes it.
func (r *ring[T]) open(fd, kind, size int) (err error) {
	size = 1 << bits.Len(uint(max(size, 1)-1))
	if err := unix.SetsockoptInt(fd, unix.SOL_XDP, kind, size); err != nil {
		return fmt.Errorf("make a ring of %d entries: %w", size, err)
	}
	var offsets unix.XDPMmapOffsets
	if err := getsockopt(fd, unix.XDP_MMAP_OFFSETS, &offsets); err != nil {
		return err
	}
	page, off := int64(unix.XDP_PGOFF_RX_RING), offsets.Rx
	switch kind {
	case unix.XDP_TX_RING:
		page, off = unix.XDP_PGOFF_TX_RING, offsets.Tx
	case unix.XDP_UMEM_FILL_RING:
		page, off = unix.XDP_UMEM_PGOFF_FILL_RING, offsets.Fr
	case unix.XDP_UMEM_COMPLETION_RING:
		page, off = unix.XDP_UMEM_PGOFF_COMPLETION_RING, offsets.Cr
	}
	var entry T
	length := int(off.Desc) + size*int(unsafe.Sizeof(entry))
	r.mapping, err = unix.Mmap(fd, page, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("map a ring: %w", err)
	}
	word := func(at uint64) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.mapping[at])) }
	r.producer, r.consumer, r.flags = word(off.Producer), word(off.Consumer), word(off.Flags)
	r.entries = unsafe.Slice((*T)(unsafe.Pointer(&r.mapping[off.Desc])), size)
	return nil
}

// unmap must precede reuse of the queue: a mapping keeps its socket bound.
func (r *ring[T]) unmap() {
	_ = unix.Munmap(r.mapping) // It refuses nil.
	*r = ring[T]{}
}

// put appends v, which the kernel sees after publish.
func (r *ring[T]) put(v T) {
	r.entries[r.next&uint32(len(r.entries)-1)] = v
	r.next++
}

func (r *ring[T]) publish() { r.producer.Store(r.next) }

// unread returns how many of our entries the kernel has yet to take.
func (r *ring[T]) unread() int { return int(r.next - r.consumer.Load()) }

// ready returns how many of the kernel's entries we have yet to read.
func (r *ring[T]) ready() int { return int(r.producer.Load() - r.next) }

// peek returns one of the ready entries; the oldest is number 0.
func (r *ring[T]) peek(i int) T { return r.at(r.next + uint32(i)) }

func (r *ring[T]) at(index uint32) T { return r.entries[index&uint32(len(r.entries)-1)] }

// release lets the kernel overwrite the entries that we have read.
func (r *ring[T]) release() { r.consumer.Store(r.next) }

// needsWakeup reports whether the driver ignores the ring until a system call.
func (r *ring[T]) needsWakeup() bool { return r.flags.Load()&unix.XDP_RING_NEED_WAKEUP != 0 }
