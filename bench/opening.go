package main

import (
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

// An opening is timed from a peer with no session to the echo of a first message,
// because a TLS client thinks itself done before the server has checked it.

func openSessions(p *process) {
	e := p.open()
	buf := payload(p.size)
	recv := rxd.Op{Kind: rxd.OpRecv, Peer: e.peer, Buf: buf}
	if p.Server {
		// The client's Disconnect may overtake its ack. It notices if an echo is missing.
		repeat(func() { _ = e.Send(background, must(e.Do(background, recv)).Peer, buf) })
		return
	}
	repeat(func() {
		start := time.Now()
		check(e.Send(background, e.peer, buf))
		must(e.Do(background, recv))
		p.trip(time.Since(start), 0)
		check(e.Disconnect(e.peer))
	})
}

// openTLSConns uses the certificates and the settings that rxd does.
func openTLSConns(p *process) {
	cfg := testca.Group()
	cfg.ClientAuth, cfg.ClientCAs, cfg.SessionTicketsDisabled = tls.RequireAndVerifyClientCert, cfg.RootCAs, true
	if p.Server {
		p.serveEach(func(raw net.Conn) {
			conn, buf := tls.Server(raw, cfg), make([]byte, p.size)
			defer conn.Close()
			must(io.ReadFull(conn, buf))
			must(conn.Write(buf))
			_, _ = conn.Read(buf) // It waits for the client to close.
		})
		return
	}
	buf := payload(p.size)
	repeat(func() {
		start := time.Now()
		raw := must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(p.Peer.Addr)))
		exchange(tls.Client(raw, cfg), buf, buf)
		p.trip(time.Since(start), 0)
		_ = raw.SetLinger(0) // Otherwise the ports would run out.
		_ = raw.Close()
	})
}
