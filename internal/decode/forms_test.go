package decode_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/flow"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// A result is all that a capture decodes to.
type result struct {
	Lines    []string // without frame numbers
	Summary  string
	Warnings []string
	totals   decode.Totals
	err      error
}

func read(r io.Reader, opts decode.Options) (res result) {
	d, err := decode.NewDecoder(opts, pcap.File{Reader: r})
	if err != nil {
		return result{err: err}
	}
	a := flow.NewAnalyzer(true)
	for {
		p, err := d.Next()
		if err != nil {
			if !errors.Is(err, io.EOF) {
				res.err = err
			}
			break
		}
		if _, err := json.Marshal(p); err != nil {
			panic(err)
		}
		a.Add(p)
		if p.Copy {
			continue
		}
		res.Lines = append(res.Lines, strings.Join(strings.Fields(string(p.AppendText(nil)))[1:], " "))
	}
	res.totals, res.Warnings = d.Totals(), d.Warnings()
	for _, r := range a.Finish(res.totals.Duration) {
		if _, err := json.Marshal(r); err != nil {
			panic(err)
		}
		res.Summary += r.String()
	}
	return res
}

func readAll(file []byte) result { return read(bytes.NewReader(file), decode.Options{}) }

func wantSame(t *testing.T, got, want result) {
	t.Helper()
	if got.err != nil {
		t.Fatal(got.err)
	}
	if diff := cmp.Diff([]any{want.Lines, want.Summary, want.Warnings}, []any{got.Lines, got.Summary, got.Warnings}); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func wantWarning(t *testing.T, got result, text string) {
	t.Helper()
	if got.err != nil || !strings.Contains(strings.Join(got.Warnings, "\n"), text) {
		t.Errorf("warnings %q and error %v; want a warning with %q", got.Warnings, got.err, text)
	}
}

func gzipped(b []byte) []byte {
	var out bytes.Buffer
	z := gzip.NewWriter(&out)
	if _, err := z.Write(b); err != nil || z.Close() != nil {
		panic("gzip to memory failed")
	}
	return out.Bytes()
}

func raw(ip []byte) []byte      { return ip }
func ethernet(ip []byte) []byte { return dt.Ethernet(ip) }

func prefixed(header ...byte) func([]byte) []byte {
	return func(ip []byte) []byte { return slices.Concat(header, ip) }
}

func cooked(direction byte) func([]byte) []byte {
	return func(ip []byte) []byte {
		return slices.Concat([]byte{0, direction, 0, 1}, make([]byte, 10), dt.EtherType(ip), ip)
	}
}

func cooked2(iface byte) func([]byte) []byte {
	return func(ip []byte) []byte {
		return slices.Concat(dt.EtherType(ip), []byte{0, 0, 0, 0, 0, iface}, make([]byte, 12), ip)
	}
}

// twice has each frame of a, followed by the same of b as if on another interface.
func twice(a, b []dt.Frame) (both []dt.Frame) {
	for i := range a {
		b[i].Iface = 1
		both = append(both, a[i], b[i])
	}
	return both
}

// forms returns the sample in every form that must not change its meaning.
func forms() map[string][]byte {
	var plain dt.Format
	ds := dt.Sample()
	eth := dt.Frames(ds, ethernet)
	linked := func(linkType uint16, link func([]byte) []byte) []byte {
		return plain.Pcap(linkType, dt.Frames(ds, link))
	}
	fragmented := func(reverse bool) (frames []dt.Frame) {
		for i, d := range ds {
			pieces := dt.Fragments(d.IP(), uint16(i+1), 512)
			if len(pieces) > 1 {
				pieces = slices.Insert(pieces, 1, pieces[1]) // one comes twice
			}
			if reverse {
				slices.Reverse(pieces)
			}
			for _, ip := range pieces {
				frames = append(frames, dt.Frame{At: d.At, Data: ethernet(ip)})
			}
		}
		return frames
	}
	mixed := dt.Frames(ds, raw)
	for i, d := range ds {
		if d.Src.Port() > d.Dst.Port() {
			mixed[i].Iface, mixed[i].Data = 1, cooked2(1)(mixed[i].Data)
		}
	}
	var noisy []dt.Frame
	for i, fr := range eth {
		dns := dt.Datagram{Src: ds[i].Src, Dst: netip.AddrPortFrom(ds[i].Dst.Addr(), 53), Data: []byte("\x02\x00\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x07example\x00\x00\x01\x00\x01")}
		tcp, arp := ds[0].IP(), slices.Clone(fr.Data)
		tcp[9], arp[12], arp[13] = 6, 8, 6
		noisy = append(noisy, fr, dt.Frame{At: fr.At, Data: ethernet(dns.IP())}, dt.Frame{At: fr.At, Data: ethernet(tcp)}, dt.Frame{At: fr.At, Data: arp})
	}
	one := []uint16{1}
	trainsAndPackets := dt.Frames(dt.Trains(ds), ethernet)
	for _, fr := range eth {
		fr.Iface = 1
		trainsAndPackets = append(trainsAndPackets, fr)
	}
	files := map[string][]byte{
		"big-endian":        dt.Format{Order: binary.BigEndian}.Pcap(1, eth),
		"nanoseconds":       dt.Format{Nanos: true}.Pcap(1, eth),
		"gzip":              gzipped(plain.Pcap(1, eth)),
		"joined by cat":     append(plain.Pcap(1, eth[:9]), dt.Format{Order: binary.BigEndian}.Pcap(1, eth[9:])...),
		"pcapng":            plain.Section(one, eth),
		"pcapng big-endian": dt.Format{Order: binary.BigEndian, Nanos: true}.Section(one, eth),
		"pcapng gzip":       gzipped(plain.Section(one, eth)),
		"two sections": slices.Concat(plain.Section(one, eth[:9]), plain.Block(0xbad, make([]byte, 2<<20)),
			dt.Format{Order: binary.BigEndian, Nanos: true}.Section([]uint16{101}, dt.Frames(ds[9:], raw))),
		"two link types": plain.Section([]uint16{101, 276}, mixed),
		"cooked v1":      linked(113, cooked(0)),
		"cooked v2":      linked(276, cooked2(1)),
		"raw":            linked(101, raw),
		"raw 228":        linked(228, raw),
		"raw 229":        linked(229, raw),
		"BSD loopback":   linked(0, prefixed(30, 0, 0, 0)),
		"OpenBSD loop":   linked(108, prefixed(0, 0, 0, 2)),
		"VLAN":           linked(1, func(ip []byte) []byte { return dt.Ethernet(ip, 0x81, 0, 0, 5) }),
		"QinQ":           linked(1, func(ip []byte) []byte { return dt.Ethernet(ip, 0x88, 0xa8, 0, 7, 0x81, 0, 0, 5) }),
		"padding":        linked(1, func(ip []byte) []byte { return append(ethernet(ip), 2, 0xfa, 9, 0, 0, 0) }),
		"offload's zero lengths": linked(101, func(ip []byte) []byte {
			if ip[0]>>4 == 4 {
				ip[2], ip[3], ip[24], ip[25] = 0, 0, 0, 0
			} else {
				ip[4], ip[5], ip[44], ip[45] = 0, 0, 0, 0
			}
			return ip
		}),
		"IP options": linked(101, func(ip []byte) []byte {
			if ip[0]>>4 == 4 {
				ip[0] += 2
				binary.BigEndian.PutUint16(ip[2:], uint16(len(ip)+8))
				return slices.Insert(ip, 20, 1, 1, 1, 1, 1, 1, 1, 0)
			}
			ip[6] = 0
			binary.BigEndian.PutUint16(ip[4:], uint16(len(ip)-32))
			return slices.Insert(ip, 40, 17, 0, 1, 4, 0, 0, 0, 0)
		}),
		"fragments":                    plain.Pcap(1, fragmented(false)),
		"fragments backwards":          plain.Pcap(1, fragmented(true)),
		"other traffic":                plain.Pcap(1, noisy),
		"trains":                       dt.File(dt.Trains(ds)),
		"two interfaces":               plain.Section([]uint16{1, 101}, twice(eth, dt.Frames(ds, raw))),
		"two interfaces, cooked v1":    plain.Pcap(113, twice(dt.Frames(ds, cooked(0)), dt.Frames(ds, cooked(4)))),
		"two interfaces, cooked v2":    plain.Pcap(276, twice(dt.Frames(ds, cooked2(1)), dt.Frames(ds, cooked2(2)))),
		"two interfaces, one with GSO": plain.Section([]uint16{1, 1}, trainsAndPackets),
	}
	maps.Copy(files, wrappedForms())
	return files
}

func TestFormsGiveOneResult(t *testing.T) {
	ds := dt.Sample()
	want := readAll(dt.File(ds))
	if len(want.Lines) != len(ds) || want.Warnings != nil || len(dt.Trains(ds)) > len(ds)-10 {
		t.Fatalf("%d datagrams in %d trains gave %d lines and warnings %q", len(ds), len(dt.Trains(ds)), len(want.Lines), want.Warnings)
	}
	for name, file := range forms() {
		t.Run(name, func(t *testing.T) { wantSame(t, readAll(file), want) })
	}
	t.Run("a byte at a time", func(t *testing.T) {
		wantSame(t, read(iotest.OneByteReader(bytes.NewReader(dt.File(ds))), decode.Options{}), want)
	})
}

func TestMirroredPacketIsNotAResend(t *testing.T) {
	var once, mirrored []dt.Frame
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.FabricSend(10)
	s.A.Raw(s.Datagrams[0].Data) // a real resend, under a new IP id
	for i, d := range s.Datagrams {
		fr := dt.Frame{Data: dt.Fragments(d.IP(), uint16(i+1), 1024)[0]}
		once, mirrored = append(once, fr), append(mirrored, fr, fr)
	}
	want := readAll(dt.Format{}.Pcap(101, once))
	if len(want.Lines) != 2 {
		t.Fatalf("got %q, want the packet and its resend", want.Lines)
	}
	wantSame(t, readAll(dt.Format{}.Pcap(101, mirrored)), want)
}

func TestQuickResendWithTheSameIPIDIsNotACopy(t *testing.T) {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.FabricSend(10)
	s.B.FabricAck(0)
	s.A.Raw(s.Datagrams[0].Data)
	var frames []dt.Frame
	for i, d := range s.Datagrams {
		fr := dt.Frame{At: time.Duration(i) * 20 * time.Microsecond, Data: dt.Fragments(d.IP(), 3, 1024)[0]}
		frames = append(frames, fr, fr)
	}
	if got := readAll(dt.Format{}.Pcap(101, frames)); len(got.Lines) != 3 {
		t.Fatalf("got %q, want the packet, the ack and the resend, each once", got.Lines)
	}
}

func TestSnapLength(t *testing.T) {
	ds := dt.Sample()
	whole := readAll(dt.File(ds))
	for name, ds := range map[string][]dt.Datagram{"packets": ds, "trains": dt.Trains(ds)} {
		got := readAll(dt.Format{Snap: 260}.File(ds))
		wantWarning(t, got, "snap length cut the payload")
		if len(got.Lines) < len(whole.Lines) {
			t.Fatalf("%s: %d packets, want %d", name, len(got.Lines), len(whole.Lines))
		}
		for i, line := range got.Lines[:26] {
			if a, b := strings.Fields(line)[:9], strings.Fields(whole.Lines[i])[:9]; !slices.Equal(a, b) {
				t.Errorf("%s: header %q, want %q", name, a, b)
			}
		}
	}
	wantWarning(t, readAll(dt.Format{Snap: 50}.File(ds[:5])), "skipped 5 frames that the snap length cut")
	wantWarning(t, readAll(dt.Format{Snap: 30}.File(ds[:5])), "skipped 5 frames that the snap length cut")
	for snap := 1; snap < 300; snap += 3 {
		got := readAll(dt.Format{Snap: snap}.File(ds))
		if text := strings.Join(got.Lines, "\n"); got.err != nil || strings.Contains(text, "not valid") {
			t.Fatalf("snap length %d: error %v\n%s", snap, got.err, text)
		}
	}
}

func TestCutShort(t *testing.T) {
	ds := dt.Sample()
	want := readAll(dt.File(ds[:len(ds)-1]))
	for name, file := range map[string][]byte{"pcap": dt.File(ds), "pcapng": dt.Format{}.Section([]uint16{1}, dt.Frames(ds, ethernet))} {
		for _, missing := range []int{1, 4, 50, 100} {
			got := readAll(file[:len(file)-missing])
			wantWarning(t, got, "cut short")
			if !slices.Equal(got.Lines, want.Lines) {
				t.Errorf("%s less %d bytes: %d packets, want %d", name, missing, len(got.Lines), len(want.Lines))
			}
		}
		z := gzipped(file)
		got := readAll(z[:len(z)*3/4])
		wantWarning(t, got, "cut short")
		if len(got.Lines) == 0 || !slices.Equal(got.Lines, want.Lines[:len(got.Lines)]) {
			t.Errorf("%s, gzipped and cut: %d packets that are not the first of the file", name, len(got.Lines))
		}
	}
}

func TestSkippedPartsAreReported(t *testing.T) {
	var f dt.Format
	ds := dt.Sample()
	frames := dt.Frames(ds[:3], ethernet)
	frames[1].Iface = 1
	frames[2].Iface = 2
	mixed := readAll(f.Section([]uint16{1, 127, 253}, frames))
	wantWarning(t, mixed, "skipped 1 frame: cannot read link type 127 (Wi-Fi")
	wantWarning(t, mixed, "skipped 1 frame: cannot read link type 253 (netlink)")
	wantWarning(t, readAll(f.Pcap(101, []dt.Frame{{Data: dt.Fragments(ds[0].IP(), 1, 64)[0]}})), "1 datagram with IP fragments missing")
	stats := func(dropped uint32) []byte { return f.Block(5, nil, 0, 0, 0, 8<<16|5, dropped, 0) }
	wantWarning(t, readAll(slices.Concat(f.Section([]uint16{1}, nil), stats(4), stats(7))), "missed 7 packets")
}

func TestBadFiles(t *testing.T) {
	var f dt.Format
	frames := dt.Frames(dt.Sample()[:2], ethernet)
	pcap, ng, header := f.Pcap(1, frames), f.Section([]uint16{1}, frames), len(f.Section([]uint16{1}, nil))
	patch := func(file []byte, at int, v uint32) []byte {
		file = slices.Clone(file)
		binary.LittleEndian.PutUint32(file[at:], v)
		return file
	}
	for _, c := range []struct {
		file []byte
		want string
	}{
		{nil, "empty"},
		{[]byte("ab"), "only 2 bytes"},
		{[]byte("12:00:00.000 IP 10.0.0.1 > 10.0.0.2: UDP\n"), "it is text"},
		{[]byte("\x28\xb5\x2f\xfd...."), "zstd"},
		{[]byte("\x7fELF\x02\x01"), "starts with the bytes 7f 45 4c 46"},
		{[]byte("\x1f\x8bnot gzip at all"), "gzip header"},
		{bytes.ReplaceAll(ng, []byte("\n"), []byte("\r\n")), "line ends were converted"},
		{bytes.ReplaceAll(ng, []byte("\r\n"), []byte("\n")), "line ends were converted"},
		{pcap[:10], "cut short"},
		{patch(pcap, 4, 9), "pcap version 9"},
		{patch(pcap, 20, 127), "link type 127"},
		{patch(pcap, 32, 0xfffffff0), "damaged at byte 24: a record claims a length of 4294967280"},
		{patch(pcap, 32, 200_000), "200000 bytes for a packet of 170"},
		{f.Section([]uint16{127}, frames), "link type 127"},
		{patch(ng, 8, 0), "byte-order mark"},
		{patch(ng, 12, 2), "pcapng version 2"},
		{patch(ng, header+4, 0x7ffffff0), "claims a length of 2147483632"},
		{patch(ng, header+4, 16), "cannot have a length of 16"},
		{patch(ng, header+4, 64), "ends with one of"},
		{patch(ng, header+8, 3), "names interface 3"},
		{patch(ng, header+20, 1<<31), "in a block with room for"},
		{append(ng[:header:header], f.Block(1, []byte{200}, 1, 0, 1<<16|9)...), "time resolution"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := readAll(c.file).err
		runtime.ReadMemStats(&after)
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got error %v, want one with %q", err, c.want)
		}
		if n := after.TotalAlloc - before.TotalAlloc; n > 8<<20 {
			t.Errorf("%q: allocated %d bytes", c.want, n)
		}
	}
}

func TestOtherProtocolsAreNotRxd(t *testing.T) {
	payloads := [][]byte{
		{},
		append([]byte{2, 1, 6, 0, 0x39, 0x03, 0xf3, 0x26}, make([]byte, 292)...),                     // a DHCP offer
		{2, 2, 0, 0, 0, 2, 0, 0, 10, 0, 0, 0, 255, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1},                  // RIP
		append([]byte{2, 0, 0, 0, 9, 8, 7, 6, 5, 4, 3, 2, 1, 9, 8, 7}, make([]byte, 76)...),          // WireGuard
		append([]byte{0xfa, 0x09, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 7}, "example\x03com\x00\x00\x01"...), // DNS
		append([]byte{2}, make([]byte, 63)...),
	}
	random := rand.NewChaCha8([32]byte{})
	for i := range 30000 {
		b := make([]byte, 2+i%200)
		_, _ = random.Read(b)
		copy(b, [][]byte{{2, byte(i / 3 % 14)}, {0xfa, 0x09}, nil}[i%3])
		payloads = append(payloads, b)
	}
	for _, b := range payloads {
		if w, _ := decode.Recognize(b, len(b)); w != "" {
			t.Fatalf("% x passes for the %s wire", b, w)
		}
	}
}

func TestLivePacketIsNotHeldBack(t *testing.T) {
	frames := dt.Frames(dt.Sample()[:1], ethernet)
	for _, file := range [][]byte{dt.Format{}.Pcap(1, frames), dt.Format{}.Section([]uint16{1}, frames)} {
		d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: io.MultiReader(bytes.NewReader(file), readerFunc(func([]byte) (int, error) {
			t.Error("waited for more than the packet")
			return 0, io.EOF
		}))})
		if err != nil {
			t.Fatal(err)
		}
		if p, err := d.Next(); err != nil || !p.Time.Equal(dt.Epoch) || p.Elapsed != time.Duration(0) {
			t.Errorf("got %+v, %v", p, err)
		}
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(b []byte) (int, error) { return f(b) }

func FuzzFile(f *testing.F) {
	for _, file := range forms() {
		f.Add(file[:min(len(file), 1500)])
	}
	hello := dt.Sample()[0].IP()
	f.Add(dt.Format{}.Pcap(101, []dt.Frame{{Data: hello}, {Data: dt.ICMP(outerDst, outerSrc, 3, 4, 1400, hello)}}))
	f.Fuzz(func(t *testing.T, file []byte) { wantPrintable(t, readAll(file)) })
}

// FuzzPacket puts a packet in the middle of the sample's conversations.
func FuzzPacket(f *testing.F) {
	sample := dt.Sample()
	for i, d := range sample {
		f.Add(d.Data, uint8(i), uint8(0))
	}
	f.Fuzz(func(t *testing.T, data []byte, at, snap uint8) {
		ds := slices.Clone(sample)
		ds[int(at)%len(ds)].Data = data[:min(len(data), 9000)]
		got := readAll(dt.Format{Snap: int(snap)}.File(ds))
		wantPrintable(t, got)
		if got.err != nil {
			t.Fatal(got.err)
		}
	})
}

func wantPrintable(t *testing.T, got result) {
	for _, line := range got.Lines {
		if strings.ContainsFunc(line, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Fatalf("not printable: %q", line)
		}
	}
}

func TestOldFragmentDoesNotSpoilADatagramWithItsID(t *testing.T) {
	ds := dt.Sample()
	lost, pieces := dt.Fragments(ds[2].IP(), 1, 64), dt.Fragments(ds[0].IP(), 1, 64)
	frames := []dt.Frame{{Data: lost[0]}}
	for _, ip := range slices.Backward(pieces) {
		frames = append(frames, dt.Frame{At: 2 * time.Second, Data: ip})
	}
	got := readAll(dt.Format{}.Pcap(101, frames))
	wantWarning(t, got, "1 datagram with IP fragments missing")
	if len(got.Lines) != 1 || !strings.Contains(got.Lines[0], "hello id=1111009c40000001") {
		t.Errorf("got %q", got.Lines)
	}
}
