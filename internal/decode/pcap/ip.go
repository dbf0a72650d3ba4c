package pcap

import (
	"net/netip"
	"time"

	"github.com/google/gopacket/layers"

	"github.com/udpfab/udpfab/internal/container"
)

const (
	ip4HeaderLen = 20
	ip6HeaderLen = 40
	udpHeaderLen = 8

	usualHops, mostHops = 64, 255

	// ECNMarked is ECN's "congestion experienced".
	ECNMarked = 3
)

// An ipHeader is that of an IP packet, or of a fragment of one. Checksums are
// ignored, since a sender's capture is taken before the network card fills them in.
type ipHeader struct {
	src, dst  netip.Addr
	id        uint32
	protocol  layers.IPProtocol
	ecn, hops uint8
	offset    int  // of a fragment
	more      bool // whether fragments follow
}

// ip consumes an IP header. A fragment ends the walk, unless it completes its packet.
func (w *walk) ip() step {
	var h ipHeader
	switch {
	case len(w.data) > 0 && w.data[0]>>4 == 4:
		h = w.ip4()
	case len(w.data) > 0 && w.data[0]>>4 == 6:
		h = w.ip6()
	default:
		w.short = true
	}
	next, d := w.ipPayload(h.protocol), w.d
	if w.short || next == nil {
		return nil
	}
	d.Src, d.Dst = netip.AddrPortFrom(h.src, 0), netip.AddrPortFrom(h.dst, 0)
	if d.ICMP != nil { // the header is a quotation, and says nothing of this frame's journey
		if h.offset > 0 {
			return nil
		}
		return next
	}
	// AF_XDP starts one frame in 65,536 with 255 hops in place of 64, which must not pass for another point.
	if h.hops > mostHops-usualHops {
		h.hops -= mostHops - usualHops
	}
	w.note(uint32(h.hops))
	d.Place.Hops += uint16(h.hops)
	d.IPID = h.id
	if d.ECN != ECNMarked { // the end of a tunnel passes an outer mark inward
		d.ECN = h.ecn
	}
	if fragment := h.more || h.offset > 0; fragment && !w.reassemble(&h) {
		return nil
	}
	return next
}

func (w *walk) ip4() ipHeader {
	b := w.take(ip4HeaderLen)
	if total := int(be.Uint16(b[2:])); total != 0 { // offloads may leave it zero
		w.limit(total - ip4HeaderLen)
	}
	w.take(int(b[0]&0xf)*4 - ip4HeaderLen) // options
	fragment := be.Uint16(b[6:])
	return ipHeader{
		src: netip.AddrFrom4([4]byte(b[12:])), dst: netip.AddrFrom4([4]byte(b[16:])),
		id: uint32(be.Uint16(b[4:])), protocol: layers.IPProtocol(b[9]), ecn: b[1] & 3, hops: b[8],
		offset: int(fragment&0x1fff) * 8, more: fragment&0x2000 != 0,
	}
}

func (w *walk) ip6() ipHeader {
	b := w.take(ip6HeaderLen)
	if payload := int(be.Uint16(b[4:])); payload != 0 {
		w.limit(payload)
	}
	h := ipHeader{
		src: netip.AddrFrom16([16]byte(b[8:])), dst: netip.AddrFrom16([16]byte(b[24:])),
		protocol: layers.IPProtocol(b[6]), ecn: b[1] >> 4 & 3, hops: b[7],
	}
	// What follows a fragment header is data, and not another header.
	for !w.short && !h.more && h.offset == 0 {
		switch h.protocol {
		case layers.IPProtocolIPv6HopByHop, layers.IPProtocolIPv6Routing, layers.IPProtocolIPv6Destination:
			b = w.take(8)
			w.take(int(b[1]) * 8)
		case layers.IPProtocolAH:
			b = w.take(8)
			w.take(int(b[1]) * 4)
		case layers.IPProtocolIPv6Fragment:
			b = w.take(8)
			h.offset, h.more, h.id = int(be.Uint16(b[2:])&^7), b[3]&1 != 0, be.Uint32(b[4:])
		default:
			return h
		}
		h.protocol = layers.IPProtocol(b[0])
	}
	return h
}

// ipPayload returns the step for what an IP protocol number announces.
func (w *walk) ipPayload(protocol layers.IPProtocol) step {
	switch {
	case protocol == layers.IPProtocolUDP:
		return (*walk).udp
	case !w.r.LookInside:
	case protocol == layers.IPProtocolICMPv4, protocol == layers.IPProtocolICMPv6:
		return (*walk).icmp
	case protocol == layers.IPProtocolGRE:
		return (*walk).gre
	case protocol == layers.IPProtocolIPv4, protocol == layers.IPProtocolIPv6:
		w.enter("IP-in-IP", uint32(protocol))
		return (*walk).ip
	}
	return w.skip(protocolName(protocol))
}

func (w *walk) udp() step {
	b, d := w.take(udpHeaderLen), w.d
	d.Src, d.Dst = netip.AddrPortFrom(d.Src.Addr(), be.Uint16(b)), netip.AddrPortFrom(d.Dst.Addr(), be.Uint16(b[2:]))
	if n := int(be.Uint16(b[4:])) - udpHeaderLen; n >= 0 && n < w.length {
		w.limit(n)
	}
	return (*walk).udpPayload
}

const (
	maxPartials = 256
	maxDatagram = 1 << 16

	// fragmentLife is short because a fast sender reuses IPv4's 16-bit ids
	// within seconds, and the remains of a lost datagram would spoil a new one.
	fragmentLife = time.Second
)

// A fragmentKey is what the fragments of one datagram share at one point.
type fragmentKey struct {
	id       uint32
	protocol layers.IPProtocol
	point    Point
	src, dst netip.Addr
}

// A partial is a datagram that lacks fragments.
type partial struct {
	began  time.Time
	have   container.RangeSet[uint64] // the bytes that fragments have covered
	data   []byte
	length int  // zero until the last fragment is seen
	kept   int  // the bytes before the first that the snap length cut
	echo   bool // a datagram with its key was just completed, so it may be only a duplicate fragment of that
}

// reassemble takes the rest of the frame, which is a fragment. If that completes
// a datagram, it makes the whole the rest of the frame and reports true.
func (w *walk) reassemble(h *ipHeader) bool {
	end, captured := h.offset+w.length, h.offset+len(w.data)
	if w.length == 0 || end > maxDatagram {
		return false
	}
	key := fragmentKey{h.id, h.protocol, w.d.Place.Point, h.src, h.dst}
	d, ok := w.r.partials.Get(key)
	if !ok || w.d.Time.Sub(d.began) > fragmentLife {
		d = partial{began: w.d.Time, kept: maxDatagram}
		w.r.Incomplete++
	}
	if i := d.have.Search(uint64(h.offset) + 1); i < len(d.have) && d.have[i].Lo < uint64(end) {
		return false // It overlaps another.
	}
	d.have.Add(uint64(h.offset), uint64(end))
	d.data = append(d.data, make([]byte, max(captured-len(d.data), 0))...)
	copy(d.data[h.offset:], w.data)
	if captured < end {
		d.kept = min(d.kept, captured)
	}
	if !h.more {
		d.length = end
	}
	if len(d.have) > 1 || d.have[0].Lo > 0 || d.have[0].Hi != uint64(d.length) {
		w.r.partials.Put(key, d)
		return false
	}
	if !d.echo {
		w.r.Incomplete--
	}
	w.r.partials.Put(key, partial{began: w.d.Time, kept: maxDatagram, echo: true})
	w.data, w.length = d.data[:min(d.kept, d.length)], d.length
	return true
}
