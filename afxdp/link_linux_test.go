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

// conform runs the link suite between two hosts, and checks that all but bulk
// traffic went by XDP. A link on each keeps its device open, so every case
// inherits a port.
func conform(t *testing.T, a, b host, d Driver, ipA, ipB netip.Addr) {
	keepA, keepB := open(t, a, d, ipA), open(t, b, d, ipB)
	settle(t, keepA, keepB, linktest.To(keepB))
	settle(t, keepB, keepA, linktest.To(keepA))
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		p := linktest.Pair{A: open(t, a, d, ipA), B: open(t, b, d, ipB)}
		t.Cleanup(func() {
			sent, received := p.A.Stats().Extra, p.B.Stats().Extra
			if max(sent["tx_socket_packets"], received["rx_socket_packets"]) > sent["tx_bulk_packets"] {
				t.Errorf("datagrams went by a socket: the sender counts %v and the receiver %v", sent, received)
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
	t.Run("jumbo", func(t *testing.T) {
		needKernel(t, 6, 6, "multi-buffer frames")
		p := newPair(t, testnet.Config{MTU: 9000, StaticNeighbours: true})
		d := small
		d.Frames = 1024
		conform(t, p.A, p.B, d, p.A.IPv4, p.B.IPv4)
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
		_, before := framed(x)
		if v.generic && before != 0 || !v.generic && before != 16 {
			t.Errorf("%d of 16 unfinished datagrams came by XDP", before)
		}
		p.B.SetFeatures(false, "tx-checksum-ip-generic")
		trains()
		// One checksum in 65536 looks unfinished by chance.
		if _, rx := framed(x); rx-before < 15 {
			t.Errorf("%d of 16 finished datagrams came by XDP", rx-before)
		}
	})
}

// The peer's kernel checks the headers, and reports the class that they carry.
func TestFramesCarryDSCP(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	d := small
	d.Sockets.DSCP = 0b101011
	x := open(t, p.A, d, netip.Addr{})
	var peer *net.UDPConn
	var err error
	p.B.Do(func() { peer, err = net.ListenUDP("udp", nil) })
	must(t, err)
	defer peer.Close()
	raw, err := peer.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) {
		must(t, unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_RECVTOS, 1))
		must(t, unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1))
	}))
	must(t, peer.SetDeadline(time.Now().Add(time.Minute)))

	port := peer.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
		for _, ecn := range []udpx.ECN{udpx.CE, udpx.NotECT, udpx.ECT0} {
			linktest.Queue(x, udpx.Route{Peer: netip.AddrPortFrom(ip, port)}, []byte("x"), 1, udpx.Train{ECN: ecn})
			linktest.Flush(t, x)
			control := make([]byte, 64)
			_, _, _, _, err := peer.ReadMsgUDP(make([]byte, 8), control)
			must(t, err)
			if got, want := int(control[unix.CmsgLen(0)]), d.Sockets.DSCP<<2|int(ecn); got != want {
				t.Errorf("a frame to %v has the traffic class %#x, want %#x", ip, got, want)
			}
		}
	}
	if tx, _ := framed(x); tx != 6 {
		t.Errorf("%d of 6 datagrams went by XDP", tx)
	}
}

// Every value of the checksum takes the same way, even the one that looks unfinished.
func TestEveryChecksumGoesByXDP(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	generic := variant{generic: true}.driver()
	a, b := open(t, p.A, generic, netip.Addr{}), open(t, p.B, generic, netip.Addr{})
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

// A connected socket numbers its packets in turn, and leaves their checksums unfinished.
func TestNoIdentificationLooksFinished(t *testing.T) {
	for _, v := range []variant{{}, {generic: true}} {
		p := newPair(t, testnet.Config{StaticNeighbours: true})
		x := open(t, p.B, v.driver(), p.B.IPv4)
		var conn *net.UDPConn
		var err error
		p.A.Do(func() { conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(x.Info().LocalAddr)) })
		must(t, err)
		defer conn.Close()
		const batch = 128
		for range 1 << 16 / batch {
			for range batch {
				_, err := conn.Write([]byte("hello"))
				must(t, err)
			}
			got := 0
			linktest.Until(t, "a batch", func() bool {
				got += len(linktest.Poll(t, x))
				if x.(*link).rx.badChecksum > 0 {
					t.Fatalf("%v: a sound datagram was dropped for its checksum", v)
				}
				return got == batch
			})
		}
	}
}

func TestCannotVacate(t *testing.T) {
	h := newPair(t, testnet.Config{}).A
	v, _ := udpx.As[interface {
		Vacate([]udpx.Route) (func(udpx.Route), error)
	}](open(t, h, small, h.IPv4))
	if _, err := v.Vacate(nil); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Vacate: %v", err)
	}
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
		multicaster, _ := udpx.As[udpx.Multicaster](x)
		must(t, multicaster.JoinGroup(group, "eth0"))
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

