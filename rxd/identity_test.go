package rxd_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func (e *simNode) insert(addr netip.AddrPort) av.Addr {
	e.net.t.Helper()
	h, err := e.AV().Insert(addr)
	if err != nil {
		e.net.t.Fatal(err)
	}
	return h
}

// sendsTo sends text by a handle, and waits until it has arrived.
func (e *simNode) sendsTo(to av.Addr, text string) {
	e.net.t.Helper()
	e.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: []byte(text)})
	e.succeeds(1)
}

// reaches checks that a handle leads to want.
func (e *simNode) reaches(h av.Addr, want *simNode) {
	e.net.t.Helper()
	e.sendsTo(h, "for you")
	want.receives([]byte("for you"))
}

// receivesFrom checks the next message of a receive that names a peer.
func (e *simNode) receivesFrom(from av.Addr, want string) {
	e.net.t.Helper()
	e.post(rxd.Op{Kind: rxd.OpRecv, Peer: from, Buf: make([]byte, 64)})
	if got := e.succeeds(1); string(got.Buf) != want || got.Peer != from {
		e.net.t.Fatalf("got %q from the handle %d, want %q from %d", got.Buf, got.Peer, want, from)
	}
}

// behindNAT returns a server, and two clients that share a host.
func behindNAT(n *simNet) (server, one, two *simNode) {
	host := n.NewHost()
	return n.open(rxd.Config{}), n.openOn(host, rxd.Config{Addr: ":1"}), n.openOn(host, rxd.Config{Addr: ":2"})
}

// speaksFrom gives e a public port, and returns the entry of a message from there.
func (e *simNode) speaksFrom(public uint16, server *simNode) cq.Entry {
	e.net.t.Helper()
	e.host.RebindTo(e.LocalAddr().Port(), public)
	got := e.delivers(server, 1)
	e.net.Run(time.Millisecond)
	if got.From.Port() != public {
		got = e.delivers(server, 1) // The first came before the address was proved.
	}
	if got.From.Port() != public {
		e.net.t.Fatalf("a message from the port %d shows %v", public, got.From)
	}
	return got
}

func TestSimHandleStaysWithAPeerWhosePortIsReused(t *testing.T) {
	for name, inserts := range map[string][2]bool{
		"stranger": {}, "inserted first": {true, false}, "inserted later": {false, true},
	} {
		t.Run(name, func(t *testing.T) {
			plainAndSealed(t, func(t *testing.T, n *simNet) {
				server, one, two := behindNAT(n)
				first := one.speaksFrom(100, server)
				if inserts[0] {
					server.insert(first.From)
				}
				moved := one.speaksFrom(101, server)
				if moved.Peer != first.Peer || inserts[1] && server.insert(moved.From) != first.Peer {
					t.Fatal("the move changed the handle")
				}
				server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: first.Peer, Buf: make([]byte, 8)})

				newcomer := two.speaksFrom(100, server)
				if newcomer.Peer == first.Peer || server.insert(newcomer.From) != newcomer.Peer {
					t.Fatal("the newcomer has no handle of its own")
				}
				if at, _ := server.AV().Lookup(first.Peer); at != moved.From {
					t.Errorf("the handle stands for %v, want %v", at, moved.From)
				}
				server.reaches(first.Peer, one)
				server.reaches(newcomer.Peer, two)
				for _, client := range []*simNode{two, one} {
					client.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: client.handle(server), Buf: []byte(client.LocalAddr().String())[9:]})
					client.succeeds(1)
				}
				if got := server.succeeds(1); string(got.Buf) != "1" {
					t.Errorf("the receive that names client 1 got the message of client %s", got.Buf)
				}
			})
		})
	}
}

func TestSimPeersSwapPorts(t *testing.T) {
	server, one, two := behindNAT(newSimNet(t))
	first, second := server.insert(one.speaksFrom(100, server).From), server.insert(two.speaksFrom(101, server).From)
	server.net.Run(time.Second) // A packet for client 2 that reached client 1 would end its session.
	two.host.RebindTo(2, 102)
	oneAt := one.speaksFrom(101, server).From // The server still takes client 2 to be there.
	twoAt := two.speaksFrom(100, server).From
	server.reaches(first, one)
	server.reaches(second, two)
	server.reaches(server.insert(oneAt), one)
	server.reaches(server.insert(twoAt), two)
}

