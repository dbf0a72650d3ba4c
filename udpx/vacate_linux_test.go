package udpx_test

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func openContexts(t *testing.T, h *testnet.Host, d udpx.Sockets, addr netip.AddrPort, n int) (links []udpx.Link) {
	t.Helper()
	for i := range n {
		links = append(links, openIn(t, h, d, udpx.LinkConfig{Addr: addr, Contexts: n, Context: i}))
	}
	return links
}

func expectSteering(t *testing.T, from udpx.Link, to udpx.Route, contexts []udpx.Link) {
	t.Helper()
	for number, l := range contexts {
		linktest.Send(t, from, to, []byte{byte(number)})
		if got := linktest.Recv(t, l, 1)[0].Data[0]; int(got) != number {
			t.Fatalf("context %d got the datagram of %d", number, got)
		}
	}
}

type vacater interface {
	Vacate([]udpx.Route) (func(udpx.Route), error)
}

func vacate(t *testing.T, l udpx.Link, flows ...udpx.Route) (release func(udpx.Route)) {
	t.Helper()
	release, err := l.(vacater).Vacate(flows)
	if err != nil {
		t.Fatal(err)
	}
	return release
}

// echo has client send to a context, which answers. It returns the server's route.
func echo(t *testing.T, client udpx.Link, to udpx.Route, server udpx.Link, context int) udpx.Route {
	t.Helper()
	linktest.Send(t, client, to, []byte{byte(context)})
	back := linktest.Recv(t, server, 1)[0].Route
	linktest.Send(t, server, back, []byte("answer"))
	if from := linktest.Recv(t, client, 1)[0].Route.Peer; from != to.Peer {
		t.Fatalf("sent to %v, answered by %v", to.Peer, from)
	}
	return back
}

func expectBusy(t *testing.T, h *testnet.Host, addr netip.AddrPort, when string) {
	t.Helper()
	for _, contexts := range []int{1, 2} {
		h.Do(func() {
			l, err := udpx.Sockets{}.Open(udpx.LinkConfig{Addr: addr, Contexts: contexts})
			if err == nil {
				l.Close()
			}
			if !errors.Is(err, syscall.EADDRINUSE) {
				t.Fatalf("binding %v %s: %v", addr, when, err)
			}
		})
	}
}

// expectPortClosed sends until l hears that the port is closed.
func expectPortClosed(t *testing.T, l udpx.Link, to udpx.Route) {
	t.Helper()
	closed := false
	watcher, _ := udpx.As[udpx.ICMPWatcher](l)
	watcher.WatchICMP(func(e udpx.ICMPError, _ []byte) { closed = e.Kind == udpx.PortClosed && e.To == to.Peer })
	linktest.Send(t, l, to, []byte{0})
	linktest.Until(t, "port unreachable", func() bool { return len(linktest.Poll(t, l)) == 0 && closed })
}

// Three generations of a server share a port, and each keeps the flows that it began.
func TestVacate(t *testing.T) {
	for _, bind := range []string{"dual-stack", "0.0.0.0", "IPv4", "IPv6"} {
		for _, contexts := range []int{1, 3} {
			t.Run(fmt.Sprint(bind, "/", contexts), func(t *testing.T) { testGenerations(t, bind, contexts) })
		}
	}
}

