package udpx

import "golang.org/x/sys/unix"

type handle = int

const reuseOption = unix.SO_REUSEADDR

// dontFragment also makes the kernel ignore the path MTU that ICMP has taught
// it, so that the caller can probe up to the interface's.
func dontFragment(fd uintptr, v6 bool) error {
	err := setIPOption(fd, v6, unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE) // Both families number it alike.
	if err == nil && v6 {
		err = setsockopt(fd, unix.SOL_IPV6, unix.IPV6_DONTFRAG, 1)
	}
	return err
}

func setTrafficClass(fd uintptr, v6 bool, class int) error {
	return setIPOption(fd, v6, unix.IP_TOS, unix.IPV6_TCLASS, class)
}

func bindToInterface(fd uintptr, _ bool, name string) error {
	if len(name) >= unix.IFNAMSIZ {
		return unix.ENODEV // The kernel would cut it short.
	}
	return unix.BindToDevice(int(fd), name)
}

// setLinuxOptions keeps out the multicast groups that other sockets have joined,
// which in IPv6 needs Linux 4.20.
func setLinuxOptions(fd uintptr, freeBind bool) {
	if freeBind {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_FREEBIND, 1) // Without it, bind says what is wrong.
	}
	_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_MULTICAST_ALL, 0)
	_ = unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL, 0)
}

// grantedRecvBuffer returns about how much payload the socket holds. Linux
// reports twice that, because it charges a datagram's overhead too.
func grantedRecvBuffer(fd uintptr, asked int) int {
	size, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return asked
	}
	return size / 2
}