func TestJumboFrames(t *testing.T) {
	needKernel(t, 6, 6, "multi-buffer frames")
	eachVariant(t, []int{1}, func(t *testing.T, v variant) {
		p := newPair(t, testnet.Config{MTU: 9000, StaticNeighbours: true})
		wantLink(t, p.A, v.driver(), "xdp-copy", "")
		x, y := open(t, p.A, v.driver(), v.addr(p.A)), open(t, p.B, v.driver(), v.addr(p.B))
		largest := x.MaxPayload(linktest.To(y))
		if want := map[bool]int{false: 8972, true: 8952}[v.ipv6]; largest != want {
			t.Errorf("MaxPayload = %d, want %d", largest, want)
		}
		// These lie on both sides of where a frame takes another chunk.
		sizes := []int{0, 1, 3778, 3779, 3798, 3799, 3968, 3969, 7936, 7937, largest}
		for _, size := range sizes {
			deliver(t, x, y, linktest.To(y), size)
		}
		// These are more than one Recv can join.
		data := linktest.Pattern(1, 60*largest)
		linktest.Queue(x, linktest.To(y), data, largest, udpx.Train{})
		linktest.Flush(t, x)
		var got []byte
		linktest.Until(t, "the burst", func() bool {
			var pkts [64]udpx.Packet
			n, _ := y.Recv(pkts[:])
			for _, p := range pkts[:n] {
				got = append(got, p.Data...)
			}
			return len(got) >= len(data)
		})
		tx, _ := framed(x)
		_, rx := framed(y)
		if want := uint64(len(sizes) + 60); !bytes.Equal(got, data) || tx != want || rx != want {
			t.Errorf("%d sent and %d received by XDP, want %d; or the burst is damaged", tx, rx, want)
		}

		// The kernel checks the frames of one way, and makes those of the other.
		s := open(t, p.B, udpx.Sockets{}, v.addr(p.B))
		deliver(t, x, s, linktest.To(s), largest)
		deliver(t, s, x, linktest.To(x), largest)
	})
}

// A frame's size is settled when the NIC is opened. Longer datagrams take the socket.
func TestMTURaisedWhileOpen(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	x, y := open(t, p.A, small, p.A.IPv4), open(t, p.B, small, p.B.IPv4)
	p.A.SetMTU(3000)
	p.B.SetMTU(3000)
	const largest = 2048 - 256 - 18 - 28
	r := linktest.To(y)
	linktest.Until(t, "the new MTU", func() bool { return x.(*link).paths.find(&r).maxPayload == largest })
	for _, size := range []int{largest, largest + 1, 2972} {
		deliver(t, x, y, r, size)
	}
	tx, _ := framed(x)
	if _, rx := framed(y); tx != 1 || rx != 1 {
		t.Errorf("%d sent and %d received by XDP, want only the shortest", tx, rx)
	}
}

func TestBulkGoesByTheSocket(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	d := Driver{Interface: "eth0", Mode: Copy}
	x, y := open(t, p.A, d, p.A.IPv4), open(t, p.B, d, p.B.IPv4)
	// send reports whether a train went by the socket.
	send := func(count, size int) bool {
		before, data := x.Stats().Extra["tx_bulk_packets"], linktest.Pattern(count, count*size)
		linktest.Queue(x, linktest.To(y), data, size, udpx.Train{})
		linktest.Flush(t, x)
		for i, got := range linktest.Recv(t, y, count) {
			if !bytes.Equal(got.Data, data[i*size:][:size]) {
				t.Fatalf("datagram %d of %d differs", i, count)
			}
		}
		return x.Stats().Extra["tx_bulk_packets"] > before
	}
	for range 20 {
		if send(1, 1400) || send(64, 64) {
			t.Fatal("short trains went by the socket")
		}
	}
	if send(10, 1400) {
		t.Error("the first long train went by the socket")
	}
	linktest.Until(t, "long trains to go by the socket", func() bool { return send(10, 1400) })
	linktest.Until(t, "frames to be used again", func() bool { return !send(1, 100) })
	if s := x.Stats().Extra; !x.Info().GSO || s["tx_socket_packets"] != s["tx_bulk_packets"] {
		t.Errorf("Info = %+v with counters %v, want GSO, and only bulk traffic on the socket", x.Info(), s)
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
	for _, at := range []int{42, 39} { // the payload, then the UDP length
		damaged := slices.Concat(a.paths.find(&r).headers.Headers([]byte("data"), 0, 0, false), []byte("data"))
		damaged[at] ^= 0x40
		a.legs[0].port.Queue(damaged[:42], damaged[42:], false)
	}
	deliver(t, a, b, r, 10)
	if x := b.Stats().Extra; x["rx_bad_checksum"] != 1 || x["rx_bad_frame"] != 1 {
		t.Errorf("counters %v, want one bad checksum and one bad frame", x)
	}
}
