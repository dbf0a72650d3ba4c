package pcap

import (
	"cmp"
	"net/netip"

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

// udpPayload consumes a tunnel's header, or else ends the walk with a datagram.
// A port alone proves nothing, since rxd may use any.
func (w *walk) udpPayload() step {
	switch b, port := w.data, w.d.Dst.Port(); {
	case !w.r.LookInside || len(b) < vxlanLen:
	case isVXLAN(b, port):
		w.enter("VXLAN", be.Uint32(w.take(vxlanLen)[4:]))
		return (*walk).ethernet
	case port == portVXLANGPE && b[0]&0xfc == 0x0c && b[3] >= 1 && b[3] <= 3:
		w.enter("VXLAN", be.Uint32(w.take(vxlanLen)[4:]))
		return w.etherPayload([...]layers.EthernetType{1: layers.EthernetTypeIPv4, 2: layers.EthernetTypeIPv6, 3: etherBridged}[b[3]])
	case port == portGeneve && b[0]>>6 == 0 && isCarried(etherType(b[2:])):
		// gopacket's Geneve layer counts options in a byte, which long ones overflow.
		w.enter("Geneve", be.Uint32(w.take(geneveLen + 4*int(b[0]))[4:]))
		return w.etherPayload(etherType(b[2:]))
	case port == portGRE && b[0]&0x4f == 0 && isCarried(etherType(b[2:])):
		return (*walk).gre
	case port == portTZSP && b[0] == 1 && b[1] <= 1 && be.Uint16(b[2:]) == linkEthernet:
		return (*walk).tzsp
	}
	w.found = true
	return nil
}

func isIP(t layers.EthernetType) bool {
	return t == layers.EthernetTypeIPv4 || t == layers.EthernetTypeIPv6
}

func isCarried(t layers.EthernetType) bool { return t == etherBridged || isIP(t) }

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
	inner := etherType(b[vxlanLen+12:])
	return isIP(inner) || inner == layers.EthernetTypeARP
}

// gre consumes a GRE header, and that of a switch's mirror (ERSPAN) if one follows.
func (w *walk) gre() step {
	const hasChecksum, hasRouting, hasKey, hasSequence = 0x80, 0x40, 0x20, 0x10
	b := w.take(4)
	flags, protocol := b[0], etherType(b[2:])
	if flags&hasRouting != 0 {
		return w.skip("GRE with source routing")
	}
	optional := func(flag byte) uint32 {
		if flags&flag == 0 {
			return 0
		}
		return be.Uint32(w.take(4))
	}
	optional(hasChecksum)
	w.enter("GRE", optional(hasKey))
	optional(hasSequence)
	switch {
	case protocol == greERSPAN3:
		const ipFrame = 2
		b := w.take(12)
		w.take(8 * int(b[11]&1)) // the platform's subheader
		if b[10]>>2&0x1f == ipFrame {
			return (*walk).ip
		}
	case protocol != greERSPAN:
		return w.etherPayload(protocol)
	case flags&hasSequence != 0: // type II; type I has no header of its own
		w.take(8)
	}
	return (*walk).ethernet
}

// tzsp consumes the header and tags of a mirror as MikroTik's routers send it.
func (w *walk) tzsp() step {
	const tagPadding, tagEnd = 0, 1
	w.enter("TZSP", 0)
	w.take(4)
	for tag := w.take(1)[0]; tag != tagEnd && !w.short; tag = w.take(1)[0] {
		if tag != tagPadding {
			w.take(int(w.take(1)[0]))
		}
	}
	return (*walk).ethernet
}

// A Problem is what an ICMP error reports, in the same words for IPv4 and IPv6.
type Problem string

// The problems.
const (
	PortUnreachable    Problem = "port unreachable"
	HostUnreachable    Problem = "host unreachable"
	NetworkUnreachable Problem = "network unreachable"
	Prohibited         Problem = "administratively prohibited"
	TooBig             Problem = "packet too big"
	HopsExceeded       Problem = "time to live exceeded"
	Undeliverable      Problem = "undeliverable" // for any other reason
)

// An ICMP is an error that a host or router sent about a datagram.
type ICMP struct {
	From, To   netip.Addr
	Problem    Problem
	Type, Code uint8
	MTU        int // with TooBig, if the sender gave it
	// Tunnel names the tunnel whose own packet the error is about. It is empty
	// if the error is about the datagram itself.
	Tunnel string
}

const anyCode = -1

// The types of ICMP message that are errors, each with its problems by code. The
// numbers are those of RFC 792 and RFC 1812 for IPv4, and of RFC 4443 for IPv6.
var (
	problems4 = map[uint8]map[int]Problem{
		3: {
			0: NetworkUnreachable, 6: NetworkUnreachable, 11: NetworkUnreachable,
			1: HostUnreachable, 7: HostUnreachable, 12: HostUnreachable,
			9: Prohibited, 10: Prohibited, 13: Prohibited,
			3: PortUnreachable, 4: TooBig,
		},
		11: {0: HopsExceeded},
		12: {}, // a bad parameter
	}
	problems6 = map[uint8]map[int]Problem{
		1: {0: NetworkUnreachable, 1: Prohibited, 3: HostUnreachable, 4: PortUnreachable, 5: Prohibited, 6: Prohibited},
		2: {anyCode: TooBig},
		3: {0: HopsExceeded},
		4: {}, // a bad parameter
	}
)

// icmp consumes the header of an ICMP error, which the packet at fault follows.
func (w *walk) icmp() step {
	b, problems := w.take(8), problems6
	if w.d.Src.Addr().Is4() {
		problems = problems4
	}
	byCode, isError := problems[b[0]]
	if !isError || w.d.ICMP != nil {
		return w.skip(OtherICMP)
	}
	e := &ICMP{From: w.d.Src.Addr(), To: w.d.Dst.Addr(), Type: b[0], Code: b[1], Problem: cmp.Or(byCode[int(b[1])], byCode[anyCode], Undeliverable)}
	if e.Problem == TooBig {
		e.MTU = int(be.Uint16(b[6:]))
	}
	w.d.ICMP = e
	return (*walk).ip
}
