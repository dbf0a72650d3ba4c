package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// shutDownAfter ends what Listen and Dial open during the test.
func shutDownAfter(t *testing.T) {
	t.Cleanup(func() { _ = Shutdown(t.Context()) }) // That context has ended, so it does not wait.
}

func listenIn(t *testing.T, h *testnet.Host, lc ListenConfig, addr string) (ln net.Listener) {
	t.Helper()
	shutDownAfter(t)
	var err error
	h.Do(func() { ln, err = lc.Listen(t.Context(), addr) })
	check(t, err)
	return ln
}

func dialIn(t *testing.T, h *testnet.Host, d Dialer, addr string) (c net.Conn, err error) {
	shutDownAfter(t)
	h.Do(func() { c, err = d.DialContext(patient(t), "tcp", addr) })
	if err == nil {
		t.Cleanup(func() { discard(c) })
	}
	return c, err
}

// accept returns the other end of c, once bytes have gone both ways.
func accept(t *testing.T, ln net.Listener, c net.Conn) net.Conn {
	t.Helper()
	s := must(ln.Accept())
	t.Cleanup(func() { discard(s) })
	transfer(t, c, s, []byte("there"))
	transfer(t, s, c, []byte("and back"))
	return s
}

func at(ip netip.Addr) string { return netip.AddrPortFrom(ip, 9000).String() }

// serveNames has every name resolve to some addresses. Without any, the server is silent.
func serveNames(t *testing.T, h *testnet.Host, ips ...netip.Addr) {
	var server net.PacketConn
	h.Do(func() { server = must(net.ListenPacket("udp", "127.0.0.1:0")) })
	old := net.DefaultResolver
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (c net.Conn, err error) {
		h.Do(func() { c, err = net.DialUDP("udp", nil, server.LocalAddr().(*net.UDPAddr)) })
		return c, err
	}}
	t.Cleanup(func() {
		net.DefaultResolver = old
		server.Close()
	})
	go func() {
		for query := make([]byte, 1500); len(ips) > 0; {
			_, from, err := server.ReadFrom(query)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(answerQuery(query, ips), from) // The resolver asks again.
		}
	}()
}

// answerQuery returns a DNS reply with those of the addresses that are of the type asked for.
func answerQuery(query []byte, ips []netip.Addr) []byte {
	const headerLen, typeA = 12, 1
	end := headerLen
	for query[end] != 0 {
		end += 1 + int(query[end])
	}
	typeAndClass := query[end+1:][:4]
	reply := append([]byte{query[0], query[1], 0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, query[headerLen:end+5]...)
	for _, ip := range ips {
		if ip.Is4() == (binary.BigEndian.Uint16(typeAndClass) == typeA) {
			reply[7]++
			reply = append(append(reply, 0xc0, headerLen), typeAndClass...)
			reply = append(append(reply, 0, 0, 0, 60, 0, byte(ip.BitLen()/8)), ip.AsSlice()...)
		}
	}
	return reply
}

func TestDialTriesEveryAddressOfAName(t *testing.T) {
	for _, listens := range []int{0, 1, 2} {
		t.Run(fmt.Sprint("address ", listens), func(t *testing.T) {
			p := testnet.NewPair(t, testnet.Config{Rails: 2, StaticNeighbours: true})
			second, _ := p.B.AddAddrs()
			ips := []netip.Addr{p.B.IPv4, second, p.B.IPv6}
			p.Rail(1).Partition()
			serveNames(t, p.A, append([]netip.Addr{p.B.NICs[1].IPv4, p.B.NICs[1].IPv6}, ips...)...)
			ln := listenIn(t, p.B, ListenConfig{}, at(ips[listens]))
			c, err := dialIn(t, p.A, Dialer{}, "service.test.:9000")
			check(t, err)
			accept(t, ln, c)
			if got := c.RemoteAddr().String(); got != at(ips[listens]) {
				t.Errorf("the connection is with %s", got)
			}
		})
	}
}

func TestDialReportsALookupThatTimesOut(t *testing.T) {
	h := testnet.NewHost(t)
	serveNames(t, h)
	shutDownAfter(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	var err error
	h.Do(func() { _, err = Dial(ctx, "service.test.:9000") })
	wantOpError(t, err, "dial", true)
	if _, ok := errors.AsType[*net.DNSError](err); !ok {
		t.Errorf("got %v, want a *net.DNSError", err)
	}
}

func TestDialWithNoRouteFailsAsTCPDoes(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Middle: true})
	p.Router().Reject(p.B.IPv4, false)
	p.Router().Reject(p.B.IPv6, false)
	alone := testnet.NewHost(t)
	for name, from := range map[string]*testnet.Host{"its own host": alone, "a router": p.A} {
		for _, to := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
			var tcpErr error
			from.Do(func() { _, tcpErr = net.Dial("tcp", at(to)) })
			want, _ := errors.AsType[syscall.Errno](tcpErr)
			if _, err := dialIn(t, from, Dialer{}, at(to)); !errors.Is(err, want) {
				t.Errorf("%s has no route to %v: got %v, and TCP %v", name, to, err, tcpErr)
			}
		}
	}
}

