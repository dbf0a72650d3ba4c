package testnet

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
)

const (
	vnetHeader = 10 // struct virtio_net_hdr, which carries a train's segment size across
	ethHeader  = 14

	relayBuffer = 64 << 20  // asked for on each socket
	relayHold   = 256 << 20 // the most that one direction holds back
	relayBatch  = 64        // reads from one socket between two looks at the clock
)

// A relay forwards IP packets between a router's two NICs, late, out of order or
// twice. It does netem's job, which many kernels are built without. The router
// still answers for its own addresses, and its nftables rules and token buckets
// still apply. One goroutine owns everything but the shapes.
type relay struct {
	lanes   [2]lane
	fds     []unix.PollFd                            // two for each lane, then the event that stops the relay
	held    container.Heap[clock.Instant, heldFrame] // by when they are due
	buffers container.Bytes
	rand    *rand.Rand
}

// A lane is one direction of a relay.
type lane struct {
	shape  atomic.Pointer[Shape]
	out    *NIC
	socket int // bound to out
	held   int // bytes
}

type heldFrame struct {
	lane *lane
	data []byte
}

func startRelay(h *Host) *relay {
	r := &relay{rand: rand.New(rand.NewPCG(1, 2))}
	watch := func(fd int, err error) {
		h.t.Cleanup(func() { unix.Close(fd) })
		check(h.t, "open the relay's descriptors", err)
		r.fds = append(r.fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	for side, in := range h.NICs {
		// A socket for every protocol would see packets before nftables does.
		h.Do(func() {
			watch(packetSocket(in, unix.ETH_P_IP))
			watch(packetSocket(in, unix.ETH_P_IPV6))
		})
		r.lanes[1-side].out, r.lanes[1-side].socket = in, int(r.fds[2*side].Fd)
		r.setShape(side, Shape{})
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	watch(stop, err)

	done := make(chan error)
	go func() { done <- r.run() }()
	h.t.Cleanup(func() {
		_, err := unix.Write(stop, binary.NativeEndian.AppendUint64(nil, 1))
		check(h.t, "stop the relay", err)
		check(h.t, "relay", <-done)
	})
	return r
}

func (r *relay) setShape(side int, s Shape) { r.lanes[side].shape.Store(&s) }

// packetSocket leaves the socket to its caller to close, even with an error.
func packetSocket(n *NIC, protocol uint16) (int, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	set := func(option int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, relayBuffer) }
	if set(unix.SO_RCVBUFFORCE) != nil || set(unix.SO_SNDBUFFORCE) != nil {
		err = errors.Join(set(unix.SO_RCVBUF), set(unix.SO_SNDBUF))
	}
	protocol = binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, protocol))
	return fd, errors.Join(err,
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: n.Index, Protocol: protocol}),
	)
}

func (r *relay) run() error {
	defer hurry()()
	scratch := make([]byte, 128<<10)
	for {
		if _, err := unix.Ppoll(r.fds, r.release(), nil); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		if r.fds[len(r.fds)-1].Revents != 0 {
			return nil
		}
		for i, fd := range r.fds[:len(r.fds)-1] {
			for reads := 0; fd.Revents != 0 && reads < relayBatch; reads++ {
				n, err := unix.Read(int(fd.Fd), scratch)
				if err != nil {
					break // empty, or the link is down for now
				}
				r.admit(&r.lanes[i/2], scratch[:n])
			}
		}
	}
}

// hurry puts the calling goroutine ahead of the busy-polling processes that it
// shares cores with, if it has the right to, until the result is called.
func hurry() (undo func()) {
	runtime.LockOSThread()
	tid := unix.Gettid()
	inverted, err := unix.Getpriority(unix.PRIO_PROCESS, tid) // the system call returns 20-nice
	raised := err == nil && unix.Setpriority(unix.PRIO_PROCESS, tid, -20) == nil
	return func() {
		if raised {
			_ = unix.Setpriority(unix.PRIO_PROCESS, tid, 20-inverted) // lowering is always allowed
		}
		runtime.UnlockOSThread()
	}
}

func (r *relay) admit(l *lane, frame []byte) {
	if !l.carries(frame) || l.held > relayHold {
		return
	}
	copy(frame[vnetHeader:], l.out.peer.MAC)
	copy(frame[vnetHeader+6:], l.out.MAC)
	s := l.shape.Load()
	copies := 1
	if r.rand.Float64() < s.Duplicate {
		copies = 2
	}
	for range copies {
		delay := s.Delay
		if r.rand.Float64() < s.Reorder {
			delay += cmp.Or(s.ReorderDelay, 200*time.Microsecond)
		}
		data := r.buffers.Get(len(frame))
		l.held += copy(data, frame)
		r.held.Push(clock.Now().Add(delay), heldFrame{l, data})
	}
}

// carries reports whether a frame is addressed to the subnet that l leads to.
func (l *lane) carries(frame []byte) bool {
	ip := frame[min(len(frame), vnetHeader+ethHeader):]
	v4, v6 := l.out.IPv4.As4(), l.out.IPv6.As16()
	switch {
	case len(ip) >= 20 && ip[0]>>4 == 4:
		return [3]byte(ip[16:]) == [3]byte(v4[:])
	case len(ip) >= 40 && ip[0]>>4 == 6:
		return [8]byte(ip[24:]) == [8]byte(v6[:])
	}
	return false
}

// release sends what is due, and returns the time until the next frame is, or nil.
func (r *relay) release() *unix.Timespec {
	for now := clock.Now(); r.held.Due(now); {
		_, f := r.held.Pop()
		_, _ = unix.Write(f.lane.socket, f.data) // a full bottleneck or a dead link loses the packet
		f.lane.held -= len(f.data)
		r.buffers.Put(f.data)
	}
	if r.held.Len() == 0 {
		return nil
	}
	due, _ := r.held.Min()
	return new(unix.NsecToTimespec(max(0, int64(due.Sub(clock.Now())))))
}
