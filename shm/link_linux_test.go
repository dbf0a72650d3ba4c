package shm_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/shm"
	"github.com/udpfab/udpfab/udpx"
)

func TestConformanceOnly(t *testing.T) {
	only := shm.Driver{Only: true}
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		return linktest.Pair{A: linktest.Open(t, only, loopback), B: linktest.Open(t, only, loopback)}
	})
}

func TestConformanceWithSocketPeer(t *testing.T) {
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		return linktest.Pair{A: linktest.Open(t, shm.Driver{}, loopback), B: linktest.Open(t, udpx.Sockets{}, loopback)}
	})
}

func extra(l udpx.Link, name string) uint64 { return l.Stats().Extra["shm_"+name] }

func openIn(t *testing.T, h *testnet.Host, d udpx.Driver, addr string) (l udpx.Link) {
	t.Helper()
	h.Do(func() { l = linktest.Open(t, d, udpx.LinkConfig{Addr: netip.MustParseAddrPort(addr)}) })
	return l
}

// exchange sends a datagram along r and back, and returns how it arrived.
func exchange(t *testing.T, from, to udpx.Link, r udpx.Route) udpx.Route {
	t.Helper()
	linktest.Send(t, from, r, []byte("ping"))
	ping := linktest.Recv(t, to, 1)[0]
	linktest.Send(t, to, ping.Route, []byte("pong"))
	if pong := linktest.Recv(t, from, 1)[0]; string(pong.Data) != "pong" || pong.Route.Peer != r.Peer {
		t.Errorf("got %q from %v, want a pong from %v", pong.Data, pong.Route.Peer, r.Peer)
	}
	return ping.Route
}

func TestPollingPeersMakeNoCallsForMessages(t *testing.T) {
	a, b := linktest.Open(t, shm.Driver{}, loopback), linktest.Open(t, shm.Driver{}, loopback)
	start := time.Now()
	for range 1000 {
		exchange(t, a, b, linktest.To(b))
	}
	// A queue that is left unpolled for a while, as on a loaded machine, must ring.
	pauses := uint64(time.Since(start) / (20 * time.Millisecond))
	if s := a.Stats(); s.TxCalls+s.RxCalls > 0 || extra(a, "wakeups") > pauses || extra(a, "tx_packets") != 1000 {
		t.Errorf("after 1000 round trips: %+v", s)
	}
}

func TestIdleQueueStillDelivers(t *testing.T) {
	a, b := linktest.Open(t, shm.Driver{}, loopback), linktest.Open(t, shm.Driver{}, loopback)
	exchange(t, a, b, linktest.To(b))
	for range 3 {
		time.Sleep(25 * time.Millisecond)
		linktest.Poll(t, b)
	}
	exchange(t, a, b, linktest.To(b))
	if n := extra(a, "wakeups"); n != 1 {
		t.Errorf("%d wake-ups, want 1: an idle queue is not polled", n)
	}
}

func TestChoosesPerPeer(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	server := openIn(t, p.A, shm.Driver{}, "[::]:7000")
	near := openIn(t, p.A, shm.Driver{}, "[::]:7001")
	far := openIn(t, p.B, shm.Driver{}, "[::]:7001") // the same name, in another namespace
	plain := openIn(t, p.A, udpx.Sockets{}, "[::]:7002")

	for _, ip := range []netip.Addr{p.A.IPv4, p.A.IPv6, netip.MustParseAddr("127.0.0.9"), netip.IPv6Loopback()} {
		r := udpx.Route{Peer: netip.AddrPortFrom(ip, 7000)}
		byMemory, byNetwork := exchange(t, near, server, r), exchange(t, plain, server, r)
		if byMemory.Peer.Addr() != byNetwork.Peer.Addr() || byMemory.Peer.Port() != 7001 || byMemory.Local != ip {
			t.Errorf("to %v: route %+v, but %+v on the network", ip, byMemory, byNetwork)
		}
		if n := near.MaxPayload(r); n < 65000 {
			t.Errorf("MaxPayload to %v = %d", ip, n)
		}
	}
	toFar := exchange(t, far, server, udpx.Route{Peer: netip.AddrPortFrom(p.A.IPv4, 7000)})
	if n := server.MaxPayload(toFar); n != 1472 {
		t.Errorf("MaxPayload to another host = %d, want 1472", n)
	}
	if rx, tx := extra(server, "rx_packets"), extra(server, "tx_packets"); rx != 4 || tx != 4 || extra(far, "tx_queues") != 0 {
		t.Errorf("%d in and %d out through memory, want 4 each", rx, tx)
	}
}

