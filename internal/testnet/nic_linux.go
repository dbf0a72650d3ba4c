package testnet

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/netdev"
)

func raiseLoopback() error { return netlink.LinkSetUp((&NIC{Name: "lo"}).link()) }

func (n *NIC) link() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: n.Index, Name: n.Name}}
}

// must runs f in the interface's host.
func (n *NIC) must(doing string, f func() error) {
	n.host.t.Helper()
	n.host.must(doing+" "+n.Name, f)
}

// state returns what the kernel says of the interface.
func (n *NIC) state() *netlink.LinkAttrs {
	var link netlink.Link
	n.must("look up", func() (err error) {
		link, err = netlink.LinkByName(n.Name)
		return err
	})
	return link.Attrs()
}

func (n *NIC) sentBytes() uint64 { return n.state().Statistics.TxBytes }

func join(a, b *NIC) {
	a.peer, b.peer = b, a
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = a.Name, a.MAC, a.cfg.MTU
	attrs.NumTxQueues, attrs.NumRxQueues = a.cfg.Queues, a.cfg.Queues
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = b.Name, b.MAC, netlink.NsFd(b.host.ns)
	a.must("make the veth", func() error { return netlink.LinkAdd(veth) })
	a.configure()
	b.configure()
	a.SetUp(true)
}

// Recreate deletes the veth that the interface is an end of, and makes it again
// with the same names and first addresses, and new indexes.
func (n *NIC) Recreate() {
	n.must("delete", func() error { return netlink.LinkDel(n.link()) })
	join(n, n.peer)
}

func (n *NIC) configure() {
	n.Index = n.state().Index
	if n.cfg.PerPacket {
		n.SetFeatures(false, "tx-tcp-segmentation", "tx-tcp6-segmentation", "tx-tcp-ecn-segmentation",
			"tx-tcp-mangleid-segmentation", "tx-udp-segmentation", "rx-gro")
	}
	if n.cfg.NoTxChecksum {
		n.SetFeatures(false, "tx-checksum-ip-generic")
	}
	n.must("bring up", func() error { return netlink.LinkSetUp(n.link()) })
}

// SetMTU changes the MTU of this end alone.
func (n *NIC) SetMTU(mtu int) {
	n.must("set the MTU of", func() error { return netlink.LinkSetMTU(n.link(), mtu) })
}

// SetUp takes the interface down, or brings it back with its addresses, routes
// and static neighbours and returns once it carries traffic.
func (n *NIC) SetUp(up bool) {
	if !up {
		n.must("take down", func() error { return netlink.LinkSetDown(n.link()) })
		return
	}
	n.must("bring up", func() error { return netlink.LinkSetUp(n.link()) })
	n.settle()
	n.peer.settle()
}

// settle waits for the carrier, and adds all that the kernel forgets when a
// link goes down.
func (n *NIC) settle() {
	if !eventually(5*time.Second, func() bool { return n.state().OperState == netlink.OperUp }) {
		n.host.t.Fatalf("testnet: %s has no carrier", n.Name)
	}
	n.addAddrs(n.IPv4, n.IPv6)
	for _, next := range []netip.Addr{n.peer.IPv4, n.peer.IPv6} {
		if n.router != nil {
			rail := prefix(next, 16, 32)
			rail.IP = rail.IP.Mask(rail.Mask)
			n.host.addRoute(netlink.Route{LinkIndex: n.Index, Dst: rail, Gw: next.AsSlice()})
		}
		if n.cfg.StaticNeighbours {
			entry := netlink.Neigh{LinkIndex: n.Index, State: netlink.NUD_PERMANENT, IP: next.AsSlice(), HardwareAddr: n.peer.MAC}
			n.must("add a neighbour of", func() error { return netlink.NeighSet(&entry) })
		}
	}
}

// AddAddrs gives the interface one more address of each family, which the other
// host can reach. Only IPv4 keeps its first address as the default source.
func (n *NIC) AddAddrs() (v4, v6 netip.Addr) {
	v4, v6 = n.addrs(firstExtra + 2*n.added + int(n.IPv4.As4()[3]))
	n.added++
	n.addAddrs(v4, v6)
	return v4, v6
}

// Renumber replaces the interface's first addresses by new ones.
func (n *NIC) Renumber() {
	n.host.Sysctl("net.ipv4.conf."+n.Name+".promote_secondaries", "1")
	old := []netip.Addr{n.IPv4, n.IPv6}
	n.IPv4, n.IPv6 = n.AddAddrs()
	for _, a := range old {
		n.must("remove an address of", func() error { return netlink.AddrDel(n.link(), &netlink.Addr{IPNet: prefix(a, 24, 64)}) })
	}
}

