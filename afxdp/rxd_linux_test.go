package afxdp

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A spy is a driver that remembers its link.
type spy struct {
	udpx.Driver
	link udpx.Link
}

func (s *spy) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	s.link, err = s.Driver.Open(cfg)
	return s.link, err
}

// onePort is a driver whose links have no spare ports. Random loss can make a
// route look dead, and a short test could be over before its session came back to XDP.
type onePort struct{ udpx.Driver }

func (d onePort) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	l, err := d.Driver.Open(cfg)
	if err != nil {
		return nil, err
	}
	return onePortLink{l}, nil
}

type onePortLink struct{ udpx.Link }

func (l onePortLink) Unwrap() udpx.Link       { return l.Link }
func (onePortLink) OpenPort() (uint16, error) { return 0, errors.ErrUnsupported }
func (onePortLink) ClosePort(uint16)          {}

func openRxd(t *testing.T, h host, cfg rxd.Config, d udpx.Driver, addr netip.AddrPort) (ep *rxd.Endpoint) {
	t.Helper()
	cfg.Driver, cfg.Addr = d, addr.String()
	var err error
	h.Do(func() { ep, err = rxd.Open(cfg) })
	must(t, err)
	t.Cleanup(func() { _ = ep.Close() })
	return ep
}

const largestEcho = 2 << 20

// serveEcho sends every message back, until the test ends.
func serveEcho(t *testing.T, ep *rxd.Endpoint) {
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	wg.Go(func() {
		buf := make([]byte, largestEcho)
		for t.Context().Err() == nil {
			// A failure shows at the client, as a missing echo.
			if n, from, err := ep.Recv(t.Context(), buf); err == nil {
				_ = ep.Send(t.Context(), from, buf[:n])
			}
		}
	})
}

// echo has messages of many sizes echoed by server, and compares every byte.
// It returns the link, which it has closed.
func echo(t *testing.T, h host, d udpx.Driver, local netip.Addr, server netip.AddrPort, largest int) udpx.Link {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	s := &spy{Driver: d}
	ep := openRxd(t, h, rxd.Config{}, s, netip.AddrPortFrom(local, 0))
	peer, err := ep.AV().Insert(server)
	must(t, err)
	buf := make([]byte, largest)
	roundTrip := func(size int) {
		data := linktest.Pattern(size, size)
		must(t, ep.Send(ctx, peer, data))
		n, _, err := ep.Recv(ctx, buf)
		must(t, err)
		if !bytes.Equal(buf[:n], data) {
			t.Fatalf("the echo of %d bytes has %d or different ones", size, n)
		}
	}
	// The link sends by its socket until it has heard of the next hop. On one
	// processor, a busy transfer can keep that news waiting for milliseconds.
	if _, isXDP := s.link.(*link); isXDP {
		linktest.Until(t, "a datagram to leave by XDP", func() bool {
			roundTrip(1)
			time.Sleep(time.Millisecond)
			stats := ep.Stats().Link
			return stats.TxPackets > stats.Extra["tx_socket_packets"]
		})
	}
	for size := largest; size > 0; size = size * 2 / 3 {
		roundTrip(size)
	}
	must(t, ep.Shutdown(ctx))
	return s.link
}

// wantMostlyFramed checks that nine in ten of a link's datagrams went by XDP, each
// way. Those that it chose to send by the socket, as bulk, count too.
func wantMostlyFramed(t *testing.T, s udpx.LinkStats) {
	t.Helper()
	tx, rx, bulk := s.TxPackets-s.Extra["tx_socket_packets"], s.RxPackets-s.Extra["rx_socket_packets"], s.Extra["tx_bulk_packets"]
	t.Logf("sent %d of %d datagrams by XDP and %d as bulk, and received %d of %d", tx, s.TxPackets, bulk, rx, s.RxPackets)
	if _, isXDP := s.Extra["tx_in_flight"]; !isXDP {
		t.Fatal("the link is not AF_XDP")
	}
	if (tx+bulk)*10 <= s.TxPackets*9 || rx*10 <= s.RxPackets*9 || s.Extra["rx_bad_checksum"]+s.Extra["rx_bad_frame"] > 0 {
		t.Errorf("too few went by XDP, or some were damaged: %v", s.Extra)
	}
}

