package pcap

import (
	"encoding/binary"
	"time"

	"github.com/google/gopacket/layers"
)

// A walk takes the headers off a frame one at a time, and fills in a Datagram.
type walk struct {
	r      *Reader
	d      *Datagram
	data   []byte // what was captured of the rest of the frame
	length int    // of the rest of the frame, as it was sent

	short bool   // a header is damaged, or not all there
	other string // what the frame holds instead of UDP
	found bool   // the rest of the frame is a datagram's payload
}

// A step consumes one header and returns the step for the next, or nil at the
// end. It need not check lengths: whatever it makes of a short header is ignored.
type step func(*walk) step

// run reports whether a frame holds a datagram, and otherwise counts what it does hold.
func (w *walk) run(fr *frame) bool {
	cut := w.length > len(w.data)
	for next := w.link(fr); next != nil && !w.short; {
		next = next(w)
	}
	switch {
	case w.short && cut:
		w.r.Headless++
	case w.found:
		w.d.Data, w.d.Len = w.data, w.length
	case w.d.ICMP != nil:
		w.r.Skipped.Add(OtherICMP)
	case w.short:
		w.r.Skipped.Add("damaged headers")
	case w.other != "":
		w.r.Skipped.Add(w.other)
	}
	return w.found
}

// take consumes n bytes and returns them. If they are not all there, it returns
// enough zeros for any fixed header.
func (w *walk) take(n int) []byte {
	if n < 0 || n > len(w.data) {
		w.short = true
		return make([]byte, ip6HeaderLen)
	}
	b := w.data[:n]
	w.data, w.length = w.data[n:], w.length-n
	return b
}

// limit leaves out what follows the next n bytes, such as Ethernet's padding.
func (w *walk) limit(n int) {
	w.short = w.short || n < 0
	w.data, w.length = w.data[:min(max(n, 0), len(w.data))], n
}

// skip ends a walk that has met something other than UDP.
func (w *walk) skip(what string) step {
	w.other = what
	return nil
}

// note makes v part of the point at which the frame was seen.
func (w *walk) note(v uint32) { w.d.Place.Point = w.d.Place.Point.with(v) }

// Link types, as tcpdump.org registers them. gopacket has only eight bits for one.
const (
	linkNull       = 0
	linkEthernet   = 1
	linkRawBSD     = 12
	linkRawOpenBSD = 14
	linkRaw        = 101
	linkLoop       = 108
	linkCooked     = 113
	linkIPv4       = 228
	linkIPv6       = 229
	linkNFLOG      = 239
	linkCooked2    = 276
)

// LinkAdvice says how to avoid a link type that is not supported.
const LinkAdvice = "capture on an Ethernet, loopback or raw IP interface, or with -i any"

const (
	etherMin     = 0x0600 // a smaller value is a length
	etherBridged = layers.EthernetTypeTransparentEthernetBridging
	etherOldQinQ = 0x9100

	ethernetLen = 14
)

func etherType(b []byte) layers.EthernetType { return layers.EthernetType(be.Uint16(b)) }

// link consumes the header that the file's link type puts on every frame.
func (w *walk) link(fr *frame) step {
	switch fr.linkType {
	case linkEthernet:
		return (*walk).ethernet
	case linkRaw, linkRawBSD, linkRawOpenBSD, linkIPv4, linkIPv6:
		return (*walk).ip
	case linkNull, linkLoop:
		// The header is an address family, whose number and byte order vary by
		// system. IP's own version field says the same.
		w.take(4)
		return (*walk).ip
	case linkCooked:
		b := w.take(16)
		w.note(be.Uint32(b)) // the direction and the kind of device
		return w.etherPayload(etherType(b[14:]))
	case linkCooked2:
		b := w.take(20)
		iface, direction := be.Uint32(b[4:]), uint32(b[10])
		w.d.Place.Interface = w.d.Place.Interface.with(iface)
		w.note(iface)
		w.note(direction)
		return w.etherPayload(etherType(b))
	case linkNFLOG:
		return w.nflog(fr.order)
	}
	w.r.unreadable++
	w.r.Unreadable.Add(linkName(fr.linkType))
	return nil
}

func (w *walk) ethernet() step { return w.etherPayload(etherType(w.take(ethernetLen)[12:])) }

// etherPayload returns the step for what an EtherType announces.
func (w *walk) etherPayload(t layers.EthernetType) step {
	switch t {
	case layers.EthernetTypeIPv4, layers.EthernetTypeIPv6:
		return (*walk).ip
	case layers.EthernetTypeDot1Q, layers.EthernetTypeQinQ, etherOldQinQ:
		return (*walk).vlan
	case layers.EthernetTypeMPLSUnicast:
		return (*walk).mpls
	case etherBridged:
		return (*walk).ethernet
	case layers.EthernetTypePPPoESession:
		if protocol := layers.PPPType(be.Uint16(w.take(8)[6:])); protocol == layers.PPPTypeIPv4 || protocol == layers.PPPTypeIPv6 {
			return (*walk).ip
		}
	}
	return w.skip(etherName(t))
}

func (w *walk) vlan() step {
	b := w.take(4)
	w.note(uint32(be.Uint16(b) & 0xfff))
	return w.etherPayload(etherType(b[2:]))
}

// mpls consumes one label of a stack.
func (w *walk) mpls() step {
	b := w.take(4)
	w.note(be.Uint32(b))
	if bottom := b[2]&1 != 0; !bottom {
		return (*walk).mpls
	}
	// Nothing says what the labels carry, but IP shows by its version.
	if len(w.data) > 0 && w.data[0]>>4 != 4 && w.data[0]>>4 != 6 {
		return w.skip("MPLS that does not carry IP")
	}
	return (*walk).ip
}

// The attributes of an NFLOG frame that matter here.
const (
	nflogHook      = 1
	nflogTime      = 3
	nflogInDevice  = 4
	nflogOutDevice = 5
	nflogPacket    = 9

	// Netfilter holds packets for up to a second, and hands them over together.
	nflogDelay = 2 * time.Second
)

// nflog consumes netfilter's attributes, up to the one that holds the packet.
func (w *walk) nflog(order binary.ByteOrder) step {
	// The record has the time of the handing over. Only some packets carry
	// their own, and the latest of those is the best guess for the others.
	d := w.d
	d.Untimed = true
	if d.Time.Sub(w.r.lastStamp).Abs() < nflogDelay {
		d.Time = w.r.lastStamp
	}
	w.take(4) // the address family and the log's group
	for !w.short {
		head := w.take(4)
		size, kind := int(order.Uint16(head))-4, order.Uint16(head[2:])
		if kind == nflogPacket {
			break
		}
		switch value := w.take(size); {
		case kind == nflogTime && len(value) == 16:
			d.Time, d.Untimed = time.Unix(int64(be.Uint64(value)), int64(be.Uint64(value[8:]))*1000), false
			w.r.lastStamp = d.Time
		case (kind == nflogHook || kind == nflogInDevice || kind == nflogOutDevice) && len(value) == 4:
			w.note(be.Uint32(value))
		}
		w.take(-size & 3) // padding
	}
	return (*walk).ip
}
