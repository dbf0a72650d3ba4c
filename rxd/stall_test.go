package rxd_test

import (
	"crypto/fips140"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

// narrowPair returns endpoints whose path drops packets above an MTU without a word.
func (n *simNet) narrowPair(delay time.Duration, mtu int) (a, b *simNode) {
	n.Faults.Delay, n.Faults.MTU = delay, mtu
	return n.pair()
}

func TestSimCarriesDataDownToAnMTUOf576(t *testing.T) {
	for _, mtu := range []int{576, 700, 1124} {
		for _, delay := range []time.Duration{10 * time.Microsecond, 25 * time.Millisecond} {
			t.Run(fmt.Sprint(mtu, "/", delay), func(t *testing.T) {
				inEveryMode(t, func(t *testing.T, n *simNet) {
					a, b := n.narrowPair(delay, mtu)
					for _, size := range []int{1, 1100, 4096, 1 << 20} {
						a.delivers(b, size)
						b.delivers(a, size)
					}
					const ipAndUDP = 28
					if p := a.path(b); p.MaxPayload > mtu-ipAndUDP || !strings.Contains(p.Fallback, "do not arrive") || strings.Contains(p.Fallback, "GSO") {
						t.Errorf("the path is %+v", p)
					}
				})
			})
		}
	}
}

func TestSimOperationWithoutProgressFails(t *testing.T) {
	for _, op := range []rxd.Op{
		{Kind: rxd.OpSend, Buf: make([]byte, 4096)},
		{Kind: rxd.OpSend, Buf: make([]byte, 1<<20)},
		{Kind: rxd.OpWrite, Buf: make([]byte, 1<<20)},
		{Kind: rxd.OpRead, Buf: make([]byte, 2000)},
		{Kind: rxd.OpRead, Buf: make([]byte, 1<<20)},
	} {
		t.Run(fmt.Sprint(op.Kind, len(op.Buf)), func(t *testing.T) {
			n := newSimNet(t)
			n.Faults.MTU = 400
			a, b := n.open(rxd.Config{}), n.open(rxd.Config{PeerTimeout: time.Hour}) // So b does not end it for a.
			region, err := b.Register(make([]byte, 1<<20), rxd.RemoteRead|rxd.RemoteWrite)
			rxdtest.Must(t, err)
			if op.Kind != rxd.OpSend {
				op.Key = region.Key()
			}
			op.Peer = a.handle(b)
			b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
			a.post(op)
			n.Run(simTimeout / 2)
			if s, _ := a.PeerStats(op.Peer); op.Kind != rxd.OpRead && !strings.HasPrefix(s.Paths[0].Fallback, "no data arrives") {
				t.Errorf("the path's fallback is %q", s.Paths[0].Fallback)
			}
			wantErrorSaying(t, a.next().Err, rxd.ErrUnreachable, "answers pings", "packets")
			if took := n.Elapsed(); took < simTimeout || took > simTimeout*3/2 {
				t.Errorf("it failed after %v", took)
			}
			if sent := a.Stats().PacketsSent; sent > 3000 {
				t.Errorf("it sent %d packets in vain", sent)
			}
		})
	}
}

func TestSimWaitForTheApplicationIsNoStall(t *testing.T) {
	n := newSimNet(t)
	a, b := n.open(rxd.Config{}), n.open(rxd.Config{MaxUnexpected: 1})
	for range 10 {
		a.send(b, simBytes()[:60_000])
	}
	n.Run(10 * simTimeout)
	for range 10 {
		b.receives(simBytes()[:60_000])
	}
	a.succeeds(10)
}

func TestAcceptedSessionSurvivesANewAddress(t *testing.T) {
	for _, family := range []string{"IPv4", "IPv6"} {
		n := testnet.NewPair(t, testnet.Config{})
		a, b := openInHost(t, n.A, rxd.Config{Addr: ":7000"}), openInHost(t, n.B, rxd.Config{Addr: ":7000"})
		to, err := b.AV().Insert(netip.AddrPortFrom(map[string]netip.Addr{"IPv4": n.A.IPv4, "IPv6": n.A.IPv6}[family], 7000))
		rxdtest.Must(t, err)
		ctx := rxdtest.Context(t)
		rxdtest.Must(t, b.Send(ctx, to, nil))
		_, from, err := a.Recv(ctx, nil)
		rxdtest.Must(t, err)
		n.A.Renumber()
		if err := a.Send(ctx, from, make([]byte, 50_000)); err != nil {
			t.Errorf("%s: %v", family, err)
		}
	}
}

func TestSecretIsRefusedUnderFIPSOnly(t *testing.T) {
	if !fips140.Enforced() {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "GODEBUG=fips140=only")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	_, err := rxd.Open(rxd.Config{Addr: anyLoopbackPort, Secret: simSecret(0)})
	wantErrorSaying(t, err, nil, "fips140=only")
	rxdtest.Loopback(t, rxd.Config{}).A.Sync()
}
