package afxdp

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

// conform runs the link suite between two hosts, and checks that all went by
// XDP. A link on each keeps its device open, so every case inherits a port.
func conform(t *testing.T, a, b host, d Driver, ipA, ipB netip.Addr) {
	keepA, keepB := open(t, a, d, ipA), open(t, b, d, ipB)
	settle(t, keepA, keepB, linktest.To(keepB))
	settle(t, keepB, keepA, linktest.To(keepA))
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		p := linktest.Pair{A: open(t, a, d, ipA), B: open(t, b, d, ipB)}
		t.Cleanup(func() {
			if n := p.A.Stats().Extra["tx_socket_packets"] + p.B.Stats().Extra["rx_socket_packets"]; n > 0 {
				t.Errorf("%d datagrams went by a socket", n)
			}
		})
		return p
	})
}

func TestConformance(t *testing.T) {
	eachVariant(t, []int{1, 4}, func(t *testing.T, v variant) {
		p := newPair(t, testnet.Config{Queues: v.queues, StaticNeighbours: true})
		d := v.driver()
		d.Frames = 1024
		conform(t, p.A, p.B, d, v.addr(p.A), v.addr(p.B))
	})
	t.Run("routed", func(t *testing.T) {
		p := newPair(t, testnet.Config{Middle: true, StaticNeighbours: true})
		conform(t, p.A, p.B, Driver{Interface: "eth0", Mode: Best}, p.A.IPv6, p.B.IPv6)
	})
}

// A socket's datagrams cross a veth with their checksums unfinished and, in
// generic mode, their trains uncut.
func TestSocketPeer(t *testing.T) {
	eachVariant(t, []int{1}, func(t *testing.T, v variant) {
		p := newPair(t, testnet.Config{})
		x, s := open(t, p.A, v.driver(), v.addr(p.A)), open(t, p.B, udpx.Sockets{}, v.addr(p.B))
		trains := func() {
			for _, c := range []struct{ size, count int }{{1, 1}, {1400, 1}, {300, 4}, {1200, 10}} {
				data := linktest.Pattern(c.size, c.size*c.count)
				for _, way := range [][2]udpx.Link{{s, x}, {x, s}} {
					linktest.Queue(way[0], linktest.To(way[1]), data, c.size, udpx.Train{ECN: udpx.ECT1})
					linktest.Flush(t, way[0])
					for i, got := range linktest.Recv(t, way[1], c.count) {
						if !bytes.Equal(got.Data, data[i*c.size:][:c.size]) || got.ECN != udpx.ECT1 {
							t.Fatalf("datagram %d of %+v arrived with %d bytes and ECN %d", i, c, len(got.Data), got.ECN)
						}
					}
				}
			}
		}
		settle(t, x, s, linktest.To(s))
		trains()
		if _, rx := framed(x); rx != 0 {
			t.Errorf("%d unfinished datagrams came by XDP", rx)
		}
		p.B.SetFeatures(false, "tx-checksum-ip-generic")
		trains()
		// One checksum in 65536 looks unfinished by chance.
		if _, rx := framed(x); rx < 15 {
			t.Errorf("%d of 16 finished datagrams came by XDP", rx)
		}
	})
}

// Every value of the checksum takes the same way, even the one that looks unfinished.
func TestEveryChecksumGoesByXDP(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	a, b := open(t, p.A, small, netip.Addr{}), open(t, p.B, small, netip.Addr{})
	for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
		for high := range 512 {
			var data []byte
			for low := range 128 {
				data = append(data, byte(high>>1), byte(high<<7|low))
			}
			linktest.Queue(a, to(ip, b), data, 2, udpx.Train{})
			linktest.Flush(t, a)
			linktest.Recv(t, b, 128)
		}
	}
	if _, rx := framed(b); rx != 2<<16 {
		t.Errorf("%d of %d datagrams came by XDP", rx, 2<<16)
	}
}

func TestEveryQueueReceives(t *testing.T) {
	needKernel(t, 5, 15, "a veth that tells its queues")
	eachVariant(t, []int{4}, func(t *testing.T, v variant) {
		p := newPair(t, testnet.Config{Queues: 4, NoTxChecksum: true, StaticNeighbours: true})
		open(t, p.A, v.driver(), v.addr(p.A)) // so that x is not on the first port
		x := open(t, p.A, v.driver(), v.addr(p.A)).(*link)
		busy := make(map[uint64]bool)
		for i := range 100 {
			s := open(t, p.B, udpx.Sockets{}, v.addr(p.B))
			linktest.Send(t, s, linktest.To(x), []byte{byte(i)})
			linktest.Recv(t, x, 1)
			for _, d := range x.descs[:x.lent] {
				busy[d.Addr/uint64(x.dev.layout.QueueFrames()*x.dev.layout.Chunk)] = true
			}
			must(t, s.Close())
		}
		if _, rx := framed(x); rx < 99 || !v.generic && len(busy) != 4 {
			t.Errorf("%d of 100 flows came by XDP, on queues %v", rx, busy)
		}
	})
}

