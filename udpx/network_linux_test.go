package udpx_test

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func openIn(t *testing.T, h *testnet.Host, d udpx.Driver, cfg udpx.LinkConfig) (l udpx.Link) {
	t.Helper()
	h.Do(func() { l = linktest.Open(t, d, cfg) })
	return l
}

func routeTo(ip netip.Addr, l udpx.Link) udpx.Route {
	return udpx.Route{Peer: netip.AddrPortFrom(ip, l.Info().LocalAddr.Port())}
}

// bothPaths runs f on the native and the portable link, each on new hosts.
func bothPaths(t *testing.T, f func(*testing.T, udpx.Sockets, *testnet.Pair)) {
	for _, name := range []string{"default", "portable"} {
		t.Run(name, func(t *testing.T) { f(t, socketKinds[name], testnet.NewPair(t, testnet.Config{})) })
	}
}

func TestConformanceDualStack(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		for _, ips := range [][2]netip.Addr{{p.A.IPv4, p.B.IPv4}, {p.A.IPv6, p.B.IPv6}} {
			linktest.Run(t, func(t *testing.T) linktest.Pair {
				cfg := udpx.LinkConfig{DontFragment: true}
				a, b := openIn(t, p.A, d, cfg), openIn(t, p.B, d, cfg)
				return linktest.Pair{A: a, B: b, ToA: routeTo(ips[0], a), ToB: routeTo(ips[1], b), NoECN: d.Portable}
			})
		}
	})
}

func TestReplyComesFromAddressUsed(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		second4, second6 := p.B.AddAddrs()
		client := openIn(t, p.A, d, udpx.LinkConfig{})
		for bind, ips := range map[string][]netip.Addr{
			"::":      {p.B.IPv4, second4, p.B.IPv6, second6},
			"0.0.0.0": {second4, p.B.IPv4},
		} {
			server := openIn(t, p.B, d, linktest.On(bind))
			for _, ip := range ips {
				linktest.Send(t, client, routeTo(ip, server), []byte("ping"))
				linktest.Send(t, server, linktest.Recv(t, server, 1)[0].Route, []byte("pong"))
				if from := linktest.Recv(t, client, 1)[0].Route.Peer.Addr(); from != ip {
					t.Errorf("bound to %s: sent to %v, answered by %v", bind, ip, from)
				}
			}
		}
	})
}

func TestBroadcastCanBeAnswered(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		a, b := openIn(t, p.A, d, udpx.LinkConfig{}), openIn(t, p.B, d, udpx.LinkConfig{})
		everyone := p.B.IPv4.As4()
		everyone[3] = 255
		linktest.Send(t, a, routeTo(netip.AddrFrom4(everyone), b), []byte("who"))
		linktest.Send(t, b, linktest.Recv(t, b, 1)[0].Route, []byte("me"))
		linktest.Recv(t, a, 1)
	})
}

func TestMulticast(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		for _, group := range []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff15::123")} {
			var member *udpx.Endpoint
			p.B.Do(func() {
				member = open(t, udpx.Config{Addr: ":0", Driver: d})
				wantError(t, member.JoinGroup(group, "nonesuch"), `"nonesuch"`, nil)
				if err := member.JoinGroup(group, p.B.Name); err != nil {
					t.Fatal(err)
				}
			})
			sender := openIn(t, p.A, udpx.Sockets{Portable: d.Portable, Interface: p.A.Name}, udpx.LinkConfig{})
			port := member.LocalAddr().Port()
			post(t, member.PostRecv, udpx.Msg{Buf: make([]byte, 9)}, udpx.Msg{Buf: make([]byte, 9)})
			linktest.Send(t, sender, udpx.Route{Peer: netip.AddrPortFrom(group, port)}, []byte("joined"))
			got := wait(t, member.RxCQ(), 1)[0]
			p.B.Do(func() {
				if err := member.LeaveGroup(group, p.B.Name); err != nil {
					t.Fatal(err)
				}
			})
			linktest.Send(t, sender, udpx.Route{Peer: netip.AddrPortFrom(group, port)}, []byte("left"))
			linktest.Send(t, sender, udpx.Route{Peer: netip.AddrPortFrom(p.B.IPv4, port)}, []byte("direct"))
			if next := wait(t, member.RxCQ(), 1)[0]; string(got.Buf) != "joined" || string(next.Buf) != "direct" {
				t.Errorf("%v: got %q and %q", group, got.Buf, next.Buf)
			}
		}
	})
}