func TestDialStaysInTheCallersNamespace(t *testing.T) {
	for _, h := range []*testnet.Host{testnet.NewHost(t), testnet.NewHost(t)} {
		ln := listenIn(t, h, ListenConfig{}, "127.0.0.1:9000")
		check(t, ln.(*listener).SetDeadline(time.Now().Add(patience)))
		c, err := dialIn(t, h, Dialer{}, "127.0.0.1:9000")
		check(t, err)
		accept(t, ln, c)
	}
}

func TestWildcardTakesBothFamiliesAndShowsTheAddressDialled(t *testing.T) {
	for _, wildcard := range []string{":9000", "0.0.0.0:9000", "[::]:9000"} {
		t.Run(wildcard, func(t *testing.T) {
			p := testnet.NewPair(t, testnet.Config{})
			v4, v6 := p.B.AddAddrs()
			ln := listenIn(t, p.B, ListenConfig{}, wildcard)
			for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6, v4, v6} {
				c, err := dialIn(t, p.A, Dialer{}, at(ip))
				check(t, err)
				s := accept(t, ln, c)
				if s.LocalAddr().(*net.TCPAddr).String() != at(ip) || s.RemoteAddr().String() != c.LocalAddr().String() {
					t.Errorf("%v dialled %v, and the server sees %v and %v", c.LocalAddr(), ip, s.RemoteAddr(), s.LocalAddr())
				}
			}
		})
	}
}

func isTCP(c net.Conn) bool {
	_, ok := c.(*net.TCPConn)
	return ok
}

func TestAlsoTCPAcceptsBothKinds(t *testing.T) {
	h := testnet.NewHost(t)
	ln := listenIn(t, h, ListenConfig{AlsoTCP: true}, "127.0.0.1:0")
	addr := ln.Addr().String()
	var old net.Conn
	h.Do(func() { old = must(net.Dial("tcp", addr)) })
	defer old.Close()
	overTCP := accept(t, ln, old)
	c, err := dialIn(t, h, Dialer{FallbackTCP: never}, addr)
	check(t, err)
	if s := accept(t, ln, c); isTCP(c) || isTCP(s) || !isTCP(overTCP) {
		t.Errorf("got a %T and a %T for a dial, and a %T for TCP's", c, s, overTCP)
	}

	check(t, ln.Close())
	transfer(t, old, overTCP, []byte("it outlives its listener"))
	h.Do(func() { _, err = net.Dial("tcp", addr) })
	wantOpError(t, err, "dial", false, syscall.ECONNREFUSED)
}

func TestAlsoTCPFailsWholeIfTheTCPPortIsTaken(t *testing.T) {
	h := testnet.NewHost(t)
	shutDownAfter(t)
	h.Do(func() {
		defer must(net.Listen("tcp", ":9000")).Close()
		wantOpError(t, second((&ListenConfig{AlsoTCP: true}).Listen(t.Context(), ":9000")), "listen", false, syscall.EADDRINUSE)
		must(Listen(":9000"))
	})
}

func TestFallbackTCP(t *testing.T) {
	// Where the port is closed, only the refusal can start TCP's attempt in time.
	for name, wait := range map[string]time.Duration{"UDP is refused": never, "UDP is dropped": 20 * time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			h := testnet.NewHost(t)
			var ln net.Listener
			h.Do(func() { ln = must(net.Listen("tcp", "127.0.0.1:0")) })
			defer ln.Close()
			addr := ln.Addr().String()
			if wait != never {
				h.Do(func() {
					silent := must(net.ListenPacket("udp", addr))
					t.Cleanup(func() { silent.Close() })
				})
			}
			// The second dial would never get to TCP if it did not try that first.
			for _, wait := range []time.Duration{wait, never} {
				c, err := dialIn(t, h, Dialer{FallbackTCP: wait}, addr)
				check(t, err)
				accept(t, ln, c)
			}

			check(t, ln.Close())
			if wait == never {
				wantOpError(t, second(dialIn(t, h, Dialer{FallbackTCP: wait}, addr)), "dial", false, syscall.ECONNREFUSED)
				ln = listenIn(t, h, ListenConfig{AlsoTCP: true}, addr)
				if c := must(dialIn(t, h, Dialer{FallbackTCP: wait}, addr)); isTCP(c) {
					t.Error("TCP is still tried first, after it has failed")
				}
			}
		})
	}
}

func TestListenersDeadline(t *testing.T) {
	r := newRig(t, rxd.Config{})
	ln := r.ln.(interface{ SetDeadline(time.Time) error })
	blocked := make(chan error)
	go func() { blocked <- second(r.ln.Accept()) }()
	check(t, ln.SetDeadline(time.Now().Add(10*time.Millisecond)))
	wantOpError(t, <-blocked, "accept", true, os.ErrDeadlineExceeded)

	c := must(r.client.Dial(patient(t), r.addr()))
	wantOpError(t, second(r.ln.Accept()), "accept", true, os.ErrDeadlineExceeded)
	check(t, ln.SetDeadline(time.Time{}))
	accept(t, r.ln, c)
	check(t, r.ln.Close())
	wantOpError(t, ln.SetDeadline(time.Time{}), "set", false, net.ErrClosed)
}
