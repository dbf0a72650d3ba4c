package pcap

import "net/netip"

const (
	protoHopByHop    = 0
	protoICMP4       = 1
	protoIPv4        = 4
	protoUDP         = 17
	protoIPv6        = 41
	protoRouting     = 43
	protoFragment    = 44
	protoGRE         = 47
	protoESP         = 50
	protoAuth        = 51
	protoICMP6       = 58
	protoDestination = 60

	ip4HeaderLen = 20
	ip6HeaderLen = 40
	udpHeaderLen = 8

	// ECNMarked is ECN's "congestion experienced".
	ECNMarked = 3
)

// An ipPacket is an IP packet, or a fragment of one. Checksums are ignored,
// since a sender's capture is taken before the network card fills them in.
type ipPacket struct {
	src, dst  netip.Addr
	id        uint32
	protocol  uint8
	ecn, hops uint8
	offset    int    // of a fragment
	more      bool   // whether fragments follow
	data      []byte // what was captured of the payload
	length    int    // of the payload
}

// ip consumes an IP header. A fragment ends the walk, unless it completes its packet.
func (w *walk) ip() layer {
	var p ipPacket
	if !p.parse(w.data, w.length) {
		return w.short()
	}
	next, d := w.carried(p.protocol), w.d
	if next == layerNone {
		return next
	}
	d.Src, d.Dst = netip.AddrPortFrom(p.src, 0), netip.AddrPortFrom(p.dst, 0)
	if d.ICMP != nil { // the header is a quotation, and says nothing of this frame's journey
		if p.offset > 0 {
			return w.skip(OtherICMP)
		}
		w.data, w.length = p.data, p.length
		return next
	}
	w.note(uint32(p.hops))
	d.Place.Hops += uint16(p.hops)
	d.IPID = p.id
	if d.ECN != ECNMarked { // the end of a tunnel passes an outer mark inward
		d.ECN = p.ecn
	}
	if fragment := p.more || p.offset > 0; fragment && !w.r.fragments.add(&p, d.Place.Point, d.Time) {
		return layerNone
	}
	w.data, w.length = p.data, p.length
	return next
}

// carried returns the layer that an IP protocol number stands for.
func (w *walk) carried(protocol uint8) layer {
	if protocol == protoUDP {
		return layerUDP
	}
	if w.r.LookInside {
		switch protocol {
		case protoICMP4:
			return layerICMP4
		case protoICMP6:
			return layerICMP6
		case protoGRE:
			return layerGRE
		case protoIPv4, protoIPv6:
			w.enter("IP-in-IP", uint32(protocol))
			return layerIP
		case protoESP:
			return w.skip(IPsec)
		}
	}
	return w.skip(Traffic{byProtocol, int(protocol)})
}

func (w *walk) udp() layer {
	b, d := w.data, w.d
	if len(b) < udpHeaderLen {
		return w.short()
	}
	d.Src, d.Dst = netip.AddrPortFrom(d.Src.Addr(), be.Uint16(b)), netip.AddrPortFrom(d.Dst.Addr(), be.Uint16(b[2:]))
	if n := int(be.Uint16(b[4:])); n >= udpHeaderLen && n < w.length {
		b, w.length = b[:min(n, len(b))], n
	}
	w.data, w.length = b[udpHeaderLen:], w.length-udpHeaderLen
	if !w.r.LookInside {
		return layerPayload
	}
	return w.udpTunnel(d.Dst.Port())
}

// parse reads b, the captured part of length bytes, and reports whether it has a whole header.
func (p *ipPacket) parse(b []byte, length int) bool {
	switch {
	case len(b) >= ip4HeaderLen && b[0]>>4 == 4:
		return p.parse4(b, length)
	case len(b) >= ip6HeaderLen && b[0]>>4 == 6:
		return p.parse6(b, length)
	}
	return false
}

func (p *ipPacket) parse4(b []byte, length int) bool {
	header, fragment := int(b[0]&0xf)*4, be.Uint16(b[6:])
	*p = ipPacket{
		src: netip.AddrFrom4([4]byte(b[12:])), dst: netip.AddrFrom4([4]byte(b[16:])),
		id: uint32(be.Uint16(b[4:])), protocol: b[9], ecn: b[1] & 3, hops: b[8],
		offset: int(fragment&0x1fff) * 8, more: fragment&0x2000 != 0,
	}
	if total := int(be.Uint16(b[2:])); total != 0 { // offloads may leave it zero
		length = total
	}
	return header >= ip4HeaderLen && p.setPayload(b, header, length)
}

func (p *ipPacket) parse6(b []byte, length int) bool {
	*p = ipPacket{
		src: netip.AddrFrom16([16]byte(b[8:])), dst: netip.AddrFrom16([16]byte(b[24:])),
		protocol: b[6], ecn: b[1] >> 4 & 3, hops: b[7],
	}
	if payload := int(be.Uint16(b[4:])); payload != 0 {
		length = ip6HeaderLen + payload
	}
	at := ip6HeaderLen
	// What follows a fragment header is data, and not another header.
	for isExtension(p.protocol) && !p.more && p.offset == 0 {
		if len(b) < at+8 {
			return false
		}
		ext := b[at:]
		switch p.protocol {
		case protoAuth:
			at += 8 + int(ext[1])*4
		case protoFragment:
			p.offset, p.more, p.id = int(be.Uint16(ext[2:])&^7), ext[3]&1 != 0, be.Uint32(ext[4:])
			at += 8
		default:
			at += 8 + int(ext[1])*8
		}
		p.protocol = ext[0]
	}
	return p.setPayload(b, at, length)
}

func isExtension(protocol uint8) bool {
	switch protocol {
	case protoHopByHop, protoRouting, protoDestination, protoAuth, protoFragment:
		return true
	}
	return false
}

// setPayload leaves out what follows the packet, such as Ethernet's padding.
func (p *ipPacket) setPayload(b []byte, start, end int) bool {
	if start > len(b) || start > end {
		return false
	}
	p.data, p.length = b[start:min(end, len(b))], end-start
	return true
}
