package testnet

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Everything in this file runs on a thread that is in the NIC's host.

func raiseLoopback() error {
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

func (n *NIC) link() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: n.Index, Name: n.Name}}
}

func (n *NIC) create() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = n.Name, n.MAC, n.cfg.MTU
	attrs.NumTxQueues, attrs.NumRxQueues = n.cfg.Queues, n.cfg.Queues
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr = n.peer.Name, n.peer.MAC
	veth.PeerNamespace = netlink.NsFd(n.peer.host.ns.fd)
	return netlink.LinkAdd(veth)
}

func (n *NIC) configure() error {
	link, err := netlink.LinkByName(n.Name)
	if err != nil {
		return err
	}
	n.Index = link.Attrs().Index
	var off []string
	if n.cfg.PerPacket {
		off = append(off, "tx-tcp-segmentation", "tx-tcp6-segmentation", "tx-tcp-ecn-segmentation",
			"tx-tcp-mangleid-segmentation", "tx-udp-segmentation", "rx-gro")
	}
	if n.cfg.NoTxChecksum {
		off = append(off, "tx-checksum-ip-generic")
	}
	return errors.Join(n.setFeatures(false, off...), n.setUp(true))
}

func (n *NIC) setMTU(mtu int) error { return netlink.LinkSetMTU(n.link(), mtu) }

func (n *NIC) setUp(up bool) error {
	if up {
		return netlink.LinkSetUp(n.link())
	}
	return netlink.LinkSetDown(n.link())
}

// settle waits for the carrier, and adds all that the kernel forgets when a
// link goes down.
func (n *NIC) settle() error {
	if !eventually(5*time.Second, func() bool {
		link, err := netlink.LinkByIndex(n.Index)
		return err == nil && link.Attrs().OperState == netlink.OperUp
	}) {
		return errors.New("no carrier")
	}
	errs := []error{n.addAddrs(n.IPv4, n.IPv6)}
	for _, next := range []netip.Addr{n.peer.IPv4, n.peer.IPv6} {
		if n.router != nil {
			rail := prefix(next, 16, 32)
			rail.IP = rail.IP.Mask(rail.Mask)
			errs = append(errs, netlink.RouteReplace(&netlink.Route{LinkIndex: n.Index, Dst: rail, Gw: next.AsSlice()}))
		}
		if n.cfg.StaticNeighbours {
			errs = append(errs, netlink.NeighSet(&netlink.Neigh{
				LinkIndex: n.Index, State: netlink.NUD_PERMANENT, IP: next.AsSlice(), HardwareAddr: n.peer.MAC,
			}))
		}
	}
	return errors.Join(errs...)
}

func (n *NIC) addAddrs(v4, v6 netip.Addr) error {
	for _, a := range []netip.Addr{v4, v6} {
		if err := netlink.AddrReplace(n.link(), &netlink.Addr{IPNet: prefix(a, 24, 64), Flags: unix.IFA_F_NODAD}); err != nil {
			return fmt.Errorf("add %v: %w", a, err)
		}
	}
	// Even without duplicate detection, a work queue finishes an IPv6 address.
	if !eventually(5*time.Second, func() bool {
		routes, err := netlink.RouteGet(v6.AsSlice())
		return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
	}) {
		return fmt.Errorf("%v never became usable", v6)
	}
	return nil
}

func prefix(a netip.Addr, bits4, bits6 int) *net.IPNet {
	if a.Is4() {
		return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(bits4, 32)}
	}
	return &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(bits6, 128)}
}

// setFeatures uses ethtool's netlink family (Linux 5.7), which takes names.
func (n *NIC) setFeatures(on bool, names ...string) error {
	if len(names) == 0 {
		return nil
	}
	family, err := ethtoolFamily()
	if err != nil {
		return fmt.Errorf("find ethtool's netlink family: %w", err)
	}
	header := nl.NewRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_FEATURES_HEADER, nil)
	header.AddRtAttr(unix.ETHTOOL_A_HEADER_DEV_NAME, nl.ZeroTerminated(n.Name))
	header.AddRtAttr(unix.ETHTOOL_A_HEADER_FLAGS, nl.Uint32Attr(unix.ETHTOOL_FLAG_OMIT_REPLY))
	wanted := nl.NewRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_FEATURES_WANTED, nil)
	bits := wanted.AddRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_BITSET_BITS, nil)
	for _, name := range names {
		bit := bits.AddRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_BITSET_BITS_BIT, nil)
		bit.AddRtAttr(unix.ETHTOOL_A_BITSET_BIT_NAME, nl.ZeroTerminated(name))
		if on {
			bit.AddRtAttr(unix.ETHTOOL_A_BITSET_BIT_VALUE, nil)
		}
	}
	req := nl.NewNetlinkRequest(family, unix.NLM_F_ACK)
	req.AddRawData([]byte{unix.ETHTOOL_MSG_FEATURES_SET, unix.ETHTOOL_GENL_VERSION, 0, 0})
	req.AddRawData(header.Serialize())
	req.AddRawData(wanted.Serialize())
	if _, err := req.Execute(unix.NETLINK_GENERIC, 0); err != nil {
		return fmt.Errorf("%q: %w", names, err)
	}
	return nil
}

// ethtoolFamily returns the number of ethtool's netlink family.
// netlink.GenlFamilyGet would do, but it reads four bytes of a two-byte struct,
// which the race detector's pointer checks refuse.
func ethtoolFamily() (int, error) {
	req := nl.NewNetlinkRequest(unix.GENL_ID_CTRL, 0)
	req.AddRawData([]byte{unix.CTRL_CMD_GETFAMILY, 1, 0, 0}) // struct genlmsghdr, version 1
	req.AddRawData(nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated(unix.ETHTOOL_GENL_NAME)).Serialize())
	msgs, err := req.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil {
		return 0, err
	}
	for _, m := range msgs {
		attrs, err := nl.ParseRouteAttr(m[nl.SizeofGenlmsg:])
		if err != nil {
			return 0, err
		}
		for _, a := range attrs {
			if a.Attr.Type == unix.CTRL_ATTR_FAMILY_ID {
				return int(nl.NativeEndian().Uint16(a.Value)), nil
			}
		}
	}
	return 0, errors.New("the reply has no family number")
}

// limitRate puts a token bucket on what the NIC sends, or removes it if rate is
// zero. The middle routes rather than bridges for its sake: a bridged packet
// stays charged to its sender's socket, which would feel the queue.
func (n *NIC) limitRate(rate float64, queue int) error {
	tbf := &netlink.Tbf{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: n.Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT,
	}}
	// The bucket covers a timer that fires 1 ms late, or less at high rates: it
	// stays below a full train, which tbf then splits and drops packet by packet.
	tbf.Rate = uint64(cmp.Or(rate, 1e9) / 8)
	burst := max(min(tbf.Rate/1000, 48<<10), 2*uint64(n.cfg.MTU+ethHeader))
	tbf.Buffer = netlink.Xmittime(tbf.Rate, uint32(burst))
	tbf.Limit = uint32(cmp.Or(queue, 128<<10))
	if err := netlink.QdiscReplace(tbf); err != nil || rate > 0 {
		return err
	}
	return netlink.QdiscDel(tbf)
}
