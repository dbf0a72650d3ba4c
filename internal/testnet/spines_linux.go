package testnet

import (
	"errors"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// routeOver routes a NIC's addresses through the far ends of all the given NICs.
func routeOver(spines []*NIC, to *NIC) error {
	v4, v6 := netlink.Route{Dst: prefix(to.IPv4, 32, 128)}, netlink.Route{Dst: prefix(to.IPv6, 32, 128)}
	for _, n := range spines {
		v4.MultiPath = append(v4.MultiPath, &netlink.NexthopInfo{LinkIndex: n.Index, Gw: n.peer.IPv4.AsSlice()})
		v6.MultiPath = append(v6.MultiPath, &netlink.NexthopInfo{LinkIndex: n.Index, Gw: n.peer.IPv6.AsSlice()})
	}
	return errors.Join(netlink.RouteAdd(&v4), netlink.RouteAdd(&v6))
}

// masquerade translates to the address of the leaf's first NIC, which the other
// leaf is given a route to. A spine's own address would tie the answers to that spine.
func masquerade(leaf *Host) *table {
	other := leaf.NICs[1].peer.host
	other.must("route to the NAT", func() error { return routeOver(other.NICs[1:], leaf.NIC) })
	t := newTable(leaf, nftables.TableFamilyINet)
	t.nat = true
	for family, addr := range map[byte]netip.Addr{unix.NFPROTO_IPV4: leaf.IPv4, unix.NFPROTO_IPV6: leaf.IPv6} {
		t.add(&nftables.Chain{Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource},
			protocol(expr.CmpOpEq, unix.IPPROTO_UDP), []expr.Any{
				&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1},
				&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{family}},
				&expr.Immediate{Register: 1, Data: addr.AsSlice()},
				&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(family), RegAddrMin: 1, FullyRandom: true},
			})
	}
	return t.commit()
}

func addRejectingRoute(addr netip.Addr, prohibited bool) error {
	route := netlink.Route{Dst: prefix(addr, 32, 128), Type: unix.RTN_UNREACHABLE}
	if prohibited {
		route.Type = unix.RTN_PROHIBIT
	}
	return netlink.RouteAdd(&route)
}

func (n *NIC) sentBytes() (sent uint64) {
	n.host.must("read the counters of "+n.Name, func() error {
		link, err := netlink.LinkByName(n.Name)
		if err == nil {
			sent = link.Attrs().Statistics.TxBytes
		}
		return err
	})
	return sent
}
