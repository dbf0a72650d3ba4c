package rxd_test

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

// transferOver sends a message from a to b, and checks it.
func transferOver(t *testing.T, a, b *rxd.Endpoint, size int) {
	t.Helper()
	ctx, data := rxdtest.Context(t), simBytes()[:size]
	_, err := b.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	rxdtest.Must(t, err)
	rxdtest.Must(t, a.Send(ctx, rxdtest.Handle(t, a, b), data))
	var got [1]cq.Entry
	_, err = b.RxCQ().Wait(ctx, got[:])
	rxdtest.Must(t, errors.Join(err, got[0].Err))
	rxdtest.Same(t, got[0].Buf, data)
}

func TestLeavesDeadSpines(t *testing.T) {
	for _, setting := range []string{"plain", "nat", "encrypted on IPv6"} {
		for _, paths := range []int{1, 4} {
			t.Run(fmt.Sprint(setting, "/", paths), func(t *testing.T) {
				n := testnet.NewSpines(t, testnet.Config{Rails: 4})
				client, server := rxd.Config{Paths: paths}, rxd.Config{}
				switch setting {
				case "nat":
					n.Masquerade()
				case "encrypted on IPv6":
					client.Addr, server.Addr = netip.AddrPortFrom(n.A.IPv6, 0).String(), netip.AddrPortFrom(n.B.IPv6, 0).String()
					client.Secret, server.Secret = simSecret(0), simSecret(0)
				}
				a, b := openInHost(t, n.A, client), openInHost(t, n.B, server)
				transferOver(t, a, b, 4<<20)
				if s, _ := a.PeerStats(rxdtest.Handle(t, a, b)); len(s.Paths) != paths {
					t.Errorf("the paths are %+v", s.Paths)
				}
				for _, leaf := range []*testnet.Host{n.LeafA, n.LeafB} {
					n.From(leaf).Rail(n.Busiest(leaf)).Partition()
					transferOver(t, a, b, 4<<20)
				}
				if paths == 1 && a.Stats().RouteChanges == 0 {
					t.Error("the session never moved")
				}
			})
		}
	}
}

func TestErrorsSayWhatTheNetworkSaid(t *testing.T) {
	for kind, prepare := range map[udpx.ICMPKind]func(*testnet.Pair){
		udpx.PortClosed:      func(*testnet.Pair) {},
		udpx.Prohibited:      func(n *testnet.Pair) { n.Router().Reject(n.B.IPv4, true) },
		udpx.HostUnreachable: func(n *testnet.Pair) { n.Router().Reject(n.B.IPv4, false) },
	} {
		n := testnet.NewPair(t, testnet.Config{Middle: true})
		prepare(n)
		a := openInHost(t, n.A, rxd.Config{FailFast: true, PeerTimeout: time.Hour})
		to, err := a.AV().Insert(netip.AddrPortFrom(n.B.IPv4, 7000))
		rxdtest.Must(t, err)
		err = a.Send(rxdtest.Context(t), to, nil)
		if said, ok := errors.AsType[*udpx.ICMPError](err); !ok || said.Kind != kind || (said.From == n.B.IPv4) != (kind == udpx.PortClosed) {
			t.Errorf("got %v, want ICMP error %d", err, kind)
		}
	}
}
