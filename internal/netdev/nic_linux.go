package netdev

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A NIC is a device that XDP could run on, with all that decides whether and
// how. What its driver does not tell is left zero.
type NIC struct {
	Index  int
	Name   string
	Driver string
	// Opaque is set for a VLAN or a bond that had to be taken for a NIC. It
	// says why the devices below cannot be used.
	Opaque string
	master int // the index of the bond or the like that it serves, if any

	MTU, MaxMTU        int
	RxQueues, TxQueues int // at least 1
	MaxQueues          int
	RxRing             int    // the entries in each of its receive rings
	Program            uint32 // the id of the attached XDP program, if any

	// NoEthtool says that ethtool cannot be asked, so that the counts of queues mean nothing.
	NoEthtool bool
	// Which of ethtool's features are on.
	LRO, HardwareGRO, UDPSegmentation bool

	// NoPlatformDMA is set for a virtio device whose host is known not to
	// offer VIRTIO_F_ACCESS_PLATFORM.
	NoPlatformDMA bool

	// Advertised reports whether the kernel tells what the driver can do, as
	// it does from Linux 6.3. The fields below are valid only then.
	Advertised       bool
	Native, ZeroCopy bool
	MultiBuffer      bool // XDP takes frames that fill several buffers
	ZeroCopyParts    int  // how many buffers a frame may fill in zero-copy
	TxChecksum       bool // in zero-copy, the device can finish checksums
}

// LookupNIC describes a NIC anew, in the thread's network namespace.
func LookupNIC(index int) (NIC, error) {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return NIC{}, err
	}
	return describe(link), nil
}

func describe(link netlink.Link) NIC {
	attrs := link.Attrs()
	nic := NIC{Index: attrs.Index, Name: attrs.Name, MTU: attrs.MTU}
	if attrs.Xdp != nil {
		nic.Program = attrs.Xdp.ProgId
	}
	nic.askDriver()
	nic.askEthtool()
	nic.askXDPFeatures()
	nic.askMaxMTU()
	return nic
}

func (nic *NIC) askDriver() {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	if info, err := unix.IoctlGetEthtoolDrvinfo(fd, nic.Name); err == nil {
		nic.Driver = unix.ByteSliceToString(info.Driver[:])
		if nic.Driver == "virtio_net" {
			nic.NoPlatformDMA = lacksPlatformDMA(unix.ByteSliceToString(info.Bus_info[:]))
		}
	}
}

// lacksPlatformDMA reads the features of the virtio device at a PCI address.
// It goes by that address because /sys/class/net may show another namespace.
func lacksPlatformDMA(pciAddr string) bool {
	const accessPlatform = 33 // the file has a digit for each feature bit
	files, _ := filepath.Glob(filepath.Join("/sys/bus/pci/devices", pciAddr, "virtio*/features"))
	if len(files) != 1 {
		return false
	}
	bits, err := os.ReadFile(files[0])
	return err == nil && len(bits) > accessPlatform && bits[accessPlatform] == '0'
}

// askEthtool uses ethtool's netlink family. The queue counts of a link's own
// attributes are no substitute: they include queues that are not in use.
func (nic *NIC) askEthtool() {
	ask := func(command uint8) hostnet.Attrs {
		reply, err := Ethtool(nic.Index, command)
		nic.NoEthtool = errors.Is(err, errNoFamily)
		return reply
	}

	channels := ask(unix.ETHTOOL_MSG_CHANNELS_GET)
	combined := channels.Number(unix.ETHTOOL_A_CHANNELS_COMBINED_COUNT)
	nic.RxQueues = max(1, combined+channels.Number(unix.ETHTOOL_A_CHANNELS_RX_COUNT))
	nic.TxQueues = max(1, combined+channels.Number(unix.ETHTOOL_A_CHANNELS_TX_COUNT))
	nic.MaxQueues = max(channels.Number(unix.ETHTOOL_A_CHANNELS_TX_MAX), channels.Number(unix.ETHTOOL_A_CHANNELS_COMBINED_MAX))
	nic.RxRing = ask(unix.ETHTOOL_MSG_RINGS_GET).Number(unix.ETHTOOL_A_RINGS_RX)

	// This set lists only the features that are on.
	active := hostnet.ParseAttrs(ask(unix.ETHTOOL_MSG_FEATURES_GET)[unix.ETHTOOL_A_FEATURES_ACTIVE])
	on := make(map[string]bool)
	for _, bit := range hostnet.EachAttr(active[unix.ETHTOOL_A_BITSET_BITS]) {
		on[unix.ByteSliceToString(hostnet.ParseAttrs(bit)[unix.ETHTOOL_A_BITSET_BIT_NAME])] = true
	}
	nic.LRO, nic.HardwareGRO, nic.UDPSegmentation = on["rx-lro"], on["rx-gro-hw"], on["tx-udp-segmentation"]
}

