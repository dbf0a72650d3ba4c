package netdev

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// An ID names an interface among all network namespaces.
type ID struct {
	Namespace uint64
	Index     int
}

// Info is what decides whether and how AF_XDP can use an interface.
type Info struct {
	ID
	Driver   string // empty if unknown
	Ethernet bool
	MTU      int
	Addrs    []netip.Addr
	RxQueues int
	TxQueues int
	HasXDP   bool   // a program is attached
	Program  uint32 // its id

	// Advertised reports whether the kernel tells what the driver can do, as
	// it does from Linux 6.3. If not, Native and ZeroCopy are false.
	Advertised, Native, ZeroCopy bool
}

// Lookup describes an interface in the thread's network namespace.
func Lookup(name string) (Info, error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return Info{}, fmt.Errorf("look up the interface: %w", err)
	}
	var ns unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &ns); err != nil {
		return Info{}, fmt.Errorf("identify the network namespace in /proc: %w", err)
	}
	attrs := link.Attrs()
	info := Info{
		ID:       ID{Namespace: ns.Ino, Index: attrs.Index},
		Ethernet: attrs.EncapType == "ether",
		MTU:      attrs.MTU,
		RxQueues: 1,
		TxQueues: 1,
	}
	if attrs.Xdp != nil {
		info.HasXDP, info.Program = attrs.Xdp.Attached, attrs.Xdp.ProgId
	}
	if info.Addrs, err = listAddrs(new(netlink.Handle), link); err != nil {
		return Info{}, err
	}
	info.askEthtool(name)
	info.askFeatures()
	return info, nil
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

// askEthtool fills in what the driver cares to tell. Netlink's queue counts are
// no substitute: they include queues that are not in use.
func (info *Info) askEthtool(name string) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	if drv, err := unix.IoctlGetEthtoolDrvinfo(fd, name); err == nil {
		info.Driver = unix.ByteSliceToString(drv.Driver[:])
	}

	channels := struct { // struct ethtool_channels
		cmd                 uint32
		_                   [4]uint32
		rx, tx, _, combined uint32
	}{cmd: unix.ETHTOOL_GCHANNELS}
	req := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&channels)}
	copy(req.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&req))); errno == 0 {
		info.RxQueues = max(1, int(channels.rx+channels.combined))
		info.TxQueues = max(1, int(channels.tx+channels.combined))
	}
}

// From linux/netdev.h.
const (
	cmdDevGet       = 1
	attrIfindex     = 1
	attrXDPFeatures = 3

	featureNative   = 1<<0 | 1<<1 // basic actions, and redirect
	featureZeroCopy = 1 << 3
)

func (info *Info) askFeatures() {
	name := nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated("netdev"))
	family := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, name)[unix.CTRL_ATTR_FAMILY_ID]
	if len(family) != 2 {
		return
	}
	index := nl.NewRtAttr(attrIfindex, nl.Uint32Attr(uint32(info.Index)))
	value := askGeneric(binary.NativeEndian.Uint16(family), cmdDevGet, index)[attrXDPFeatures]
	if len(value) != 8 {
		return
	}
	features := binary.NativeEndian.Uint64(value)
	info.Advertised = true
	info.Native = features&featureNative == featureNative
	info.ZeroCopy = features&featureZeroCopy != 0
}

// askGeneric makes a generic netlink request. It returns the attributes of the
// reply by type, or nil if the request fails.
//
// It writes the header itself because netlink's Genlmsg.Serialize reads four
// bytes of a two-byte struct, which the race detector's pointer checks refuse.
func askGeneric(family uint16, command uint8, arg *nl.RtAttr) map[uint16][]byte {
	req := nl.NewNetlinkRequest(int(family), 0)
	req.AddRawData([]byte{command, 1, 0, 0}) // struct genlmsghdr, version 1
	req.AddRawData(arg.Serialize())
	msgs, err := req.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(msgs) == 0 || len(msgs[0]) < nl.SizeofGenlmsg {
		return nil
	}
	attrs, err := nl.ParseRouteAttr(msgs[0][nl.SizeofGenlmsg:])
	if err != nil {
		return nil
	}
	values := make(map[uint16][]byte)
	for _, a := range attrs {
		values[a.Attr.Type] = a.Value
	}
	return values
}
