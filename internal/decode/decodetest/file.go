// Package decodetest makes captures for tests: conversations on both wires,
// and files of them in every form that users bring.
package decodetest

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

var be = binary.BigEndian

// Epoch is when every capture starts.
var Epoch = time.Date(2025, 3, 1, 12, 0, 0, 0, time.UTC)

// A Datagram is a UDP datagram at a time since Epoch.
type Datagram struct {
	At       time.Duration
	Src, Dst netip.AddrPort
	Data     []byte
}

// IP returns the datagram as an IP packet, with unfinished checksums.
func (d Datagram) IP() []byte {
	udp := &layers.UDP{SrcPort: layers.UDPPort(d.Src.Port()), DstPort: layers.UDPPort(d.Dst.Port()), Checksum: 0xdead}
	return Wrap(d.Data, IPHeader(d.Src.Addr(), d.Dst.Addr(), layers.IPProtocolUDP), udp)
}

// Fragments cuts an IP packet into pieces with size bytes of payload, a multiple of 8.
func Fragments(ip []byte, id uint16, size int) (pieces [][]byte) {
	header := 40
	if ip[0]>>4 == 4 {
		header = 20
	}
	for at := 0; header+at < len(ip); at += size {
		part, h := ip[header+at:min(header+at+size, len(ip))], slices.Clone(ip[:header])
		var more uint16
		if header+at+size < len(ip) {
			more = 1
		}
		if header == 20 {
			be.PutUint16(h[2:], uint16(20+len(part)))
			be.PutUint16(h[4:], id)
			be.PutUint16(h[6:], more<<13|uint16(at/8))
		} else {
			be.PutUint16(h[4:], uint16(8+len(part)))
			h[6] = byte(layers.IPProtocolIPv6Fragment)
			h = be.AppendUint32(be.AppendUint16(append(h, byte(layers.IPProtocolUDP), 0), uint16(at)|more), uint32(id))
		}
		pieces = append(pieces, append(h, part...))
	}
	return pieces
}

// EtherType returns the EtherType of an IP packet, as it is on the wire.
func EtherType(ip []byte) []byte {
	if ip[0]>>4 == 4 {
		return []byte{0x08, 0x00}
	}
	return []byte{0x86, 0xdd}
}

// Ethernet frames an IP packet, after any VLAN tags.
func Ethernet(ip []byte, tags ...byte) []byte {
	return slices.Concat(make([]byte, 12), tags, EtherType(ip), ip)
}

// A Frame is a record of a capture file.
type Frame struct {
	At    time.Duration
	Iface int
	Data  []byte
}

// Frames makes a frame of each datagram, by giving link its IP packet.
func Frames(ds []Datagram, link func(ip []byte) []byte) []Frame {
	frames := make([]Frame, len(ds))
	for i, d := range ds {
		frames[i] = Frame{At: d.At, Data: link(d.IP())}
	}
	return frames
}

// A Format says how to write a file. The zero value is little-endian with
// microseconds and whole packets.
type Format struct {
	Order binary.ByteOrder
	Nanos bool
	Snap  int
}

// Append appends numbers or slices of them, in the format's byte order.
func (f Format) Append(b []byte, values ...any) []byte {
	for _, v := range values {
		b, _ = binary.Append(b, cmp.Or[binary.ByteOrder](f.Order, binary.LittleEndian), v) // only an unsized type can fail
	}
	return b
}

func (f Format) kept(data []byte) []byte { return data[:min(cmp.Or(f.Snap, len(data)), len(data))] }

// Pcap returns a pcap file.
func (f Format) Pcap(linkType uint16, frames []Frame) []byte {
	magic, tick := uint32(0xa1b2c3d4), 1000
	if f.Nanos {
		magic, tick = 0xa1b23c4d, 1
	}
	b := f.Append(nil, magic, []uint16{2, 4}, []uint32{0, 0, 262144, uint32(linkType)})
	for _, fr := range frames {
		t, data := Epoch.Add(fr.At), f.kept(fr.Data)
		b = f.Append(b, uint32(t.Unix()), uint32(t.Nanosecond()/tick), uint32(len(data)), uint32(len(fr.Data)), data)
	}
	return b
}

// Block returns a pcapng block of some 32-bit words and then some bytes.
func (f Format) Block(kind uint32, data []byte, words ...uint32) []byte {
	body := f.Append(nil, words, data, make([]byte, -len(data)&3))
	length := uint32(12 + len(body))
	return f.Append(nil, kind, length, body, length)
}

// Section returns a pcapng section with an interface of each link type.
func (f Format) Section(linkTypes []uint16, frames []Frame) []byte {
	b := f.Block(0x0a0d0d0a, f.Append(nil, []uint16{1, 0}, int64(-1)), 0x1a2b3c4d)
	tick := int64(1000)
	for _, t := range linkTypes {
		body := f.Append(nil, t, uint16(0), uint32(f.Snap))
		if f.Nanos {
			body, tick = f.Append(body, []uint16{9, 1}, byte(9)), 1
		}
		b = append(b, f.Block(1, body)...)
	}
	for _, fr := range frames {
		t, data := uint64(Epoch.Add(fr.At).UnixNano()/tick), f.kept(fr.Data)
		b = append(b, f.Block(6, data, uint32(fr.Iface), uint32(t>>32), uint32(t), uint32(len(data)), uint32(len(fr.Data)))...)
	}
	return b
}

// File returns the plainest capture of some datagrams: pcap with Ethernet.
func File(ds []Datagram) []byte { return Format{}.File(ds) }

// File returns a pcap file of Ethernet frames.
func (f Format) File(ds []Datagram) []byte {
	return f.Pcap(1, Frames(ds, func(ip []byte) []byte { return Ethernet(ip) }))
}

// Trains joins datagrams as GSO and GRO do: each run of one size along one
// route, and a shorter one that ends it.
func Trains(ds []Datagram) (trains []Datagram) {
	size := 0
	for _, d := range ds {
		if n := len(trains) - 1; n >= 0 {
			if t := &trains[n]; t.Src == d.Src && t.Dst == d.Dst && t.At == d.At && len(t.Data)%size == 0 && len(d.Data) <= size {
				t.Data = slices.Concat(t.Data, d.Data)
				continue
			}
		}
		trains, size = append(trains, d), len(d.Data)
	}
	return trains
}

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
