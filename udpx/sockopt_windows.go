package udpx

import (
	"errors"
	"os"

	"golang.org/x/sys/windows"
)

// optionDontFragment is both IP_DONTFRAGMENT and IPV6_DONTFRAG in ws2ipdef.h.
const optionDontFragment = 14

func dontFragment(fd uintptr, v6 bool) error {
	// An IPv6 socket takes the IPv4 option only while it is dual-stack.
	err := windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_IP, optionDontFragment, 1)
	if v6 {
		err = windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_IPV6, optionDontFragment, 1)
	}
	return os.NewSyscallError("forbid fragmentation", err)
}

func bindToInterface(uintptr, bool, string) error { return errors.ErrUnsupported }

// setTrafficClass fails, because Windows would take the option and ignore it.
func setTrafficClass(uintptr, bool, int) error { return errors.ErrUnsupported }

func setMulticastTTL(fd uintptr, v6 bool, ttl int) error {
	err := windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_IP, windows.IP_MULTICAST_TTL, ttl)
	if v6 {
		err = windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_IPV6, windows.IPV6_MULTICAST_HOPS, ttl)
	}
	return os.NewSyscallError("setsockopt", err)
}

func reuseAddr(fd uintptr) error {
	return os.NewSyscallError("setsockopt", windows.SetsockoptInt(windows.Handle(fd), windows.SOL_SOCKET, windows.SO_REUSEADDR, 1))
}
