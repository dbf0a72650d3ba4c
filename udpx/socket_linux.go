package udpx

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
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
	payloads   hostnet.Cache[netip.Addr, int] // by host
	drops      uint32                         // the kernel's count, as far as stats has it
	rx         receiver
	tx         sender
	gate       neighbourGate
	neighbours hostnet.Neighbours
	icmp       *errorQueue // nil unless WatchICMP was called

	cfg         socketConfig
	emulated    bool // the kernel is not Linux itself
	recvOptions []option
	mayFragment error      // from forbidFragments
	kept        *keptFlows // nil until Vacate
}

func (cfg socketConfig) open() (_ socket, err error) {
	if cfg.Portable {
		return openPortable(cfg)
	}
	l := &socketLink{cfg: cfg, info: LinkInfo{Name: "sockets", MaxDatagram: maxDatagram, RecvBufferAsked: cfg.RecvBuffer}}
	l.stats, l.neighbours.Network = cfg.stats, cfg.host
	ip := cfg.Addr.Addr()
	l.v6, l.wildcard = !ip.Is4(), !ip.IsValid() || ip.IsUnspecified()
	l.fd, err = newSocket(l.v6, cfg.Interface)
	if errors.Is(err, unix.EAFNOSUPPORT) && !ip.IsValid() {
		l.v6 = false
		l.info.fallBack("IPv4 only: this kernel has no IPv6")
		l.fd, err = newSocket(false, cfg.Interface)
	}
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = l.Close()
		}
	}()
	l.zones.fd = l.fd
	if err := l.configure(); err != nil {
		return nil, err
	}
	if err := l.bind(); err != nil {
		return nil, fmt.Errorf("bind %s: %w", net.UDPAddrFromAddrPort(cfg.Addr), err)
	}
	l.memory, err = unix.Mmap(-1, 0, sendArena+recvSlots*recvStride, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(l.memory, unix.MADV_NOHUGEPAGE) // one huge page would make all of it resident
	l.arena = l.memory[:sendArena]
	l.rx.init(l.memory[sendArena:])
	return l, nil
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

// Arm leaves it to the portLink to mute the waker before the socket closes.
func (l *socketLink) Arm(w *Waker) bool {
	if l.fd < 0 || l.readErrorsIfIdle() {
		return true
	}
	parker := (*progress.Parker)(w)
	return l.kept != nil && l.kept.sockets.Arm(parker.Follow) || parker.Follow(l.fd, l.pending()) != nil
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
	if hosts := l.tx.noGSO.Len(); hosts > 0 {
		info.fallBack(fmt.Sprintf("%s (hosts in all: %d)", l.tx.whyNoGSO, hosts))
	}
	return info
}

// Stats first adds what the kernel has dropped since the last call.
func (l *socketLink) Stats() LinkStats {
	if l.fd >= 0 {
		drops := socketDrops(l.fd) // The kernel's count has 32 bits, and takes a train for one.
		if l.kept != nil {
			drops += l.kept.dropped
			l.kept.each(func(fd int) { drops += socketDrops(fd) })
		}
		l.stats.RxDropped += uint64(drops - l.drops)
		l.drops = drops
	}
	return *l.stats
}

func (l *socketLink) Close() error {
	if l.kept != nil {
		l.kept.close()
	}
	l.neighbours.Close()
	err := unix.Close(l.fd)
	_ = unix.Munmap(l.memory) // It refuses nil.
	l.release()
	l.fd, l.zones.fd, l.memory = -1, -1, nil
	return os.NewSyscallError("close", err)
}
