package rxd_test

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

func (e *simNode) setSecrets(secret []byte, others ...[]byte) {
	e.net.t.Helper()
	if err := e.SetSecrets(secret, others...); err != nil {
		e.net.t.Fatal(err)
	}
}

// The secret is removed at each moment of an opening, and long after it, on either side.
func TestRemovedSecretEndsItsSessions(t *testing.T) {
	old, fresh := simSecret(0), simSecret(1)
	moments := []time.Duration{time.Second}
	for i := range time.Duration(8) {
		moments = append(moments, i*sim.DefaultDelay+sim.DefaultDelay/2)
	}
	for _, weDial := range []bool{false, true} {
		for _, moment := range moments {
			t.Run(fmt.Sprint(weDial, moment), func(t *testing.T) {
				n := newSimNet(t)
				us, it := n.open(rxd.Config{Secret: old}), n.open(rxd.Config{Secret: old})
				dialler, other := it, us
				if weDial {
					dialler, other = us, it
				}
				dialler.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Peer: dialler.handle(other)})
				n.Run(moment)
				us.setSecrets(fresh)
				for _, pair := range [][2]*simNode{{it, us}, {us, it}} {
					pair[1].post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, 1)})
					pair[0].send(pair[1], []byte("x"))
				}
				n.Run(3 * time.Second)
				for _, e := range []*simNode{us, it} {
					if err := e.next().Err; !errors.Is(err, rxd.ErrUnreachable) || e.Stats().Peers != 0 {
						t.Errorf("an operation ended with %v, and %d sessions are left", err, e.Stats().Peers)
					}
				}
			})
		}
	}
}

func TestTransferOutlastsTheRemovalOfItsSecret(t *testing.T) {
	old, fresh := simSecret(0), simSecret(1)
	for seed := range uint64(8) {
		n := &simNet{Network: sim.New(seed), t: t}
		n.Faults.Loss, n.Faults.Limit.Rate = 0.05, 1e8
		cfg := rxd.Config{Secret: old, OtherSecrets: [][]byte{fresh}}
		a, b := n.open(cfg), n.open(cfg)
		n.After(2*time.Millisecond, func() { a.setSecrets(fresh) })
		n.After(time.Duration(seed)*time.Millisecond, func() { b.setSecrets(fresh) })
		a.delivers(b, 1<<20)
		n.Run(2 * simTimeout)
		b.delivers(a, 1)
	}
}

// Every Hello claims another port, and asks for an answer from a spare one.
func TestClaimsOpenFewPortsAndNoneForOutsiders(t *testing.T) {
	for name, c := range map[string]struct {
		client, server rxd.Config
		ports          int
	}{
		"a member":       {rxd.Config{Secret: simSecret(0)}, rxd.Config{Secret: simSecret(0)}, 8},
		"a wrong secret": {rxd.Config{Secret: simSecret(1)}, rxd.Config{Secret: simSecret(0)}, 0},
		"not accepted":   {rxd.Config{}, rxd.Config{Accept: func(netip.AddrPort) bool { return false }}, 0},
	} {
		n := newSimNet(t)
		client, server := n.open(c.client), n.open(c.server)
		n.Hook = func(d *sim.Datagram) bool {
			var hello wire.Hello
			if h := simHeader(d); h.Type == wire.TypeHello && hello.Parse(d.Data[wire.HeaderLen:]) == nil {
				hello.Claim = wire.Claim{Port: 9, Draw: 1}
				d.Data = h.Append(nil, hello.Append(nil))
				for range 40 {
					n.Inject(*d)
				}
			}
			return true
		}
		client.send(server, nil)
		n.Run(100 * time.Millisecond)
		if got := server.host.SparePorts(); got != c.ports {
			t.Errorf("%s made the server open %d ports, want %d", name, got, c.ports)
		}
	}
}
