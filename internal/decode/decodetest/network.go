package decodetest

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// Wrap returns a payload inside some headers, the outermost first.
func Wrap(payload []byte, headers ...gopacket.SerializableLayer) []byte {
	buf := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true}, append(headers, gopacket.Payload(payload))...); err != nil {
		panic(err)
	}
	return buf.Bytes()
}

// IPHeader returns a header of the version that the addresses have.
func IPHeader(src, dst netip.Addr, protocol layers.IPProtocol) gopacket.SerializableLayer {
	if src.Is4() {
		return &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}
	}
	return &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}
}

// ICMP returns the IP packet of an error that from sends to to, and that quotes
// the start of an IP packet.
func ICMP(from, to netip.Addr, kind, code uint8, mtu uint16, quoted []byte) []byte {
	protocol := layers.IPProtocolICMPv6
	if from.Is4() {
		protocol = layers.IPProtocolICMPv4
	}
	header := be.AppendUint16([]byte{kind, code, 0, 0, 0, 0}, mtu)
	return Wrap(append(header, quoted...), IPHeader(from, to, protocol))
}

// Routed returns an IP packet as it is after a router.
func Routed(ip []byte) []byte {
	ip = slices.Clone(ip)
	if ip[0]>>4 == 4 {
		ip[8]--
	} else {
		ip[7]--
	}
	return ip
}

// InOrder returns the frames of several captures in order of time, as mergecap does.
func InOrder(captures ...[]Frame) []Frame {
	all := slices.Concat(captures...)
	slices.SortStableFunc(all, func(a, b Frame) int { return cmp.Compare(a.At, b.At) })
	return all
}
