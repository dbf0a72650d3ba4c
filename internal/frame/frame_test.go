package frame

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

var (
	srcMAC, dstMAC = [6]byte{2, 0, 0, 0, 0, 1}, [6]byte{2, 0, 0, 0, 0, 2}

	src4, dst4 = netip.MustParseAddrPort("192.0.2.1:1000"), netip.MustParseAddrPort("192.0.2.2:65000")
	src6, dst6 = netip.MustParseAddrPort("[2001:db8::1]:1000"), netip.MustParseAddrPort("[2001:db8::ffff:2]:65000")
	flows      = [][2]netip.AddrPort{{src4, dst4}, {src6, dst6}}
)

func build(src, dst netip.AddrPort, payload []byte, ecn uint8, id uint16) []byte {
	return buildTagged(Tag{}, src, dst, payload, ecn, id)
}

func buildTagged(tag Tag, src, dst netip.AddrPort, payload []byte, ecn uint8, id uint16) []byte {
	t := NewTemplate(Flow{Src: src, Dst: dst, Tag: tag, DontFragment: true})
	t.SetMACs(srcMAC, dstMAC)
	t.Headers([]byte("the template's last use"), 3, 99, false)
	return slices.Concat(t.Headers(payload, ecn, id, false), payload)
}

// reference builds the same frame with gopacket.
func reference(t *testing.T, tag Tag, src, dst netip.AddrPort, payload []byte, ecn uint8, id uint16) []byte {
	eth := &layers.Ethernet{SrcMAC: srcMAC[:], DstMAC: dstMAC[:], EthernetType: layers.EthernetTypeIPv4}
	from, to := net.IP(src.Addr().AsSlice()), net.IP(dst.Addr().AsSlice())
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{
		Version: 4, TOS: ecn, Id: id, Flags: layers.IPv4DontFragment, TTL: 64,
		Protocol: layers.IPProtocolUDP, SrcIP: from, DstIP: to,
	}
	if src.Addr().Is6() {
		eth.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, TrafficClass: ecn, HopLimit: 64, NextHeader: layers.IPProtocolUDP, SrcIP: from, DstIP: to}
	}
	udp := &layers.UDP{SrcPort: layers.UDPPort(src.Port()), DstPort: layers.UDPPort(dst.Port())}
	buf, opts := gopacket.NewSerializeBuffer(), gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	all := []gopacket.SerializableLayer{eth, ip, udp, gopacket.Payload(payload)}
	if tag != (Tag{}) {
		all = slices.Insert(all, 1, gopacket.SerializableLayer(&layers.Dot1Q{VLANIdentifier: tag.ID, Type: eth.EthernetType}))
		eth.EthernetType = layers.EthernetType(tag.Type)
	}
	err := errors.Join(udp.SetNetworkLayerForChecksum(ip), gopacket.SerializeLayers(buf, opts, all...))
	if err != nil {
		t.Fatal(err)
	}
	return buf.Bytes()
}

func TestAgreesWithGopacket(t *testing.T) {
	rng := rand.NewChaCha8([32]byte{1})
	for _, f := range flows {
		for size := range 1500 {
			payload := bytes.Repeat([]byte{0xff}, size) // the most carries
			if size%3 != 0 {
				_, _ = rng.Read(payload)
			}
			ecn, id := uint8(size%4), uint16(size*77)
			tag := []Tag{{}, {}, {}, {TypeVLAN, 100}, {TypeQinQ, 4094}}[size%5]
			got, want := buildTagged(tag, f[0], f[1], payload, ecn, id), reference(t, tag, f[0], f[1], payload, ecn, id)
			got = append(got, make([]byte, max(60-len(got), 0))...) // gopacket pads to Ethernet's minimum
			if !bytes.Equal(got, want) {
				t.Fatalf("%d bytes to %v:\n got %x\nwant %x", size, f[1], got, want)
			}
			var d Datagram
			if err := d.Parse(want, false); err != nil || d.Src != f[0] || d.Dst != f[1] || d.ECN != ecn || !bytes.Equal(d.Payload, payload) {
				t.Fatalf("%d bytes to %v parse as %+v, %v", size, f[1], d, err)
			}
		}
	}
}

// Two bytes of payload take the checksum through all of its values.
func TestEveryChecksum(t *testing.T) {
	for _, f := range flows {
		tmpl, markAt, marked := NewTemplate(Flow{Src: f[0], Dst: f[1]}), EthernetLen+4, 0
		if f[0].Addr().Is6() {
			markAt = EthernetLen + 2
		}
		for v := range 0xffff {
			b := build(f[0], f[1], []byte{byte(v >> 8), byte(v)}, 0, 1)
			check := be.Uint16(b[tmpl.size-2:])
			if err := new(Datagram).Parse(b, false); err != nil || check == 0 {
				t.Fatalf("payload %#x has checksum %#x: %v", v, check, err)
			}
			mark := be.Uint16(b[markAt:]) == Finished
			if mark != (check == fold(tmpl.pseudo+UDPLen+2)) {
				t.Fatalf("checksum %#x is marked: %t", check, mark)
			}
			if mark {
				marked++
				b[len(b)-1]++
				if err := new(Datagram).Parse(b, true); !errors.Is(err, ErrChecksum) {
					t.Errorf("a damaged frame passes for unfinished: %v", err)
				}
			}
		}
		if marked != 1 {
			t.Errorf("%d frames to %v are marked, want 1", marked, f[1])
		}
	}
}

