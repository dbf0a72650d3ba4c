package udpx

// This file has all of the package's unsafe code: the kernel's structures, and
// the system calls that take them. None of the calls blocks, so they skip the
// scheduler's bookkeeping. Those of the data path use package syscall, which is
// two stack frames nearer the kernel: after a system call, the processor's
// defences make it mispredict every return.

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mmsghdr is struct mmsghdr.
type mmsghdr struct {
	hdr unix.Msghdr
	len uint32
}

// A sockaddr holds a struct sockaddr_in or a struct sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

var native = binary.NativeEndian

// set stores addr for a socket of the given family and returns its size. An
// unset IP is stored as the wildcard.
func (sa *sockaddr) set(addr netip.AddrPort, v6 bool, z *zones) (uint32, error) {
	*sa = sockaddr{}
	ip := addr.Addr()
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	bytes := ip.As16()
	if !v6 {
		if ip.Is6() {
			return 0, fmt.Errorf("an IPv4 socket cannot reach an IPv6 address: %w", unix.EAFNOSUPPORT)
		}
		native.PutUint16(sa[:], unix.AF_INET)
		copy(sa[4:8], bytes[12:])
		return unix.SizeofSockaddrInet4, nil
	}
	native.PutUint16(sa[:], unix.AF_INET6)
	copy(sa[8:24], bytes[:])
	index, err := z.index(ip.Zone())
	native.PutUint32(sa[24:], index)
	return unix.SizeofSockaddrInet6, err
}

func (sa *sockaddr) get(z *zones) netip.AddrPort {
	port := binary.BigEndian.Uint16(sa[2:])
	if native.Uint16(sa[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), port)
	}
	ip := netip.AddrFrom16([16]byte(sa[8:])).Unmap()
	if index := native.Uint32(sa[24:]); index != 0 {
		ip = ip.WithZone(z.name(index))
	}
	return netip.AddrPortFrom(ip, port)
}

// callWith binds or connects fd, which is of the link's family.
func (l *socketLink) callWith(trap uintptr, fd int, addr netip.AddrPort) error {
	var sa sockaddr
	size, err := sa.set(addr, l.v6, &l.zones)
	if err != nil {
		return err
	}
	if _, _, errno := unix.Syscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(size)); errno != 0 {
		return errno
	}
	return nil
}

// boundAddr is getsockname, which cannot fail on an open socket.
func (l *socketLink) boundAddr(fd int) netip.AddrPort {
	var sa sockaddr
	size := uint32(len(sa))
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)))
	return sa.get(&l.zones)
}

// A control holds the control messages of one datagram or train. The most that
// arrive are a timestamp, a segment size, two packet infos and a traffic class; an
// ICMP error has its description in place of the segment size.
type control struct {
	_     [0]unix.Cmsghdr // for its alignment
	bytes [224]byte
}

const cmsgAlign = int(unsafe.Sizeof(uintptr(0))) - 1

// put starts a message at offset at. It returns the message's zeroed data and
// the offset of the next.
func (c *control) put(at int, level, kind int32, size int) (data []byte, next int) {
	h := (*unix.Cmsghdr)(unsafe.Pointer(&c.bytes[at]))
	h.Level, h.Type = level, kind
	h.SetLen(unix.SizeofCmsghdr + size)
	data = c.bytes[at+unix.SizeofCmsghdr:][:size]
	clear(data)
	return data, (at + unix.SizeofCmsghdr + size + cmsgAlign) &^ cmsgAlign
}

// at returns the message that the kernel wrote at an offset.
func (c *control) at(at int) (level, kind int32, data []byte, next int) {
	h := (*unix.Cmsghdr)(unsafe.Pointer(&c.bytes[at]))
	end := at + int(h.Len)
	return h.Level, h.Type, c.bytes[at+unix.SizeofCmsghdr : end], (end + cmsgAlign) &^ cmsgAlign
}

// timespecNanos decodes the data of an SCM_TIMESTAMPNS message.
func timespecNanos(data []byte) int64 {
	return (*unix.Timespec)(unsafe.Pointer(&data[:unsafe.Sizeof(unix.Timespec{})][0])).Nano()
}

func setIovec(v *unix.Iovec, b []byte) {
	v.Base = unsafe.SliceData(b)
	v.SetLen(len(b))
}

// transfer sends or receives msgs, by the cheaper call single if there is only one.
func transfer(single, batch uintptr, fd int, msgs []mmsghdr) (int, unix.Errno) {
	if len(msgs) == 1 {
		n, _, errno := syscall.RawSyscall6(single, uintptr(fd), uintptr(unsafe.Pointer(&msgs[0].hdr)), 0, 0, 0, 0)
		msgs[0].len = uint32(n)
		return 1, errno
	}
	n, _, errno := syscall.RawSyscall6(batch, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(msgs))), uintptr(len(msgs)), 0, 0, 0)
	return int(n), errno
}

func sendto(fd int, m *unix.Msghdr) unix.Errno {
	_, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(m.Iov.Base)), uintptr(m.Iov.Len),
		0, uintptr(unsafe.Pointer(m.Name)), uintptr(m.Namelen))
	return errno
}

// recvError takes one entry from the socket's error queue.
func recvError(fd int, m *unix.Msghdr) (int, unix.Errno) {
	n, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(m)), unix.MSG_ERRQUEUE)
	return int(n), errno
}

// socketDrops returns how much the socket has dropped, or 0 before Linux 4.12.
func socketDrops(fd int) uint32 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info[unix.SK_MEMINFO_DROPS]
}
