//go:build linux || darwin || windows

package udpx

import (
	"os"
	"runtime"
	"syscall"
)

func setsockopt(fd uintptr, level, name, value int) error {
	return os.NewSyscallError("setsockopt", syscall.SetsockoptInt(handle(fd), level, name, value))
}

// setIPOption sets an option for each family that the socket sends. Linux keeps the
// IPv4 options of an IPv6 socket apart. macOS refuses them, and Windows takes them
// only while the socket is dual-stack.
func setIPOption(fd uintptr, v6 bool, option4, option6, value int) error {
	err := setsockopt(fd, syscall.IPPROTO_IP, option4, value)
	if v6 && (err == nil || runtime.GOOS != "linux") {
		err = setsockopt(fd, syscall.IPPROTO_IPV6, option6, value)
	}
	return err
}

func setMulticastTTL(fd uintptr, v6 bool, ttl int) error {
	return setIPOption(fd, v6, syscall.IP_MULTICAST_TTL, syscall.IPV6_MULTICAST_HOPS, ttl)
}

func reuseAddr(fd uintptr) error { return setsockopt(fd, syscall.SOL_SOCKET, reuseOption, 1) }
