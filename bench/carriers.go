package main

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"

	"github.com/quic-go/quic-go"
	"github.com/xtaci/kcp-go/v5"

	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

// A carrier makes connections, so that one program can run on any of them.
type carrier interface {
	Listen() (net.Listener, error)
	Dial(ctx context.Context, addr string) (net.Conn, error)
}

// serve listens, and gives the listener to a server.
func (p *process) serve(server func(net.Listener) error) {
	l := must(p.conns.Listen())
	p.greetWith(netip.MustParseAddrPort(l.Addr().String()).Port())
	go func() { check(server(l)) }()
}

// serveEach handles each connection on a goroutine of its own.
func (p *process) serveEach(handle func(net.Conn)) {
	p.serve(func(l net.Listener) error {
		for {
			go handle(must(l.Accept()))
		}
	})
}

func (p *process) dial() net.Conn { return must(p.conns.Dial(background, p.Peer.Addr.String())) }

// openStream opens a transport as stream.Listen and stream.Dial do, with the
// default settings, so that its counters can be reported.
func openStream(p *process) carrier {
	var cfg rxd.Config
	if p.Server {
		cfg.Addr = p.Local.String()
	}
	t := must(stream.Open(cfg))
	p.watch(t.Endpoint())
	return t
}

func tlsConfig() *tls.Config {
	cfg := testca.Group()
	cfg.NextProtos = []string{"bench"}
	return cfg
}

// A tcpCarrier is Go's own TCP, with Nagle's algorithm off as Go has it by default.
type tcpCarrier struct {
	*process
	congestionControl string // empty: the system's
}

func tcpWith(congestionControl string) func(*process) carrier {
	return func(p *process) carrier { return tcpCarrier{p, congestionControl} }
}

func (c tcpCarrier) Listen() (net.Listener, error) {
	l, err := (&net.ListenConfig{Control: c.control}).Listen(background, "tcp", c.Local.String())
	if err != nil || !c.sealed {
		return l, err
	}
	return tls.NewListener(l, tlsConfig()), nil
}

func (c tcpCarrier) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := (&net.Dialer{Control: c.control}).DialContext(ctx, "tcp", addr)
	if err != nil || !c.sealed {
		return conn, err
	}
	return tls.Client(conn, tlsConfig()), nil
}

// A quicCarrier makes each connection one stream of a QUIC connection.
type quicCarrier struct{ *process }

func openQUIC(p *process) carrier { return quicCarrier{p} }

// quicConfig opens the flow-control windows from the start, so that they are
// never what limits quic-go.
var quicConfig = &quic.Config{
	InitialStreamReceiveWindow: 32 << 20, MaxStreamReceiveWindow: 32 << 20,
	InitialConnectionReceiveWindow: 32 << 20, MaxConnectionReceiveWindow: 32 << 20,
}

type quicListener struct{ *quic.Listener }

type quicConn struct {
	*quic.Conn
	*quic.Stream
}

func (c quicCarrier) Listen() (net.Listener, error) {
	l, err := quic.ListenAddr(c.Local.String(), tlsConfig(), quicConfig)
	return quicListener{l}, err
}

func (l quicListener) Accept() (net.Conn, error) {
	conn := must(l.Listener.Accept(background))
	s, err := conn.AcceptStream(background)
	return quicConn{conn, s}, err
}

func (quicCarrier) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn := must(quic.DialAddr(ctx, addr, tlsConfig(), quicConfig))
	s, err := conn.OpenStream()
	return quicConn{conn, s}, err
}

const (
	socketBuffer = 4 << 20
	maxPayload   = 1500 - 20 - 8 // of UDP, on the host pair
)

// A kcpCarrier runs without encryption or error correction, in its fastest mode.
type kcpCarrier struct{ *process }

func openKCP(p *process) carrier { return kcpCarrier{p} }

type kcpListener struct{ *kcp.Listener }

func (c kcpCarrier) Listen() (net.Listener, error) {
	l := must(kcp.ListenWithOptions(c.Local.String(), nil, 0, 0))
	return kcpListener{l}, errors.Join(l.SetReadBuffer(socketBuffer), l.SetWriteBuffer(socketBuffer))
}

func (l kcpListener) Accept() (net.Conn, error) { return tuneKCP(must(l.AcceptKCP())), nil }

func (kcpCarrier) Dial(_ context.Context, addr string) (net.Conn, error) {
	s := tuneKCP(must(kcp.DialWithOptions(addr, nil, 0, 0)))
	return s, errors.Join(s.SetReadBuffer(socketBuffer), s.SetWriteBuffer(socketBuffer))
}

func tuneKCP(s *kcp.UDPSession) *kcp.UDPSession {
	s.SetNoDelay(1, 10, 2, 1)
	s.SetWindowSize(1024, 1024)
	s.SetMtu(maxPayload)
	return s
}