func TestParseRefuses(t *testing.T) {
	payload := bytes.Repeat([]byte("data"), 10)
	edit := func(src, dst netip.AddrPort, at int, with ...byte) []byte {
		b := build(src, dst, payload, 0, 0)
		copy(b[at:], with)
		return b
	}
	from := func(src string, dst netip.AddrPort) []byte {
		return build(netip.AddrPortFrom(netip.MustParseAddr(src), 9), dst, payload, 0, 0)
	}
	for _, c := range []struct {
		name  string
		frame []byte
		want  error
	}{
		{"no IPv4 checksum", edit(src4, dst4, 40, 0, 0), nil},
		{"trailer", append(edit(src6, dst6, 0), 1, 2, 3), nil},
		{"no IPv6 checksum", edit(src6, dst6, 60, 0, 0), ErrChecksum},
		{"damaged IPv4 header", edit(src4, dst4, 22, 63), ErrChecksum},
		{"damaged IPv4 payload", edit(src4, dst4, 81, 0), ErrChecksum},
		{"damaged IPv6 address", edit(src6, dst6, 30, 1), ErrChecksum},
		{"two tags", edit(src4, dst4, 12, 0x81, 0, 0, 1, 0x81, 0), ErrNotUDP},
		{"cut after a tag", buildTagged(Tag{TypeVLAN, 1}, src4, dst4, nil, 0, 0)[:44], ErrLength},
		{"options", edit(src4, dst4, 14, 0x46), ErrNotUDP},
		{"fragment", edit(src4, dst4, 20, 0x20), ErrNotUDP},
		{"extension header", edit(src6, dst6, 20, 44), ErrNotUDP},
		{"cut IPv4", edit(src4, dst4, 0)[:81], ErrLength},
		{"cut IPv6 header", edit(src6, dst6, 0)[:50], ErrLength},
		{"UDP length too small", edit(src4, dst4, 38, 0, 7), ErrLength},
		{"UDP length too large", edit(src6, dst6, 58, 0, 49), ErrLength},
		{"from loopback", from("127.0.0.1", dst4), ErrSource},
		{"from broadcast", from("255.255.255.255", dst4), ErrSource},
		{"from a group", from("ff02::1", dst6), ErrSource},
		{"from a mapped address", from("::ffff:192.0.2.1", dst6), ErrSource},
		{"from ourselves", from("192.0.2.2", dst4), ErrSource},
	} {
		if err := new(Datagram).Parse(c.frame, true); !errors.Is(err, c.want) {
			t.Errorf("%s: %v, want %v", c.name, err, c.want)
		}
	}
}

func TestUnfinishedChecksum(t *testing.T) {
	for _, f := range flows {
		tmpl, payload := NewTemplate(Flow{Src: f[0], Dst: f[1]}), []byte("hello")
		b := slices.Concat(tmpl.Headers(payload, 0, 1, true), payload)
		if strict, lenient := new(Datagram).Parse(b, false), new(Datagram).Parse(b, true); !errors.Is(strict, ErrChecksum) || lenient != nil {
			t.Errorf("to %v: Parse gives %v, and %v if it is allowed", f[1], strict, lenient)
		}
		// The kernel may give any packet or flow the number of the mark.
		b = slices.Concat(tmpl.Headers(payload, 0, Finished, true), payload)
		if f[0].Addr().Is6() {
			be.PutUint16(b[EthernetLen+2:], Finished)
		}
		if err := new(Datagram).Parse(b, true); err != nil {
			t.Errorf("to %v, with the mark's number: %v", f[1], err)
		}
	}
}

// The definition in RFC 1071 is the reference, at every alignment and up to the
// longest datagram.
func TestSum(t *testing.T) {
	rng := rand.NewChaCha8([32]byte{2})
	random := make([]byte, 1<<16+64)
	_, _ = rng.Read(random)
	for _, source := range [][]byte{random, bytes.Repeat([]byte{0xff}, len(random)), make([]byte, len(random))} {
		for size := 0; size <= 1<<16; size += 1 + size/40 {
			b, want := source[size%64:][:size], uint32(0)
			for i, v := range b {
				want += uint32(v) << (8 * (1 - i%2))
			}
			if got := sum(b); got != uint32(fold(want)) {
				t.Fatalf("the sum of %d bytes is %#x, want %#x", size, got, fold(want))
			}
			if blocks := b[:size&^(blockLen-1)]; sumBlocks(blocks)%0xffff != sumBlocksScalar(blocks)%0xffff {
				t.Fatalf("the two ways to sum %d bytes differ", len(blocks))
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, flow := range flows {
		f.Add(build(flow[0], flow[1], []byte("hello"), 1, 2))
		f.Add(buildTagged(Tag{TypeVLAN, 7}, flow[0], flow[1], []byte("hello"), 1, 2))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var d, again Datagram
		if d.Parse(b, false) != nil {
			return
		}
		err := again.Parse(build(d.Src, d.Dst, d.Payload, d.ECN, 0), false)
		if err != nil || again.Src != d.Src || again.Dst != d.Dst || !bytes.Equal(again.Payload, d.Payload) {
			t.Errorf("%+v, built again, parses as %+v, %v", d, again, err)
		}
	})
}

func BenchmarkSumBlocks(b *testing.B) {
	data := make([]byte, 1472)
	for name, f := range map[string]func([]byte) uint64{"best": sumBlocks, "scalar": sumBlocksScalar} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				f(data)
			}
		})
	}
}
