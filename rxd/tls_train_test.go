package rxd_test

import (
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
)

func TestTLSFlightIsAckedByItsAnswer(t *testing.T) {
	n := newSimNet(t)
	client, server := n.open(groupConfig(nil)), n.open(groupConfig(nil))
	bareAcks := 0
	n.Hook = func(d *sim.Datagram) bool {
		var f wire.Fragment
		if h := simHeader(d); h.Type == wire.TypeTLS && f.Parse(&h, d.Data[wire.HeaderLen:]) == nil && len(f.Data) == 0 {
			bareAcks++
		}
		return true
	}
	client.delivers(server, 1)
	if drops := server.Stats().Drops; bareAcks != 1 || len(drops) > 0 {
		t.Errorf("%d packets had only an ack, want the last alone; the server dropped %v", bareAcks, drops)
	}
}

func TestTLSOpensWhereTrainsVanish(t *testing.T) {
	n := newSimNet(t)
	n.Faults.DropTrains = true
	n.open(groupConfig(nil)).delivers(n.open(groupConfig(nil)), 1)
	if n.Elapsed() > 20*time.Millisecond {
		t.Errorf("the opening took %v", n.Elapsed())
	}
}
