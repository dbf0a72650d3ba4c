package hostnet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"
	"maps"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

func netlinkSocket(protocol int) (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	return fd, os.NewSyscallError("socket", err)
}

// EachAttr yields the type and value of each netlink attribute in b, until one is malformed.
func EachAttr(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.SizeofRtAttr {
			size, kind := int(native.Uint16(b)), native.Uint16(b[2:])&^unix.NLA_F_NESTED
			if size < unix.SizeofRtAttr || size > len(b) || !yield(kind, b[unix.SizeofRtAttr:size]) {
				return
			}
			b = b[min((size+3)&^3, len(b)):]
		}
	}
}

// Attrs holds netlink attributes by type.
type Attrs map[uint16][]byte

// ParseAttrs returns the attributes in b, which point into it.
func ParseAttrs(b []byte) Attrs { return maps.Collect(EachAttr(b)) }

// Number returns an integer attribute of any width, or zero if there is none.
func (a Attrs) Number(kind uint16) int {
	switch b := a[kind]; len(b) {
	case 2:
		return int(native.Uint16(b))
	case 4:
		return int(native.Uint32(b))
	case 8:
		return int(native.Uint64(b))
	}
	return 0
}

// News is a netlink socket on which the kernel announces changes.
type News struct {
	fd        int
	file      *os.File // owns fd
	following sync.WaitGroup
}

// Subscribe listens to some groups of a protocol, in the thread's namespace.
func Subscribe(protocol int, groups ...int) (*News, error) {
	fd, err := netlinkSocket(protocol)
	if err != nil {
		return nil, err
	}
	addr := unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, g := range groups {
		addr.Groups |= 1 << (g - 1)
	}
	if err := unix.Bind(fd, &addr); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return &News{fd: fd, file: os.NewFile(uintptr(fd), "netlink")}, nil
}

// Follow calls handle, on a goroutine of its own, with each batch of events since
// Subscribe. A nil batch says that some were lost. Those that were queued then are
// dropped too, or they would undo what handle finds by reading the tables anew.
func (n *News) Follow(handle func([]syscall.NetlinkMessage)) {
	const maxBatch = 1024
	conn, _ := n.file.SyscallConn() // It fails only for a nil file.
	buf := make([]byte, 64<<10)
	drain := func(uintptr) (stop bool) {
		var batch []syscall.NetlinkMessage
		lost := false
		for {
			size, err := unix.Read(n.fd, buf)
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				break
			}
			events, malformed := syscall.ParseNetlinkMessage(bytes.Clone(buf[:max(size, 0)]))
			batch = append(batch, events...)
			if lost || err != nil || malformed != nil || len(batch) > maxBatch {
				batch, lost = nil, true
			}
		}
		if batch != nil || lost {
			handle(batch)
		}
		return false
	}
	n.following.Go(func() { _ = conn.Read(drain) }) // It returns once the file is closed.
}

// Close waits for a call of handle to return. A nil n has nothing to close.
func (n *News) Close() {
	if n != nil {
		_ = n.file.Close()
		n.following.Wait()
	}
}

// FollowInterface calls renewed with the index of each new interface that gets the
// name, in the thread's namespace, if it can hear of them. stop waits for such a call to return.
func FollowInterface(name string, renewed func(index uint32)) (stop func()) {
	n, err := Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK)
	if err != nil {
		return func() {}
	}
	last, _ := InterfaceIndex(n.fd, name)
	n.Follow(func([]syscall.NetlinkMessage) {
		if index, err := InterfaceIndex(n.fd, name); err == nil && index != last {
			last = index
			renewed(index)
		}
	})
	return n.Close
}

// InterfaceIndex looks a name up in the namespace of the socket fd.
func InterfaceIndex(fd int, name string) (uint32, error) {
	req, err := unix.NewIfreq(name)
	if err != nil {
		return 0, err
	}
	err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, req)
	return req.Uint32(), err
}
