package afxdp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

// A rig is two AF_XDP links that have found each other.
type rig struct {
	*testnet.Pair
	a, b udpx.Link
}

// eachRig runs f in native mode on IPv4 and in generic mode on IPv6, and checks
// that the links leave no descriptor and no program behind.
func eachRig(t *testing.T, cfg testnet.Config, f func(*testing.T, rig)) {
	for _, v := range []variant{{queues: 1}, {generic: true, ipv6: true, queues: 1}} {
		t.Run(v.String(), func(t *testing.T) {
			testnet.CheckDescriptors(t)
			p := newPair(t, cfg)
			r := rig{p, open(t, p.A, v.driver(), v.addr(p.A)), open(t, p.B, v.driver(), v.addr(p.B))}
			r.settle(t)
			f(t, r)
			must(t, errors.Join(r.a.Close(), r.b.Close()))
			for _, h := range []host{p.A, p.B} {
				h.Do(func() {
					if l, err := netlink.LinkByName("eth0"); err == nil && l.Attrs().Xdp.Attached {
						t.Error("a program is still attached")
					}
				})
			}
		})
	}
}

func (r rig) settle(t *testing.T) {
	t.Helper()
	settle(t, r.a, r.b, linktest.To(r.b))
	settle(t, r.b, r.a, linktest.To(r.a))
}

func (r rig) audit(t *testing.T) {
	t.Helper()
	r.settle(t)
	audit(t, r.a, r.b, linktest.To(r.b))
	audit(t, r.b, r.a, linktest.To(r.a))
}

func TestDownAndUp(t *testing.T) {
	eachRig(t, testnet.Config{}, func(t *testing.T, r rig) {
		// These frames are built before the fall and flushed after it.
		linktest.Queue(r.a, linktest.To(r.b), make([]byte, 500), 1, udpx.Train{})
		linktest.Queue(r.b, linktest.To(r.a), make([]byte, 500), 1, udpx.Train{})
		r.A.SetUp(false)
		linktest.Flush(t, r.a)
		linktest.Flush(t, r.b)
		// The count can fall short: polling the socket also transmits, and
		// reports no error.
		a, b := r.a.Stats().Extra, r.b.Stats().Extra
		if a["tx_enetdown"] == 0 || b["tx_ebusy"] < 490 || b["tx_ebusy"] > 500 || b["tx_in_flight"] != 0 {
			t.Errorf("counters %v and %v, want ENETDOWN, and 500 frames dropped and returned", a, b)
		}
		linktest.Until(t, "a send to fail", func() bool {
			linktest.Queue(r.a, linktest.To(r.b), []byte("x"), 1, udpx.Train{})
			return len(linktest.Flush(t, r.a)) > 0
		})
		s := linktest.NewSleeper(t)
		linktest.Until(t, "the link to sleep", func() bool {
			linktest.Poll(t, r.a)
			return !s.Arm(r.a) && !s.Park(20*time.Millisecond)
		})
		r.A.SetUp(true)
		r.audit(t)
	})
}

func TestChangedMAC(t *testing.T) {
	eachRig(t, testnet.Config{}, func(t *testing.T, r rig) {
		// Unless B announces it, A may have to wait until its entry goes stale.
		r.B.Sysctl("net.ipv4.conf.eth0.arp_notify", "1")
		r.B.Sysctl("net.ipv6.conf.eth0.ndisc_notify", "1")
		mac := net.HardwareAddr{2, 0xfa, 0xb0, 0, 0, 9}
		configure(t, r.B, func(l netlink.Link) error { return netlink.LinkSetHardwareAddr(l, mac) })
		// A veth would deliver to the old address too, so look at the frames.
		carries := func(src, dst udpx.Link, at int) bool {
			deliver(t, src, dst, linktest.To(dst), 10)
			l := dst.(*link)
			return l.rx.lender != nil && string(l.rx.frames[0][at:][:6]) == string(mac)
		}
		r.settle(t)
		linktest.Until(t, "frames from and to the new address", func() bool {
			return carries(r.b, r.a, 6) && carries(r.a, r.b, 0)
		})
		r.audit(t)
	})
}

