package rxd_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestSimSmallSocketBufferIsNotOverrun(t *testing.T) {
	n := newSimNet(t)
	host := n.NewHost()
	host.RecvBuffer = 32 << 10
	a, b := n.open(rxd.Config{}), n.openOn(host, rxd.Config{})
	a.delivers(b, 8<<20)
	if s := a.Stats(); n.Stats.Overflowed > n.Stats.Sent/100 || s.Limited.Receiver == 0 {
		t.Errorf("%d of %d packets overflowed, and the sender was limited by %+v", n.Stats.Overflowed, n.Stats.Sent, s.Limited)
	}
}

func TestSimSendErrors(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.EPERM, syscall.ENOBUFS} {
		t.Run(errno.Error(), func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.pair()
			share := 0.3
			a.host.SendError = func(udpx.Route, int) error {
				if n.Rand.Float64() < share {
					return errno
				}
				return nil
			}
			a.delivers(b, 2<<20)
			if a.Stats().Drops["send_failed"] == 0 {
				t.Error("the failures were not counted")
			}
			share = 1
			a.send(b, nil)
			if err := a.next().Err; !errors.Is(err, rxd.ErrUnreachable) || !strings.Contains(fmt.Sprint(err), errno.Error()) {
				t.Errorf("with every send refused, got %v", err)
			}
			share = 0
			a.delivers(b, 100)
		})
	}
}

func TestSimFullLinkHoldsTheSenderBack(t *testing.T) {
	n := newSimNet(t)
	host := n.NewHost()
	host.NoOffload = true
	a, b := n.openOn(host, rxd.Config{}), n.open(rxd.Config{})
	a.delivers(b, 8<<20)
	n.After(5*sim.DefaultDelay, func() { host.Stall(time.Second) })
	a.delivers(b, 8<<20)
	if a.Stats().Limited.Socket < time.Second/2 {
		t.Errorf("a link that was full for a second shows as %+v", a.Stats().Limited)
	}
}

func TestSimTrainsFailWhileSinglePacketsPass(t *testing.T) {
	for name, breakTrains := range map[string]func(*simNode, bool){
		"silently": func(e *simNode, on bool) { e.net.Faults.DropTrains = on },
		"with EIO": func(e *simNode, on bool) {
			e.host.SendError = func(_ udpx.Route, datagrams int) error {
				if on && datagrams > 1 {
					return syscall.EIO
				}
				return nil
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.pair()
			a.delivers(b, 1<<20)
			breakTrains(a, true)
			a.delivers(b, 4<<20)
			if p := a.path(b); !strings.Contains(p.Fallback, "trains") || p.MaxPayload != 1472 || n.Elapsed() > 50*time.Millisecond {
				t.Errorf("after %v the path is %+v", n.Elapsed(), p)
			}
			breakTrains(a, false)
			n.Run(11 * time.Second)
			a.delivers(b, 1<<20)
			if a.path(b).Fallback != "" {
				t.Errorf("once mended the path is %+v", a.path(b))
			}
		})
	}
}

func TestSimPathMTUIsFound(t *testing.T) {
	for _, c := range []struct{ host, path, want int }{
		{1280, 0, 1252}, {1500, 0, 1472}, {9000, 0, 8972}, {9000, 1500, 1472}, {1500, 1280, 1252}, {9000, 4000, 3972},
	} {
		t.Run(fmt.Sprint(c.host, "/", c.path), func(t *testing.T) {
			plainAndSealed(t, func(t *testing.T, n *simNet) {
				n.Faults.MTU, n.Faults.Limit.Rate = c.path, 1e10
				a, b := n.pair()
				a.host.MTU, b.host.MTU = c.host, c.host
				a.delivers(b, 8<<20)
				p := a.path(b)
				if p.MaxPayload > c.want || p.MaxPayload < c.want-16 || (p.Fallback != "") != (c.path != 0) {
					t.Errorf("the path is %+v, and carries %d bytes", p, c.want)
				}
			})
		})
	}
}