func TestSimMovingGrowsNothing(t *testing.T) {
	server, one, _ := behindNAT(newSimNet(t))
	for public := range uint16(50) {
		one.speaksFrom(100+public, server)
	}
	if handles, addresses := server.AV().Len(), server.KnownAddresses(); handles != 1 || addresses != 1 {
		t.Errorf("the server keeps %d handles and %d addresses, want one of each", handles, addresses)
	}
	server.net.Run(7 * simTimeout)
	if handles, addresses := server.AV().Len(), server.KnownAddresses(); handles+addresses != 0 {
		t.Errorf("%d handles and %d addresses outlived the session", handles, addresses)
	}
}

func TestSimNewcomerDoesNotInheritWaitingMessages(t *testing.T) {
	for name, idle := range map[string]time.Duration{"replaces": 0, "follows": 7 * simTimeout} {
		t.Run(name, func(t *testing.T) {
			server, one, two := behindNAT(newSimNet(t))
			one.host.RebindTo(1, 100)
			one.sendsTo(one.handle(server), "from one")
			server.net.Run(idle)
			one.host.RebindTo(1, 101)
			two.host.RebindTo(2, 100)
			two.sendsTo(two.handle(server), "from two")
			newcomer := server.insert(netip.AddrPortFrom(two.host.Addr(), 100))
			server.receivesFrom(newcomer, "from two")
			if server.receives([]byte("from one")).Peer == newcomer {
				t.Error("the earlier message bears the newcomer's handle")
			}
		})
	}
}

// twoAddresses returns an endpoint that sends from its first address unless it
// is reached at its second.
func twoAddresses(n *simNet, id byte) (e *simNode, first, second netip.AddrPort) {
	at := func(network byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, network, 0, id}), 7000)
	}
	return n.openOn(n.NewHost(at(1).Addr(), at(2).Addr()), rxd.Config{}), at(1), at(2)
}

func TestSimReceiveNamesAPeerByItsSecondAddress(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		n.Faults.Loss = 0.2
		for i := range byte(40) {
			a, aFirst, aSecond := twoAddresses(n, 2*i+1)
			b, _, bSecond := twoAddresses(n, 2*i+2)
			from, to := a.insert(bSecond), b.insert([]netip.AddrPort{aFirst, aSecond}[i%2])
			// The receive comes from well before the message to well after it.
			n.After(time.Duration(i)*sim.DefaultDelay/2, func() {
				a.post(rxd.Op{Kind: rxd.OpRecv, Peer: from, Buf: make([]byte, 8)})
			})
			n.Run(8 * sim.DefaultDelay)
			for _, text := range []string{"first", "second", "last"} {
				b.sendsTo(to, text)
			}
			if got := a.succeeds(1); string(got.Buf) != "first" || got.Peer != from {
				t.Fatalf("round %d: got %q from the handle %d", i, got.Buf, got.Peer)
			}
			a.receivesFrom(from, "second")
			b.Close()
			n.Run(7 * simTimeout)
			a.receivesFrom(from, "last")
			if left := a.KnownAddresses(); left != 0 {
				t.Fatalf("round %d: %d addresses outlived their peer", i, left)
			}
		}
	})
}

func TestSimJoinedAddressIsPartedForANewcomer(t *testing.T) {
	n := newSimNet(t)
	a := n.open(rxd.Config{})
	b, first, second := twoAddresses(n, 1)
	b.sendsTo(b.handle(a), "joined")
	a.receivesFrom(a.insert(second), "joined")
	b.crash()
	newcomer := n.openOn(b.host, rxd.Config{Addr: first.String()})
	newcomer.sendsTo(newcomer.handle(a), "newcomer")
	a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.insert(second)})
	if got := a.next(); !errors.Is(got.Err, rxd.ErrUnreachable) {
		t.Errorf("a receive that names the dead endpoint got %d bytes, and the error %v", got.Len, got.Err)
	}
	a.receivesFrom(a.insert(first), "newcomer")
}

func TestSimPeersListsOpenSessions(t *testing.T) {
	n := newSimNet(t)
	server, known, stranger, dead := n.open(rxd.Config{}), n.open(rxd.Config{}), n.open(rxd.Config{}), n.open(rxd.Config{})
	dead.crash()
	server.delivers(known, 1)
	want := []av.Addr{server.handle(known), stranger.delivers(server, 1).Peer}
	server.send(dead, nil)
	n.Run(time.Millisecond)
	if got := slices.Collect(server.Peers()); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	for h := range server.Peers() {
		server.reaches(h, known) // The loop may call the endpoint, and may stop.
		break
	}
	known.Close()
	n.Run(time.Millisecond)
	if got := slices.Collect(server.Peers()); !slices.Equal(got, want[1:]) {
		t.Errorf("after a goodbye: got %v, want %v", got, want[1:])
	}
}
