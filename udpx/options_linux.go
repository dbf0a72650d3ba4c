package udpx

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// An option is a socket option with its value.
type option struct{ level, name, value int }

func (l *socketLink) set(level, name, value int) error {
	return unix.SetsockoptInt(l.fd, level, name, value)
}

// setForRecv sets an option that every socket which the link reads must have.
func (l *socketLink) setForRecv(level, name, value int) error {
	err := l.set(level, name, value)
	if err == nil {
		l.recvOptions = append(l.recvOptions, option{level, name, value})
		l.kept.each(func(fd int) { _ = unix.SetsockoptInt(fd, level, name, value) })
	}
	return err
}

// want turns an option on, or else notes what the link lacks without it.
func (l *socketLink) want(level, name int, lacking string) (granted bool) {
	err := l.setForRecv(level, name, 1)
	if err != nil {
		l.info.fallBack(fmt.Sprintf("%s: %v", lacking, err))
	}
	return err == nil
}

// configure fails only for what the user asked for. A sandbox may refuse any
// other option, and the link then works without it.
func (l *socketLink) configure() error {
	if err := l.cfg.setOptions(uintptr(l.fd), l.v6); err != nil {
		return err
	}
	if l.cfg.DontFragment {
		l.mayFragment = forbidFragments(uintptr(l.fd), l.v6, &l.info)
	}
	l.want(unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, "no SO_TIMESTAMPNS")
	l.want(unix.SOL_SOCKET, unix.SO_BROADCAST, "no SO_BROADCAST")
	l.info.ECN = l.want(unix.SOL_IP, unix.IP_RECVTOS, "no IP_RECVTOS")
	if l.v6 {
		l.info.ECN = l.want(unix.SOL_IPV6, unix.IPV6_RECVTCLASS, "no IPV6_RECVTCLASS") && l.info.ECN
	}
	if l.wildcard {
		l.want(unix.SOL_IP, unix.IP_PKTINFO, "no IP_PKTINFO")
	}
	if l.wildcard && l.v6 {
		l.want(unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, "no IPV6_RECVPKTINFO")
	}
	// gVisor accepts every UDP option and acts on none. Linux refuses this value.
	l.emulated = l.set(unix.SOL_UDP, unix.UDP_SEGMENT, -1) == nil
	l.sizeBuffers()
	l.enableOffloads()
	l.dropRefusedBatches()
	return nil
}

func (l *socketLink) sizeBuffers() {
	// The forcing option passes net.core.rmem_max, given CAP_NET_ADMIN.
	if l.setForRecv(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, l.cfg.RecvBuffer) != nil {
		_ = l.setForRecv(unix.SOL_SOCKET, unix.SO_RCVBUF, l.cfg.RecvBuffer)
	}
	hostnet.SetSendBuffer(l.fd, l.cfg.SendBuffer)
	l.info.RecvBuffer = grantedRecvBuffer(uintptr(l.fd), l.cfg.RecvBuffer)
	buffer, _ := unix.GetsockoptInt(l.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	l.gate = neighbourGate{kernel: l, buffer: cmp.Or(buffer, defaultSocketBuffer)}
}

func (l *socketLink) enableOffloads() {
	if l.emulated {
		l.info.fallBack("no GSO or GRO: this kernel ignores UDP options")
		return
	}
	if !l.cfg.NoGSO {
		err := l.set(unix.SOL_UDP, unix.UDP_SEGMENT, 0)
		l.info.GSO = err == nil
		if err != nil {
			l.info.fallBack(fmt.Sprintf("no GSO, which needs Linux 4.18: %v", err))
		}
	}
	if !l.cfg.NoGRO {
		l.info.GRO = l.want(unix.SOL_UDP, unix.UDP_GRO, "no GRO, which needs Linux 5.0")
	}
}

// dropRefusedBatches gives up the batch calls that a sandbox refuses, and reports
// whether it found one. An empty batch can fail for no other reason. A program
// may enter its sandbox after Open, so a batch that fails is a reason to look again.
func (l *socketLink) dropRefusedBatches() (found bool) {
	drop := func(single *bool, name string, trap uintptr) {
		// A receive also reports an ICMP error that is waiting, but only once.
		if _, err := transfer(0, trap, l.fd, nil); *single || err == 0 {
			return
		}
		if _, err := transfer(0, trap, l.fd, nil); isRefusal(err) {
			*single, found = true, true
			l.info.fallBack(fmt.Sprintf("no %s, so each call moves one train: %v", name, err))
		}
	}
	drop(&l.tx.single, "sendmmsg", unix.SYS_SENDMMSG)
	drop(&l.rx.single, "recvmmsg", unix.SYS_RECVMMSG)
	return found
}

// isRefusal reports whether errno is one that sandboxes give for a system call.
func isRefusal(errno unix.Errno) bool {
	return errno.Is(errors.ErrUnsupported) || errno == unix.EPERM || errno == unix.EACCES || errno == unix.EINVAL
}
