package rxd_test

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// A wired pair is two endpoints in namespaces of their own.
type wired struct {
	*rxdtest.Pair
	net *testnet.Pair
	t   *testing.T
}

func newWired(t *testing.T, netCfg testnet.Config, cfg rxd.Config) *wired {
	t.Helper()
	n := testnet.NewPair(t, netCfg)
	return &wired{rxdtest.Join(t, openInHost(t, n.A, cfg), openInHost(t, n.B, cfg)), n, t}
}

var wiredData = rxdtest.Pattern(1, 4<<20)

// exchange passes messages of mixed sizes both ways at once, and checks them.
func (w *wired) exchange() {
	w.t.Helper()
	const messages = 12
	message := func(i uint64) []byte { return wiredData[i:][:[]int{50, 30_000, 500_000}[i%3]] }
	for i := range uint64(messages) {
		for _, s := range []*rxdtest.Side{w.A, w.B} {
			s.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, ID: i}, rxd.Op{Kind: rxd.OpSend, ID: messages, Buf: message(i)})
		}
	}
	for i := range uint64(messages) {
		for _, s := range []*rxdtest.Side{w.A, w.B} {
			rxdtest.Same(w.t, s.Want(i, nil).Buf, message(i))
			s.Want(messages, nil)
		}
	}
}

// midMessage calls fault while a message from A is partly across, and checks
// that it arrives. The pair needs a middle, whose rate it limits.
func (w *wired) midMessage(fault func()) {
	w.t.Helper()
	w.net.Shape(testnet.Shape{Rate: 20e6})
	before := w.B.Stats().BytesReceived
	w.B.Start(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	w.A.Start(rxd.Op{Kind: rxd.OpSend, Buf: wiredData})
	rxdtest.Eventually(w.t, "the message is under way", func() bool { return w.B.Stats().BytesReceived > before+100_000 })
	fault()
	w.net.Shape(testnet.Shape{})
	rxdtest.Same(w.t, w.B.Want(0, nil).Buf, wiredData)
	w.A.Want(0, nil)
}

// exchangeUntil keeps up traffic until A's path to B is as wanted.
func (w *wired) exchangeUntil(what string, cond func(rxd.PathStats) bool) {
	w.t.Helper()
	for start := time.Now(); ; {
		w.exchange()
		stats, _ := w.A.PeerStats(w.A.Peer)
		if cond(stats.Paths[0]) {
			return
		}
		if time.Since(start) > rxdtest.Patience/2 {
			w.t.Fatalf("gave up waiting until %s: %+v", what, stats)
		}
	}
}

func TestSmallSocketBuffers(t *testing.T) {
	for _, size := range []int{4 << 10, 64 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			w := newWired(t, testnet.Config{}, rxd.Config{Driver: udpx.Sockets{RecvBuffer: size, SendBuffer: size}})
			for range 3 {
				w.exchange()
			}
			if s := w.A.Stats(); s.Limited.Receiver == 0 || s.Retransmits > s.PacketsSent/10 {
				t.Errorf("the sender does not keep to the receiver's buffer: %+v", s)
			}
		})
	}
}

func TestSendsFailWithEPERM(t *testing.T) {
	w := newWired(t, testnet.Config{}, rxd.Config{PeerTimeout: time.Second})
	firewall := w.net.A.RefuseSends(0.2)
	w.exchange()
	firewall.Remove()
	if w.A.Stats().Drops["send_failed"] == 0 {
		t.Errorf("no refusal was counted: %+v", w.A.Stats())
	}

	firewall = w.net.A.RefuseSends(1)
	wantErrorSaying(t, w.A.Send(w.A.Ctx, w.A.Peer, nil), rxd.ErrUnreachable, unix.EPERM.Error())
	firewall.Remove()
	w.A.Sync()
	w.exchange()
}

// noBuffers is a socket link that refuses every seventh train. A kernel tells
// UDP of ENOBUFS only when it is short of memory, which a test cannot arrange.
type noBuffers struct {
	udpx.Link
	trains  int
	route   udpx.Route
	refused []udpx.Failure
}

func (noBuffers) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	l, err := udpx.Sockets{}.Open(cfg)
	return &noBuffers{Link: l}, err
}

