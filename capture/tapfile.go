package capture

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
)

// A fileWriter turns batches into pcapng. It keeps its first error, after which
// its buffer takes no more.
type fileWriter struct {
	out     *bufio.Writer    // ng takes it for its own buffer
	ng      *pcapgo.NgWriter // nil until the first batch
	ifaces  map[*source]int
	dropped uint64 // as the file last gave it
	err     error

	buf      gopacket.SerializeBuffer
	src, dst [16]byte
	mac      [6]byte // zero, as on Linux's loopback
	ether    layers.Ethernet
	ip4      layers.IPv4
	ip6      layers.IPv6
	udp      layers.UDP
	payload  gopacket.Payload
}

func (f *fileWriter) check(err error) { f.err = cmp.Or(f.err, err) }

// write writes and flushes a batch, and the count of dropped datagrams if that has grown.
func (f *fileWriter) write(b *batch, dropped uint64) error {
	data := b.data
	for i := range b.trains {
		t := &b.trains[i]
		id, rest := f.iface(t.link), data[:t.len]
		for range t.datagrams() {
			n := min(len(rest), cmp.Or(t.segment, t.len))
			packet := f.wrap(t, rest[:n])
			info := gopacket.CaptureInfo{Timestamp: t.time, CaptureLength: len(packet), Length: len(packet), InterfaceIndex: id}
			f.check(f.ng.WritePacket(info, packet))
			rest = rest[n:]
		}
		data = data[t.len:]
	}
	if f.ng == nil { // a capture of nothing is still a valid file
		f.iface(&source{"none"})
	}
	if dropped > f.dropped {
		f.dropped = dropped
		stats := pcapgo.NgInterfaceStatistics{LastUpdate: time.Now(), PacketsReceived: pcapgo.NgNoValue64, PacketsDropped: dropped}
		f.check(f.ng.WriteInterfaceStats(0, stats))
	}
	f.check(f.ng.Flush())
	return f.err
}

// iface returns a link's number in the file, and describes the link if it is new.
func (f *fileWriter) iface(s *source) int {
	if id, ok := f.ifaces[s]; ok {
		return id
	}
	// Raw IP would be truer, but libpcap 1.10 stops at a second interface of that type.
	desc := pcapgo.NgInterface{Name: s.name, LinkType: layers.LinkTypeEthernet, TimestampResolution: 9}
	var err error
	if f.ng == nil { // This cannot fail, since it writes only to the empty buffer.
		f.ng, err = pcapgo.NewNgWriterInterface(f.out, desc, pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "udpfab"}})
		f.ifaces[s] = 0
	} else {
		f.ifaces[s], err = f.ng.AddInterface(desc)
	}
	f.check(err)
	return f.ifaces[s]
}

// wrap puts UDP, IP and Ethernet headers before a payload.
func (f *fileWriter) wrap(t *train, payload []byte) []byte {
	const hops = 64
	f.src, f.dst = t.src.Addr().As16(), t.dst.Addr().As16()
	f.udp.SrcPort, f.udp.DstPort, f.udp.Checksum = layers.UDPPort(t.src.Port()), layers.UDPPort(t.dst.Port()), 0
	var ip gopacket.SerializableLayer = &f.ip4
	f.ether = layers.Ethernet{SrcMAC: f.mac[:], DstMAC: f.mac[:], EthernetType: layers.EthernetTypeIPv4}
	// The UDP checksum is most of the cost of writing, and only IPv6 requires one.
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: !t.dst.Addr().Is4()}
	if options.ComputeChecksums {
		f.ip6 = layers.IPv6{Version: 6, TrafficClass: uint8(t.ecn), HopLimit: hops, NextHeader: layers.IPProtocolUDP, SrcIP: f.src[:], DstIP: f.dst[:]}
		f.check(f.udp.SetNetworkLayerForChecksum(&f.ip6))
		ip, f.ether.EthernetType = &f.ip6, layers.EthernetTypeIPv6
	} else {
		f.ip4 = layers.IPv4{Version: 4, TOS: uint8(t.ecn), TTL: hops, Protocol: layers.IPProtocolUDP, SrcIP: f.src[12:], DstIP: f.dst[12:]}
	}
	f.payload = payload
	f.check(gopacket.SerializeLayers(f.buf, options, &f.udp, &f.payload))
	// In UDP a checksum of 0 means "none", so a sum that comes to 0 is sent as
	// all ones (RFC 768). gopacket does not do that.
	if options.ComputeChecksums && f.udp.Checksum == 0 {
		const checksumOffset = 6
		binary.BigEndian.PutUint16(f.buf.Bytes()[checksumOffset:], 0xffff)
	}
	options.ComputeChecksums = true
	f.check(ip.SerializeTo(f.buf, options))
	f.check(f.ether.SerializeTo(f.buf, options))
	return f.buf.Bytes()
}