func TestSocketCarriesTheRest(t *testing.T) {
	p := newPair(t, testnet.Config{Rails: 2, NoTxChecksum: true, StaticNeighbours: true})
	x := open(t, p.A, small, netip.Addr{})
	near, far := open(t, p.A, udpx.Sockets{}, netip.Addr{}), open(t, p.B, udpx.Sockets{}, netip.Addr{})
	for name, c := range map[string]struct {
		peer udpx.Link
		addr netip.Addr
		size int
	}{
		"loopback":        {near, netip.IPv6Loopback(), 10},
		"own address":     {near, p.A.IPv4, 10},
		"other interface": {far, p.B.NICs[1].IPv4, 10},
		"IPv4 fragments":  {far, p.B.IPv4, 1473},
		"IPv6 fragments":  {far, p.B.IPv6, 20000},
	} {
		got := deliver(t, x, c.peer, to(c.addr, c.peer), c.size)
		deliver(t, c.peer, x, got.Route, c.size)
		if tx, rx := framed(x); tx != 0 || rx != 0 {
			t.Fatalf("%s: %d sent and %d received by XDP", name, tx, rx)
		}
	}

	t.Run("in order", func(t *testing.T) {
		sizes := []int{10, 3000, 11, 3001, 12}
		for _, size := range sizes {
			linktest.Queue(x, to(p.B.IPv4, far), make([]byte, size), size, udpx.Train{})
		}
		linktest.Flush(t, x)
		for i, got := range linktest.Recv(t, far, len(sizes)) {
			if len(got.Data) != sizes[i] {
				t.Errorf("datagram %d has %d bytes, want %d", i, len(got.Data), sizes[i])
			}
		}
	})
	t.Run("multicast", func(t *testing.T) {
		group := netip.MustParseAddr("ff02::fab").WithZone("eth0")
		must(t, x.(udpx.Multicaster).JoinGroup(group, "eth0"))
		deliver(t, far, x, to(group, x), 10)
	})
	t.Run("refusals", func(t *testing.T) {
		df, err := tryOpen(t, p.A, small, udpx.LinkConfig{DontFragment: true})
		must(t, err)
		for want, r := range map[error]udpx.Route{
			unix.EMSGSIZE:    to(p.B.IPv4, far),
			unix.ENETUNREACH: to(netip.MustParseAddr("203.0.113.1"), far),
		} {
			linktest.Queue(df, r, make([]byte, 1473), 1473, udpx.Train{Token: 7})
			if f := linktest.Flush(t, df); len(f) != 1 || f[0].Token != 7 || !errors.Is(f[0].Err, want) {
				t.Errorf("failures %v, want %v", f, want)
			}
		}
	})
}

func TestSocketIsHeardAmidFrames(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	x, peer := open(t, p.A, small, p.A.IPv4), open(t, p.B, small, p.B.IPv4)
	near := open(t, p.A, udpx.Sockets{}, p.A.IPv4)
	settle(t, peer, x, linktest.To(x))
	linktest.Send(t, near, linktest.To(x), []byte("near"))
	linktest.Until(t, "the socket's datagram", func() bool {
		linktest.Send(t, peer, linktest.To(x), []byte("far"))
		return slices.ContainsFunc(linktest.Poll(t, x), func(p udpx.Packet) bool { return string(p.Data) == "near" })
	})
}

func TestLongFrames(t *testing.T) {
	p := newPair(t, testnet.Config{MTU: 9000, StaticNeighbours: true, NoTxChecksum: true})
	_, err := tryOpen(t, p.A, small, on(p.A.IPv4))
	wantError(t, err, "MTU of 9000")

	x := open(t, p.A, variant{generic: true}.driver(), p.A.IPv4)
	s := open(t, p.B, udpx.Sockets{}, p.B.IPv4)
	largest := x.MaxPayload(linktest.To(s))
	for _, size := range []int{largest, largest + 1, 8972} {
		deliver(t, x, s, linktest.To(s), size)
		deliver(t, s, x, linktest.To(x), size)
	}
	if tx, rx := framed(x); largest != 3798 || tx != 1 || rx > 1 {
		t.Errorf("MaxPayload = %d; %d sent and %d received by XDP, want only that size", largest, tx, rx)
	}
}