func (n *NIC) addAddrs(v4, v6 netip.Addr) {
	for _, a := range []netip.Addr{v4, v6} {
		addr := netlink.Addr{IPNet: prefix(a, 24, 64), Flags: unix.IFA_F_NODAD}
		n.must(fmt.Sprintf("add %v to", a), func() error { return netlink.AddrReplace(n.link(), &addr) })
	}
	// Even without duplicate detection, a work queue finishes an IPv6 address.
	if !eventually(5*time.Second, func() bool {
		var routes []netlink.Route
		n.host.Do(func() { routes, _ = netlink.RouteGet(v6.AsSlice()) })
		return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
	}) {
		n.host.t.Fatalf("testnet: %v never became usable", v6)
	}
}

func prefix(a netip.Addr, bits4, bits6 int) *net.IPNet {
	if a.Is4() {
		return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(bits4, 32)}
	}
	return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(bits6, 128)}
}

func (h *Host) addRoute(r netlink.Route) {
	h.must(fmt.Sprint("add a route to ", r.Dst), func() error { return netlink.RouteReplace(&r) })
}

// routeOverSpines has a leaf reach a NIC's addresses through the far ends of all its spines.
func (h *Host) routeOverSpines(to *NIC) {
	var v4, v6 []*netlink.NexthopInfo
	for _, n := range h.NICs[1:] {
		v4 = append(v4, &netlink.NexthopInfo{LinkIndex: n.Index, Gw: n.peer.IPv4.AsSlice()})
		v6 = append(v6, &netlink.NexthopInfo{LinkIndex: n.Index, Gw: n.peer.IPv6.AsSlice()})
	}
	h.addRoute(netlink.Route{Dst: prefix(to.IPv4, 32, 128), MultiPath: v4})
	h.addRoute(netlink.Route{Dst: prefix(to.IPv6, 32, 128), MultiPath: v6})
}

// Reject makes the host answer packets for an address with an ICMP error: that
// they are prohibited, or else that there is no route.
func (h *Host) Reject(addr netip.Addr, prohibited bool) {
	route := netlink.Route{Dst: prefix(addr, 32, 128), Type: unix.RTN_UNREACHABLE}
	if prohibited {
		route.Type = unix.RTN_PROHIBIT
	}
	h.addRoute(route)
}

// SetFeatures turns offloads on or off by the kernel's names for them, such as
// "rx-gro" and "tx-udp-segmentation".
func (n *NIC) SetFeatures(on bool, names ...string) {
	wanted := nl.NewRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_FEATURES_WANTED, nil)
	bits := wanted.AddRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_BITSET_BITS, nil)
	for _, name := range names {
		bit := bits.AddRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_BITSET_BITS_BIT, nil)
		bit.AddRtAttr(unix.ETHTOOL_A_BITSET_BIT_NAME, nl.ZeroTerminated(name))
		if on {
			bit.AddRtAttr(unix.ETHTOOL_A_BITSET_BIT_VALUE, nil)
		}
	}
	n.must(fmt.Sprintf("set the features %q of", names), func() error {
		_, err := netdev.Ethtool(n.Index, unix.ETHTOOL_MSG_FEATURES_SET, wanted)
		return err
	})
}

// limitRate puts a token bucket on what the NIC sends, or removes it if rate is
// zero. The middle routes rather than bridges for its sake: a bridged packet
// stays charged to its sender's socket, which would feel the queue.
func (n *NIC) limitRate(rate float64, queue int) {
	tbf := &netlink.Tbf{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: n.Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT,
	}}
	// The bucket covers a timer that fires 1 ms late, or less at high rates: it
	// stays below a full train, which tbf then splits and drops packet by packet.
	tbf.Rate = uint64(cmp.Or(rate, 1e9) / 8)
	burst := max(min(tbf.Rate/1000, 48<<10), 2*uint64(n.cfg.MTU+ethHeader))
	tbf.Buffer = netlink.Xmittime(tbf.Rate, uint32(burst))
	tbf.Limit = uint32(cmp.Or(queue, 128<<10))
	n.must("limit the rate of", func() error { return netlink.QdiscReplace(tbf) })
	if rate == 0 {
		n.must("lift the limit of", func() error { return netlink.QdiscDel(tbf) })
	}
}
