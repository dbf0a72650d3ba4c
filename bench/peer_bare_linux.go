package main

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// The bare loop is the least that moving messages over UDP sockets can cost: GSO,
// GRO, a header on each packet, a copy on each side, and no protocol. The receiver
// asks for each message, so that its buffer never overflows. A lost packet stops it.

const (
	bareHeader  = 32
	bareData    = maxPayload - bareHeader
	bareTrain   = 44 // packets
	bareBacklog = socketBuffer * 3 / 4
)

func runBareLoop(j job, m *meter) error {
	conn, err := openBare(j)
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: conn.LocalAddr().(*net.UDPAddr).AddrPort()})
	message := payload(j.replySize())
	depth := min(max(j.Flows, j.Window, 1), max(1, bareBacklog/len(message)))
	switch sends := j.Server != (j.Pattern == stream); {
	case sends && j.Server:
		return sendBare(conn, message, netip.AddrPort{}, 0)
	case sends:
		return sendBare(conn, message, j.Peer.Addr, depth)
	case j.Server:
		return receiveBare(conn, m, message, netip.AddrPort{}, 0)
	}
	return receiveBare(conn, m, message, j.Peer.Addr, depth)
}

func openBare(j job) (*net.UDPConn, error) {
	conn, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(j.Local[0], 0)))
	if err != nil {
		return nil, err
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var offloadErr error
	err = raw.Control(func(fd uintptr) { offloadErr = useTrains(int(fd)) })
	return conn, errors.Join(err, offloadErr, conn.SetReadBuffer(socketBuffer), conn.SetWriteBuffer(socketBuffer))
}

// useTrains turns GSO and GRO on.
func useTrains(fd int) error {
	return errors.Join(
		unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, maxPayload),
		unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1),
	)
}

// sendBare sends the message to a peer so many times unasked, and then to whoever asks.
func sendBare(conn *net.UDPConn, message []byte, to netip.AddrPort, unasked int) (err error) {
	for train := make([]byte, bareTrain*maxPayload); err == nil; unasked-- {
		if unasked <= 0 {
			_, to, err = conn.ReadFromUDPAddrPort(train)
		}
		for offset := 0; offset < len(message) && err == nil; {
			used := 0
			for used < len(train) && offset < len(message) {
				binary.LittleEndian.PutUint64(train[used:], uint64(offset))
				n := copy(train[used+bareHeader:][:bareData], message[offset:])
				offset += n
				used += bareHeader + n
			}
			_, err = conn.WriteToUDPAddrPort(train[:used], to)
		}
	}
	return err
}

// receiveBare asks a peer for so many messages, and then for another after each that arrives.
func receiveBare(conn *net.UDPConn, m *meter, message []byte, from netip.AddrPort, wanted int) (err error) {
	for train, request := make([]byte, 1<<16), payload(small); err == nil; {
		for ; wanted > 0 && err == nil; wanted-- {
			_, err = conn.WriteToUDPAddrPort(request, from)
		}
		var n int
		if err == nil {
			n, from, err = conn.ReadFromUDPAddrPort(train)
		}
		for at := 0; at < n; at += maxPayload {
			offset := int(binary.LittleEndian.Uint64(train[at:]))
			offset += copy(message[offset:], train[at+bareHeader:min(n, at+maxPayload)])
			if offset == len(message) {
				m.count(1, len(message))
				wanted++
			}
		}
	}
	return err
}
