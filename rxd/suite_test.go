package rxd_test

import (
	"net"
	"net/netip"
	"runtime"
	"testing"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/udpx"
)

const anyLoopbackPort = "127.0.0.1:0"

// openInHost opens an endpoint in a namespace, at the host's IPv4 address
// unless cfg has one.
func openInHost(t *testing.T, h *testnet.Host, cfg rxd.Config) (e *rxd.Endpoint) {
	t.Helper()
	if cfg.Addr == "" {
		cfg.Addr = netip.AddrPortFrom(h.IPv4, 0).String()
	}
	h.Do(func() { e = rxdtest.Open(t, cfg) })
	return e
}

func openScalable(t *testing.T, cfg rxd.Config, n int) []*rxd.Endpoint {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("contexts need Linux")
	}
	cfg.Addr = anyLoopbackPort
	return rxdtest.OpenContexts(t, cfg, n)
}

func suiteOnLoopback(t *testing.T, addr string, driver udpx.Driver, without ...string) {
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Addr, cfg.Driver = addr, driver
		return rxdtest.Open(t, cfg), rxdtest.Open(t, cfg)
	}, without...)
}

// Sealing lies above the link, so most variants run in one mode only.

func TestSuiteIPv4(t *testing.T) { suiteOnLoopback(t, anyLoopbackPort, nil) }

func TestSuiteIPv6(t *testing.T) {
	c, err := net.ListenPacket("udp6", "[::1]:0")
	if err != nil {
		testnet.Skip(t, "no IPv6 loopback: %v", err)
	}
	_ = c.Close()
	suiteOnLoopback(t, "[::1]:0", nil, "plain")
}

func TestSuitePortable(t *testing.T) {
	suiteOnLoopback(t, anyLoopbackPort, udpx.Sockets{Portable: true}, "sealed")
}

func TestSuiteNoGSO(t *testing.T) {
	n := testnet.NewPair(t, testnet.Config{})
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Driver = udpx.Sockets{NoGSO: true}
		return openInHost(t, n.A, cfg), openInHost(t, n.B, cfg)
	}, "sealed")
}

func TestSuiteOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	suiteOnLoopback(t, anyLoopbackPort, nil, "sealed")
}

func TestSuiteSelf(t *testing.T) {
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		cfg.Addr = anyLoopbackPort
		e := rxdtest.Open(t, cfg)
		t.Cleanup(func() {
			if n := e.Stats().Link.TxPackets; n != 0 {
				t.Errorf("%d packets went to the network", n)
			}
		})
		return e, e
	}, "sealed")
}

func TestSuiteContexts(t *testing.T) {
	t.Run("of two endpoints", func(t *testing.T) {
		rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
			return openScalable(t, cfg, 2)[1], openScalable(t, cfg, 3)[2]
		}, "plain")
	})
	t.Run("of one endpoint", func(t *testing.T) {
		rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
			eps := openScalable(t, cfg, 2)
			return eps[0], eps[1]
		}, "sealed")
	})
}

func TestSuiteLossy(t *testing.T) {
	n := testnet.NewPair(t, testnet.Config{PerPacket: true})
	loss := n.Loss(0.05)
	rxdtest.Run(t, func(t *testing.T, cfg rxd.Config) (a, b *rxd.Endpoint) {
		return openInHost(t, n.A, cfg), openInHost(t, n.B, cfg)
	})
	if loss.Hits() == 0 {
		t.Error("no packet was lost")
	}
}