func TestLinkLocalZone(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	a, b := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
	// All nodes on the link: the kernel sends from its link-local address, once it has one.
	allNodes := netip.MustParseAddr("ff02::1")
	p.B.Do(func() { _ = b.(udpx.Multicaster).JoinGroup(allNodes, p.B.Name) })
	var hello []udpx.Packet
	linktest.Until(t, "a link-local sender", func() bool {
		linktest.Queue(a, routeTo(allNodes.WithZone(p.A.Name), b), []byte("x"), 1, udpx.Train{})
		a.Flush(nil)
		time.Sleep(time.Millisecond)
		hello = linktest.Poll(t, b)
		return len(hello) > 0 && hello[0].Route.Peer.Addr().IsLinkLocalUnicast()
	})
	if r := hello[0].Route; r.Peer.Addr().Zone() != p.B.Name || r.Local.IsValid() {
		t.Errorf("route: %+v", r)
	}
	linktest.Send(t, b, hello[0].Route, []byte("y"))
	reply := linktest.Recv(t, a, 1)[0].Route
	if reply.Local != hello[0].Route.Peer.Addr().WithZone(p.A.Name) {
		t.Errorf("the reply's route: %+v", reply)
	}
	linktest.Send(t, a, reply, []byte("z"))
	linktest.Queue(a, routeTo(allNodes.WithZone("nonesuch"), b), nil, 1, udpx.Train{})
	if f := linktest.Flush(t, a); len(f) != 1 || !errors.Is(f[0].Err, syscall.ENODEV) {
		t.Errorf("an unknown zone: %v", f)
	}
}

func wantFailure(t *testing.T, l udpx.Link, r udpx.Route, total, size int, want syscall.Errno) {
	t.Helper()
	linktest.Queue(l, r, make([]byte, total), size, udpx.Train{Token: 42})
	if f := linktest.Flush(t, l); len(f) != 1 || f[0].Token != 42 || f[0].Route != r || !errors.Is(f[0].Err, want) {
		t.Errorf("%d bytes in datagrams of %d to %v: failures %v, want %v", total, size, r.Peer, f, want)
	}
}

func TestRefusedSends(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		a, b := openIn(t, p.A, d, udpx.LinkConfig{}), openIn(t, p.B, d, udpx.LinkConfig{})
		firewall := p.A.RefuseSends(1)
		wantFailure(t, a, routeTo(p.B.IPv4, b), 300, 100, syscall.EPERM)
		firewall.Remove()
		wantFailure(t, a, routeTo(netip.MustParseAddr("192.0.2.1"), b), 300, 100, syscall.ENETUNREACH)
		wantFailure(t, a, udpx.Route{Peer: netip.AddrPortFrom(p.B.IPv4, 0)}, 300, 100, syscall.EINVAL)
		linktest.Send(t, a, routeTo(p.B.IPv4, b), []byte("fine"))
		linktest.Recv(t, b, 1)
		if s := a.Stats(); s.TxErrors != 9 || a.Info().Fallback != "" {
			t.Errorf("TxErrors = %d, Fallback = %q", s.TxErrors, a.Info().Fallback)
		}
	})
}

