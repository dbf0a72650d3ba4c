package xsk

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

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
