package pcap

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/google/gopacket/layers"
)

// Traffic is a kind of frame. It is cheap to make, and is spelled only when reported.
type Traffic struct {
	name   string // of the kind, or else of the registry that number is from
	number int
}

const (
	byLinkType  = "link type"
	byEtherType = "EtherType"
	byProtocol  = "IP protocol"
	byPort      = "UDP port"
)

// Named returns the kind of traffic that has this name.
func Named(name string) Traffic { return Traffic{name: name} }

// UDPPort returns the kind of traffic that is known only by its port.
func UDPPort(port uint16) Traffic { return Traffic{byPort, int(port)} }

// Kinds of traffic that are met at more than one layer.
var (
	OtherICMP = Named("ICMP that is not about rxd")
	IPsec     = Named("IPsec (encrypted; capture inside the tunnel)")
)

// commonNames has what gopacket cannot name, or names obscurely.
var commonNames = map[Traffic]string{
	{byLinkType, 127}: "Wi-Fi in monitor mode", {byLinkType, 189}: "USB", {byLinkType, 197}: "ERF",
	{byLinkType, 220}: "USB", {byLinkType, 242}: "IP over InfiniBand", {byLinkType, 247}: "InfiniBand",
	{byLinkType, 253}: "netlink", {byLinkType, 258}: "Apple PKTAP",
	{byEtherType, 0x8808}: "Ethernet flow control", {byEtherType, 0x8809}: "LACP", {byEtherType, 0x88cc}: "LLDP",
	{byEtherType, 0x88e5}: "MACsec", {byEtherType, 0x88f7}: "PTP", {byEtherType, 0x8915}: "RoCE",
}

func (t Traffic) String() string {
	name := commonNames[t]
	switch t.name {
	case byLinkType:
		if t.number < len(layers.LinkTypeMetadata) {
			name = cmp.Or(name, known(layers.LinkTypeMetadata[t.number]))
		}
		if name == "" {
			return fmt.Sprintf("%s %d", t.name, t.number)
		}
		return fmt.Sprintf("%s %d (%s)", t.name, t.number, name)
	case byEtherType:
		return cmp.Or(name, known(layers.EthernetTypeMetadata[t.number]), fmt.Sprintf("%s %#04x", t.name, t.number))
	case byProtocol:
		return cmp.Or(known(layers.IPProtocolMetadata[t.number]), fmt.Sprintf("%s %d", t.name, t.number))
	case byPort:
		return fmt.Sprintf("%s %d", t.name, t.number)
	}
	return t.name
}

// known returns gopacket's name for a number, or "" if it has only a placeholder.
func known(m layers.EnumMetadata) string {
	switch m.Name {
	case "UnknownLinkType", "UnknownEthernetType", "UnknownIPProtocol":
		return ""
	}
	return m.Name
}

// maxKinds bounds a Tally. Further ports and protocols are counted together.
const maxKinds = 256

// A Tally counts frames by kind. The zero value is empty.
type Tally map[Traffic]uint64

// Add counts one frame.
func (t *Tally) Add(kind Traffic) {
	if *t == nil {
		*t = make(Tally)
	}
	if len(*t) >= maxKinds && (*t)[kind] == 0 {
		if kind.name == byPort {
			kind = Named("other UDP ports")
		} else if kind.number != 0 {
			kind = Named("other protocols")
		}
	}
	(*t)[kind]++
}

// Total returns the number of frames.
func (t Tally) Total() (n uint64) {
	for _, frames := range t {
		n += frames
	}
	return n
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
		counts = append(counts, Count{kind.String(), frames})
	}
	slices.SortFunc(counts, func(a, b Count) int { return cmp.Or(cmp.Compare(b.Frames, a.Frames), cmp.Compare(a.What, b.What)) })
	return counts
}
