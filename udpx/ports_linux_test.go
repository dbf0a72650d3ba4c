package udpx_test

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func ability[T any](t *testing.T, l udpx.Link) T {
	t.Helper()
	found, ok := udpx.As[T](l)
	if !ok {
		t.Fatalf("link %s is no %T", l.Info().Name, &found)
	}
	return found
}

func openPort(t *testing.T, l udpx.Link) uint16 {
	t.Helper()
	port, err := ability[udpx.PortOpener](t, l).OpenPort()
	if err != nil {
		t.Fatal(err)
	}
	return port
}

// The ports are opened from outside the link's namespace, as a poll may be.
func TestSparePorts(t *testing.T) {
	testnet.CheckDescriptors(t)
	bothPaths(t, func(t *testing.T, d udpx.Sockets, p *testnet.Pair) {
		a, b := openIn(t, p.A, d, udpx.LinkConfig{}), openIn(t, p.B, d, udpx.LinkConfig{})
		own, sleeper := a.Info().LocalAddr.Port(), linktest.NewSleeper(t)
		ports := []uint16{openPort(t, a), openPort(t, a), 0}
		echo := func(ip netip.Addr, port, wantSeen, wantPort uint16) {
			t.Helper()
			to := routeTo(ip, b)
			to.Port = port
			linktest.Send(t, a, to, []byte("ping"))
			back := linktest.Recv(t, b, 1)[0].Route
			ready := sleeper.Arm(a)
			linktest.Send(t, b, back, []byte("pong"))
			if !ready && !sleeper.Park(time.Minute) {
				t.Errorf("a datagram for port %d woke nobody", port)
			}
			if got := linktest.Recv(t, a, 1)[0].Route.Port; back.Peer.Port() != wantSeen || got != wantPort {
				t.Errorf("sent from port %d: the peer saw %d, want %d; the answer has %d, want %d", port, back.Peer.Port(), wantSeen, got, wantPort)
			}
		}
		for _, ip := range []netip.Addr{p.B.IPv4, p.B.IPv6} {
			echo(ip, ports[0], ports[0], ports[0])
			echo(ip, ports[1], ports[1], ports[1])
			echo(ip, 0, own, 0)
		}
		ability[udpx.PortOpener](t, a).ClosePort(ports[0])
		echo(p.B.IPv4, ports[0], own, 0)
		if s := a.Stats(); s.TxPackets != 7 || s.RxPackets != 7 {
			t.Errorf("Stats = %+v, want 7 datagrams each way", s)
		}
	})
}

// watch collects a link's ICMP errors, as text with the quote.
func watch(t *testing.T, l udpx.Link) *[]string {
	said := new([]string)
	ability[udpx.ICMPWatcher](t, l).WatchICMP(func(e udpx.ICMPError, quote []byte) {
		*said = append(*said, e.Error()+": "+string(quote[:min(len(quote), 5)]))
	})
	return said
}

func TestICMPNamesWhatAndWho(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{Middle: true})
	router := p.Router()
	router.NICs[1].SetMTU(1300)
	prohibited4, prohibited6 := p.B.AddAddrs()
	unrouted4, unrouted6 := p.B.AddAddrs()
	for addr, prohibited := range map[netip.Addr]bool{prohibited4: true, prohibited6: true, unrouted4: false, unrouted6: false} {
		router.Reject(addr, prohibited)
	}
	a := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{DontFragment: true})
	said, spare := watch(t, a), openPort(t, a)
	for _, c := range []struct {
		to   netip.Addr
		port uint16
		size int
		want string
	}{
		{p.B.IPv4, 0, 5, "10.0.2.2 says by ICMP that port 9 is closed"},
		{p.B.IPv6, spare, 5, "fd00:0:2::2 says by ICMP that port 9 is closed"},
		{prohibited4, spare, 5, "10.0.1.254 says by ICMP that traffic to 10.0.2.12:9 is prohibited"},
		{prohibited6, 0, 5, "fd00:0:1::fe says by ICMP that traffic to [fd00:0:2::c]:9 is prohibited"},
		{unrouted4, 0, 5, "10.0.1.254 says by ICMP that host 10.0.2.14 is unreachable"},
		{unrouted6, 0, 5, "fd00:0:1::fe says by ICMP that the network of fd00:0:2::e is unreachable"},
		{p.B.IPv4, 0, 1400, "10.0.1.254 says by ICMP that the MTU on the way to 10.0.2.2 is 1300"},
		{p.B.IPv6, 0, 1400, "fd00:0:1::fe says by ICMP that the MTU on the way to fd00:0:2::2 is 1300"},
	} {
		*said = nil
		data := append([]byte("hello"), make([]byte, c.size-5)...)
		linktest.Send(t, a, udpx.Route{Peer: netip.AddrPortFrom(c.to, 9), Port: c.port}, data)
		linktest.Until(t, c.want, func() bool { return len(linktest.Poll(t, a)) > 0 || len(*said) > 0 })
		if got := strings.Join(*said, "\n"); got != c.want+": hello" {
			t.Errorf("got %q, want %q with the quote", got, c.want)
		}
	}
}

// Loopback answers at once and without a limit, so each error meets the next send.
func TestICMPSpoilsNoOtherSend(t *testing.T) {
	cfg := linktest.On("127.0.0.1")
	a, live, gone := linktest.Open(t, udpx.Sockets{}, cfg), linktest.Open(t, udpx.Sockets{}, cfg), linktest.Open(t, udpx.Sockets{}, cfg)
	said, closed := watch(t, a), linktest.To(gone)
	gone.Close()
	const rounds = 40
	for i := range rounds {
		linktest.Queue(a, closed, []byte("x"), 1, udpx.Train{})
		if i%2 == 0 { // Otherwise both are in one sendmmsg, which hides the error.
			linktest.Flush(t, a)
		}
		data := linktest.Pattern(i, 300)
		linktest.Queue(a, linktest.To(live), data, 100, udpx.Train{})
		if failures := linktest.Flush(t, a); len(failures) > 0 {
			t.Fatal(failures[0].Err)
		}
		if got := linktest.Recv(t, live, 3); !bytes.Equal(got[2].Data, data[200:]) {
			t.Fatalf("round %d: the live peer got other bytes", i)
		}
	}
	linktest.Until(t, "every error", func() bool { return len(linktest.Poll(t, a)) > 0 || len(*said) == rounds })
	if fallback := a.Info().Fallback; fallback != "" {
		t.Errorf("the errors were blamed on the link: %s", fallback)
	}
	if sleeper := linktest.NewSleeper(t); sleeper.Arm(a) || sleeper.Park(20*time.Millisecond) {
		t.Error("the link cannot sleep after its errors were read")
	}
}
