package main

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"slices"
)

// The programs in this file know only net.Conn, and are the same on every carrier.

func exchange(conn io.ReadWriter, request, reply []byte) {
	must(conn.Write(request))
	must(io.ReadFull(conn, reply))
}

// eachConn has each of the client's flows connect, and runs f at both ends.
func (p *process) eachConn(f func(net.Conn)) {
	if p.Server {
		p.serveEach(f)
	}
	for range p.callees() {
		go f(p.dial())
	}
}

// echoOverConns has a connection for each caller.
func echoOverConns(p *process) {
	p.eachConn(func(conn net.Conn) {
		if p.poll {
			p.echoOver(spinning(conn))
		} else {
			p.echoOver(conn)
		}
	})
}

// echoOver makes the client's round trips, or answers them.
func (p *process) echoOver(conn io.ReadWriter) {
	request, reply := payload(p.size), payload(p.replySize())
	switch {
	case p.Server:
		repeat(func() {
			must(io.ReadFull(conn, request))
			must(conn.Write(reply))
		})
	case p.pieces == 0:
		p.timeTrips(func() { exchange(conn, request, reply) })
	default:
		pieces := slices.Collect(slices.Chunk(request, p.size/p.pieces))
		room := make(net.Buffers, 0, len(pieces))
		p.timeTrips(func() {
			unsent := append(room, pieces...) // Writing uses them up.
			must(unsent.WriteTo(conn))
			must(io.ReadFull(conn, reply))
		})
	}
}

const streamBuffer = 64 << 10

// sendFrames sends messages one way, each after its length.
func sendFrames(p *process) {
	p.eachConn(func(conn net.Conn) {
		if p.Server {
			p.receiveFrames(conn, p.size)
			return
		}
		frame := payload(4 + p.size)
		binary.BigEndian.PutUint32(frame, uint32(p.size))
		for w := bufio.NewWriterSize(conn, streamBuffer); ; {
			must(w.Write(frame))
		}
	})
}

func (m *meter) receiveFrames(conn io.Reader, size int) {
	r, flow := bufio.NewReaderSize(conn, streamBuffer), m.newFlow()
	header, buf := make([]byte, 4), payload(size)
	batch := max(1, streamBuffer/size)
	for {
		for range batch {
			must(io.ReadFull(r, header))
			checkLen(int(binary.BigEndian.Uint32(header)), size)
			must(io.ReadFull(r, buf))
		}
		m.count(batch, batch*size)
		flow.Add(int64(batch * size))
	}
}

// upload sends bytes with no framing.
func upload(p *process) {
	buf := payload(p.size)
	p.eachConn(func(conn net.Conn) {
		for p.Server {
			p.count(0, must(conn.Read(buf)))
		}
		for {
			must(conn.Write(buf))
		}
	})
}
