package main

import (
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
)

// An opening is timed from a peer with no session to the echo of a first message,
// because a TLS client thinks itself done before the server has checked it.

func openingCase() benchCase {
	plain := job{Pattern: ping, Size: 64}
	sealed, certified := plain, plain
	sealed.Sealed, certified.Certified = true, true
	return benchCase{
		name: "open", title: "a new session and its first 64 B round trip", metric: p50,
		contenders: []contender{
			certified.by("rxd-open").named("rxd-tls"), plain.by("tls-open").named("tcp-tls"),
			sealed.by("rxd-open").named("rxd-sealed"), plain.by("rxd-open").named("rxd"),
		},
	}
}

func runRXDOpenings(j job, m *meter) error {
	e, err := openEndpoint(j, m, j.config())
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: e.LocalAddr()})
	buf := payload(j.Size)
	for j.Server {
		got, err := e.Do(background, rxd.Op{Kind: rxd.OpRecv, Peer: av.Any, Buf: buf})
		if err != nil {
			return err
		}
		// The client's Disconnect may overtake its ack. It notices if an echo is missing.
		_ = e.Send(background, got.Peer, buf)
	}
	for {
		start := time.Now()
		if err := e.Send(background, e.peer, buf); err != nil {
			return err
		}
		if _, err := e.Do(background, rxd.Op{Kind: rxd.OpRecv, Peer: e.peer, Buf: buf}); err != nil {
			return err
		}
		m.trip(time.Since(start))
		if err := e.Disconnect(e.peer); err != nil {
			return err
		}
	}
}

// runTLSOpenings uses the certificates and the settings that rxd does.
func runTLSOpenings(j job, m *meter) error {
	cfg := testca.Group()
	cfg.ClientAuth, cfg.ClientCAs, cfg.SessionTicketsDisabled = tls.RequireAndVerifyClientCert, cfg.RootCAs, true
	if j.Server {
		return serveTLSOpenings(j, m, cfg)
	}
	m.ready(greeting{})
	buf := payload(j.Size)
	for {
		start := time.Now()
		raw, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(j.Peer.Addr))
		if err != nil {
			return err
		}
		conn := tls.Client(raw, cfg)
		if _, err := conn.Write(buf); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, buf); err != nil {
			return err
		}
		m.trip(time.Since(start))
		_ = raw.SetLinger(0) // Otherwise the ports would run out.
		_ = raw.Close()
	}
}

func serveTLSOpenings(j job, m *meter, cfg *tls.Config) error {
	l, err := tls.Listen("tcp", j.bindAddr(), cfg)
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: l.Addr().(*net.TCPAddr).AddrPort()})
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			buf := make([]byte, j.Size)
			if _, err := io.ReadFull(conn, buf); err == nil {
				_, _ = conn.Write(buf)
				_, _ = conn.Read(buf) // It waits for the client to close.
			}
		}()
	}
}
