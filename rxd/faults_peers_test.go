package rxd_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

// dropping returns a hook that drops the datagrams whose bits are set in mask.
func dropping(mask uint) func(*sim.Datagram) bool {
	return func(*sim.Datagram) (keep bool) {
		keep, mask = mask&1 == 0, mask>>1
		return keep
	}
}

func TestSimOpeningSurvivesEveryPatternOfLoss(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		for mask := uint(0); mask < 1<<8; mask += simStride {
			n.Hook = dropping(mask)
			a, b := n.pair()
			start := n.Now()
			a.delivers(b, 100)
			if took := n.Now().Sub(start); took > time.Second {
				t.Errorf("losses %08b: the opening took %v", mask, took)
			}
			b.holdsNothing()
		}
	})
}

func TestSimBothSidesOpenAtOnce(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		for i := 0; i < 200; i += simStride {
			n.Hook = dropping(uint(n.Rand.Uint32()&n.Rand.Uint32()) * uint(i%2))
			a, b := n.pair()
			a.send(b, []byte("from a"))
			n.Run(time.Duration(i) * sim.DefaultDelay / 30)
			b.send(a, []byte("from b"))
			a.succeeds(1)
			b.succeeds(1)
			a.receives([]byte("from b"))
			b.receives([]byte("from a"))
			a.holdsNothing()
			b.holdsNothing()
			if x, y := a.Stats().Peers, b.Stats().Peers; x != 1 || y != 1 {
				t.Fatalf("round %d left %d and %d sessions", i, x, y)
			}
		}
	})
}

func TestSimPeerStartsLate(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		a, host := n.open(rxd.Config{}), n.NewHost()
		to, _ := a.AV().Insert(netip.AddrPortFrom(host.Addr(), 7000))
		a.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: []byte("early")})
		n.Run(8 * time.Second)
		n.openOn(host, rxd.Config{}).receives([]byte("early"))
		a.succeeds(1)
		if n.Elapsed() > 8500*time.Millisecond {
			t.Errorf("a peer that started at 8s was reached at %v", n.Elapsed())
		}
	})
}

func TestSimPeerRestartsMidStream(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		a, b := n.pair()
		old := n.record()
		a.delivers(b, 100)
		b.delivers(a, 100)
		const pending = 50
		for range pending {
			a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, Peer: a.handle(b), Buf: simBytes()[:5000]})
		}
		n.Run(3 * sim.DefaultDelay)
		n.Hook = nil
		b.crash()
		b = n.openOn(b.host, rxd.Config{})

		start := n.Now()
		for range pending {
			if err := a.next().Err; !errors.Is(err, rxd.ErrPeerRestarted) {
				t.Fatalf("a pending send ended with %v", err)
			}
		}
		if lost := a.Stats().PeersLost; lost != 1 {
			t.Errorf("%d peers count as lost, want 1", lost)
		}
		if took := n.Now().Sub(start); took > 10*time.Millisecond {
			t.Errorf("the restart was noticed after %v", took)
		}
		for range 2 { // before there is a new session, and after
			n.replay(*old)
			a.holdsNothing()
			b.holdsNothing()
			a.delivers(b, 100_000)
			b.delivers(a, 100_000)
		}
	})
}

// simOutages keep b from answering a until the function that they return is called.
var simOutages = map[string]func(a, b *simNode) (heal func()){
	"partition": func(a, b *simNode) func() {
		a.net.Partition(a.host, b.host)
		return func() { a.net.Heal(a.host, b.host) }
	},
	"one way": func(a, b *simNode) func() {
		f := a.net.Path(b.host.Addr(), a.host.Addr())
		f.Loss = 1
		return func() { f.Loss = 0 }
	},
	"stopped process": func(_, b *simNode) func() {
		b.host.Pause()
		return b.host.Resume
	},
}

func TestSimShortOutageGoesUnnoticed(t *testing.T) {
	for name, begin := range simOutages {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.pair()
			a.delivers(b, 1)
			data, buf := simBytes()[:1<<20], make([]byte, 1<<20)
			b.post(rxd.Op{Kind: rxd.OpRecv, Buf: buf})
			a.send(b, data)
			n.Run(5 * sim.DefaultDelay)
			heal := begin(a, b)
			n.Run(simTimeout * 9 / 10)
			if len(a.poll()) > 0 {
				t.Fatal("the send ended during the outage")
			}
			heal()
			a.succeeds(1)
			b.succeeds(1)
			if string(buf) != string(data) {
				t.Error("the message is damaged")
			}
		})
	}
}

