package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

func (l *socketLink) bind() (err error) {
	addr := l.cfg.Addr
	// Context 0 shares its port only once it has it. So it never joins the
	// sockets of another endpoint, but fails like any second bind.
	switch {
	case l.cfg.Context > 0:
		err = sharePort(l.fd, true)
	case l.cfg.Contexts > 1 && l.emulated:
		addr, err = l.shareIfFree()
	}
	if err != nil {
		return err
	}
	err = l.callWith(unix.SYS_BIND, l.fd, addr)
	tookOver := errors.Is(err, unix.EADDRINUSE) && l.cfg.Context == 0 && l.bindVacated()
	if err != nil && !tookOver {
		return err
	}
	l.info.LocalAddr = l.boundAddr(l.fd)
	switch {
	case l.cfg.Context > 0:
		l.steer()
	case l.cfg.Contexts > 1:
		return sharePort(l.fd, true)
	}
	return nil
}

// sharePort sets whether other sockets of the same user may bind fd's port.
func sharePort(fd int, share bool) error {
	value := 0
	if share {
		value = 1
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, value); err != nil {
		return fmt.Errorf("%w: %w", os.NewSyscallError("set SO_REUSEPORT", err), errors.ErrUnsupported)
	}
	return nil
}

// shareIfFree is for gVisor, which reads SO_REUSEPORT only at the bind. Another
// socket finds out that the port is free, and its address is returned.
func (l *socketLink) shareIfFree() (netip.AddrPort, error) {
	fd, err := newSocket(l.v6, l.cfg.Interface)
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer unix.Close(fd)
	err = cmp.Or(l.callWith(unix.SYS_BIND, fd, l.cfg.Addr), sharePort(l.fd, true))
	return l.boundAddr(fd), err
}

// bindVacated binds a port that has only the connected sockets of a link that has vacated it.
//
// The kernel would as gladly let us share it with a listener, so we count those:
// first so as not to take any of its datagrams, and again in case one raced us.
func (l *socketLink) bindVacated() (bound bool) {
	listening, connected := hostnet.CountUDPSockets(l.cfg.Addr)
	if listening > 0 || connected == 0 {
		return l.callWith(unix.SYS_BIND, l.fd, l.cfg.Addr) == nil // Whoever had the port may have closed it since.
	}
	if sharePort(l.fd, true) != nil || l.callWith(unix.SYS_BIND, l.fd, l.cfg.Addr) != nil || sharePort(l.fd, false) != nil {
		return false
	}
	// At a specific address we have joined the group of the connected sockets, in
	// which contexts would have the wrong numbers. Binding to a device, even the
	// same or none, takes a socket out of its group.
	if !l.wildcard {
		device, _ := unix.GetsockoptString(l.fd, unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		if unix.BindToDevice(l.fd, device) != nil && l.cfg.Contexts > 1 {
			return false
		}
	}
	// In IPv6 the later contexts join the oldest socket's group, and not ours.
	if !l.wildcard && l.v6 && l.cfg.Contexts > 1 {
		l.info.fallBack("every datagram may arrive at context 0, which took over a vacated port at one IPv6 address")
	}
	listening, _ = hostnet.CountUDPSockets(l.cfg.Addr)
	return listening <= 1
}

// steer gives the port's sockets, which the kernel numbers in the order bound,
// a program that picks one by a byte of the payload. A load past the end of a
// datagram makes the program return 0.
func (l *socketLink) steer() {
	code := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: uint32(l.cfg.ContextOffset)},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: uint32(l.cfg.Context), Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_A},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
	}
	program := unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}
	err := unix.SetsockoptSockFprog(l.fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program)
	if err == nil && l.emulated {
		err = errors.New("this kernel ignores it")
	}
	if err != nil {
		l.info.fallBack(fmt.Sprintf("a datagram may arrive at any context: no SO_ATTACH_REUSEPORT_CBPF: %v", err))
	}
}
