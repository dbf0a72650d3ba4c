package main

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A rawSocket is a non-blocking socket that the runtime knows nothing of. Its
// calls spin until they succeed, which is the least a packet can cost.
type rawSocket struct {
	fd uintptr
	// An unconnected socket names the peer in each call and learns the sender of
	// each datagram, as an endpoint with many peers must.
	peer    *unix.RawSockaddrInet4
	peerLen uint32
}

// spinning takes a socket out of the runtime's poller.
func spinning(conn net.Conn) *rawSocket {
	defer conn.Close()
	s := new(rawSocket)
	withDescriptor(conn, func(fd int) { s.fd = uintptr(must(unix.Dup(fd))) })
	return s
}

func withDescriptor(conn net.Conn, f func(fd int)) {
	check(must(conn.(syscall.Conn).SyscallConn()).Control(func(fd uintptr) { f(int(fd)) }))
}

// succeeded is false for a system call that must be made again.
func succeeded(errno syscall.Errno) bool {
	if errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR {
		fail(errno)
	}
	return errno == 0
}

func (s *rawSocket) spin(trap uintptr, p unsafe.Pointer, n int) int {
	for {
		r, _, errno := syscall.RawSyscall6(trap, s.fd, uintptr(p), uintptr(n), 0, uintptr(unsafe.Pointer(s.peer)), uintptr(s.peerLen))
		if succeeded(errno) {
			return int(r)
		}
	}
}

func (s *rawSocket) Write(b []byte) (int, error) {
	return s.spin(unix.SYS_SENDTO, unsafe.Pointer(&b[0]), len(b)), nil
}

func (s *rawSocket) Read(b []byte) (int, error) {
	for {
		n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, s.fd, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
			0, uintptr(unsafe.Pointer(s.peer)), uintptr(unsafe.Pointer(&s.peerLen)))
		switch {
		case !succeeded(errno):
		case n == 0:
			return 0, io.EOF
		default:
			return int(n), nil
		}
	}
}

func listenUDP(addr netip.AddrPort) *net.UDPConn {
	conn := must(net.ListenUDP("udp4", net.UDPAddrFromAddrPort(addr)))
	check(conn.SetReadBuffer(socketBuffer))
	check(conn.SetWriteBuffer(socketBuffer))
	return conn
}

const trainPackets = 44

// useTrains turns GSO and GRO on.
func useTrains(fd int) {
	check(unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, maxPayload))
	check(unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1))
}

// runRawUDP is the ceiling: no reliability, no order, no flow control.
func runRawUDP(connected bool) program {
	return func(p *process) {
		p.greetWith(fixedPort)
		s, peer := spinning(listenUDP(p.greeting.Addr)), p.Peer.Addr.Addr()
		if p.Server {
			peer = p.ClientHost
		}
		if connected {
			check(unix.Connect(int(s.fd), &unix.SockaddrInet4{Addr: peer.As4(), Port: fixedPort}))
		} else {
			s.peer, s.peerLen = &unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: peer.As4()}, unix.SizeofSockaddrInet4
			binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&s.peer.Port))[:], fixedPort)
		}
		if p.oneWay {
			go p.flood(s)
		} else {
			p.echoOver(s)
		}
	}
}

// flood moves large messages as trains of full datagrams, and small ones as a datagram each.
func (p *process) flood(s *rawSocket) {
	size, count := p.size, 64
	if size > maxPayload {
		size, count = trainPackets*maxPayload, 4
		useTrains(int(s.fd))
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
	for !p.Server {
		s.spin(unix.SYS_SENDMMSG, unsafe.Pointer(&batch[0]), count)
	}
	for {
		n, bytes := s.spin(unix.SYS_RECVMMSG, unsafe.Pointer(&batch[0]), count), 0
		for _, msg := range batch[:n] {
			bytes += int(msg.n)
		}
		p.count(n, bytes)
	}
}

func cpuTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // every kernel has this clock
	return time.Duration(t.Nano())
}

// The bare loop is the least that moving messages over UDP sockets can cost: GSO,
// GRO, a header on each packet, a copy on each side, and no protocol. The receiver
// asks for each message, so that its buffer never overflows. A lost packet stops it.

const (
	bareHeader  = 32
	bareData    = maxPayload - bareHeader
	bareBacklog = socketBuffer * 3 / 4
)

func runBareLoop(p *process) {
	conn := listenUDP(p.Local)
	withDescriptor(conn, useTrains)
	p.greetWith(conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	message, opening := payload(p.replySize()), 0
	if !p.Server {
		opening = min(max(p.flows, p.window), max(1, bareBacklog/len(message)))
	}
	if p.Server == p.oneWay {
		go p.receiveBare(conn, message, p.Peer.Addr, opening)
	} else {
		go sendBare(conn, message, p.Peer.Addr, opening)
	}
}

// sendBare sends the message to a peer so many times unasked, and then to whoever asks.
func sendBare(conn *net.UDPConn, message []byte, to netip.AddrPort, unasked int) {
	for train := make([]byte, trainPackets*maxPayload); ; unasked-- {
		if unasked <= 0 {
			_, to = readFrom(conn, train)
		}
		for offset := 0; offset < len(message); {
			used := 0
			for used < len(train) && offset < len(message) {
				binary.LittleEndian.PutUint64(train[used:], uint64(offset))
				n := copy(train[used+bareHeader:][:bareData], message[offset:])
				offset += n
				used += bareHeader + n
			}
			must(conn.WriteToUDPAddrPort(train[:used], to))
		}
	}
}

// receiveBare asks a peer for so many messages, and then for another after each that arrives.
func (m *meter) receiveBare(conn *net.UDPConn, message []byte, from netip.AddrPort, wanted int) {
	for train, request := make([]byte, 1<<16), payload(small); ; {
		for ; wanted > 0; wanted-- {
			must(conn.WriteToUDPAddrPort(request, from))
		}
		var n int
		n, from = readFrom(conn, train)
		for at := 0; at < n; at += maxPayload {
			offset := int(binary.LittleEndian.Uint64(train[at:]))
			offset += copy(message[offset:], train[at+bareHeader:min(n, at+maxPayload)])
			if offset == len(message) {
				m.count(1, len(message))
				wanted++
			}
		}
	}
}

func readFrom(conn *net.UDPConn, b []byte) (int, netip.AddrPort) {
	n, from, err := conn.ReadFromUDPAddrPort(b)
	check(err)
	return n, from
}