func TestOwnAddress(t *testing.T) {
	l := linktest.Open(t, shm.Driver{Only: true}, loopback)
	exchange(t, l, l, linktest.To(l))
}

func TestOnlyLeavesTheNetworkAlone(t *testing.T) {
	only, plain := linktest.Open(t, shm.Driver{Only: true}, loopback), linktest.Open(t, udpx.Sockets{}, loopback)
	linktest.Queue(only, linktest.To(plain), []byte("x"), 1, udpx.Train{Token: 7})
	if f := linktest.Flush(t, only); len(f) != 1 || f[0].Token != 7 || !errors.Is(f[0].Err, shm.ErrNoPeer) {
		t.Errorf("failures: %v", f)
	}
	linktest.Send(t, plain, linktest.To(only), []byte("x"))
	linktest.Quiet(t, plain)
	linktest.Quiet(t, only)
}

func TestStuckPeerHoldsUpNobody(t *testing.T) {
	a := linktest.Open(t, shm.Driver{}, loopback)
	stuck, well := linktest.Open(t, shm.Driver{}, loopback), linktest.Open(t, shm.Driver{}, loopback)
	const size = 32768 // wastes the most room
	data, taken := make([]byte, size), 0
	for range 300 {
		if !linktest.Queue(a, linktest.To(stuck), data, size, udpx.Train{}) {
			t.Fatal("Reserve returned nil")
		}
		if f := linktest.Flush(t, a); len(f) == 0 {
			taken++
		} else if !errors.Is(f[0].Err, syscall.ENOBUFS) {
			t.Fatal(f[0].Err)
		}
	}
	if taken == 300 || taken*size < stuck.Info().RecvBuffer {
		t.Errorf("the queue took %d bytes, and RecvBuffer is %d", taken*size, stuck.Info().RecvBuffer)
	}
	exchange(t, a, well, linktest.To(well))
	linktest.Recv(t, stuck, taken)
	linktest.Quiet(t, stuck)
	exchange(t, a, stuck, linktest.To(stuck))
}

func TestContexts(t *testing.T) {
	cfg := loopback
	var contexts []udpx.Link
	for cfg.Contexts = 3; cfg.Context < 3; cfg.Context++ {
		contexts = append(contexts, linktest.Open(t, shm.Driver{}, cfg))
		cfg.Addr = contexts[0].Info().LocalAddr
	}
	sender := linktest.Open(t, shm.Driver{Only: true}, loopback)
	for named, want := range []int{0, 1, 2, 0} {
		exchange(t, sender, contexts[want], udpx.Route{Peer: cfg.Addr, Context: uint8(named)})
	}
}

func TestNameTaken(t *testing.T) {
	h := testnet.NewHost(t)
	h.Do(func() {
		squatter, err := net.Listen("unixpacket", "@udpfab/shm1/127.0.0.1:7000/0")
		if err != nil {
			t.Fatal(err)
		}
		defer squatter.Close()
		cfg := udpx.LinkConfig{Addr: netip.MustParseAddrPort("127.0.0.1:7000")}
		if _, err := (shm.Driver{Only: true}).Open(cfg); !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("Open with Only: %v", err)
		}
		if info := linktest.Open(t, shm.Driver{}, cfg).Info(); info.Name != "sockets" || !strings.Contains(info.Fallback, "in use") {
			t.Errorf("Info = %+v", info)
		}
	})
}

// echo answers on port 7000 until its input ends, as the user that it is given.
var echo = testnet.Register("echo", func(args []string) error {
	if len(args) > 0 {
		if err := syscall.Setuid(65000); err != nil {
			return err
		}
	}
	l, err := shm.Driver{}.Open(udpx.LinkConfig{Addr: echoRoute.Peer})
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	fmt.Println("ready")
	for pkts := make([]udpx.Packet, 1); ; time.Sleep(200 * time.Microsecond) {
		if n, _ := l.Recv(pkts); n > 0 {
			linktest.Queue(l, pkts[0].Route, pkts[0].Data, len(pkts[0].Data), udpx.Train{})
			l.Flush(nil)
		}
	}
})

var echoRoute = udpx.Route{Peer: netip.MustParseAddrPort("127.0.0.1:7000")}

func mappings(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	return strings.Count(string(maps), "udpfab-shm")
}