func TestSimMTUDropsUnderMessagesThatFillNoPacket(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		n.Faults.Delay = 25 * time.Millisecond
		a, b := n.pair()
		a.delivers(b, 1<<20)
		if p := a.path(b); p.MaxPayload != 1472 {
			t.Fatalf("before the drop the path is %+v", p)
		}
		n.Faults.MTU = 576
		a.delivers(b, 800)
	})
}

// Stripes hand such data to each other before any ack shows that it was lost.
func TestSimMTUDropsUnderStripes(t *testing.T) {
	const roundTrip = 10 * time.Millisecond
	for seed := range uint64(10) {
		n := &simNet{Network: sim.New(seed), t: t}
		n.Faults.Delay = roundTrip / 2
		a, b := n.openOn(n.NewHost(), rxd.Config{Paths: 4}), n.openOn(n.NewHost(), rxd.Config{Paths: 4})
		b.delivers(a, 1<<20)
		a.delivers(b, 1<<20)
		n.Run(time.Second)
		n.Faults.MTU = 576
		start := n.Now()
		a.delivers(b, 60_000)
		if took := n.Now().Sub(start); took > 50*roundTrip {
			t.Errorf("seed %d: the message took %v", seed, took)
		}
	}
}

func TestSimMTUDropsMidMessage(t *testing.T) {
	for name, drop := range map[string]func(*simNode){
		"of the interface":  func(e *simNode) { e.host.MTU = 1280 },
		"into a black hole": func(e *simNode) { e.net.Faults.MTU = 1280 },
	} {
		t.Run(name, func(t *testing.T) {
			plainAndSealed(t, func(t *testing.T, n *simNet) {
				n.Faults.Limit.Rate = 1e10
				a, b := n.pair()
				a.host.MTU, b.host.MTU = 9000, 9000
				n.After(2*time.Millisecond, func() {
					if a.path(b).MaxPayload != 8972 {
						t.Errorf("before the drop the path is %+v", a.path(b))
					}
					drop(a)
				})
				a.delivers(b, 8<<20)
				if p := a.path(b); p.MaxPayload != 1252 || n.Elapsed() > 30*time.Millisecond {
					t.Errorf("after %v the path is %+v", n.Elapsed(), p)
				}
			})
		})
	}
}

func TestSimWildcardAnswersFromTheAddressUsed(t *testing.T) {
	n := newSimNet(t)
	addrs := []netip.Addr{netip.MustParseAddr("10.1.0.1"), netip.MustParseAddr("10.2.0.1")}
	server, client := n.openOn(n.NewHost(addrs...), rxd.Config{}), n.open(rxd.Config{})
	for range 2 { // the second time, both sessions exist
		for _, addr := range addrs {
			at := netip.AddrPortFrom(addr, 7000)
			to, _ := client.AV().Insert(at)
			client.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: []byte("request")})
			client.succeeds(1)
			server.post(rxd.Op{Kind: rxd.OpSend, Peer: server.receives([]byte("request")).Peer, Buf: []byte("reply")})
			server.succeeds(1)
			if reply := client.receives([]byte("reply")); reply.From != at || reply.Peer != to {
				t.Errorf("the reply to %v came from %v", at, reply.From)
			}
		}
	}
}

func TestSimNATGivesThePeerANewPort(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		client, server := n.pair()
		client.host.Rebind(7000)
		peer := client.delivers(server, 1).Peer
		var port uint16
		n.After(5*sim.DefaultDelay, func() { port = client.host.Rebind(7000) })
		if again := client.delivers(server, 4<<20).Peer; again != peer {
			t.Errorf("the handle changed from %d to %d", peer, again)
		}
		server.post(rxd.Op{Kind: rxd.OpSend, Peer: peer, Buf: []byte("reply")})
		client.receives([]byte("reply"))
		if s, _ := server.PeerStats(peer); s.Paths[0].Remote.Port() != port || n.Elapsed() > 10*time.Millisecond {
			t.Errorf("after %v the path is %+v, and the port %d", n.Elapsed(), s.Paths[0], port)
		}
	})
}

