package rxd_test

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// addOne adds to the first word of a peer's region, and returns the outcome.
func (e *simNode) addOne(to *simNode, key uint64) error {
	e.net.t.Helper()
	e.post(rxd.Op{Kind: rxd.OpAtomic, Peer: e.handle(to), Key: key, Datatype: rxd.Uint64, AtomicOp: rxd.AtomicSum, Operand: 1})
	return e.next().Err
}

func TestDisconnectShutsAPeerOut(t *testing.T) {
	for name, told := range map[string]bool{"told": true, "its Goodbye lost": false} {
		t.Run(name, func(t *testing.T) {
			inEveryMode(t, func(t *testing.T, n *simNet) {
				var banned netip.AddrPort
				server := n.open(rxd.Config{Accept: func(from netip.AddrPort) bool { return from != banned }})
				client, bystander := n.pair()
				s := newSimSample(client, server)
				bystander.delivers(server, 1)
				peer := client.delivers(server, 1).Peer
				client.send(server, []byte("before"))
				client.succeeds(1)
				server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: peer})
				client.post(rxd.Op{Kind: rxd.OpRecv, Peer: client.handle(server)})

				banned = client.LocalAddr()
				n.Hook = func(*sim.Datagram) bool { return told }
				if err := server.Disconnect(peer); err != nil || server.Stats().Peers != 1 {
					t.Fatalf("%v, and %d sessions are left", err, server.Stats().Peers)
				}
				n.Hook = nil
				if err := server.next().Err; !errors.Is(err, rxd.ErrUnreachable) || !strings.Contains(err.Error(), "disconnected it") {
					t.Errorf("the server's receive got %v", err)
				}
				if err := client.addOne(server, s.key); err == nil || client.next().Err == nil {
					t.Error("the client's atomic or its receive succeeded")
				}
				if err := client.addOne(server, s.key); !errors.Is(err, rxd.ErrNotSent) || s.mem[0] != 0 {
					t.Errorf("its next try got %v, and the word is %d", err, s.mem[0])
				}
				server.receives([]byte("before"))
				bystander.delivers(server, 1)
				if err := server.Disconnect(peer); !errors.Is(err, av.ErrUnknown) {
					t.Errorf("the handle of the ended session gave %v", err)
				}

				banned = netip.AddrPort{}
				if err := client.addOne(server, s.key); err != nil || s.mem[0] != 1 {
					t.Errorf("once admitted again it got %v", err)
				}
			})
		})
	}
}

func TestDisconnectEndsEverySortOfSession(t *testing.T) {
	for name, c := range map[string]struct {
		cfg  rxd.Config
		self bool
	}{"native": {}, "tls": {cfg: groupConfig(nil)}, "libfabric": {cfg: rxd.Config{Wire: rxd.Libfabric}}, "self": {self: true}} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			a, b := n.open(c.cfg), n.open(c.cfg)
			if c.self {
				b = a
			}
			disconnect := func() {
				t.Helper()
				if err := a.Disconnect(a.handle(b)); err != nil || a.Stats().Peers != 0 || commonName(a.Endpoint, a.handle(b)) != "" {
					t.Fatalf("%v, and %d sessions are left", err, a.Stats().Peers)
				}
			}
			disconnect() // There is no session yet.
			for _, after := range []time.Duration{0, 30 * time.Microsecond, 70 * time.Microsecond, time.Millisecond} {
				a.post(rxd.Op{Kind: rxd.OpRecv, Peer: a.handle(b)}) // It opens a session.
				n.Run(after)
				disconnect()
				if err := a.next().Err; !errors.Is(err, rxd.ErrUnreachable) {
					t.Errorf("after %v: %v", after, err)
				}
				n.Run(time.Second)
			}
			a.send(b, nil)
			a.succeeds(1)
			a.Close()
			if err := a.Disconnect(a.handle(b)); !errors.Is(err, net.ErrClosed) {
				t.Errorf("a closed endpoint gave %v", err)
			}
		})
	}
}

func TestRegisterForServesOnePeer(t *testing.T) {
	inEveryMode(t, func(t *testing.T, n *simNet) {
		server := n.open(rxd.Config{})
		owner, other := n.pair()
		register := func(peer av.Addr) uint64 {
			region, err := server.RegisterFor(peer, make([]byte, 8), rxd.RemoteRead|rxd.RemoteWrite)
			if err != nil {
				t.Fatal(err)
			}
			return region.Key()
		}
		refusals := uint64(0)
		try := func(when string, client *simNode, key uint64, allowed bool) {
			t.Helper()
			to, buf := client.handle(server), make([]byte, 8)
			client.post(rxd.Op{Kind: rxd.OpRead, Peer: to, Key: key, Buf: buf}, rxd.Op{Kind: rxd.OpWrite, Peer: to, Key: key, Buf: buf})
			for _, err := range []error{client.next().Err, client.next().Err, client.addOne(server, key)} {
				if allowed && err != nil || !allowed && !errors.Is(err, rxd.ErrAccess) {
					t.Errorf("%s: %v", when, err)
				}
			}
			if !allowed {
				refusals += 3
			}
			if got := server.Stats().AccessRefused; got != refusals {
				t.Errorf("%s: %d refusals were counted, of %d", when, got, refusals)
			}
		}

		forSession := register(owner.delivers(server, 1).Peer)
		try("its own session", owner, forSession, true)
		try("another peer", other, forSession, false)
		try("a key that does not exist", other, forSession+1, false)
		n.Run(7 * simTimeout)
		try("the stranger's next session", owner, forSession, false)

		forSession = register(owner.delivers(server, 1).Peer)
		handle := server.handle(owner)
		try("just after its address was inserted", owner, forSession, true)
		forAddress := register(handle)
		n.Run(7 * simTimeout)
		try("the inserted address's next session", owner, forAddress, true)
		try("another peer", other, forAddress, false)
		if err := server.AV().Remove(handle); err != nil {
			t.Fatal(err)
		}
		try("after its handle was removed", owner, forAddress, false)

		for _, bad := range []av.Addr{av.Any, handle} {
			if _, err := server.RegisterFor(bad, make([]byte, 8), rxd.RemoteRead); !errors.Is(err, av.ErrUnknown) {
				t.Errorf("handle %d gave %v", bad, err)
			}
		}
	})
}

func TestRegisterForWantsTheExpectedCertificate(t *testing.T) {
	n := newSimNet(t)
	server, squatter := n.openAs("server"), n.openAs("squatter")
	squatter.delivers(server, 1)
	mem := make([]byte, 8)
	region, err := server.RegisterFor(server.insertNamed(squatter, "owner"), mem, rxd.RemoteWrite)
	if err != nil {
		t.Fatal(err)
	}
	if err := squatter.addOne(server, region.Key()); err == nil || mem[0] != 0 {
		t.Errorf("a peer at the owner's address got %v, and the word is %d", err, mem[0])
	}
}
