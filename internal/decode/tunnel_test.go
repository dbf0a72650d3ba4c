package decode_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/gopacket/layers"

	"github.com/udpfab/udpfab/capture"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

var (
	outerSrc, outerDst   = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	outerSrc6, outerDst6 = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("2001:db8::2")
)

// overUDP returns an IP packet to a port, with some parts as its payload.
func overUDP(port uint16, parts ...[]byte) []byte {
	return dt.Datagram{Src: netip.AddrPortFrom(outerSrc, 50000), Dst: netip.AddrPortFrom(outerDst, port), Data: slices.Concat(parts...)}.IP()
}

func overGRE(gre layers.GRE, parts ...[]byte) []byte {
	return dt.Wrap(slices.Concat(parts...), dt.IPHeader(outerSrc, outerDst, layers.IPProtocolGRE), &gre)
}

func vxlan(port uint16) func([]byte) []byte {
	return func(ip []byte) []byte {
		return overUDP(port, dt.Wrap(ethernet(ip), &layers.VXLAN{ValidIDFlag: true, VNI: 42}))
	}
}

func etherType(ip []byte) layers.EthernetType {
	return layers.EthernetType(binary.BigEndian.Uint16(dt.EtherType(ip)))
}

func ipInIP(src, dst netip.Addr) func([]byte) []byte {
	return func(ip []byte) []byte {
		inner := map[byte]layers.IPProtocol{4: layers.IPProtocolIPv4, 6: layers.IPProtocolIPv6}[ip[0]>>4]
		return dt.Wrap(ip, dt.IPHeader(src, dst, inner))
	}
}

func erspan2(ip []byte) []byte {
	return overGRE(layers.GRE{Protocol: 0x88be, SeqPresent: true}, dt.Wrap(ethernet(ip), &layers.ERSPANII{Version: 1, SessionID: 1}))
}

// tunnels has functions that put an IP packet inside another.
var tunnels = map[string]func(ip []byte) []byte{
	"VXLAN":               vxlan(4789),
	"VXLAN, Linux's port": vxlan(8472),
	"VXLAN, any port":     vxlan(9999),
	"VXLAN-GPE":           func(ip []byte) []byte { return overUDP(4790, []byte{0x0c, 0, 0, 3, 0, 0, 42, 0}, ethernet(ip)) },
	"Geneve": func(ip []byte) []byte {
		return overUDP(6081, []byte{0, 0}, dt.EtherType(ip), []byte{0, 0, 42, 0}, ip)
	},
	"Geneve, longest options": func(ip []byte) []byte {
		return overUDP(6081, []byte{63, 0, 0x65, 0x58, 0, 0, 42, 0}, make([]byte, 252), ethernet(ip))
	},
	"GRE": func(ip []byte) []byte { return overGRE(layers.GRE{Protocol: etherType(ip)}, ip) },
	"GRE, bridged": func(ip []byte) []byte {
		return overGRE(layers.GRE{Protocol: 0x6558, KeyPresent: true, Key: 7, ChecksumPresent: true, SeqPresent: true}, ethernet(ip))
	},
	"GRE over UDP": func(ip []byte) []byte { return overUDP(4754, []byte{0, 0}, dt.EtherType(ip), ip) },
	"MPLS over GRE": func(ip []byte) []byte {
		return overGRE(layers.GRE{Protocol: 0x8847}, dt.Wrap(ip, &layers.MPLS{Label: 16}, &layers.MPLS{Label: 17, StackBottom: true}))
	},
	"ERSPAN I":  func(ip []byte) []byte { return overGRE(layers.GRE{Protocol: 0x88be}, ethernet(ip)) },
	"ERSPAN II": erspan2,
	"ERSPAN III": func(ip []byte) []byte {
		return overGRE(layers.GRE{Protocol: 0x22eb, SeqPresent: true}, []byte{0x20, 11: 1}, make([]byte, 8), ethernet(ip))
	},
	"ERSPAN III of IP": func(ip []byte) []byte {
		return overGRE(layers.GRE{Protocol: 0x22eb}, []byte{0x20, 10: 2 << 2, 11: 0}, ip)
	},
	"IPv6 with an authentication header": func(ip []byte) []byte {
		const ipInIP = 4
		return dt.Wrap(slices.Concat([]byte{ipInIP, 4, 23: 0}, ip), dt.IPHeader(outerSrc6, outerDst6, layers.IPProtocolAH))
	},
	"TZSP":              func(ip []byte) []byte { return overUDP(37008, []byte{1, 0, 0, 1, 0, 41, 2, 9, 9, 1}, ethernet(ip)) },
	"IP in IPv4":        ipInIP(outerSrc, outerDst),
	"IP in IPv6":        ipInIP(outerSrc6, outerDst6),
	"a mirror of VXLAN": func(ip []byte) []byte { return erspan2(vxlan(4789)(ip)) },
}

// nflog returns a capture as "tcpdump -i nflog" writes it, which hands over all the packets at the end.
func nflog(f dt.Format, ds []dt.Datagram, stamped bool) []byte {
	attribute := func(kind uint16, value []byte) []byte {
		return f.Append(nil, uint16(4+len(value)), kind, value, make([]byte, -len(value)&3))
	}
	var frames []dt.Frame
	for _, d := range ds {
		data := slices.Concat([]byte{2, 0, 0, 5}, attribute(10, []byte("a prefix\x00")))
		if t := dt.Epoch.Add(d.At); stamped {
			data = append(data, attribute(3, binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(t.Unix())), uint64(t.Nanosecond()/1000)))...)
		}
		frames = append(frames, dt.Frame{At: time.Second, Data: append(data, attribute(9, d.IP())...)})
	}
	return f.Pcap(239, frames)
}

