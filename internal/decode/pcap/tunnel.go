package pcap

import (
	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

const (
	portGRE        = 4754
	portVXLAN      = 4789
	portVXLANGPE   = 4790
	portGeneve     = 6081
	portLinuxVXLAN = 8472 // the kernel's default, which Flannel and Cilium keep
	portTZSP       = 37008

	vxlanLen  = 8
	geneveLen = 8 // without options
	maxGRELen = 20

	greERSPAN  = 0x88be // types I and II
	greERSPAN3 = 0x22eb
)

// enter notes that the rest of the frame travels in a tunnel.
func (w *walk) enter(tunnel string, id uint32) {
	w.note(id)
	if e := w.d.ICMP; e != nil && e.Tunnel == "" {
		e.Tunnel = tunnel
	}
}

// udpTunnel consumes a tunnel's header, or returns layerPayload if the datagram
// has none. A port alone proves nothing, since rxd may use any.
func (w *walk) udpTunnel(port uint16) layer {
	b := w.data
	if len(b) < vxlanLen {
		return layerPayload
	}
	switch {
	case isVXLAN(b, port):
		w.enter("VXLAN", be.Uint32(b[4:]))
		return w.past(vxlanLen, layerEthernet)
	case port == portVXLANGPE && b[0]&0xfc == 0x0c && b[3] >= 1 && b[3] <= 3:
		w.enter("VXLAN", be.Uint32(b[4:]))
		return w.etherPayload(vxlanLen, [...]uint16{1: etherIPv4, 2: etherIPv6, 3: etherBridged}[b[3]])
	case port == portGeneve && b[0]>>6 == 0 && isCarried(be.Uint16(b[2:])):
		// gopacket's Geneve layer counts options in a byte, which long ones overflow.
		w.enter("Geneve", be.Uint32(b[4:]))
		return w.etherPayload(geneveLen+4*int(b[0]), be.Uint16(b[2:]))
	case port == portGRE && b[0]&0x4f == 0 && isCarried(be.Uint16(b[2:])):
		return layerGRE
	case port == portTZSP && b[0] == 1 && b[1] <= 1 && be.Uint16(b[2:]) == linkEthernet:
		return w.tzsp()
	}
	return layerPayload
}

func isCarried(etherType uint16) bool {
	return etherType == etherBridged || etherType == etherIPv4 || etherType == etherIPv6
}

// isVXLAN recognises VXLAN by its flags on the usual ports. Networks often
// choose another, and there the frame inside must look right too.
func isVXLAN(b []byte, port uint16) bool {
	const hasID, hasPolicy = 0x08, 0x80
	switch {
	case b[0]&^hasPolicy != hasID:
		return false
	case port == portVXLAN || port == portLinuxVXLAN:
		return true
	case len(b) < vxlanLen+ethernetLen || be.Uint32(b) != hasID<<24 || b[7] != 0:
		return false
	}
	inner := be.Uint16(b[vxlanLen+12:])
	return inner == etherIPv4 || inner == etherIPv6 || inner == etherARP
}

// gre consumes a GRE header, and that of a switch's mirror (ERSPAN) if one follows.
func (w *walk) gre() layer {
	// gopacket checks no lengths, so it gets only headers that must fit.
	const hasRouting = 0x40
	if len(w.data) < maxGRELen {
		return w.short()
	}
	var gre layers.GRE
	if w.data[0]&hasRouting != 0 || gre.DecodeFromBytes(w.data, gopacket.NilDecodeFeedback) != nil {
		return w.skip(Named("GRE with source routing"))
	}
	w.enter("GRE", gre.Key)
	n, rest := len(gre.Contents), gre.Payload
	switch {
	case gre.Protocol == greERSPAN && !gre.SeqPresent: // type I has no header of its own
		return w.past(n, layerEthernet)
	case gre.Protocol == greERSPAN:
		return w.past(n+8, layerEthernet)
	case gre.Protocol == greERSPAN3 && len(rest) < 12:
		return w.short()
	case gre.Protocol == greERSPAN3:
		const ipFrame = 2
		frameType, subheaderLen := rest[10]>>2&0x1f, 8*int(rest[11]&1)
		if frameType == ipFrame {
			return w.past(n+12+subheaderLen, layerIP)
		}
		return w.past(n+12+subheaderLen, layerEthernet)
	}
	return w.etherPayload(n, uint16(gre.Protocol))
}

// tzsp consumes the header and tags of a mirror as MikroTik's routers send it.
func (w *walk) tzsp() layer {
	const tagPadding, tagEnd = 0, 1
	w.enter("TZSP", 0)
	for b, at := w.data, 4; at+1 < len(b); {
		switch b[at] {
		case tagEnd:
			return w.past(at+1, layerEthernet)
		case tagPadding:
			at++
		default:
			at += 2 + int(b[at+1])
		}
	}
	return w.short()
}
