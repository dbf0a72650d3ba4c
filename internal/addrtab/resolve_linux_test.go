package addrtab_test

import (
	"net/netip"
	"testing"

	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func TestChooseTakesAnAddressWithARoute(t *testing.T) {
	p := testnet.NewPair(t, testnet.Config{})
	near4, near6 := p.B.IPv4, p.B.IPv6
	far4, far6 := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	for name, c := range map[string]struct {
		ips  []netip.Addr
		want netip.Addr
	}{
		"both have one":   {[]netip.Addr{near6, near4}, near4},
		"only IPv6 has":   {[]netip.Addr{far4, far6, near6}, near6},
		"the second IPv4": {[]netip.Addr{near6, far4, netip.AddrFrom16(near4.As16())}, near4},
		"neither has":     {[]netip.Addr{far6, far4}, far4},
	} {
		p.A.Do(func() {
			if got := addrtab.Choose(c.ips); got != c.want {
				t.Errorf("%s: chose %v of %v, want %v", name, got, c.ips, c.want)
			}
		})
	}
}
