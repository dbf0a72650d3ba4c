package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A rawSocket is a connected, non-blocking socket that the runtime knows nothing
// of. Its calls spin until they succeed, which is the least a packet can cost.
type rawSocket int

func (s rawSocket) spin(trap uintptr, p unsafe.Pointer, n int) (int, error) {
	for {
		r, _, errno := syscall.RawSyscall6(trap, uintptr(s), uintptr(p), uintptr(n), 0, 0, 0)
		if errno != unix.EAGAIN && errno != unix.EINTR {
			return result(r, errno)
		}
	}
}

func result(n uintptr, errno syscall.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func (s rawSocket) Read(b []byte) (int, error) {
	n, err := s.spin(unix.SYS_RECVFROM, unsafe.Pointer(&b[0]), len(b))
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (s rawSocket) Write(b []byte) (int, error) {
	return s.spin(unix.SYS_SENDTO, unsafe.Pointer(&b[0]), len(b))
}

// An unconnected is a rawSocket that names the peer in each call and learns the
// sender of each datagram, as an endpoint with many peers must.
type unconnected struct {
	rawSocket
	peer unix.RawSockaddrInet4
}

func (s *unconnected) Read(b []byte) (int, error) {
	size := uint32(unix.SizeofSockaddrInet4)
	for {
		n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.rawSocket), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
			0, uintptr(unsafe.Pointer(&s.peer)), uintptr(unsafe.Pointer(&size)))
		if errno != unix.EAGAIN && errno != unix.EINTR {
			return result(n, errno)
		}
	}
}

func (s *unconnected) Write(b []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s.rawSocket), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		0, uintptr(unsafe.Pointer(&s.peer)), unix.SizeofSockaddrInet4)
	return result(n, errno)
}

// spinning takes a TCP connection out of the runtime's poller.
func spinning(conn net.Conn) (io.ReadWriter, error) {
	defer conn.Close()
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	var dupErr error
	err = raw.Control(func(old uintptr) { fd, dupErr = unix.Dup(int(old)) })
	return rawSocket(fd), errors.Join(err, dupErr)
}

// congestionControl returns a Control function that picks TCP's algorithm, or
// nil for the system's.
func congestionControl(name string) func(_, _ string, c syscall.RawConn) error {
	if name == "" {
		return nil
	}
	return func(_, _ string, c syscall.RawConn) (err error) {
		return errors.Join(c.Control(func(fd uintptr) {
			err = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
			if err != nil {
				err = fmt.Errorf("choose %s: %w", name, err)
			}
		}), err)
	}
}

// runRawUDP is the ceiling: no reliability, no order, no flow control.
func runRawUDP(j job, m *meter) error {
	s, peer, err := openRawUDP(j, m)
	if err != nil {
		return err
	}
	var conn io.ReadWriter = s
	if j.Variant == "unconnected" {
		u := &unconnected{s, unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: peer.Addr}}
		binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&u.peer.Port))[:], uint16(peer.Port))
		conn = u
	} else if err := unix.Connect(int(s), peer); err != nil {
		return err
	}
	switch {
	case j.Pattern == ping && j.Server:
		return echoOver(conn, j)
	case j.Pattern == ping:
		return pingOver(conn, j, m)
	}

	// Large messages go as trains of full datagrams, small ones a datagram each.
	size, count := j.Size, 64
	if size > maxPayload {
		size, count = 44*maxPayload, 4
		if err := useTrains(int(s)); err != nil {
			return err
		}
	}
	type mmsghdr struct {
		unix.Msghdr
		n uint32
	}
	batch := make([]mmsghdr, count)
	for i := range batch {
		batch[i].Iov = &unix.Iovec{Base: &payload(size)[0]}
		batch[i].Iov.SetLen(size)
		batch[i].SetIovlen(1)
	}
	for !j.Server {
		if _, err := s.spin(unix.SYS_SENDMMSG, unsafe.Pointer(&batch[0]), count); err != nil {
			return err
		}
	}
	for {
		n, err := s.spin(unix.SYS_RECVMMSG, unsafe.Pointer(&batch[0]), count)
		if err != nil {
			return err
		}
		bytes := 0
		for _, msg := range batch[:n] {
			bytes += int(msg.n)
		}
		m.count(n, bytes)
	}
}

func openRawUDP(j job, m *meter) (rawSocket, *unix.SockaddrInet4, error) {
	const port = 7000
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return 0, nil, err
	}
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer),
	); err != nil {
		return 0, nil, err
	}
	var peer unix.Sockaddr
	if j.Server {
		if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: j.Local[0].As4(), Port: port}); err != nil {
			return 0, nil, err
		}
		m.ready(greeting{Addr: netip.AddrPortFrom(j.Local[0], port)})
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, peer, err = unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK)
		}
	} else {
		peer = &unix.SockaddrInet4{Addr: j.Peer.Addr.Addr().As4(), Port: port}
		m.ready(greeting{})
	}
	addr, _ := peer.(*unix.SockaddrInet4)
	return rawSocket(fd), addr, errors.Join(err, unix.SetNonblock(fd, true))
}

func cpuTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // every kernel has this clock
	return time.Duration(t.Nano())
}