func testGenerations(t *testing.T, bind string, contexts int) {
	p := testnet.NewPair(t, testnet.Config{})
	p.B.Sysctl("net.ipv4.icmp_ratelimit", "0")
	p.B.Sysctl("net.ipv6.icmp.ratelimit", "0")
	second4, second6 := p.B.AddAddrs()
	setup := map[string]struct {
		bind    netip.Addr
		targets []netip.Addr
	}{
		"dual-stack": {netip.Addr{}, []netip.Addr{p.B.IPv4, second4, p.B.IPv6, second6}},
		"0.0.0.0":    {netip.IPv4Unspecified(), []netip.Addr{p.B.IPv4, second4}},
		"IPv4":       {second4, []netip.Addr{second4}},
		"IPv6":       {second6, []netip.Addr{second6}},
	}[bind]
	addr := netip.AddrPortFrom(setup.bind, 9000)
	var exchanges []func()
	exchangeAll := func() {
		for _, exchange := range exchanges {
			exchange()
		}
	}
	for range 3 {
		servers := openContexts(t, p.B, udpx.Sockets{}, addr, contexts)
		flows := make([][]udpx.Route, contexts)
		var begun []func()
		for i, server := range servers {
			if i > 0 && bind == "IPv6" && strings.Contains(servers[0].Info().Fallback, "context 0") {
				break
			}
			client := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{})
			for _, ip := range setup.targets {
				to := routeTo(ip, server)
				flows[i] = append(flows[i], echo(t, client, to, server, i))
				begun = append(begun, func() { echo(t, client, to, server, i) })
			}
		}
		for i, server := range servers {
			expectBusy(t, p.B, addr, "beside a listener")
			expectBusy(t, p.B, netip.AddrPortFrom(setup.targets[0], 9000), "beside a listener")
			exchangeAll()
			vacate(t, server, flows[i]...)
		}
		exchanges = append(exchanges, begun...)
		exchangeAll()
		for _, ip := range setup.targets {
			expectPortClosed(t, openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), routeTo(ip, servers[0]))
		}
	}
}

// The old link may close at any step of its successor's bind.
func TestSuccessorBindsWhileTheVacatedLinkCloses(t *testing.T) {
	h := testnet.NewHost(t)
	cfg := udpx.LinkConfig{Addr: netip.MustParseAddrPort("127.0.0.1:7000")}
	for i := range 200 {
		old := openIn(t, h, udpx.Sockets{}, cfg)
		vacate(t, old)
		closed := make(chan error)
		time.AfterFunc(time.Duration(i)*time.Microsecond, func() { closed <- old.Close() })
		successor := openIn(t, h, udpx.Sockets{}, cfg)
		if err := errors.Join(<-closed, successor.Close()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestVacateLosesNothingAndKeepsOrder(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	client, server := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
	to := routeTo(p.B.IPv4, server)
	flow := echo(t, client, to, server, 0)
	const each, size = 50, 100
	data := linktest.Pattern(1, 2*each*size)
	send := func(data []byte) {
		linktest.Queue(client, to, data, size, udpx.Train{ECN: udpx.ECT0})
		linktest.Flush(t, client)
	}
	send(data[:each*size])
	linktest.Queue(server, flow, []byte("unflushed"), 9, udpx.Train{})
	vacate(t, server, flow)
	send(data[each*size:])
	for i, got := range linktest.Recv(t, server, 2*each) {
		if string(got.Data) != string(data[i*size:][:size]) || got.Route != flow || got.ECN != udpx.ECT0 {
			t.Fatalf("datagram %d is wrong; it has %+v and ECN %d", i, got.Route, got.ECN)
		}
	}
	linktest.Flush(t, server)
	linktest.Recv(t, client, 1)
}

func TestConformanceAfterVacate(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	for _, ips := range [][2]netip.Addr{{p.A.IPv4, p.B.IPv4}, {p.A.IPv6, p.B.IPv6}} {
		linktest.Run(t, func(t *testing.T) linktest.Pair {
			cfg := udpx.LinkConfig{DontFragment: true}
			a, b := openIn(t, p.A, udpx.Sockets{}, cfg), openIn(t, p.B, udpx.Sockets{}, cfg)
			toA, toB := routeTo(ips[0], a), routeTo(ips[1], b) // They name no local address.
			vacate(t, a, toB)
			vacate(t, b, toA)
			return linktest.Pair{A: a, B: b, ToA: toA, ToB: toB}
		})
	}
}

// manyFlows returns routes from the ports of ip, none of which is open.
func manyFlows(ip, local netip.Addr, n int) (flows []udpx.Route) {
	for i := range n {
		flows = append(flows, udpx.Route{Peer: netip.AddrPortFrom(ip, uint16(10000+i)), Local: local})
	}
	return flows
}

func TestVacateWithThousandsOfFlows(t *testing.T) {
	testnet.CheckDescriptors(t)
	p := testnet.NewPair(t, testnet.Config{})
	addr := netip.AddrPortFrom(netip.Addr{}, 9000)
	old := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{Addr: addr})
	flows := manyFlows(p.A.IPv4, p.B.IPv4, 3000)
	start := time.Now()
	release := vacate(t, old, flows...)
	vacated := time.Now()
	successor := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{Addr: addr})
	t.Logf("vacating took %v, and binding %v", vacated.Sub(start), time.Since(vacated))
	expectBusy(t, p.B, addr, "beside the successor")

	to := routeTo(p.B.IPv4, old)
	var clients []udpx.Link
	for i := 0; i < len(flows); i += 60 {
		clients = append(clients, openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{Addr: flows[i].Peer}))
		linktest.Send(t, clients[len(clients)-1], to, []byte("old"))
	}
	linktest.Recv(t, old, len(clients))
	linktest.Quiet(t, successor)

	release(flows[0])
	echo(t, clients[0], to, successor, 0)
	echo(t, clients[1], to, old, 0)
	old.Close()
	echo(t, clients[1], to, successor, 0)
}

