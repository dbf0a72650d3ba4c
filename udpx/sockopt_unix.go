//go:build linux || darwin

package udpx

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// setIPOption sets an option for each family that the socket sends. Linux keeps
// the IPv4 options of a dual-stack socket apart, and macOS refuses them.
func setIPOption(fd uintptr, v6 bool, option4, option6, value int) error {
	if v6 {
		err := unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, option6, value)
		if err != nil || runtime.GOOS == "darwin" {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, option4, value))
}

func setTrafficClass(fd uintptr, v6 bool, class int) error {
	return setIPOption(fd, v6, unix.IP_TOS, unix.IPV6_TCLASS, class)
}

func setMulticastTTL(fd uintptr, v6 bool, ttl int) error {
	return setIPOption(fd, v6, unix.IP_MULTICAST_TTL, unix.IPV6_MULTICAST_HOPS, ttl)
}

func reuseAddr(fd uintptr) error {
	option := unix.SO_REUSEADDR
	if runtime.GOOS == "darwin" {
		option = unix.SO_REUSEPORT // There the other does not let two sockets have one wildcard.
	}
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, option, 1))
}
