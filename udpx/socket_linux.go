package udpx

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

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
	binding    *binding
	gate       neighbourGate
	neighbours socketNeighbours
	icmp       *errorQueue // nil unless WatchICMP was called
}

func openNative(s Sockets, cfg LinkConfig) (Link, error) {
	l := &socketLink{fd: -1, mtu: mtuProbe{fd: -1}}
	if err := l.open(s, cfg); err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}

func (l *socketLink) open(s Sockets, cfg LinkConfig) (err error) {
	ip := cfg.Addr.Addr()
	l.info = LinkInfo{Name: "sockets", MaxDatagram: maxDatagram, RecvBufferAsked: s.RecvBuffer}
	l.v6, l.wildcard = !ip.Is4(), !ip.IsValid() || ip.IsUnspecified()
	l.fd, err = newSocket(l.v6, s.Interface)
	if errors.Is(err, unix.EAFNOSUPPORT) && !ip.IsValid() {
		l.v6 = false
		l.fallBack("IPv4 only: this kernel has no IPv6")
		l.fd, err = newSocket(false, s.Interface)
	}
	if err != nil {
		return err
	}
	l.zones.fd = l.fd
	if err := l.configure(s, cfg); err != nil {
		return err
	}
	if err := l.bind(cfg); err != nil {
		return fmt.Errorf("bind %s: %w", bindName(cfg.Addr), err)
	}
	if err := l.openProbe(s.Interface); err != nil {
		return err
	}
	l.openGate(s.Interface)
	l.binding = followInterface(uintptr(l.fd), s.Interface, func() {
		_ = unix.Shutdown(l.fd, unix.SHUT_RD) // It fails with ENOTCONN, and yet makes the socket readable.
	})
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
		err = os.NewSyscallError("set IPV6_V6ONLY", unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0))
	}
	if err == nil && iface != "" {
		err = bindToInterface(uintptr(fd), v6, iface)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func (l *socketLink) set(level, option, value int) error {
	return unix.SetsockoptInt(l.fd, level, option, value)
}

func (l *socketLink) configure(s Sockets, cfg LinkConfig) error {
	for _, o := range []struct {
		wanted        bool
		name          string
		level, option int
	}{
		{true, "SO_TIMESTAMPNS", unix.SOL_SOCKET, unix.SO_TIMESTAMPNS},
		{true, "SO_BROADCAST", unix.SOL_SOCKET, unix.SO_BROADCAST},
		{true, "IP_RECVTOS", unix.SOL_IP, unix.IP_RECVTOS},
		{l.v6, "IPV6_RECVTCLASS", unix.SOL_IPV6, unix.IPV6_RECVTCLASS},
		{l.wildcard, "IP_PKTINFO", unix.SOL_IP, unix.IP_PKTINFO},
		{l.wildcard && l.v6, "IPV6_RECVPKTINFO", unix.SOL_IPV6, unix.IPV6_RECVPKTINFO},
	} {
		if !o.wanted {
			continue
		}
		if err := l.set(o.level, o.option, 1); err != nil {
			l.fallBack(fmt.Sprintf("no %s: %v", o.name, err))
		}
	}
	l.info.ECN = true // Every kernel that the link runs on has the two options for it.
	if err := s.setOptions(uintptr(l.fd), l.v6, cfg); err != nil {
		return err
	}
	l.tx.dscp = s.DSCP
	ownGroupsOnly(uintptr(l.fd))
	if cfg.DontFragment {
		if err := dontFragment(uintptr(l.fd), l.v6); err != nil {
			return err
		}
	}

	// The forcing options pass net.core.rmem_max, given CAP_NET_ADMIN.
	if l.set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, s.RecvBuffer) != nil {
		_ = l.set(unix.SOL_SOCKET, unix.SO_RCVBUF, s.RecvBuffer)
	}
	if l.set(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, s.SendBuffer) != nil {
		_ = l.set(unix.SOL_SOCKET, unix.SO_SNDBUF, s.SendBuffer)
	}
	l.info.RecvBuffer = grantedRecvBuffer(uintptr(l.fd), s.RecvBuffer)

	if !s.NoGSO {
		err := l.set(unix.SOL_UDP, unix.UDP_SEGMENT, 0)
		l.info.GSO = err == nil
		if err != nil {
			l.fallBack(fmt.Sprintf("no GSO, which needs Linux 4.18: %v", err))
		}
	}
	if !s.NoGRO {
		err := l.set(unix.SOL_UDP, unix.UDP_GRO, 1)
		l.info.GRO = err == nil
		if err != nil {
			l.fallBack(fmt.Sprintf("no GRO, which needs Linux 5.0: %v", err))
		}
	}
	return nil
}

