package pcap

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/google/gopacket/layers"
)

// Kinds of traffic that are met at more than one layer.
const (
	OtherICMP = "ICMP that is not about rxd"
	IPsec     = "IPsec (encrypted; capture inside the tunnel)"
)

// These have what gopacket cannot name, or names obscurely.
var (
	linkNames = map[uint16]string{
		127: "Wi-Fi in monitor mode", 189: "USB", 197: "ERF", 220: "USB",
		242: "IP over InfiniBand", 247: "InfiniBand", 253: "netlink", 258: "Apple PKTAP",
	}
	etherNames = map[layers.EthernetType]string{
		0x8808: "Ethernet flow control", 0x8809: "LACP", 0x88cc: "LLDP", 0x88e5: "MACsec", 0x88f7: "PTP", 0x8915: "RoCE",
	}
)

func linkName(t uint16) string {
	if name := cmp.Or(linkNames[t], layers.LinkType(min(t, math.MaxUint8)).String()); name != "" && name != "UnknownLinkType" {
		return fmt.Sprintf("link type %d (%s)", t, name)
	}
	return fmt.Sprintf("link type %d", t)
}

func etherName(t layers.EthernetType) string {
	if t < etherMin {
		return "LLC, such as spanning tree"
	}
	if name := cmp.Or(etherNames[t], t.String()); name != "UnknownEthernetType" {
		return name
	}
	return fmt.Sprintf("EtherType %#04x", uint16(t))
}

func protocolName(p layers.IPProtocol) string {
	if p == layers.IPProtocolESP {
		return IPsec
	}
	if name := p.String(); name != "UnknownIPProtocol" {
		return name
	}
	return fmt.Sprintf("IP protocol %d", p)
}

// maxKinds bounds a Tally. Further kinds that have a number of 16 bits are counted together.
const maxKinds = 256

// A Tally counts frames by the name of their kind.
type Tally map[string]uint64

// Add counts one frame.
func (t Tally) Add(kind string) {
	for _, numbered := range [...]string{"UDP port", "EtherType", "link type"} {
		if len(t) >= maxKinds && strings.HasPrefix(kind, numbered) && t[kind] == 0 {
			kind = "other " + numbered + "s"
		}
	}
	t[kind]++
}

// A Count is the number of frames of one kind.
type Count struct {
	What   string `json:"what"`
	Frames uint64 `json:"frames"`
}

// Sorted returns the counts, largest first.
func (t Tally) Sorted() []Count {
	var counts []Count
	for kind, frames := range t {
		counts = append(counts, Count{kind, frames})
	}
	slices.SortFunc(counts, func(a, b Count) int { return cmp.Or(cmp.Compare(b.Frames, a.Frames), cmp.Compare(a.What, b.What)) })
	return counts
}
