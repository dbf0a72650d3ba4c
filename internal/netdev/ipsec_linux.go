package netdev

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// policies are the local addresses whose UDP traffic IPsec must protect or drop.
// The kernel enforces that in its IP stack, which frames never pass.
type policies []net.IPNet

// everyAddress stands in for policies that cannot be read.
var everyAddress = policies{{}}

func (p policies) cover(addrs []netip.Addr) bool {
	return slices.ContainsFunc(p, func(n net.IPNet) bool {
		ones, _ := n.Mask.Size()
		return ones == 0 || slices.ContainsFunc(addrs, func(a netip.Addr) bool { return n.Contains(a.AsSlice()) })
	})
}

func listPolicies(h *netlink.Handle) (found policies, err error) {
	all, err := dump(func() ([]netlink.XfrmPolicy, error) { return h.XfrmPolicyList(netlink.FAMILY_ALL) })
	for _, p := range all {
		local := p.Src
		if p.Dir == netlink.XFRM_DIR_IN {
			local = p.Dst
		}
		switch {
		case p.Dir != netlink.XFRM_DIR_IN && p.Dir != netlink.XFRM_DIR_OUT: // It is for forwarding, or for one socket.
		case p.Proto != 0 && p.Proto != unix.IPPROTO_UDP:
		case p.Ifid != 0: // It is for an interface of its own, to which routes lead.
		case len(p.Tmpls) == 0 && p.Action == netlink.XFRM_POLICY_ALLOW:
		case local == nil:
			return everyAddress, nil
		default:
			found = append(found, *local)
		}
	}
	return found, err
}

// UnderIPsec reports whether an IPsec policy applies to an address of the interface.
func (w *Watcher) UnderIPsec() bool {
	p := w.policies.Load()
	return p != nil && p.cover(w.State().Addrs)
}

// loadPolicies assumes the worst if the process has given up its privileges.
func (w *Watcher) loadPolicies() {
	found, err := listPolicies(w.tables)
	if err != nil {
		found = everyAddress
	}
	w.policies.Store(&found)
	w.version.Add(routeStep)
}
