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

func answerAll(conn io.ReadWriter, request, reply []byte) {
	for {
		must(io.ReadFull(conn, request))
		must(conn.Write(reply))
	}
}

// pingOver makes the client's round trips, or answers them.
func (p *process) pingOver(conn io.ReadWriter) {
	buf := payload(p.size)
	if p.Server {
		go answerAll(conn, buf, buf)
	} else {
		p.timeTrips(func() { exchange(conn, buf, buf) })
	}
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

func pingOverConns(p *process) { p.eachConn(func(conn net.Conn) { p.pingOver(conn) }) }

func pingOverSpinningConns(p *process) {
	p.eachConn(func(conn net.Conn) { p.pingOver(spinning(conn)) })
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

// timeFlows has each of the client's flows make the call.
func (p *process) timeFlows(call func()) {
	for range p.flows {
		p.timeTrips(call)
	}
}

// echoPieces has a connection for each caller, and writes a request as a net.Buffers.
func echoPieces(p *process) {
	if p.Server {
		reply := payload(p.replySize())
		p.serveEach(func(conn net.Conn) { answerAll(conn, payload(p.size), reply) })
		return
	}
	type caller struct {
		conn   net.Conn
		pieces net.Buffers
		reply  []byte
	}
	pieces := slices.Collect(slices.Chunk(payload(p.size), p.size/max(p.pieces, 1)))
	idle := make(chan *caller, p.flows)
	for range p.flows {
		idle <- &caller{p.dial(), slices.Clone(pieces), payload(p.replySize())}
	}
	p.timeFlows(func() {
		c := <-idle
		request := c.pieces
		copy(request, pieces) // Writing uses them up.
		must(request.WriteTo(c.conn))
		must(io.ReadFull(c.conn, c.reply))
		idle <- c
	})
}