func (l *socketLink) fallBack(reason string) {
	l.info.Fallback = strings.TrimPrefix(l.info.Fallback+"; "+reason, "; ")
}

func (l *socketLink) bind(cfg LinkConfig) error {
	var sa sockaddr
	size, err := sa.set(cfg.Addr, l.v6, &l.zones)
	if err != nil {
		return err
	}
	// Context 0 shares its port only once it has it. So it never joins the
	// sockets of another endpoint, but fails like any second bind.
	if cfg.Context > 0 {
		if err := l.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1); err != nil {
			return err
		}
	}
	if err := sa.call(unix.SYS_BIND, l.fd, size); err != nil {
		return err
	}
	if err := sa.ofSocket(l.fd); err != nil {
		return err
	}
	l.info.LocalAddr = sa.get(&l.zones)
	switch {
	case cfg.Context > 0:
		return l.steer(cfg)
	case cfg.Contexts > 1:
		return l.set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
	}
	return nil
}

// steer gives the port's sockets, which the kernel numbers in the order bound,
// a program that picks one by a byte of the payload. A load past the end of a
// datagram makes the program return 0.
func (l *socketLink) steer(cfg LinkConfig) error {
	code := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: uint32(cfg.ContextOffset)},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: uint32(cfg.Context), Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_A},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
	}
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	err := unix.SetsockoptSockFprog(l.fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program)
	return os.NewSyscallError("set SO_ATTACH_REUSEPORT_CBPF", err)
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

func (l *socketLink) JoinGroup(group netip.Addr, iface string) error {
	return l.membership(group, iface, true)
}

func (l *socketLink) LeaveGroup(group netip.Addr, iface string) error {
	return l.membership(group, iface, false)
}

func (l *socketLink) membership(group netip.Addr, iface string, join bool) error {
	if err := checkGroup(group, l.info.LocalAddr.Addr()); err != nil {
		return err
	}
	if iface == "" {
		iface = group.Zone()
	}
	index, err := l.zones.index(iface)
	if err != nil {
		return err
	}
	if err := setMembership(l.fd, group, index, join); err != nil {
		return err
	}
	l.binding.noteGroup(group, iface, join)
	return nil
}

func setMembership(fd int, group netip.Addr, index uint32, join bool) error {
	option4, option6 := unix.IP_DROP_MEMBERSHIP, unix.IPV6_LEAVE_GROUP
	if join {
		option4, option6 = unix.IP_ADD_MEMBERSHIP, unix.IPV6_JOIN_GROUP
	}
	if group.Is4() {
		return unix.SetsockoptIPMreqn(fd, unix.SOL_IP, option4, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)})
	}
	return unix.SetsockoptIPv6Mreq(fd, unix.SOL_IPV6, option6, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: index})
}

func (l *socketLink) Info() LinkInfo {
	info := l.info
	if note := l.tx.noGSO.describe(); note != "" {
		info.Fallback = strings.TrimPrefix(info.Fallback+"; "+note, "; ")
	}
	return info
}

func (l *socketLink) Stats() LinkStats {
	if l.fd >= 0 {
		// The kernel's count has 32 bits, and takes a train for one.
		l.stats.RxDropped += uint64(socketDrops(l.fd) - uint32(l.stats.RxDropped))
	}
	return l.stats
}

func (l *socketLink) Close() error {
	if l.fd < 0 {
		return nil
	}
	l.Stats()
	l.unwatch()
	l.binding.close()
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