func TestRxdWithSocketPeer(t *testing.T) {
	eachVariant(t, []int{4}, func(t *testing.T, v variant) {
		for _, finished := range []bool{false, true} {
			p := newPair(t, testnet.Config{Queues: v.queues, NoTxChecksum: finished})
			server := openRxd(t, p.B, rxd.Config{}, udpx.Sockets{}, netip.AddrPortFrom(v.addr(p.B), 0))
			serveEcho(t, server)
			if l := echo(t, p.A, v.driver(), v.addr(p.A), server.LocalAddr(), largestEcho); finished || !v.generic {
				wantMostlyFramed(t, l.Stats())
			}
		}
	})
}

func TestSessionReturnsToXDP(t *testing.T) {
	p := newPair(t, testnet.Config{Middle: true, PerPacket: true})
	server := openRxd(t, p.B, rxd.Config{}, udpx.Sockets{}, netip.AddrPortFrom(p.B.IPv4, 0))
	serveEcho(t, server)
	client := openRxd(t, p.A, rxd.Config{}, small, netip.AddrPortFrom(p.A.IPv4, 0))
	peer, err := client.AV().Insert(server.LocalAddr())
	must(t, err)
	// roundTrip reports whether it went by XDP alone.
	roundTrip := func() bool {
		bySocket := func() uint64 {
			extra := client.Stats().Link.Extra
			return extra["tx_socket_packets"] + extra["rx_socket_packets"]
		}
		before := bySocket()
		must(t, client.Send(t.Context(), peer, []byte("hello")))
		_, _, err := client.Recv(t.Context(), make([]byte, 5))
		must(t, err)
		return bySocket() == before
	}
	linktest.Until(t, "an echo by XDP", roundTrip)

	// The router drops what comes from the endpoint's own port.
	own := client.LocalAddr().Port()
	rule := netlink.NewRule()
	rule.Type, rule.Sport = unix.FR_ACT_BLACKHOLE, netlink.NewRulePortRange(own, own)
	p.Router().Do(func() { must(t, netlink.RuleAdd(rule)) })
	if roundTrip() || client.Stats().RouteChanges == 0 {
		t.Fatal("the session did not leave its port")
	}
	p.Router().Do(func() { must(t, netlink.RuleDel(rule)) })
	linktest.Until(t, "the session to come back", roundTrip)
}

// suite runs rxd's suite between two hosts, and checks that it went by XDP.
func suite(t *testing.T, p *testnet.Pair, v variant, lossy bool) {
	d := v.driver()
	d.Frames = 1024
	// Under a generic program, what the peer's socket sends would arrive by ours.
	d.Sockets.NoGSO = v.generic || v.ipv6
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		open := func(h *testnet.Host) *rxd.Endpoint {
			s := &spy{Driver: d}
			var driver udpx.Driver = s
			if lossy {
				driver = onePort{s}
			}
			ep := openRxd(t, h, cfg, driver, netip.AddrPortFrom(v.addr(h), 0))
			t.Cleanup(func() {
				must(t, ep.Close())
				wantMostlyFramed(t, s.link.Stats())
			})
			return ep
		}
		return open(p.A), open(p.B)
	})
}

func TestRxdSuite(t *testing.T) {
	eachVariant(t, []int{1, 4}, func(t *testing.T, v variant) {
		suite(t, newPair(t, testnet.Config{Queues: v.queues}), v, false)
	})
}

// XDP bypasses a host's own firewall, so the loss is in a router between them.
func TestRxdSuiteWithLoss(t *testing.T) {
	for _, v := range []variant{{queues: 4, ipv6: true}, {queues: 1, generic: true}} {
		t.Run(v.String(), func(t *testing.T) {
			p := newPair(t, testnet.Config{Queues: v.queues, Middle: true, PerPacket: true})
			loss := p.Loss(0.05)
			suite(t, p, v, true)
			if loss.Hits() == 0 {
				t.Error("no packet was lost")
			}
		})
	}
}