func TestMTU(t *testing.T) {
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		b := openIn(t, p.B, d, udpx.LinkConfig{})
		for _, mtu := range []int{9000, 1280} {
			p.A.SetMTU(mtu)
			p.B.SetMTU(mtu)
			strict, lax := openIn(t, p.A, d, udpx.LinkConfig{DontFragment: true}), openIn(t, p.A, d, udpx.LinkConfig{})
			for ip, fits := range map[netip.Addr]int{p.B.IPv4: mtu - 28, p.B.IPv6: mtu - 48} {
				r := routeTo(ip, b)
				if got := strict.MaxPayload(r); got != fits {
					t.Errorf("MTU %d: MaxPayload to %v = %d, want %d", mtu, ip, got, fits)
				}
				wantFailure(t, strict, r, fits+1, fits+1, syscall.EMSGSIZE)
				wantFailure(t, strict, r, 3*(fits+1), fits+1, syscall.EMSGSIZE)
				linktest.Queue(lax, r, make([]byte, 3*(fits+1)), fits+1, udpx.Train{})
				linktest.Flush(t, lax)
				linktest.Send(t, strict, r, make([]byte, fits))
				linktest.Recv(t, b, 4)
			}
			if !d.Portable && (!strict.Info().GSO || !lax.Info().GSO) {
				t.Errorf("GSO got the blame for the MTU: %q, %q", strict.Info().Fallback, lax.Info().Fallback)
			}
		}
	})
}

func TestGSORefusedOnOneRoute(t *testing.T) {
	cfg := linktest.On("127.0.0.1")
	a, b := linktest.Open(t, udpx.Sockets{}, cfg), linktest.Open(t, udpx.Sockets{}, cfg)
	if err := udpx.BreakGSO(a); err != nil || !a.Info().GSO {
		t.Fatalf("GSO %v: %v", a.Info().GSO, err)
	}
	data := linktest.Pattern(1, 100*1000+1)
	linktest.Queue(a, linktest.To(b), data, 1000, udpx.Train{})
	if f := linktest.Flush(t, a); len(f) > 0 {
		t.Fatal(f[0].Err)
	}
	var got []byte
	for _, p := range linktest.Recv(t, b, 101) {
		got = append(got, p.Data...)
	}
	if info := a.Info(); !bytes.Equal(got, data) || !info.GSO || !strings.Contains(info.Fallback, "no GSO to 127.0.0.1") {
		t.Errorf("got %d bytes; Info = %+v", len(got), info)
	}

	if err := udpx.MendGSO(a); err != nil {
		t.Fatal(err)
	}
	arrivesWhole := func(to udpx.Link) bool {
		linktest.Queue(a, linktest.To(to), data[:3000], 1000, udpx.Train{})
		linktest.Flush(t, a)
		var pkts [4]udpx.Packet
		linktest.Until(t, "a train", func() bool {
			n, _ := to.Recv(pkts[:])
			return n > 0
		})
		whole := len(pkts[0].Data) == 3000
		linktest.Poll(t, to)
		return whole
	}
	other := linktest.Open(t, udpx.Sockets{}, linktest.On("127.0.0.2"))
	if refused, others := arrivesWhole(b), arrivesWhole(other); refused || !others {
		t.Errorf("a train stays whole on the route that refused one: %v; on another: %v", refused, others)
	}
	udpx.AgeGSORefusals(a)
	if !arrivesWhole(b) || a.Info().Fallback != "" {
		t.Errorf("the route was not tried again: %+v", a.Info())
	}
}

func TestRecvBufferIsHonest(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{PerPacket: true, StaticNeighbours: true})
	a, b := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), openIn(t, p.B, udpx.Sockets{RecvBuffer: 64 << 10, NoGRO: true}, udpx.LinkConfig{})
	if info := b.Info(); info.RecvBuffer != 64<<10 || info.RecvBufferAsked != 64<<10 {
		t.Fatalf("Info = %+v", info)
	}
	fits := b.Info().RecvBuffer / 1472
	for _, count := range []int{fits, 4 * fits} {
		for range count {
			linktest.Send(t, a, routeTo(p.B.IPv4, b), make([]byte, 1472))
		}
		linktest.Until(t, "each to arrive or be counted", func() bool {
			linktest.Poll(t, b)
			return b.Stats().RxPackets+b.Stats().RxDropped == a.Stats().TxPackets
		})
		if dropped := b.Stats().RxDropped; (dropped > 0) != (count > fits) {
			t.Errorf("%d of %d were dropped, and %d should fit", dropped, count, fits)
		}
	}
}