func (l *noBuffers) Reserve(r *udpx.Route, size int) []byte {
	l.route = *r
	return l.Link.Reserve(r, size)
}

func (l *noBuffers) Commit(t udpx.Train) {
	l.trains++
	if l.trains%7 == 1 {
		l.refused = append(l.refused, udpx.Failure{Route: l.route, Token: t.Token, Err: unix.ENOBUFS})
	} else {
		l.Link.Commit(t)
	}
}

func (l *noBuffers) Flush(failed func(udpx.Failure)) bool {
	for _, f := range l.refused {
		failed(f)
	}
	l.refused = nil
	return l.Link.Flush(failed)
}

func TestSendsFailWithENOBUFS(t *testing.T) {
	w := newWired(t, testnet.Config{}, rxd.Config{Driver: noBuffers{}})
	w.exchange()
	if w.A.Stats().Drops["send_failed"] == 0 {
		t.Errorf("no refusal was counted: %+v", w.A.Stats())
	}
}

// socketOf returns the descriptor of an endpoint's IPv4 socket.
func socketOf(t *testing.T, e *rxd.Endpoint) int {
	t.Helper()
	open, err := os.ReadDir("/proc/self/fd")
	rxdtest.Must(t, err)
	for _, f := range open {
		fd, _ := strconv.Atoi(f.Name())
		name, _ := unix.Getsockname(fd)
		if in, ok := name.(*unix.SockaddrInet4); ok && netip.AddrPortFrom(netip.AddrFrom4(in.Addr), uint16(in.Port)) == e.LocalAddr() {
			return fd
		}
	}
	t.Fatalf("no socket is bound to %v", e.LocalAddr())
	return -1
}