func TestSimSlowRailIsUsedAndFallsSilent(t *testing.T) {
	n := newSimNet(t)
	var ends [2]*simNode
	var second [2]netip.Addr
	for i := range ends {
		second[i] = netip.AddrFrom4([4]byte{10, 2, 0, byte(i + 1)})
		host := n.NewHost(netip.AddrFrom4([4]byte{10, 1, 0, byte(i + 1)}), second[i])
		host.Rails = true
		ends[i] = n.openOn(host, rxd.Config{})
	}
	n.Faults.Limit.Rate = 1e9
	n.Path(second[0], second[1]).Delay = 5 * time.Millisecond
	a, b := ends[0], ends[1]
	a.delivers(b, 8<<20)
	if s, _ := a.PeerStats(a.handle(b)); len(s.Paths) != 2 || !s.Paths[1].Up || s.Paths[1].BytesSent < 200_000 {
		t.Errorf("the paths are %+v", s.Paths)
	}
	n.Run(time.Second)
	sent := n.Stats.Sent
	n.Run(simTimeout)
	if n.Stats.Sent != sent {
		t.Errorf("idle endpoints sent %d packets", n.Stats.Sent-sent)
	}
}

// The receiver has room for little ahead of a gap, and the packet that would
// fill the gap is lost again and again.
func TestSimReceiverWithoutRoomDoesNotSeemDead(t *testing.T) {
	n := newSimNet(t)
	a, b := n.open(rxd.Config{}), n.open(rxd.Config{MaxUnexpected: 1})
	mem := make([]byte, 4<<20)
	region, err := b.Register(mem, rxd.RemoteWrite)
	if err != nil {
		t.Fatal(err)
	}
	a.delivers(b, 4<<20) // opens the window
	data := simBytes()[100:][:len(mem)]
	gap := string(data[:32])
	n.Hook = func(d *sim.Datagram) bool {
		return !strings.Contains(string(d.Data), gap)
	}
	a.post(rxd.Op{Kind: rxd.OpWrite, Peer: a.handle(b), Key: region.Key(), Buf: data})
	n.Run(50 * time.Millisecond)
	n.Hook = nil
	a.succeeds(1)
	if string(mem) != string(data) || b.Stats().Drops["no_room"] == 0 {
		t.Errorf("the write is damaged, or met no lack of room: %v", b.Stats().Drops)
	}
	if n.Elapsed() > 200*time.Millisecond {
		t.Errorf("the gap could be filled from 50ms on, and was at %v", n.Elapsed())
	}
}

func TestSimReorderingAloneCausesFewResends(t *testing.T) {
	n := newSimNet(t)
	n.Faults = sim.Faults{Reorder: 0.2, Limit: sim.Limit{Rate: 1e10, Queue: 4 << 20}}
	a, b := n.pair()
	a.delivers(b, 4<<20)
	before := a.Stats()
	a.delivers(b, 8<<20)
	after := a.Stats()
	if resent, sent := after.Retransmits-before.Retransmits, after.PacketsSent-before.PacketsSent; resent > sent/100 {
		t.Errorf("%d of %d packets were resent", resent, sent)
	}
}

func TestSimCleanLinkSeesNoResend(t *testing.T) {
	for _, delay := range []time.Duration{time.Microsecond, 100 * time.Microsecond, 25 * time.Millisecond} {
		t.Run(delay.String(), func(t *testing.T) {
			plainAndSealed(t, func(t *testing.T, n *simNet) {
				n.Faults.Delay = delay
				a, b := n.pair()
				for _, size := range []int{0, 64, 5000, 64 << 10, 2 << 20, 64, 64} {
					a.delivers(b, size)
					b.delivers(a, size)
					n.Run(time.Duration(size) * time.Microsecond)
				}
				for _, s := range []rxd.Stats{a.Stats(), b.Stats()} {
					if s.Retransmits+s.CongestionEvents > 0 {
						t.Errorf("%+v", s.Traffic)
					}
				}
			})
		})
	}
}
