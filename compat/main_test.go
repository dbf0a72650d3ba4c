package compat

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/stream"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// patience is how long a test waits for what should happen at once.
const patience = 2 * time.Minute

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func openIn(t *testing.T, h *testnet.Host) (transport *stream.Transport) {
	var err error
	h.Do(func() { transport, err = stream.Open(rxd.Config{Addr: netip.AddrPortFrom(h.IPv4, 0).String()}) })
	check(t, err)
	t.Cleanup(func() { _ = transport.Close() })
	return transport
}

// onEachNetwork runs a test between two hosts, with and without loss.
func onEachNetwork(t *testing.T, test func(t *testing.T, client *stream.Transport, ln net.Listener)) {
	for name, share := range map[string]float64{"clean": 0, "loss": 0.05} {
		t.Run(name, func(t *testing.T) {
			p := testnet.NewPair(t, testnet.Config{PerPacket: share > 0})
			ln, err := openIn(t, p.B).Listen()
			check(t, err)
			if share > 0 {
				defer wantHits(t, p.Loss(share))
			}
			test(t, openIn(t, p.A), ln)
		})
	}
}

func wantHits(t *testing.T, loss *testnet.Fault) {
	if loss.Hits() == 0 {
		t.Error("no packet was lost")
	}
}
