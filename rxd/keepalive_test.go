package rxd_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func TestKeepAlive(t *testing.T) {
	const idle = 10 * simTimeout // A session lapses after six.
	for _, c := range []struct {
		name           string
		wire           rxd.Wire
		keepAlive, gap time.Duration // gap is the silence wanted between pings
	}{
		{"native", rxd.Native, 2 * time.Second, 2 * time.Second},
		{"native, often", rxd.Native, 300 * time.Millisecond, 300 * time.Millisecond},
		{"native, beyond the peer's lease", rxd.Native, time.Hour, 15 * time.Second},
		{"libfabric", rxd.Libfabric, time.Second, time.Second},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := newSimNet(t)
			open := func(cfg rxd.Config) *simNode {
				host := n.NewHost()
				cfg.Wire, cfg.Addr = c.wire, netip.AddrPortFrom(host.Addr(), 7000).String()
				return n.openOn(host, cfg)
			}
			ended := make(chan error, 1)
			a := open(rxd.Config{KeepAlive: c.keepAlive, OnPeer: func(e rxd.PeerEvent) {
				if e.Err != nil {
					ended <- e.Err
				}
			}})
			defer a.Close()
			b := open(rxd.Config{})
			a.delivers(b, 1)
			n.Run(time.Millisecond)

			pings := 0
			n.Hook = func(d *sim.Datagram) bool {
				if d.From == a.LocalAddr() {
					pings++
				}
				return true
			}
			n.Run(idle)
			if want := int(idle / c.gap); pings < want-1 || pings > want {
				t.Errorf("%d packets in %v, want one every %v", pings, idle, c.gap)
			}
			if here, there := a.Stats().Peers, b.Stats().Peers; here != 1 || there != 1 {
				t.Fatalf("the two sides have %d and %d sessions", here, there)
			}

			b.crash()
			n.Run(c.gap + simTimeout + time.Second)
			if a.Stats().Peers != 0 {
				t.Fatal("the session has outlived its peer")
			}
			if err := <-ended; !errors.Is(err, rxd.ErrUnreachable) {
				t.Errorf("it ended with %v", err)
			}
		})
	}
}

func TestKeepAliveOutOfRange(t *testing.T) {
	for _, d := range []time.Duration{-time.Second, 30} {
		if _, err := rxd.Open(rxd.Config{Addr: "127.0.0.1:0", KeepAlive: d}); err == nil || !strings.Contains(err.Error(), "Config.KeepAlive") {
			t.Errorf("KeepAlive %v: %v", d, err)
		}
	}
}
