// Package netdev asks the kernel about a network interface and the NICs below
// it, and follows its state, routes and neighbours. It exists only on Linux.
package netdev

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/frame"
)

// An Interface is a network interface as a user names it: the one with the
// addresses and routes. Its frames may come and go through other devices.
type Interface struct {
	Index    int
	Ethernet bool
	Addrs    []netip.Addr
	// UnderIPsec says that a policy applies to one of Addrs. Without CAP_NET_ADMIN none is found.
	UnderIPsec bool

	// NICs are the devices at the bottom, where XDP has to run. For a plain
	// interface that is the interface itself.
	NICs []NIC
	// Tag is the VLAN tag that the interface's frames have on those devices.
	Tag frame.Tag

	Master string   // the bond or bridge that takes the interface's traffic, if any
	VLANs  []string // the VLANs on top of the interface
}

// Lookup describes an interface in the thread's network namespace.
func Lookup(name string) (Interface, error) {
	all, err := dump(netlink.LinkList)
	if err != nil {
		return Interface{}, fmt.Errorf("list interfaces: %w", err)
	}
	i := slices.IndexFunc(all, func(l netlink.Link) bool { return l.Attrs().Name == name })
	if i < 0 {
		return Interface{}, fmt.Errorf("look up the interface: %w", unix.ENODEV)
	}
	link, attrs := all[i], all[i].Attrs()
	iface := Interface{Index: attrs.Index, Ethernet: attrs.EncapType == "ether"}
	iface.Addrs, err = listAddrs(new(netlink.Handle), link)
	if err != nil {
		return Interface{}, err
	}
	found, _ := listPolicies(new(netlink.Handle))
	iface.UnderIPsec = found.cover(iface.Addrs)
	// A VRF is a master too, but it leaves its members their addresses.
	if master := byIndex(all, attrs.MasterIndex); master != nil && master.Type() != "vrf" {
		iface.Master = master.Attrs().Name
	}
	for _, other := range all {
		if other.Type() == "vlan" && parentOf(all, other) == link {
			iface.VLANs = append(iface.VLANs, other.Attrs().Name)
		}
	}
	iface.NICs = iface.descend(all, link)
	return iface, nil
}

// descend finds the NICs below link. A device that it cannot see through counts
// as a NIC itself, and NIC.Opaque says why.
func (iface *Interface) descend(all []netlink.Link, link netlink.Link) []NIC {
	nic := describe(link)
	switch link := link.(type) {
	case *netlink.Vlan:
		parent := parentOf(all, link)
		switch {
		case parent == nil:
			nic.Opaque = "the device below the VLAN is in another network namespace"
		case parent.Type() == "vlan":
			nic.Opaque = "it is a VLAN inside a VLAN"
		default:
			iface.Tag = frame.Tag{Type: uint16(link.VlanProtocol), ID: uint16(link.VlanId)}
			return iface.descend(all, parent)
		}
	case *netlink.Bond:
		switch link.Mode {
		case netlink.BOND_MODE_BROADCAST, netlink.BOND_MODE_BALANCE_TLB, netlink.BOND_MODE_BALANCE_ALB:
			nic.Opaque = fmt.Sprintf("a bond in %v mode copies or rewrites the frames that it sends", link.Mode)
			return []NIC{nic}
		}
		nic.Opaque = "the bond has no members"
	}
	// On Azure, hv_netvsc has the addresses and its virtual function the traffic.
	if link.Type() == "bond" || nic.Driver == "hv_netvsc" {
		if members := membersOf(all, link); len(members) > 0 {
			return members
		}
	}
	return []NIC{nic}
}

// byIndex returns nil if no interface has the index.
func byIndex(all []netlink.Link, index int) netlink.Link {
	for _, l := range all {
		if l.Attrs().Index == index {
			return l
		}
	}
	return nil
}

// parentOf returns the device that a VLAN is on, or nil if that is in another
// namespace, where indexes mean something else.
func parentOf(all []netlink.Link, vlan netlink.Link) netlink.Link {
	if vlan.Attrs().NetNsID >= 0 {
		return nil
	}
	return byIndex(all, vlan.Attrs().ParentIndex)
}

func membersOf(all []netlink.Link, master netlink.Link) (members []NIC) {
	for _, l := range all {
		if l.Attrs().MasterIndex == master.Attrs().Index {
			nic := describe(l)
			nic.master = master.Attrs().Index
			members = append(members, nic)
		}
	}
	return members
}

// listAddrs leaves out addresses that are not yet known to be unique.
func listAddrs(h *netlink.Handle, link netlink.Link) (addrs []netip.Addr, err error) {
	all, err := dump(func() ([]netlink.Addr, error) { return h.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, a := range all {
		if a.IPNet != nil && a.Flags&unix.IFA_F_TENTATIVE == 0 {
			addrs = append(addrs, addrOf(a.IP))
		}
	}
	return addrs, nil
}