func TestFullSocketWaitsAndWakes(t *testing.T) {
	for _, portable := range []bool{false, true} {
		// Datagrams that wait for a neighbour's address fill the sender's buffer.
		p := testnet.NewPair(t, testnet.Config{})
		p.B.Sysctl("net.ipv4.conf.all.arp_ignore", "8")
		p.A.Sysctl("net.ipv4.neigh."+p.A.Name+".retrans_time_ms", "20")
		p.A.Sysctl("net.ipv4.neigh."+p.A.Name+".mcast_solicit", "1000")
		a := openIn(t, p.A, udpx.Sockets{SendBuffer: 8192, NoGSO: true, Portable: portable}, udpx.LinkConfig{})
		b := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
		failed := func(f udpx.Failure) { t.Error(f.Err) }
		linktest.Queue(a, routeTo(p.B.IPv4, b), make([]byte, 40*1000), 1000, udpx.Train{})
		if !a.Flush(failed) {
			t.Fatal("nothing is pending")
		}
		p.B.Sysctl("net.ipv4.conf.all.arp_ignore", "0")
		for s := linktest.NewSleeper(t); a.Flush(failed); {
			if !s.Arm(a) && !s.Park(10*time.Second) {
				t.Fatal("no wake-up for room")
			}
		}
		linktest.Recv(t, b, 40)
	}
}

func TestAge(t *testing.T) {
	l := linktest.Open(t, udpx.Sockets{}, linktest.On("127.0.0.1"))
	linktest.Until(t, "an aged packet", func() bool { // the kernel turns timestamps on lazily
		linktest.Send(t, l, linktest.To(l), []byte("x"))
		time.Sleep(5 * time.Millisecond)
		return linktest.Recv(t, l, 1)[0].Age >= 4*time.Millisecond
	})
	for _, backlog := range []int{10, 1} {
		var pkts [8]udpx.Packet
		for range 300 { // prompt polling must not cost later datagrams their ages
			_, _ = l.Recv(pkts[:])
			linktest.Send(t, l, linktest.To(l), []byte("x"))
			linktest.Recv(t, l, 1)
		}
		if backlog == 1 {
			linktest.NewSleeper(t).Arm(l)
		}
		for range backlog {
			linktest.Send(t, l, linktest.To(l), []byte("x"))
		}
		time.Sleep(5 * time.Millisecond)
		if age := linktest.Recv(t, l, backlog)[backlog-1].Age; age < 4*time.Millisecond {
			t.Errorf("the last of %d waited 5 ms, and its Age is %v", backlog, age)
		}
	}
}

func TestContexts(t *testing.T) {
	cfg := linktest.On("127.0.0.1")
	sender := linktest.Open(t, udpx.Sockets{}, cfg)
	var contexts []udpx.Link
	for cfg.Contexts, cfg.ContextOffset = 3, 2; cfg.Context < 3; cfg.Context++ {
		contexts = append(contexts, linktest.Open(t, udpx.Sockets{}, cfg))
		cfg.Addr = contexts[0].Info().LocalAddr
	}
	for data, want := range map[string]int{"ab\x00": 0, "ab\x01": 1, "ab\x02c": 2, "ab\x03": 0, "ab\xff": 0, "\x01\x01": 0, "": 0} {
		linktest.Send(t, sender, udpx.Route{Peer: cfg.Addr}, []byte(data))
		linktest.Recv(t, contexts[want], 1)
	}
	linktest.Queue(sender, udpx.Route{Peer: cfg.Addr}, []byte("ab\x02ab\x02"), 3, udpx.Train{})
	linktest.Flush(t, sender)
	linktest.Recv(t, contexts[2], 2)

	cfg.Context = 0
	if _, err := (udpx.Sockets{}).Open(cfg); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second scalable endpoint on the port: %v", err)
	}
	if _, err := net.ListenPacket("udp", cfg.Addr.String()); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a plain socket on the port: %v", err)
	}
}
