package udpx

import (
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

type handle = int

// reuseOption is not SO_REUSEADDR, which here does not let two sockets have one wildcard.
const reuseOption = unix.SO_REUSEPORT

func dontFragment(fd uintptr, v6 bool) error {
	const macOS15 = 24 // the first version of Darwin whose IPV6_DONTFRAG covers IPv4 too
	if err := setIPOption(fd, v6, unix.IP_DONTFRAG, unix.IPV6_DONTFRAG, 1); err != nil {
		return err
	}
	major := 0 // It stays so if the system does not say.
	release, _ := unix.Sysctl("kern.osrelease")
	_, _ = fmt.Sscanf(release, "%d.", &major)
	if v6Only, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY); v6 && v6Only == 0 && major < macOS15 {
		return errIPv4Fragments
	}
	return nil
}

func setTrafficClass(fd uintptr, v6 bool, class int) error {
	return setIPOption(fd, v6, unix.IP_TOS, unix.IPV6_TCLASS, class)
}

func bindToInterface(fd uintptr, v6 bool, name string) error {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	return setIPOption(fd, v6, unix.IP_BOUND_IF, unix.IPV6_BOUND_IF, ifi.Index)
}
