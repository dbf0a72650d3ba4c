package pcap

import (
	"encoding/binary"
	"time"
)

// Link types, as tcpdump.org registers them.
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
	etherIPv4    = 0x0800
	etherARP     = 0x0806
	etherBridged = 0x6558 // a whole Ethernet frame follows
	etherVLAN    = 0x8100
	etherIPv6    = 0x86dd
	etherMPLS    = 0x8847
	etherPPPoE   = 0x8864
	etherQinQ    = 0x88a8
	etherOldQinQ = 0x9100

	ethernetLen = 14
	cookedLen   = 16
	cooked2Len  = 20
)

// link consumes the header that the file's link type puts on every frame.
func (w *walk) link(fr *frame) layer {
	b := w.data
	switch fr.linkType {
	case linkEthernet:
		return layerEthernet
	case linkRaw, linkRawBSD, linkRawOpenBSD, linkIPv4, linkIPv6:
		return layerIP
	case linkNull, linkLoop:
		// The header is an address family, whose number and byte order vary by
		// system. IP's own version field says the same.
		return w.past(4, layerIP)
	case linkCooked:
		if len(b) < cookedLen {
			return w.short()
		}
		w.note(be.Uint32(b)) // the direction and the kind of device
		return w.etherPayload(cookedLen, be.Uint16(b[14:]))
	case linkCooked2:
		if len(b) < cooked2Len {
			return w.short()
		}
		iface, direction := be.Uint32(b[4:]), uint32(b[10])
		w.d.Place.Interface = w.d.Place.Interface.with(iface)
		w.note(iface)
		w.note(direction)
		return w.etherPayload(cooked2Len, be.Uint16(b))
	case linkNFLOG:
		return w.nflog(fr.order)
	}
	w.r.stats.Unreadable.Add(Traffic{byLinkType, int(fr.linkType)})
	return layerNone
}

func (w *walk) ethernet() layer {
	if len(w.data) < ethernetLen {
		return w.short()
	}
	return w.etherPayload(ethernetLen, be.Uint16(w.data[12:]))
}

// etherPayload consumes a header of n bytes that gave an EtherType, and any
// tags or labels that follow it.
func (w *walk) etherPayload(n int, etherType uint16) layer {
	b := w.data
	for etherType == etherVLAN || etherType == etherQinQ || etherType == etherOldQinQ {
		if len(b) < n+4 {
			return w.short()
		}
		w.note(uint32(be.Uint16(b[n:]) & 0xfff))
		etherType = be.Uint16(b[n+2:])
		n += 4
	}
	switch {
	case etherType == etherIPv4, etherType == etherIPv6:
		return w.past(n, layerIP)
	case etherType == etherBridged:
		return w.past(n, layerEthernet)
	case etherType == etherMPLS:
		return w.mpls(n)
	case etherType == etherPPPoE && len(b) >= n+pppoeLen && isPPPIP(be.Uint16(b[n+6:])):
		return w.past(n+pppoeLen, layerIP)
	case etherType < etherMin:
		return w.skip(Named("LLC, such as spanning tree"))
	}
	return w.skip(Traffic{byEtherType, int(etherType)})
}

// pppoeLen includes PPP's protocol number, which is its last two bytes.
const pppoeLen = 8

func isPPPIP(protocol uint16) bool { return protocol == 0x21 || protocol == 0x57 }

// mpls consumes n bytes and the stack of labels after them.
func (w *walk) mpls(n int) layer {
	for b := w.data; len(b) > n+4; n += 4 {
		w.note(be.Uint32(b[n:]))
		if bottom := b[n+2]&1 != 0; !bottom {
			continue
		}
		// Nothing says what the labels carry, but IP shows by its version.
		if version := b[n+4] >> 4; version != 4 && version != 6 {
			return w.skip(Named("MPLS that does not carry IP"))
		}
		return w.past(n+4, layerIP)
	}
	return w.short()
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
func (w *walk) nflog(order binary.ByteOrder) layer {
	// The record has the time of the handing over. Only some packets carry
	// their own, and the latest of those is the best guess for the others.
	b, d := w.data, w.d
	d.Untimed = true
	if d.Time.Sub(w.r.lastStamp).Abs() < nflogDelay {
		d.Time = w.r.lastStamp
	}
	for at := 4; at+4 <= len(b); {
		size, kind := int(order.Uint16(b[at:])), order.Uint16(b[at+2:])
		if kind == nflogPacket {
			return w.past(at+4, layerIP)
		}
		if size < 4 || at+size > len(b) {
			break
		}
		switch value := b[at+4 : at+size]; {
		case kind == nflogTime && len(value) == 16:
			d.Time, d.Untimed = time.Unix(int64(be.Uint64(value)), int64(be.Uint64(value[8:]))*1000), false
			w.r.lastStamp = d.Time
		case (kind == nflogHook || kind == nflogInDevice || kind == nflogOutDevice) && len(value) == 4:
			w.note(be.Uint32(value))
		}
		at += (size + 3) &^ 3
	}
	return w.short()
}
