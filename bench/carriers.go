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
type carrier struct {
	Listen func(addr string) (net.Listener, error)
	Dial   func(ctx context.Context, addr string) (net.Conn, error)
}

// serve listens, and gives the listener to a server.
func (p *process) serve(server func(net.Listener) error) {
	l := must(p.conns.Listen(p.Local.String()))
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
// default settings, so that its packets can be counted.
func (p *process) openStream() *carrier {
	var cfg rxd.Config
	if p.Server {
		cfg.Addr = p.Local.String()
	}
	t := must(stream.Open(cfg))
	p.watch(t.Endpoint())
	return &carrier{func(string) (net.Listener, error) { return t.Listen() }, t.Dial}
}

func tlsConfig() *tls.Config {
	cfg := testca.Group()
	cfg.NextProtos = []string{"bench"}
	return cfg
}

// tcpCarrier is Go's own TCP, with Nagle's algorithm off as Go has it by default.
var tcpCarrier = &carrier{
	Listen: func(addr string) (net.Listener, error) { return net.Listen("tcp", addr) },
	Dial: func(ctx context.Context, addr string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	},
}

var tlsCarrier = &carrier{
	Listen: func(addr string) (net.Listener, error) { return tls.Listen("tcp", addr, tlsConfig()) },
	Dial: func(ctx context.Context, addr string) (net.Conn, error) {
		return tls.Client(must(tcpCarrier.Dial(ctx, addr)), tlsConfig()), nil
	},
}

// quicConfig opens the flow-control windows from the start, so that they are
// never what limits quic-go.
var quicConfig = &quic.Config{
	InitialStreamReceiveWindow: 32 << 20, MaxStreamReceiveWindow: 32 << 20,
	InitialConnectionReceiveWindow: 32 << 20, MaxConnectionReceiveWindow: 32 << 20,
}

type quicListener struct{ *quic.Listener }

// A quicConn is the one stream of a QUIC connection.
type quicConn struct {
	*quic.Conn
	*quic.Stream
}

func listenQUIC(addr string) (net.Listener, error) {
	l, err := quic.ListenAddr(addr, tlsConfig(), quicConfig)
	return quicListener{l}, err
}

func (l quicListener) Accept() (net.Conn, error) {
	conn := must(l.Listener.Accept(background))
	s, err := conn.AcceptStream(background)
	return quicConn{conn, s}, err
}

func dialQUIC(ctx context.Context, addr string) (net.Conn, error) {
	conn := must(quic.DialAddr(ctx, addr, tlsConfig(), quicConfig))
	s, err := conn.OpenStream()
	return quicConn{conn, s}, err
}

const (
	socketBuffer = 4 << 20
	maxPayload   = 1500 - 20 - 8 // of UDP, on the host pair
)

type kcpListener struct{ *kcp.Listener }

func listenKCP(addr string) (net.Listener, error) {
	l := must(kcp.ListenWithOptions(addr, nil, 0, 0))
	return kcpListener{l}, errors.Join(l.SetReadBuffer(socketBuffer), l.SetWriteBuffer(socketBuffer))
}

func (l kcpListener) Accept() (net.Conn, error) { return tuneKCP(must(l.AcceptKCP())), nil }

func dialKCP(_ context.Context, addr string) (net.Conn, error) {
	s := tuneKCP(must(kcp.DialWithOptions(addr, nil, 0, 0)))
	return s, errors.Join(s.SetReadBuffer(socketBuffer), s.SetWriteBuffer(socketBuffer))
}

// tuneKCP chooses the fastest mode. There is no encryption or error correction.
func tuneKCP(s *kcp.UDPSession) *kcp.UDPSession {
	s.SetNoDelay(1, 10, 2, 1)
	s.SetWindowSize(1024, 1024)
	s.SetMtu(maxPayload)
	return s
}
