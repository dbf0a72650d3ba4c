package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/rpc"

	"github.com/quic-go/quic-go"
	"github.com/xtaci/kcp-go/v5"
)

// A byteStream is a peer that carries bytes, on which we frame messages.
type byteStream struct {
	listen func(job) (addr net.Addr, accept func() (io.ReadWriter, error), err error)
	dial   func(job) (io.ReadWriter, error)
}

const streamBuffer = 64 << 10

func (s byteStream) run(j job, m *meter) error {
	if j.Server {
		return s.serve(j, m)
	}
	for range max(j.Flows, 1) {
		conn, err := s.dial(j)
		if err != nil {
			return err
		}
		if j.Pattern == ping {
			m.spawn(func() error { return pingOver(conn, j, m) })
		} else {
			m.spawn(func() error { return sendFrames(conn, j) })
		}
	}
	m.ready(greeting{})
	select {}
}

func (s byteStream) serve(j job, m *meter) error {
	addr, accept, err := s.listen(j)
	if err != nil {
		return err
	}
	m.ready(greeting{Addr: netip.MustParseAddrPort(addr.String())})
	for {
		conn, err := accept()
		if err != nil {
			return err
		}
		if j.Pattern == ping {
			m.spawn(func() error { return echoOver(conn, j) })
		} else {
			m.spawn(func() error { return receiveFrames(conn, j, m) })
		}
	}
}

func pingOver(conn io.ReadWriter, j job, m *meter) error {
	buf := payload(j.Size)
	return m.timeTrips(func() error {
		if _, err := conn.Write(buf); err != nil {
			return err
		}
		_, err := io.ReadFull(conn, buf)
		return err
	})
}

func echoOver(conn io.ReadWriter, j job) error {
	buf := payload(j.Size)
	for {
		if _, err := io.ReadFull(conn, buf); err != nil {
			return err
		}
		if _, err := conn.Write(buf); err != nil {
			return err
		}
	}
}

func sendFrames(conn io.Writer, j job) error {
	frame := payload(4 + j.Size)
	binary.BigEndian.PutUint32(frame, uint32(j.Size))
	for w := bufio.NewWriterSize(conn, streamBuffer); ; {
		if _, err := w.Write(frame); err != nil {
			return err
		}
	}
}

func receiveFrames(conn io.Reader, j job, m *meter) error {
	r, flow := bufio.NewReaderSize(conn, streamBuffer), m.newFlow()
	header, buf := make([]byte, 4), payload(j.Size)
	batch := max(1, streamBuffer/j.Size)
	for {
		for range batch {
			if _, err := io.ReadFull(r, header); err != nil {
				return err
			}
			if size := binary.BigEndian.Uint32(header); size != uint32(j.Size) {
				return fmt.Errorf("a frame of %d bytes, want %d", size, j.Size)
			}
			if _, err := io.ReadFull(r, buf); err != nil {
				return err
			}
		}
		m.count(batch, batch*j.Size)
		flow.Add(int64(batch * j.Size))
	}
}

// tcp is Go's own, with Nagle's algorithm off as Go has it by default.
var tcp = byteStream{
	listen: func(j job) (net.Addr, func() (io.ReadWriter, error), error) {
		l, err := j.listenTCP(j.bindAddr())
		if err != nil {
			return nil, nil, err
		}
		return l.Addr(), func() (io.ReadWriter, error) {
			conn, err := l.Accept()
			if err != nil || !j.Poll {
				return conn, err
			}
			return spinning(conn)
		}, nil
	},
	dial: func(j job) (io.ReadWriter, error) {
		conn, err := j.dialTCP(j.Peer.Addr.String())
		if err != nil || !j.Poll {
			return conn, err
		}
		return spinning(conn)
	},
}

// quicConfig opens the flow-control windows from the start, so that they are
// never what limits quic-go.
var quicConfig = &quic.Config{
	InitialStreamReceiveWindow: 32 << 20, MaxStreamReceiveWindow: 32 << 20,
	InitialConnectionReceiveWindow: 32 << 20, MaxConnectionReceiveWindow: 32 << 20,
}

var quicGo = byteStream{
	listen: func(j job) (net.Addr, func() (io.ReadWriter, error), error) {
		cfg, err := serverTLS()
		if err != nil {
			return nil, nil, err
		}
		l, err := quic.ListenAddr(j.bindAddr(), cfg, quicConfig)
		if err != nil {
			return nil, nil, err
		}
		return l.Addr(), func() (io.ReadWriter, error) {
			conn, err := l.Accept(context.Background())
			if err != nil {
				return nil, err
			}
			return conn.AcceptStream(context.Background())
		}, nil
	},
	dial: func(j job) (io.ReadWriter, error) {
		conn, err := quic.DialAddr(context.Background(), j.Peer.Addr.String(), clientTLS(), quicConfig)
		if err != nil {
			return nil, err
		}
		return conn.OpenStream()
	},
}

const socketBuffer = 4 << 20

// kcpGo runs without encryption or error correction, in its fastest mode.
var kcpGo = byteStream{
	listen: func(j job) (net.Addr, func() (io.ReadWriter, error), error) {
		l, err := kcp.ListenWithOptions(j.bindAddr(), nil, 0, 0)
		if err != nil {
			return nil, nil, err
		}
		return l.Addr(), func() (io.ReadWriter, error) {
			s, err := l.AcceptKCP()
			if err != nil {
				return nil, err
			}
			return tuneKCP(s), nil
		}, errors.Join(l.SetReadBuffer(socketBuffer), l.SetWriteBuffer(socketBuffer))
	},
	dial: func(j job) (io.ReadWriter, error) {
		s, err := kcp.DialWithOptions(j.Peer.Addr.String(), nil, 0, 0)
		if err != nil {
			return nil, err
		}
		return tuneKCP(s), errors.Join(s.SetReadBuffer(socketBuffer), s.SetWriteBuffer(socketBuffer))
	},
}

func tuneKCP(s *kcp.UDPSession) *kcp.UDPSession {
	s.SetNoDelay(1, 10, 2, 1)
	s.SetWindowSize(1024, 1024)
	s.SetMtu(maxPayload)
	return s
}

// maxPayload is the largest UDP payload on the host pair.
const maxPayload = 1500 - 20 - 8

// Echo is the service that net/rpc calls.
type Echo struct{}

// Echo returns the request.
func (Echo) Echo(request []byte, reply *[]byte) error {
	*reply = request
	return nil
}

// runNetRPC has all callers share one TCP connection.
func runNetRPC(j job, m *meter) error {
	if j.Server {
		l, err := net.Listen("tcp", j.bindAddr())
		err = errors.Join(err, rpc.Register(Echo{}))
		if err != nil {
			return err
		}
		m.ready(greeting{Addr: l.Addr().(*net.TCPAddr).AddrPort()})
		rpc.Accept(l)
		return errors.New("the listener failed")
	}
	client, err := rpc.Dial("tcp", j.Peer.Addr.String())
	if err != nil {
		return err
	}
	for range j.Flows {
		request, reply := payload(j.Size), payload(j.Size)
		m.spawn(func() error {
			return m.timeTrips(func() error { return client.Call("Echo.Echo", request, &reply) })
		})
	}
	m.ready(greeting{})
	select {}
}