func TestSimLongOutageFailsEachOperationOnce(t *testing.T) {
	for name, begin := range simOutages {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.pair()
			a.delivers(b, 1)
			heal, to, start := begin(a, b), a.handle(b), n.Now()
			ops := []rxd.Op{
				{Kind: rxd.OpSend, Peer: to, Flags: rxd.Tagged},
				{Kind: rxd.OpSend, Peer: to, Flags: rxd.Tagged, Buf: simBytes()[:1<<20]},
				{Kind: rxd.OpRead, Peer: to, Buf: make([]byte, 10)},
				{Kind: rxd.OpRecv, Peer: to},
			}
			a.post(ops...)
			for range ops {
				err := a.next().Err
				if !errors.Is(err, rxd.ErrUnreachable) || !strings.Contains(err.Error(), b.LocalAddr().String()) ||
					!strings.Contains(err.Error(), "last heard 10s ago") {
					t.Errorf("got %v", err)
				}
			}
			if took := n.Now().Sub(start); took < simTimeout || took > simTimeout*11/10 {
				t.Errorf("they failed after %v", took)
			}
			heal()
			a.holdsNothing()
			a.delivers(b, 100_000)
			b.delivers(a, 100_000)
		})
	}
}

func TestSimReceiveNoticesTheDeathOfThePeerThatItNames(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.handle(b), ID: 1}, rxd.Op{Kind: rxd.OpRecv, ID: 2})
	n.Run(20 * simTimeout)
	a.holdsNothing()
	b.crash()
	if e := a.next(); e.ID != 1 || !errors.Is(e.Err, rxd.ErrUnreachable) {
		t.Errorf("receive %d ended with %v", e.ID, e.Err)
	}
	a.holdsNothing()
}

func TestSimDeadPeerDoesNotSlowTheRest(t *testing.T) {
	exchange := func(withDead bool) time.Duration {
		n := newSimNet(t)
		n.Faults.Limit.Rate = 1e10
		a, b, dead := n.open(rxd.Config{TxDepth: 64}), n.open(rxd.Config{}), n.open(rxd.Config{})
		a.delivers(dead, 1)
		dead.crash()
		for withDead {
			_, err := a.Post(rxd.Op{Kind: rxd.OpSend, Peer: a.handle(dead), Buf: simBytes()[:50_000]})
			withDead = !errors.Is(err, rxd.ErrAgain)
		}
		start := n.Now()
		for range 100 {
			a.delivers(b, 100_000)
		}
		return n.Now().Sub(start)
	}
	if alone, beside := exchange(false), exchange(true); beside > alone*101/100 {
		t.Errorf("it took %v alone, and %v beside a dead peer", alone, beside)
	}
}

func TestSimAddressIsRemovedInFlight(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	to, from := a.handle(b), b.handle(a)
	data := simBytes()[:1<<20]
	a.send(b, data)
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: from})
	n.Run(11 * sim.DefaultDelay)
	if err := errors.Join(a.AV().Remove(to), b.AV().Remove(from)); err != nil || len(b.poll()) > 0 {
		t.Fatalf("the transfer is over already, or: %v", err)
	}
	if _, err := a.Post(rxd.Op{Kind: rxd.OpSend, Peer: to}); !errors.Is(err, av.ErrUnknown) {
		t.Errorf("a send to the removed handle got %v", err)
	}
	a.succeeds(1)
	if got := b.succeeds(1); string(got.Buf) != string(data) || got.From != a.LocalAddr() {
		t.Errorf("received the wrong %d bytes from %v", got.Len, got.From)
	}
	a.delivers(b, 1)
	if a.handle(b) == to {
		t.Error("the removed handle came back")
	}
}

func TestSimLastAckBeforeGoodbyeIsLost(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		for lost := range 5 {
			n.Hook = nil
			a, b := n.pair()
			a.delivers(b, 1)
			n.Run(time.Millisecond)
			drop := dropping(1<<lost - 1)
			n.Hook = func(d *sim.Datagram) bool { return d.From != b.LocalAddr() || drop(d) }
			a.send(b, []byte("last"))
			b.receives([]byte("last"))
			result := errors.New("it has not returned")
			n.Go(simTimeout, func() { b.post() }, func(ctx context.Context) { result = b.Shutdown(ctx) })
			a.succeeds(1)
			n.Run(time.Second)
			if result != nil || a.Stats().Peers != 0 {
				t.Fatalf("with %d packets lost: Shutdown: %v; the peer keeps %d sessions", lost, result, a.Stats().Peers)
			}
		}
	})
}

