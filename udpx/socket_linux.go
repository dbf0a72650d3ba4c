package udpx

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/progress"
)

// A socketLink is a non-blocking UDP socket that the runtime's poller does not
// know, so that a packet wakes no thread while someone polls.
type socketLink struct {
	sendQueue
	fd         int // -1 once closed
	v6         bool
	wildcard   bool
	info       LinkInfo
	memory     []byte // mapped, so that only the pages in use are resident
	zones      zones
	mtu        mtuProbe
	waker      *Waker // the last that Arm was given, while it watches fd
	armedAt    uint64 // stats.RxCalls then
	ages       ages
	rx         receiver
	tx         sender
	gate       neighbourGate
	neighbours socketNeighbours
	icmp       *errorQueue // nil unless WatchICMP was called

	cfg         socketConfig
	emulated    bool // the kernel is not Linux itself
	recvOptions []option
	fragments   fragmentRisk
	kept        atomic.Pointer[keptFlows] // nil until Vacate
}

func openNative(cfg socketConfig) (socket, error) {
	l := &socketLink{cfg: cfg}
	if err := l.open(); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *socketLink) open() (err error) {
	l.fd, l.mtu.fd = -1, -1
	defer func() {
		if err != nil {
			_ = l.Close()
		}
	}()
	ip := l.cfg.Addr.Addr()
	l.info = LinkInfo{Name: "sockets", MaxDatagram: maxDatagram, RecvBufferAsked: l.cfg.RecvBuffer}
	l.v6, l.wildcard = !ip.Is4(), !ip.IsValid() || ip.IsUnspecified()
	l.fd, err = newSocket(l.v6, l.cfg.Interface)
	if errors.Is(err, unix.EAFNOSUPPORT) && !ip.IsValid() {
		l.v6 = false
		l.info.fallBack("IPv4 only: this kernel has no IPv6")
		l.fd, err = newSocket(false, l.cfg.Interface)
	}
	if err != nil {
		return err
	}
	l.zones.fd = l.fd
	if err := l.configure(); err != nil {
		return err
	}
	if err := l.bind(); err != nil {
		return fmt.Errorf("bind %s: %w", bindName(l.cfg.Addr), err)
	}
	if err := l.openProbe(); err != nil {
		return err
	}
	l.openGate()
	l.memory, err = unix.Mmap(-1, 0, sendArena+recvSlots*recvStride, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(l.memory, unix.MADV_NOHUGEPAGE) // one huge page would make all of it resident
	l.arena = l.memory[:sendArena]
	l.rx.init(l.memory[sendArena:])
	return nil
}

func newSocket(v6 bool, iface string) (int, error) {
	family := unix.AF_INET
	if v6 {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if v6 {
		// Zero is the default, unless net.ipv6.bindv6only is set. So a sandbox's refusal is harmless.
		_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0)
	}
	if err := confine(uintptr(fd), v6, iface); err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// callWith binds or connects fd, which is of the link's family.
func (l *socketLink) callWith(trap uintptr, fd int, addr netip.AddrPort) error {
	var sa sockaddr
	size, err := sa.set(addr, l.v6, &l.zones)
	if err != nil {
		return err
	}
	return sa.call(trap, fd, size)
}

func (l *socketLink) Arm(w *Waker) bool {
	if l.readErrorsIfIdle() {
		return true
	}
	l.needAges()
	if l.waker != w {
		l.unwatch()
	}
	l.waker, l.armedAt = w, l.stats.RxCalls
	if k := l.kept.Load(); k != nil && k.sockets.arm(w) {
		return true
	}
	return l.fd < 0 || (*progress.Parker)(w).Follow(l.fd, l.pending()) != nil
}

// unwatchAfter is how many fruitful polls without an Arm show that the caller
// has stopped sleeping.
const unwatchAfter = 64

// unwatch spares a polled socket the kernel's wake-up calls.
func (l *socketLink) unwatch() {
	if l.waker != nil {
		(*progress.Parker)(l.waker).Mute()
		l.waker = nil
	}
}

func (l *socketLink) setMembership(group netip.Addr, iface string, join bool) error {
	index, err := l.zones.index(iface)
	if err != nil {
		return err
	}
	option4, option6 := unix.IP_DROP_MEMBERSHIP, unix.IPV6_LEAVE_GROUP
	if join {
		option4, option6 = unix.IP_ADD_MEMBERSHIP, unix.IPV6_JOIN_GROUP
	}
	if group.Is4() {
		return unix.SetsockoptIPMreqn(l.fd, unix.SOL_IP, option4, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)})
	}
	return unix.SetsockoptIPv6Mreq(l.fd, unix.SOL_IPV6, option6, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: index})
}

func (l *socketLink) Info() LinkInfo {
	info := l.info
	if note := l.tx.noGSO.describe(); note != "" {
		info.fallBack(note)
	}
	return info
}

func (l *socketLink) Stats() LinkStats {
	if l.fd >= 0 {
		// The kernel's count has 32 bits, and takes a train for one.
		l.stats.RxDropped += uint64(socketDrops(l.fd) - uint32(l.stats.RxDropped))
	}
	stats := l.stats
	if k := l.kept.Load(); k != nil {
		stats.RxDropped += k.drops()
	}
	return stats
}

func (l *socketLink) Close() error {
	if l.fd < 0 {
		return nil
	}
	l.Stats()
	l.unwatch()
	if k := l.kept.Load(); k != nil {
		k.close()
	}
	l.neighbours.close()
	err := unix.Close(l.fd)
	if l.mtu.fd >= 0 {
		_ = unix.Close(l.mtu.fd)
	}
	if l.memory != nil {
		_ = unix.Munmap(l.memory)
	}
	l.release()
	l.fd, l.mtu.fd, l.zones.fd, l.memory = -1, -1, -1, nil
	return os.NewSyscallError("close", err)
}
