package rxd_test

import (
	"net/netip"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestMissingContextIsRefused(t *testing.T) {
	client := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort})
	for _, n := range []int{1, 2} {
		s := rxdtest.Join(t, client, openScalable(t, rxd.Config{}, n)[0]).A
		err := s.Fail(rxd.Op{Kind: rxd.OpSend, Peer: s.Peer.WithContext(uint8(n))}, rxd.ErrNotSent).Err
		wantErrorSaying(t, err, rxd.ErrUnreachable, "no such context")
		s.Sync()
	}
}

func TestClosingAContextLeavesTheOthers(t *testing.T) {
	for closed := range 3 {
		servers := openScalable(t, rxd.Config{}, 3)
		early := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort})
		for _, server := range servers {
			rxdtest.Join(t, early, server).A.Sync()
		}
		rxdtest.Must(t, servers[closed].Close())
		late := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort})
		for i, server := range servers {
			if i != closed {
				rxdtest.Join(t, early, server).A.Sync()
				rxdtest.Join(t, late, server).A.Sync()
			}
		}
	}
}

// The others cannot pass on what strays to them while they are not polled.
func TestClosingAContextSendsNothingAstray(t *testing.T) {
	servers := openScalable(t, rxd.Config{ManualProgress: true}, 4)
	rxdtest.Must(t, servers[1].Close())
	ctx := rxdtest.Context(t)
	go func() { _, _ = servers[3].Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged}) }()
	for range 12 {
		client := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort})
		rxdtest.Must(t, client.Send(ctx, rxdtest.Handle(t, client, servers[3]).WithContext(3), nil))
	}
}

func TestStrangerBelongsToOneContext(t *testing.T) {
	servers := openScalable(t, rxd.Config{}, 2)
	client, ctx := rxdtest.Open(t, rxd.Config{Addr: anyLoopbackPort}), rxdtest.Context(t)
	rxdtest.Must(t, client.Send(ctx, rxdtest.Handle(t, client, servers[0]), nil))
	e, err := servers[0].Do(ctx, rxd.Op{Kind: rxd.OpRecv})
	rxdtest.Must(t, err)
	wantErrorSaying(t, servers[1].Send(ctx, e.Peer, nil), nil, "insert the address")

	to, err := servers[1].AV().Insert(e.From)
	rxdtest.Must(t, err)
	rxdtest.Must(t, servers[1].Send(ctx, to, nil))
	if _, from, err := client.Recv(ctx, nil); err != nil || from.Context() != 1 {
		t.Errorf("the message came from context %d: %v", from.Context(), err)
	}
}

// A wildcard endpoint learns that an address is its own by meeting its own opening.
func TestOwnAddressBehindAWildcard(t *testing.T) {
	n := testnet.NewPair(t, testnet.Config{})
	e := openInHost(t, n.A, rxd.Config{Addr: ":9000"})
	ctx, data := rxdtest.Context(t), rxdtest.Pattern(1, 50_000)
	for _, ip := range []netip.Addr{n.A.IPv4, n.A.IPv6, netip.IPv6Loopback()} {
		self, err := e.AV().Insert(netip.AddrPortFrom(ip, 9000))
		rxdtest.Must(t, err)
		rxdtest.Must(t, e.Send(ctx, self, data))
		got, err := e.Do(ctx, rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: self})
		rxdtest.Must(t, err)
		rxdtest.Same(t, got.Buf, data)
	}
	if sent := e.Stats().Link.TxBytes; sent > uint64(len(data)) {
		t.Errorf("%d bytes went to the network", sent)
	}
}