func TestSimShutdownGivesUpWithItsContext(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, Peer: a.handle(b)})
	var result error
	n.Go(3*simTimeout, func() { a.post() }, func(ctx context.Context) { result = a.Shutdown(ctx) })
	if err := a.next().Err; !errors.Is(err, net.ErrClosed) || !errors.Is(result, context.DeadlineExceeded) || n.Elapsed() < 3*simTimeout {
		t.Errorf("at %v the send ended with %v, and Shutdown with %v", n.Elapsed(), err, result)
	}
}

func TestSimIdleSessionLapsesUnnoticed(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		// b forgets the session long before a does.
		a, b := n.open(rxd.Config{PeerTimeout: 3 * simTimeout}), n.open(rxd.Config{})
		for idle := simTimeout; idle < 20*simTimeout; idle += simTimeout / 2 {
			a.delivers(b, 100)
			n.Run(time.Millisecond)
			sent := n.Stats.Sent
			n.Run(idle)
			if n.Stats.Sent != sent {
				t.Fatalf("idle endpoints sent %d packets", n.Stats.Sent-sent)
			}
		}
		if !n.Idle() || a.Stats().Peers+b.Stats().Peers != 0 {
			t.Error("a session or a timer outlived the lease")
		}
	})
}

func TestSimLatePacketDoesNotVouchForALapsedSession(t *testing.T) {
	n := newSimNet(t)
	a, b := n.open(rxd.Config{PeerTimeout: 3 * simTimeout}), n.open(rxd.Config{})
	seen := n.record()
	a.delivers(b, 1)
	// One more packet from b, which is on its way until b has forgotten the session.
	late := (*seen)[len(*seen)-1]
	h := simHeader(&late)
	h.Number++
	late.Data, late.Delay = h.Append(nil, wire.AppendPing(nil)), 7*simTimeout
	n.Inject(late)
	n.Run(7 * simTimeout)
	if late.From != b.LocalAddr() || b.Stats().Peers != 0 {
		t.Fatal("the packet is not from b, or b still has the session")
	}
	a.delivers(b, 1)
}

func TestSimRefusalSaysWhy(t *testing.T) {
	for want, cfg := range map[string]rxd.Config{
		"Accept":   {Accept: func(a netip.AddrPort) bool { return a.Port() == 7000 }},
		"MaxPeers": {MaxPeers: 1},
	} {
		t.Run(want, func(t *testing.T) {
			plainAndSealed(t, func(t *testing.T, n *simNet) {
				server, first, second := n.open(cfg), n.open(rxd.Config{}), n.open(rxd.Config{Addr: ":7001"})
				first.delivers(server, 1)
				second.send(server, nil)
				err := second.next().Err
				if !errors.Is(err, rxd.ErrUnreachable) || !errors.Is(err, rxd.ErrNotSent) || !strings.Contains(fmt.Sprint(err), want) {
					t.Errorf("got %v", err)
				}
				if s := server.Stats(); s.Drops["refused"] == 0 || s.Peers != 1 || n.Elapsed() > 2*time.Second {
					t.Errorf("after %v the server has %d sessions and the drops %v", n.Elapsed(), s.Peers, s.Drops)
				}
				first.delivers(server, 1)
			})
		})
	}
}

func TestSimMaxPeersMakesRoomAgain(t *testing.T) {
	n := newSimNet(t)
	server, first, second := n.open(rxd.Config{MaxPeers: 1}), n.open(rxd.Config{}), n.open(rxd.Config{})
	first.delivers(server, 1)
	server.send(second, nil)
	if err := server.next().Err; !errors.Is(err, rxd.ErrNotSent) || !strings.Contains(fmt.Sprint(err), "MaxPeers of 1") {
		t.Errorf("a second session of its own got %v", err)
	}
	first.crash()
	first = n.openOn(first.host, rxd.Config{})
	first.delivers(server, 1) // it takes its own place
	first.Close()
	n.Run(time.Millisecond)
	second.delivers(server, 1)
}

func TestSimOtherVersionIsRefused(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	n.Hook = func(d *sim.Datagram) bool {
		d.Data[2] = wire.Version + 1 // each takes the other for a later version
		return true
	}
	a.send(b, nil)
	if err := a.next().Err; !strings.Contains(fmt.Sprint(err), "another version") || b.Stats().Drops["unknown_version"] == 0 {
		t.Errorf("got %v, and the drops %v", err, b.Stats().Drops)
	}
}
