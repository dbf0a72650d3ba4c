package udpx

import (
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func dontFragment(fd uintptr, v6 bool) error {
	level, option := unix.IPPROTO_IP, unix.IP_DONTFRAG
	if v6 {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_DONTFRAG
	}
	if err := unix.SetsockoptInt(int(fd), level, option, 1); err != nil {
		return os.NewSyscallError("forbid fragmentation", err)
	}
	if !v6 || darwinMajor() >= macOS15 {
		return nil
	}
	if v6Only, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY); v6Only == 0 {
		return errIPv4Fragments
	}
	return nil
}

// macOS15 is the first version of Darwin whose IPV6_DONTFRAG covers IPv4 too.
const macOS15 = 24

// darwinMajor returns zero if the system does not say.
func darwinMajor() int {
	release, _ := unix.Sysctl("kern.osrelease")
	major, _, _ := strings.Cut(release, ".")
	n, _ := strconv.Atoi(major)
	return n
}

func bindToInterface(fd uintptr, v6 bool, name string) error {
	level, option := unix.IPPROTO_IP, unix.IP_BOUND_IF
	if v6 {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_BOUND_IF
	}
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	return unix.SetsockoptInt(int(fd), level, option, ifi.Index)
}
