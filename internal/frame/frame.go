// Package frame builds and checks Ethernet frames that carry one UDP datagram,
// over IPv4 without options or IPv6 without extension headers, with at most one
// VLAN tag.
package frame

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

// Header lengths.
const (
	EthernetLen = 14
	TagLen      = 4
	IPv4Len     = 20
	IPv6Len     = 40
	UDPLen      = 8

	// MaxHeaders is the most that precedes a payload.
	MaxHeaders = EthernetLen + TagLen + IPv6Len + UDPLen
)

// Field values.
const (
	TypeIPv4 = 0x0800
	TypeIPv6 = 0x86dd
	TypeVLAN = 0x8100 // IEEE 802.1Q
	TypeQinQ = 0x88a8 // IEEE 802.1ad
	ProtoUDP = 17

	// PlainIPv4 is the first byte of an IPv4 header without options.
	PlainIPv4 = 0x45
	// FragmentMask selects the bits that are set only in an IPv4 fragment.
	FragmentMask = 0x3fff

	dontFragment = 0x4000
	hopLimit     = 64
	maxHopLimit  = 255
)

// Finished marks a frame whose checksum only looks unfinished.
//
// A sender that leaves the UDP checksum to its device writes the sum of the
// pseudo-header in its place. Such a frame can arrive as it is from the same
// machine, and gets special treatment. One true checksum in 65536 has that value
// too, so it is sent with this IPv4 identification or IPv6 flow label.
//
// The kernel may choose that number as well. So a marked frame also starts with the
// largest hop limit, and the mark counts only if that is still above FinishedHops.
const (
	Finished     = 0xfab5
	FinishedHops = 128
)

var be = binary.BigEndian

// Datagrams returns how many a train of length bytes has, each of which takes a frame.
func Datagrams(length, segment int) uint64 {
	if length <= segment || segment == 0 {
		return 1
	}
	return uint64((length + segment - 1) / segment)
}

// A Tag is a VLAN tag. The zero Tag stands for none.
type Tag struct {
	Type uint16 // TypeVLAN or TypeQinQ
	ID   uint16
}

// A Flow is what the frames between two endpoints have in common.
type Flow struct {
	Src, Dst     netip.AddrPort // of one family
	Tag          Tag
	DSCP         uint8 // up to 63
	DontFragment bool
	Unmarked     bool // the frames never have the mark of [Finished]
}

// A Template makes the headers of one flow's frames.
type Template struct {
	headers [MaxHeaders]byte
	ipAt    int
	size    int
	ipv6    bool
	marks   bool
	dscp    uint8
	ipSum   uint32 // of the IPv4 header's constant fields
	pseudo  uint32 // of the pseudo-header, less its length
	portSum uint32
}

// NewTemplate returns a template that has no Ethernet addresses until SetMACs.
func NewTemplate(f Flow) Template {
	t := Template{ipAt: EthernetLen, ipv6: f.Dst.Addr().Is6(), marks: !f.Unmarked, dscp: f.DSCP}
	if f.Tag != (Tag{}) {
		be.PutUint16(t.headers[12:], f.Tag.Type)
		be.PutUint16(t.headers[14:], f.Tag.ID)
		t.ipAt += TagLen
	}
	etherType, ip := t.headers[t.ipAt-2:], t.headers[t.ipAt:]
	var addrs []byte
	if t.ipv6 {
		t.size, addrs = t.ipAt+IPv6Len+UDPLen, ip[8:IPv6Len]
		be.PutUint16(etherType, TypeIPv6)
		ip[6] = ProtoUDP
	} else {
		t.size, addrs = t.ipAt+IPv4Len+UDPLen, ip[12:IPv4Len]
		be.PutUint16(etherType, TypeIPv4)
		ip[0], ip[9] = PlainIPv4, ProtoUDP
		if f.DontFragment {
			be.PutUint16(ip[6:], dontFragment)
		}
	}
	copy(addrs, f.Src.Addr().AsSlice())
	copy(addrs[len(addrs)/2:], f.Dst.Addr().AsSlice())
	t.ipSum, t.pseudo = sum(ip[:IPv4Len]), sum(addrs)+ProtoUDP

	udp := t.headers[t.size-UDPLen:]
	be.PutUint16(udp, f.Src.Port())
	be.PutUint16(udp[2:], f.Dst.Port())
	t.portSum = sum(udp[:4])
	return t
}

// SetMACs sets the Ethernet addresses.
func (t *Template) SetMACs(src, dst [6]byte) {
	copy(t.headers[0:], dst[:])
	copy(t.headers[6:], src[:])
}

// PacketLen returns the length of the IP and UDP headers alone.
func (t *Template) PacketLen() int { return t.size - t.ipAt }