func TestGSOFailsMidMessage(t *testing.T) {
	w := newWired(t, testnet.Config{Middle: true}, rxd.Config{})
	w.midMessage(func() {
		// The kernel segments nothing without a checksum, and says EINVAL.
		rxdtest.Must(t, unix.SetsockoptInt(socketOf(t, w.A.Endpoint), unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	})
	w.exchangeUntil("packets are full size", func(p rxd.PathStats) bool { return p.MaxPayload == 1472 })
	if link := w.A.Info().Link; !strings.Contains(link.Fallback, "no GSO to") {
		t.Errorf("the link does not report the fallback: %+v", link)
	}
}

func TestTrainsVanish(t *testing.T) {
	w := newWired(t, testnet.Config{}, rxd.Config{})
	w.exchange()
	w.net.DropAbove(1500)
	w.exchangeUntil("packets go singly, at full size", func(p rxd.PathStats) bool {
		return strings.Contains(p.Fallback, "trains") && p.MaxPayload == 1472
	})
}

func TestMTUIsFound(t *testing.T) {
	for _, mtu := range []int{1280, 1500, 9000} {
		t.Run(fmt.Sprint(mtu), func(t *testing.T) {
			w := newWired(t, testnet.Config{MTU: mtu}, rxd.Config{})
			w.exchangeUntil("IPv4 packets fill the MTU", func(p rxd.PathStats) bool { return p.MaxPayload == mtu-28 && p.Fallback == "" })
			w.Pair = rxdtest.Join(t,
				openInHost(t, w.net.A, rxd.Config{Addr: netip.AddrPortFrom(w.net.A.IPv6, 0).String()}),
				openInHost(t, w.net.B, rxd.Config{Addr: netip.AddrPortFrom(w.net.B.IPv6, 0).String()}))
			w.exchangeUntil("IPv6 packets fill the MTU", func(p rxd.PathStats) bool { return p.MaxPayload == mtu-48 && p.Fallback == "" })
		})
	}
}

func TestMTUFallsMidMessage(t *testing.T) {
	const mtu = 1400
	for name, fall := range map[string]func(n *testnet.Pair){
		"at the sender":   func(n *testnet.Pair) { n.A.SetMTU(mtu) },
		"at the receiver": func(n *testnet.Pair) { n.B.SetMTU(mtu - 4) }, // a veth has room for a VLAN tag
		"in a black hole": func(n *testnet.Pair) { n.DropAbove(mtu) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWired(t, testnet.Config{MTU: 9000, Middle: true, PerPacket: true}, rxd.Config{})
			w.exchangeUntil("packets are jumbo", func(p rxd.PathStats) bool { return p.MaxPayload == 8972 })
			w.midMessage(func() { fall(w.net) })
			w.exchangeUntil("the new MTU is found", func(p rxd.PathStats) bool { return p.MaxPayload <= mtu-28 && p.MaxPayload > mtu-28-32 })
		})
	}
}

func TestBlackHoleFromTheStart(t *testing.T) {
	w := newWired(t, testnet.Config{PerPacket: true}, rxd.Config{})
	w.net.DropAbove(1280)
	w.exchangeUntil("the hole is reported", func(p rxd.PathStats) bool {
		return p.MaxPayload == 1252 && strings.Contains(p.Fallback, "bytes do not arrive")
	})
}

func TestWildcardWithSeveralAddresses(t *testing.T) {
	for _, portable := range []bool{false, true} {
		t.Run(fmt.Sprint("portable=", portable), func(t *testing.T) {
			n := testnet.NewPair(t, testnet.Config{})
			second4, second6 := n.B.AddAddrs()
			cfg := rxd.Config{Addr: ":9000", Driver: udpx.Sockets{Portable: portable}}
			client, server := openInHost(t, n.A, cfg), openInHost(t, n.B, cfg)
			ctx, buf := rxdtest.Context(t), make([]byte, 100_000)
			addrs := []netip.Addr{n.B.IPv4, second4, n.B.IPv6, second6}
			// One client takes the server for four peers, and each must answer as itself.
			for round := range 2 * len(addrs) {
				addr := netip.AddrPortFrom(addrs[round%len(addrs)], 9000)
				to, err := client.AV().Insert(addr)
				rxdtest.Must(t, err)
				rxdtest.Must(t, client.Send(ctx, to, nil))
				_, from, err := server.Recv(ctx, nil)
				rxdtest.Must(t, err)
				_, err = server.Post(rxd.Op{Kind: rxd.OpSend, Peer: from, Buf: wiredData[round:][:len(buf)]})
				rxdtest.Must(t, err)
				e, err := client.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Buf: buf})
				if err != nil || e.Peer != to || e.From != addr {
					t.Fatalf("the answer to %v came from %v: %v", addr, e.From, err)
				}
				rxdtest.Same(t, buf, wiredData[round:][:len(buf)])
			}
		})
	}
}

func TestNATGivesANewPort(t *testing.T) {
	for _, mode := range rxdtest.Modes {
		t.Run(mode.Name, func(t *testing.T) {
			var ended atomic.Bool
			w := newWired(t, testnet.Config{Middle: true}, rxd.Config{
				Secret: mode.Secret, OnPeer: func(e rxd.PeerEvent) { ended.Store(ended.Load() || e.Err != nil) },
			})
			private := w.A.LocalAddr().Port()
			nat := w.net.A.NAT(private, 1001)
			w.A.Run(rxd.Op{Kind: rxd.OpSend})
			w.B.Peer = w.B.Run(rxd.Op{Kind: rxd.OpRecv}).Peer
			w.midMessage(func() {
				nat.Remove()
				w.net.A.NAT(private, 1002)
			})
			w.exchange()
			// If the change took long, A has moved to a spare port, which is not translated.
			moved, _ := w.A.PeerStats(w.A.Peer)
			want := cmp.Or(moved.Paths[0].LocalPort, 1002)
			if s, _ := w.B.PeerStats(w.B.Peer); ended.Load() || s.Paths[0].Remote.Port() != want {
				t.Errorf("the session did not follow (ended: %v): %+v", ended.Load(), s)
			}
		})
	}
}

func TestInterfaceDownAndUp(t *testing.T) {
	w := newWired(t, testnet.Config{Middle: true, StaticNeighbours: true}, rxd.Config{})
	w.midMessage(func() {
		w.net.A.SetUp(false)
		rxdtest.Eventually(t, "a send fails", func() bool { return w.A.Stats().Drops["send_failed"] > 0 })
		w.net.A.SetUp(true)
	})
	w.exchange()
}