func TestKilledPeerLeavesNothing(t *testing.T) {
	testnet.CheckDescriptors(t)
	h := testnet.NewHost(t)
	l := openIn(t, h, shm.Driver{Only: true}, "127.0.0.1:0")
	for range 2 {
		peer := h.Start(echo.Command())
		peer.ReadLine()
		linktest.Send(t, l, echoRoute, []byte("hello"))
		if got := linktest.Recv(t, l, 1)[0]; string(got.Data) != "hello" || mappings(t) != 2 {
			t.Fatalf("got %q, with %d queues mapped", got.Data, mappings(t))
		}
		peer.Kill()
		linktest.Until(t, "the queues to go", func() bool {
			linktest.Poll(t, l)
			return extra(l, "rx_queues")+extra(l, "tx_queues") == 0
		})
		if n := mappings(t); n != 0 {
			t.Errorf("%d queues are still mapped", n)
		}
	}
}

func TestLastWordsAndRestart(t *testing.T) {
	h := testnet.NewHost(t)
	a, b := openIn(t, h, shm.Driver{}, "127.0.0.1:0"), openIn(t, h, shm.Driver{}, "127.0.0.1:7000")
	linktest.Send(t, b, linktest.To(a), []byte("goodbye"))
	b.Close()
	if got := linktest.Recv(t, a, 1)[0]; string(got.Data) != "goodbye" {
		t.Errorf("got %q", got.Data)
	}
	for range 2 { // a sender that never polls finds each new owner of the port
		b = openIn(t, h, shm.Driver{Only: true}, "127.0.0.1:7000")
		time.Sleep(time.Millisecond)
		linktest.Send(t, a, echoRoute, []byte("hello"))
		linktest.Recv(t, b, 1)
		b.Close()
	}
}

func TestOtherUserGetsTheNetwork(t *testing.T) {
	testnet.NeedRoot(t)
	h := testnet.NewHost(t)
	h.Start(echo.Command("as another user")).ReadLine()
	l := openIn(t, h, shm.Driver{}, "127.0.0.1:0")
	linktest.Send(t, l, echoRoute, []byte("hello"))
	linktest.Recv(t, l, 1)
	linktest.Until(t, "the other user's connection to be refused", func() bool {
		linktest.Poll(t, l)
		return extra(l, "refused") == 1
	})
	if s := l.Stats(); s.Extra["shm_tx_packets"]+s.Extra["shm_rx_packets"] != 0 {
		t.Errorf("memory was shared with another user: %+v", s)
	}
}

// reach tries shared memory to its own address, and to the echo program's.
var reach = testnet.Register("reach", func([]string) error {
	l, err := shm.Driver{Only: true}.Open(loopback)
	if err != nil {
		return err
	}
	for _, r := range []udpx.Route{linktest.To(l), echoRoute} {
		var failure error
		linktest.Queue(l, r, []byte("hello"), 5, udpx.Train{})
		l.Flush(func(f udpx.Failure) { failure = f.Err })
		fmt.Println(failure)
	}
	return nil
})

func TestUsersWhoBothLookLikeNobodyShareNothing(t *testing.T) {
	testnet.NeedRoot(t)
	h := testnet.NewHost(t)
	startAs := func(user int, p testnet.Program) *testnet.Process {
		const nobody = 65534
		cmd, ids := p.Command(), []syscall.SysProcIDMap{{ContainerID: nobody, HostID: user, Size: 1}}
		cmd.Path = "/proc/self/exe" // The binary's directory is private.
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids,
			Credential: &syscall.Credential{Uid: nobody, Gid: nobody, NoSetGroups: true},
		}
		return h.Start(cmd)
	}
	startAs(1001, echo).ReadLine()
	other := startAs(1002, reach)
	if got := other.ReadLine(); got != "<nil>" {
		testnet.Skip(t, "nobody cannot reach itself, which takes Linux 6.5: %s", got)
	}
	if got := other.ReadLine(); !strings.Contains(got, shm.ErrNoPeer.Error()) {
		t.Errorf("sending to the other user: %s", got)
	}
}

func TestCannotVacate(t *testing.T) {
	v, _ := udpx.As[interface {
		Vacate([]udpx.Route) (func(udpx.Route), error)
	}](linktest.Open(t, shm.Driver{}, loopback))
	if _, err := v.Vacate(nil); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Vacate: %v", err)
	}
}

func BenchmarkExchange(b *testing.B) {
	from, to := linktest.Open(b, shm.Driver{}, loopback), linktest.Open(b, shm.Driver{}, loopback)
	route, data := linktest.To(to), make([]byte, 64)
	var pkts [8]udpx.Packet
	for b.Loop() {
		linktest.Queue(from, route, data, len(data), udpx.Train{})
		from.Flush(nil)
		for n := 0; n == 0; {
			n, _ = to.Recv(pkts[:])
		}
		_, _ = from.Recv(pkts[:])
	}
}