// wrappedForms returns the sample inside every tunnel and mirror.
func wrappedForms() map[string][]byte {
	var plain dt.Format
	ds := dt.Sample()
	var fragments []dt.Frame
	for i, d := range ds {
		for _, ip := range dt.Fragments(erspan2(d.IP()), uint16(i+1), 512) {
			fragments = append(fragments, dt.Frame{At: d.At, Data: ip})
		}
	}
	files := map[string][]byte{
		"NFLOG":                 nflog(plain, ds, true),
		"NFLOG, big-endian":     nflog(dt.Format{Order: binary.BigEndian}, ds, true),
		"a mirror in fragments": plain.Pcap(101, fragments),
		"trains in VXLAN":       plain.Pcap(101, dt.Frames(dt.Trains(ds), vxlan(4789))),
		"both sides of VXLAN":   plain.Pcap(101, twice(dt.Frames(ds, raw), dt.Frames(ds, vxlan(4789)))),
		"PPPoE": plain.Pcap(1, dt.Frames(ds, func(ip []byte) []byte {
			protocol := map[byte]byte{4: 0x21, 6: 0x57}[ip[0]>>4]
			return slices.Concat(make([]byte, 12), []byte{0x88, 0x64, 0x11, 0, 0, 1, 0, 0, 0, protocol}, ip)
		})),
	}
	for name, tunnel := range tunnels {
		files[name] = plain.Pcap(101, dt.Frames(ds, tunnel))
	}
	return files
}

func TestTunnelsCutAnywhereAreReported(t *testing.T) {
	hello := dt.Sample()[:1]
	for name, tunnel := range tunnels {
		frames := dt.Frames(hello, tunnel)
		for snap := 1; snap < len(frames[0].Data); snap++ {
			got := readAll(dt.Format{Snap: snap}.Pcap(101, frames))
			if got.err != nil || len(got.Warnings)+len(got.totals.Skipped) != 1 {
				t.Fatalf("%s cut to %d bytes: error %v, warnings %q, skipped %v", name, snap, got.err, got.Warnings, got.totals.Skipped)
			}
		}
	}
}

func TestRxdOnATunnelsPortIsRxd(t *testing.T) {
	for _, port := range []uint16{4754, 4789, 4790, 6081, 8472, 37008} {
		ds := dt.Sample()
		for i := range ds {
			ds[i].Dst = netip.AddrPortFrom(ds[i].Dst.Addr(), port)
		}
		if got := readAll(dt.File(ds)); len(got.Lines) != len(ds) {
			t.Errorf("port %d: %d packets, want %d", port, len(got.Lines), len(ds))
		}
	}
}

// Programs that read captures themselves have always been given the outer datagram.
func TestPublicReaderLeavesTunnelsClosed(t *testing.T) {
	r, err := capture.NewReader(bytes.NewReader(wrappedForms()["VXLAN"]))
	if err != nil {
		t.Fatal(err)
	}
	if d, err := r.Next(); err != nil || d.Dst.Port() != 4789 {
		t.Errorf("got a datagram to %v, and error %v", d.Dst, err)
	}
}

func TestNFLOGWithoutTimesGivesNoRoundTrips(t *testing.T) {
	got := readAll(nflog(dt.Format{}, dt.Sample(), false))
	wantWarning(t, got, "has no time for")
	if len(got.Lines) != len(dt.Sample()) || strings.Contains(got.Summary, "round trip") {
		t.Errorf("%d packets, and\n%s", len(got.Lines), got.Summary)
	}
}

func TestSkippedTrafficIsNamed(t *testing.T) {
	over := func(protocol layers.IPProtocol) []byte {
		return ethernet(dt.Wrap(make([]byte, 20), dt.IPHeader(outerSrc, outerDst, protocol)))
	}
	typed := func(etherType ...byte) []byte { return slices.Concat(make([]byte, 12), etherType, make([]byte, 46)) }
	dns := overUDP(53, make([]byte, 30))
	for want, frame := range map[string][]byte{
		"TCP":              over(layers.IPProtocolTCP),
		"IP protocol 253":  over(253),
		"ARP":              typed(0x08, 0x06),
		"LLDP":             typed(0x88, 0xcc),
		"EtherType 0x88b5": typed(0x88, 0xb5),
		"damaged headers":  typed(0x08, 0x00),
		"UDP port 53":      ethernet(vxlan(4789)(dns)),

		"ICMP that is not about rxd":                              ethernet(dt.ICMP(outerDst, outerSrc, 3, 3, 0, dns)),
		"IPsec (encrypted; capture inside the tunnel)":            over(layers.IPProtocolESP),
		"WireGuard (encrypted; capture inside the tunnel)":        ethernet(overUDP(51820, []byte{4, 0, 0, 0}, make([]byte, 60))),
		"bare datagrams of rxdping --dgram, which do not use rxd": ethernet(overUDP(7471, []byte("rxdp"), make([]byte, 60))),
	} {
		got := readAll(dt.Format{}.Pcap(1, []dt.Frame{{Data: frame}, {Data: frame}}))
		if diff := cmp.Diff([]pcap.Count{{What: want, Frames: 2}}, got.totals.Skipped); diff != "" {
			t.Errorf("-want +got:\n%s", diff)
		}
	}
}

func TestSkippedKindsAreBounded(t *testing.T) {
	var frames []dt.Frame
	for port := range uint16(3000) {
		frames = append(frames, dt.Frame{Data: overUDP(port, []byte("other"))})
	}
	skipped := readAll(dt.Format{}.Pcap(101, frames)).totals.Skipped
	if first := skipped[0]; len(skipped) > 300 || first.What != "other UDP ports" || int(first.Frames)+len(skipped)-1 != len(frames) {
		t.Errorf("%d kinds, the first %v", len(skipped), first)
	}
}