func TestKeptFlowsHearOfICMPErrors(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	server := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
	flows := manyFlows(p.A.IPv4, p.B.IPv4, 2)
	vacate(t, server, flows...)
	linktest.Send(t, server, flows[0], []byte("nobody is watching"))
	linktest.Quiet(t, server)
	expectPortClosed(t, server, flows[1])
}

func TestFailedVacateLeavesTheLinkListening(t *testing.T) {
	testnet.CheckDescriptors(t)
	p := testnet.NewPair(t, testnet.Config{})
	client, server := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{}), openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
	flows := append(manyFlows(p.A.IPv4, p.B.IPv4, 5), manyFlows(p.A.IPv4, p.A.IPv4, 1)...)
	if _, err := server.(vacater).Vacate(flows); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Fatalf("a flow at another host's address: %v", err)
	}
	expectBusy(t, p.B, server.Info().LocalAddr, "after a failure")
	echo(t, client, routeTo(p.B.IPv4, server), server, 0)
	vacate(t, server)
	expectPortClosed(t, client, routeTo(p.B.IPv4, server))
}

func TestOnlyTheSameUserSucceeds(t *testing.T) {
	testnet.NeedRoot(t)
	p := testnet.NewPair(t, testnet.Config{})
	addr := netip.AddrPortFrom(p.B.IPv4, 9000)
	old := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{Addr: netip.AddrPortFrom(netip.Addr{}, 9000)})
	vacate(t, old, manyFlows(p.A.IPv4, p.B.IPv4, 20)...)
	p.B.Do(func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		const otherUser = 12345
		_ = unix.Setfsuid(otherUser) // It decides who owns the thread's new sockets.
		defer func() { _ = unix.Setfsuid(0) }()
		for _, d := range []udpx.Sockets{{}, {ReuseAddr: true}} {
			if _, err := d.Open(udpx.LinkConfig{Addr: addr}); !errors.Is(err, syscall.EADDRINUSE) {
				t.Errorf("another user's %+v: %v", d, err)
			}
		}
	})
	openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{Addr: addr})
}

func TestVacateUnsupported(t *testing.T) {
	h := testnet.NewPair(t, testnet.Config{}).A
	for i, d := range []udpx.Sockets{{Portable: true}, {ReuseAddr: true}} {
		l := openIn(t, h, d, udpx.LinkConfig{Addr: netip.AddrPortFrom(h.IPv4, uint16(9000+i))})
		if _, err := l.(vacater).Vacate(nil); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%+v: %v", d, err)
		}
	}
}

// A new socket would listen, and so take the port from the successor.
func TestVacatedLinkDoesNotFollowItsInterface(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	d, cfg := udpx.Sockets{Interface: p.B.Name}, udpx.LinkConfig{Addr: netip.MustParseAddrPort("0.0.0.0:9000")}
	old := openIn(t, p.B, d, cfg)
	vacate(t, old)
	p.B.Recreate()
	linktest.Until(t, "the link to break", func() bool {
		_, err := old.Recv(make([]udpx.Packet, 1))
		return err != nil && strings.Contains(err.Error(), "vacated")
	})
	openIn(t, p.B, d, cfg)
}
