package rxd_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func TestSimReturnsToTheFasterPort(t *testing.T) {
	for _, upload := range []bool{true, false} {
		for _, slowSpares := range []bool{true, false} {
			n := &spineNet{simNet: &simNet{Network: sim.New(1), t: t}}
			near, far := n.NewHost(netip.MustParseAddr("10.0.0.1")), n.NewHost(netip.MustParseAddr("10.0.0.2"))
			near.SlowSparePorts = slowSpares
			n.client, n.server = n.openOn(near, rxd.Config{}), n.openOn(far, rxd.Config{})
			own := n.client.delivers(n.server, 1).From
			dead, tries := true, 0
			n.Hook = func(d *sim.Datagram) bool {
				if d.From == own {
					tries++
				}
				return !dead || d.From != own
			}
			work := func(d time.Duration) {
				for end := n.Now().Add(d); n.Now() < end; n.Run(20 * time.Millisecond) {
					n.transfer(upload, 5000)
				}
			}
			n.transfer(true, 1)
			tries = 0
			work(3 * time.Second)
			if n.client.host.SparePorts() != 1 || tries > 10 {
				t.Fatalf("with its own route dead, the client has %d spare ports and tried it %d times", n.client.host.SparePorts(), tries)
			}
			n.Run(11 * time.Second)
			tries = 0
			n.Run(11 * time.Second)
			if tries > 0 {
				t.Errorf("an idle session tried its own port %d times", tries)
			}
			dead = false
			work(12 * time.Second)
			if back := n.client.host.SparePorts() == 0; back != slowSpares {
				t.Errorf("upload %t, slow spare ports %t: back on the own port: %t", upload, slowSpares, back)
			}
			if now := n.client.delivers(n.server, 1).From; now != own {
				t.Errorf("the server knew the client as %v, and now as %v", own, now)
			}
		}
	}
}