// Headers returns the headers for a payload, which are valid until the next
// call. Only IPv4 uses id. With offload, the device is to finish the checksum.
func (t *Template) Headers(payload []byte, ecn uint8, id uint16, offload bool) []byte {
	udpLen := uint32(UDPLen + len(payload))
	pseudo := t.pseudo + udpLen
	check, label, hops := fold(pseudo), uint16(0), uint8(hopLimit)
	if !offload {
		check = ^fold(pseudo + t.portSum + udpLen + sum(payload))
		if check == 0 {
			check = 0xffff // zero would mean that there is no checksum
		}
		if check == fold(pseudo) && t.marks {
			id, label, hops = Finished, Finished, maxHopLimit
		}
	}
	ip, udp := t.headers[t.ipAt:], t.headers[t.size-UDPLen:]
	be.PutUint16(udp[4:], uint16(udpLen))
	be.PutUint16(udp[6:], check)
	class := t.dscp<<2 | ecn&3
	if t.ipv6 {
		ip[0], ip[1] = 6<<4|class>>4, class<<4
		be.PutUint16(ip[2:], label)
		be.PutUint16(ip[4:], uint16(udpLen))
		ip[7] = hops
	} else {
		ip[1], ip[8] = class, hops
		be.PutUint16(ip[2:], uint16(IPv4Len+udpLen))
		be.PutUint16(ip[4:], id)
		be.PutUint16(ip[10:], ^fold(t.ipSum+uint32(class)+IPv4Len+udpLen+uint32(id)+uint32(hops)<<8))
	}
	return t.headers[:t.size]
}

// Why Parse refuses a frame.
var (
	ErrNotUDP   = errors.New("not a plain UDP datagram")
	ErrLength   = errors.New("lengths do not fit the frame")
	ErrSource   = errors.New("impossible source address")
	ErrChecksum = errors.New("wrong checksum")
)

// A Datagram is the content of a frame. Payload points into the frame.
type Datagram struct {
	Src, Dst netip.AddrPort
	Payload  []byte
	ECN      uint8
}

// Parse checks the frame b as the kernel would, and describes it in d. With
// allowUnfinished it also takes a checksum that was left unfinished; see
// [Finished].
func (d *Datagram) Parse(b []byte, allowUnfinished bool) error {
	if len(b) < EthernetLen+IPv4Len+UDPLen {
		return ErrLength
	}
	etherType, ip := be.Uint16(b[12:]), b[EthernetLen:]
	if etherType == TypeVLAN || etherType == TypeQinQ {
		etherType, ip = be.Uint16(ip[2:]), ip[TagLen:]
	}
	var (
		src, dst            netip.Addr
		addrsAt, udpAt, end int // offsets in ip
		marked              bool
	)
	switch etherType {
	case TypeIPv4:
		if len(ip) < IPv4Len+UDPLen {
			return ErrLength
		}
		if ip[0] != PlainIPv4 || ip[9] != ProtoUDP || be.Uint16(ip[6:])&FragmentMask != 0 {
			return ErrNotUDP
		}
		if sum(ip[:IPv4Len]) != 0xffff {
			return ErrChecksum
		}
		addrsAt, udpAt, end = 12, IPv4Len, int(be.Uint16(ip[2:]))
		src, dst = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		d.ECN, marked = ip[1]&3, be.Uint16(ip[4:]) == Finished && ip[8] > FinishedHops
	case TypeIPv6:
		if len(ip) < IPv6Len+UDPLen {
			return ErrLength
		}
		if ip[0]>>4 != 6 || ip[6] != ProtoUDP {
			return ErrNotUDP
		}
		addrsAt, udpAt, end = 8, IPv6Len, IPv6Len+int(be.Uint16(ip[4:]))
		src, dst = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
		d.ECN, marked = ip[1]>>4&3, be.Uint16(ip[2:]) == Finished && ip[7] > FinishedHops
	default:
		return ErrNotUDP
	}

	udp := ip[udpAt:]
	udpLen := int(be.Uint16(udp[4:]))
	if end > len(ip) || udpLen < UDPLen || udpAt+udpLen > end {
		return ErrLength
	}
	if !possibleSource(src) || src == dst {
		return ErrSource
	}
	pseudo := sum(ip[addrsAt:udpAt]) + ProtoUDP + uint32(udpLen)
	switch check := be.Uint16(udp[6:]); {
	case check == 0 && src.Is4(): // IPv4 lets a sender leave the checksum out
	case allowUnfinished && check == fold(pseudo) && !marked:
	case check == 0 || fold(pseudo+sum(udp[:udpLen])) != 0xffff:
		return ErrChecksum
	}
	d.Src = netip.AddrPortFrom(src, be.Uint16(udp))
	d.Dst = netip.AddrPortFrom(dst, be.Uint16(udp[2:]))
	d.Payload = udp[UDPLen:udpLen:udpLen]
	return nil
}

// possibleSource reports whether another host can have the address a. A reply
// to any other would go to a group, or to a service on our own loopback.
func possibleSource(a netip.Addr) bool {
	return !a.Is4In6() && (a.IsGlobalUnicast() || a.IsLinkLocalUnicast())
}