// The kernel sees none of the traffic, so it must be told to check the entry.
func TestStaleNeighbourIsProbed(t *testing.T) {
	p := newPair(t, testnet.Config{})
	p.A.Sysctl("net.ipv4.neigh.eth0.delay_first_probe_time", "0")
	p.A.Sysctl("net.ipv4.neigh.eth0.retrans_time_ms", "10")
	x, s := open(t, p.A, small, p.A.IPv4), open(t, p.B, udpx.Sockets{}, p.B.IPv4)
	wrong := net.HardwareAddr{2, 0xfa, 0xb0, 0, 0, 9}
	configure(t, p.A, func(l netlink.Link) error {
		return netlink.NeighSet(&netlink.Neigh{LinkIndex: l.Attrs().Index, State: netlink.NUD_STALE, IP: p.B.IPv4.AsSlice(), HardwareAddr: wrong})
	})
	linktest.Until(t, "the wrong entry to be seen", func() bool {
		_, ok := x.(*link).dev.watcher.Neighbour(p.B.IPv4)
		return ok
	})
	settle(t, x, s, linktest.To(s))
}

func TestRouteChanges(t *testing.T) {
	p := newPair(t, testnet.Config{Middle: true})
	x, s := open(t, p.A, small, p.A.IPv4), open(t, p.B, udpx.Sockets{}, p.B.IPv4)
	r := linktest.To(s)
	settle(t, x, s, r)

	block := &netlink.Route{Dst: netlink.NewIPNet(p.B.IPv4.AsSlice()), Type: unix.RTN_UNREACHABLE}
	configure(t, p.A, func(netlink.Link) error { return netlink.RouteAdd(block) })
	linktest.Until(t, "the route to go", func() bool {
		linktest.Queue(x, r, []byte("x"), 1, udpx.Train{})
		f := linktest.Flush(t, x)
		return len(f) == 1 && errors.Is(f[0].Err, unix.EHOSTUNREACH)
	})
	configure(t, p.A, func(netlink.Link) error { return netlink.RouteDel(block) })
	settle(t, x, s, r)

	p.A.SetMTU(1300)
	linktest.Until(t, "the new MTU", func() bool { return x.(*link).paths.find(&r).maxPayload == 1272 })
	deliver(t, x, s, r, 1400)
}

// The kernel learns a path's MTU from ICMP, and announces nothing.
func TestLearnedIPv6PathMTU(t *testing.T) {
	p := newPair(t, testnet.Config{})
	a, b := open(t, p.A, small, p.A.IPv6), open(t, p.B, small, p.B.IPv6)
	settle(t, a, b, linktest.To(b))

	headers := frame.NewTemplate(frame.Flow{Src: a.Info().LocalAddr, Dst: b.Info().LocalAddr})
	quoted := headers.Headers(make([]byte, 1400), 0, 0, false)[frame.EthernetLen:]
	tooBig := slices.Concat([]byte{2, 0, 0, 0, 0, 0, 1280 >> 8, 0}, quoted, make([]byte, 40))
	var icmp net.PacketConn
	var err error
	p.B.Do(func() { icmp, err = net.ListenPacket("ip6:58", p.B.IPv6.String()) })
	must(t, err)
	defer icmp.Close()
	_, err = icmp.WriteTo(tooBig, &net.IPAddr{IP: p.A.IPv6.AsSlice()})
	must(t, err)

	linktest.Until(t, "a long datagram to go in fragments", func() bool {
		_, before := framed(b)
		deliver(t, a, b, linktest.To(b), 1400)
		_, after := framed(b)
		return after == before
	})
	settle(t, a, b, linktest.To(b))
}

func TestManyPeersAreRationed(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	x := open(t, p.A, small, p.A.IPv4).(*link)
	start := time.Now()
	for port := range uint16(20000) {
		if x.Reserve(&udpx.Route{Peer: netip.AddrPortFrom(p.B.IPv4, port+1)}, 1) == nil {
			t.Fatalf("no room for peer %d", port)
		}
	}
	if n, most := len(x.paths.all), lookupBurst+1+int(time.Since(start)/lookupInterval); n < lookupBurst || n > most {
		t.Errorf("%d route lookups, want %d to %d", n, lookupBurst, most)
	}
}

