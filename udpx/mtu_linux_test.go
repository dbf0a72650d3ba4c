package udpx_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

// setRouteMTU gives h's route to ip an MTU of its own, or with zero takes it away.
func setRouteMTU(t *testing.T, h *testnet.Host, ip netip.Addr, mtu int) {
	t.Helper()
	h.Do(func() {
		routes, err := netlink.RouteGet(ip.AsSlice())
		if err == nil {
			host := &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(ip.BitLen(), ip.BitLen())}
			err = netlink.RouteReplace(&netlink.Route{Dst: host, Gw: routes[0].Gw, LinkIndex: routes[0].LinkIndex, MTU: mtu})
		}
		if err != nil {
			t.Fatal(err)
		}
	})
}

func TestICMPDoesNotLowerMaxPayloadForAProber(t *testing.T) {
	const narrow = 1300
	for _, routeMTU := range []int{0, 1400} {
		p := testnet.NewPair(t, testnet.Config{Middle: true})
		prober := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{DontFragment: true})
		plain := openIn(t, p.A, udpx.Sockets{}, udpx.LinkConfig{})
		b := openIn(t, p.B, udpx.Sockets{}, udpx.LinkConfig{})
		for ip, headers := range map[netip.Addr]int{p.B.IPv4: 28, p.B.IPv6: 48} {
			to, want := routeTo(ip, b), 1500-headers
			if routeMTU != 0 {
				setRouteMTU(t, p.A, ip, routeMTU)
				want = routeMTU - headers
			}
			setRouteMTU(t, p.Router(), ip, narrow)
			linktest.Send(t, prober, to, make([]byte, want))
			linktest.Until(t, "the kernel to learn the path's MTU", func() bool { return plain.MaxPayload(to) == narrow-headers })
			if got := prober.MaxPayload(to); got != want {
				t.Errorf("to %v, with a route's MTU of %d: MaxPayload is %d, want %d", ip, routeMTU, got, want)
			}
		}
	}
}