func TestAddresses(t *testing.T) {
	p := newPair(t, testnet.Config{})
	a, b := open(t, p.A, small, netip.Addr{}), open(t, p.B, small, netip.IPv6Unspecified())
	v4, v6 := p.B.AddAddrs()
	for i, h := range []host{p.A, p.B} {
		configure(t, h, func(l netlink.Link) error {
			ip := net.ParseIP(fmt.Sprint("fe80::", i+1))
			return netlink.AddrAdd(l, &netlink.Addr{IPNet: &net.IPNet{IP: ip, Mask: net.CIDRMask(64, 128)}, Flags: unix.IFA_F_NODAD})
		})
	}
	for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6, v4, v6, netip.MustParseAddr("fe80::2%eth0")} {
		settle(t, a, b, to(ip, b))
		ping := deliver(t, a, b, to(ip, b), 10)
		settle(t, b, a, ping.Route)
		if pong := deliver(t, b, a, ping.Route, 10); ping.Route.Local != ip || pong.Route.Peer.Addr() != ip {
			t.Errorf("a ping to %v came to %v, and its answer from %v", ip, ping.Route.Local, pong.Route.Peer)
		}
	}
}

func TestOtherTrafficIsUntouched(t *testing.T) {
	p := newPair(t, testnet.Config{NoTxChecksum: true})
	second, _ := p.A.AddAddrs()
	x := open(t, p.A, small, p.A.IPv4)
	s := open(t, p.B, udpx.Sockets{}, p.B.IPv4)
	settle(t, s, x, linktest.To(x))

	samePort, err := tryOpen(t, p.A, udpx.Sockets{}, udpx.LinkConfig{Addr: to(second, x).Peer})
	must(t, err)
	for _, other := range []udpx.Link{samePort, open(t, p.A, udpx.Sockets{}, p.A.IPv4)} {
		deliver(t, s, other, linktest.To(other), 100)
	}

	var listener net.Listener
	p.A.Do(func() { listener, err = net.Listen("tcp", x.Info().LocalAddr.String()) })
	must(t, err)
	defer listener.Close()
	var conn net.Conn
	p.B.Do(func() { conn, err = net.DialTimeout("tcp", listener.Addr().String(), 10*time.Second) })
	must(t, err)
	must(t, conn.Close())

	// A wildcard means our addresses, not those that the host might forward to.
	wild, foreign := open(t, p.A, small, netip.Addr{}), second.Next().Next()
	configure(t, p.B, func(l netlink.Link) error {
		return netlink.NeighSet(&netlink.Neigh{LinkIndex: l.Attrs().Index, State: netlink.NUD_PERMANENT, IP: foreign.AsSlice(), HardwareAddr: p.A.MAC})
	})
	linktest.Send(t, s, to(foreign, wild), []byte("in transit"))
	linktest.Quiet(t, wild)
	linktest.Quiet(t, x)
}

func TestEndpointsShareAnInterface(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	d := small
	d.Endpoints = 4
	var as, bs []udpx.Link
	for range d.Endpoints {
		as, bs = append(as, open(t, p.A, d, p.A.IPv4)), append(bs, open(t, p.B, d, p.B.IPv4))
	}
	_, err := tryOpen(t, p.A, d, on(p.A.IPv4))
	wantError(t, err, "all of its 4 endpoints")

	// Two stop receiving, and the others carry on side by side.
	for i := range 2 {
		for range 20 {
			linktest.Queue(as[i], linktest.To(bs[i]), make([]byte, 100), 1, udpx.Train{})
			linktest.Flush(t, as[i])
		}
		linktest.Until(t, "the overflow", func() bool { return bs[i].Stats().RxDropped == uint64(2000-d.Frames) })
	}
	var wg sync.WaitGroup
	for i := 2; i < 4; i++ {
		wg.Go(func() {
			t.Run(fmt.Sprint("endpoint ", i), func(t *testing.T) {
				for n := range 2000 {
					deliver(t, as[i], bs[i], linktest.To(bs[i]), 4*(1+n%50)+i)
				}
			})
		})
	}
	wg.Wait()

	for _, l := range bs[:3] {
		must(t, l.Close())
	}
	audit(t, as[3], bs[3], linktest.To(bs[3]))
	heir := open(t, p.B, d, p.B.IPv4)
	linktest.Quiet(t, heir)
	if s := heir.Stats(); s.RxDropped != 0 {
		t.Errorf("a new link starts with %d drops", s.RxDropped)
	}
}

func TestDamagedFramesAreCounted(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	a, b := open(t, p.A, small, p.A.IPv4).(*link), open(t, p.B, small, p.B.IPv4)
	r := linktest.To(b)
	for _, at := range []int{payloadAt, payloadAt - 3} { // the payload, then the UDP length
		linktest.Queue(a, r, []byte("data"), 4, udpx.Train{})
		a.tx.frame[at] ^= 0x40
	}
	deliver(t, a, b, r, 10)
	if x := b.Stats().Extra; x["rx_bad_checksum"] != 1 || x["rx_bad_frame"] != 1 {
		t.Errorf("counters %v, want one bad checksum and one bad frame", x)
	}
}