// Lent frames count against the ring, so a link that keeps them cannot take the
// chunks that are set aside for the driver and the other links.
func TestOverflowWhileFramesAreLent(t *testing.T) {
	eachRig(t, testnet.Config{}, func(t *testing.T, r rig) {
		const lent, more = 10, 300
		linktest.Queue(r.a, linktest.To(r.b), make([]byte, lent), 1, udpx.Train{})
		linktest.Flush(t, r.a)
		linktest.Recv(t, r.b, lent)
		linktest.Queue(r.a, linktest.To(r.b), make([]byte, more), 1, udpx.Train{})
		linktest.Flush(t, r.a)
		linktest.Until(t, "the loss to be counted", func() bool {
			return r.b.Stats().Extra["xdp_rx_ring_full"] > uint64(more-small.Frames)
		})
		if n := r.b.Stats().Extra["xdp_rx_fill_ring_empty_descs"]; n > 0 {
			t.Errorf("the kernel found no free chunk %d times", n)
		}
		r.audit(t)
	})
}

func TestDeletedDevice(t *testing.T) {
	eachRig(t, testnet.Config{}, func(t *testing.T, r rig) {
		linktest.Queue(r.a, linktest.To(r.b), make([]byte, 100), 1, udpx.Train{})
		s := linktest.NewSleeper(t)
		ready := s.Arm(r.a)
		configure(t, r.A, netlink.LinkDel)
		linktest.Flush(t, r.a)
		for {
			if !ready && !s.Park(10*time.Second) {
				t.Fatal("the link sleeps on")
			}
			if _, err := r.a.Recv(make([]udpx.Packet, 1)); err != nil {
				if !errors.Is(err, unix.ENODEV) {
					t.Errorf("Recv: %v, want ENODEV", err)
				}
				wantError(t, err, `"eth0": the interface was removed`)
				break
			}
			ready = s.Arm(r.a)
		}

		// Its successor can be opened while the broken link is still about.
		var err error
		r.A.Do(func() {
			err = netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth0", Index: r.A.Index}, PeerName: "peer0"})
		})
		must(t, err)
		next := open(t, r.A, small, netip.Addr{})
		linktest.Poll(t, next)
		must(t, next.Close())
	})
}

func TestReopenAtOnce(t *testing.T) {
	testnet.CheckDescriptors(t)
	p := newPair(t, testnet.Config{Queues: 4, StaticNeighbours: true})
	peer := open(t, p.B, small, p.B.IPv4)
	for range 8 {
		l, err := tryOpen(t, p.A, small, udpx.LinkConfig{Addr: netip.AddrPortFrom(p.A.IPv4, 7000)})
		must(t, err)
		settle(t, peer, l, linktest.To(l))
		must(t, l.Close())
		if id := programOn(t, p.A); id != 0 {
			t.Fatalf("program %d is still attached", id)
		}
		if _, err := l.Recv(make([]udpx.Packet, 1)); !errors.Is(err, net.ErrClosed) {
			t.Fatalf("Recv after Close: %v", err)
		}
	}
}

// holder opens a link, says how that went, and keeps it until its input ends.
var holder = testnet.Register("holder", func([]string) error {
	l, err := Driver{Interface: "eth0", Mode: Copy}.Open(udpx.LinkConfig{})
	if err != nil {
		fmt.Println(err)
		return nil
	}
	fmt.Println(l.Info().Name)
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, l.Close())
})

func TestKilledProcess(t *testing.T) {
	p := newPair(t, testnet.Config{StaticNeighbours: true})
	child := p.A.Start(holder.Command())
	if line := child.ReadLine(); line != "xdp-copy" {
		t.Fatal(line)
	}
	_, err := tryOpen(t, p.A, small, on(p.A.IPv4))
	wantError(t, err, "another XDP program")

	child.Kill()
	if id := programOn(t, p.A); id != 0 {
		t.Fatalf("program %d has outlived its process", id)
	}
	rig{p, open(t, p.A, small, p.A.IPv4), open(t, p.B, small, p.B.IPv4)}.audit(t)
}
