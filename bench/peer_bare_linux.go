package main

import (
	"encoding/binary"
	"net"
	"net/netip"
)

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
