package rxd_test

import (
	"testing"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

func TestECNOnlyToPeersThatSeeMarks(t *testing.T) {
	n := newSimNet(t)
	blind := n.NewHost()
	blind.NoECN = true
	a, b := n.open(rxd.Config{}), n.openOn(blind, rxd.Config{})
	capable := map[*simNode]int{}
	n.Hook = func(d *sim.Datagram) bool {
		switch {
		case d.ECN == udpx.NotECT:
		case d.To == a.LocalAddr():
			capable[a]++
		default:
			capable[b]++
		}
		return true
	}
	a.delivers(b, 1<<20)
	b.delivers(a, 1<<20)
	if capable[a] == 0 || capable[b] > 0 {
		t.Errorf("%d ECN-capable packets went to the peer that sees marks, and %d to the one that cannot", capable[a], capable[b])
	}
}