// From linux/netdev.h.
const (
	cmdDevGet = 1

	attrIfindex       = 1
	attrXDPFeatures   = 3
	attrZeroCopyParts = 4
	attrXSKFeatures   = 6

	xdpNative      = 1<<0 | 1<<1 // basic actions, and redirect
	xdpZeroCopy    = 1 << 3
	xdpMultiBuffer = 1 << 5
	xskTxChecksum  = 1 << 1
)

func (nic *NIC) askXDPFeatures() {
	reply, _ := askFamily("netdev", cmdDevGet, nl.NewRtAttr(attrIfindex, nl.Uint32Attr(uint32(nic.Index)))) // An older kernel has none.
	features := reply.Number(attrXDPFeatures)
	nic.Advertised = reply[attrXDPFeatures] != nil
	nic.Native = features&xdpNative == xdpNative
	nic.ZeroCopy = features&xdpZeroCopy != 0
	nic.MultiBuffer = features&xdpMultiBuffer != 0
	nic.ZeroCopyParts = reply.Number(attrZeroCopyParts)
	nic.TxChecksum = reply.Number(attrXSKFeatures)&xskTxChecksum != 0
}

// askMaxMTU reads an attribute that the netlink package does not keep.
func (nic *NIC) askMaxMTU() {
	req := nl.NewNetlinkRequest(unix.RTM_GETLINK, 0)
	msg := nl.NewIfInfomsg(unix.AF_UNSPEC)
	msg.Index = int32(nic.Index)
	req.AddData(msg)
	msgs, err := req.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err == nil && len(msgs) == 1 && len(msgs[0]) >= unix.SizeofIfInfomsg {
		nic.MaxMTU = hostnet.ParseAttrs(msgs[0][unix.SizeofIfInfomsg:]).Number(unix.IFLA_MAX_MTU)
	}
}

// Ethtool sends a command about an interface to ethtool's netlink family (Linux 5.7).
func Ethtool(index int, command uint8, args ...*nl.RtAttr) (hostnet.Attrs, error) {
	header := nl.NewRtAttr(unix.NLA_F_NESTED|unix.ETHTOOL_A_FEATURES_HEADER, nil) // Every request numbers it alike.
	header.AddRtAttr(unix.ETHTOOL_A_HEADER_DEV_INDEX, nl.Uint32Attr(uint32(index)))
	return askFamily(unix.ETHTOOL_GENL_NAME, command, append(args, header)...)
}

var errNoFamily = errors.New("no such family of generic netlink")

func askFamily(name string, command uint8, args ...*nl.RtAttr) (hostnet.Attrs, error) {
	family, err := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated(name)))
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", errNoFamily, name, err)
	}
	return askGeneric(family.Number(unix.CTRL_ATTR_FAMILY_ID), command, args...)
}

// askGeneric writes the header itself, because netlink's Genlmsg.Serialize reads
// four bytes of a two-byte struct, which the race detector's checks refuse.
func askGeneric(family int, command uint8, args ...*nl.RtAttr) (hostnet.Attrs, error) {
	req := nl.NewNetlinkRequest(family, unix.NLM_F_ACK)
	req.AddRawData([]byte{command, 1, 0, 0}) // struct genlmsghdr, version 1
	for _, arg := range args {
		req.AddRawData(arg.Serialize())
	}
	msgs, err := req.Execute(unix.NETLINK_GENERIC, 0)
	if len(msgs) == 0 || len(msgs[0]) < nl.SizeofGenlmsg {
		return nil, err
	}
	return hostnet.ParseAttrs(msgs[0][nl.SizeofGenlmsg:]), err
}
