package testnet

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Recreate deletes the veth that the interface is an end of, and makes it again
// with the same names and first addresses, and new indexes.
func (n *NIC) Recreate() {
	n.host.t.Helper()
	n.host.must("delete "+n.Name, func() error { return netlink.LinkDel(n.link()) })
	join(n, n.peer)
}

// Renumber replaces the interface's first addresses by new ones.
func (n *NIC) Renumber() {
	n.host.t.Helper()
	n.host.Sysctl("net.ipv4.conf."+n.Name+".promote_secondaries", "1")
	old := []netip.Addr{n.IPv4, n.IPv6}
	n.IPv4, n.IPv6 = n.AddAddrs()
	n.host.must("remove addresses", func() (err error) {
		for _, a := range old {
			err = errors.Join(err, netlink.AddrDel(n.link(), &netlink.Addr{IPNet: prefix(a, 24, 64)}))
		}
		return err
	})
}
