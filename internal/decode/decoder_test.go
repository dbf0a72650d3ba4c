package decode_test

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
)

func TestLines(t *testing.T) {
	text := strings.Join(readAll(dt.File(dt.Sample())).Lines, "\n") + "\n"
	for _, want := range []string{
		"0.000000 10.0.0.1:40000 > 10.0.0.2:7471 native 128 B hello id=1111009c40000001 credit=300000 window=1048576 mtu=9000 lease=1m0s\n",
		"refuse 1111009c40000001: it has reached its MaxPeers\n",
		`message len=200 tag=0x8000000000000005 data=0xcafe confirm "mmmmmmmmmmmmmmmm"..., message len=0` + "\n",
		"atomic len=16 sum(uint64) key=0xfedcba9876543210@0x1000+8 key=0x2@0x10000000000+8",
		"credit limit=36028797018963969 tight",
		"reply id=400 (no open region has that key)\n",
		"#2 | ack 7 5 0-3 hold=0us\n",
		"#8 | detour-move | RESEND message-body id=0 @1200+1000\n",
		"1472 B data 1111009c40000002 #10 | mtu-probe\n",
		"[fd00::1]:40001 > [fd00::2]:40002 libfabric 88 B rts id=1 source=[fd00::1]:40001\n",
		"msg peer=1 #3 len=6000 tx=0 segments=5",
		"data peer=1 #7 tx=0 segment=3 len=248\n",
		"tagged peer=1 #8 len=4 tag=0x8000000000000005 data=0xbeef <1b5b324a>\n",
		"data_read peer=1 #0 tx=6 segment=0 len=8 <0000000000000000>\n",
		`| stream 0> @0+13 fin: call "Get\x1b" timeout=1s | stream 1> limit=9 blocked` + "\n",
		`| stream 0< @0+12 fin: failed with code 5 "no\nkey" | stream 1< closed (reset) size=4 received=0 label=7` + "\n",
		"| goodbye | unseen from stream 3\n",
		"32 B probe peer=1\n",
		"ack peer=1 next=1 window=128 held=2 ready\n",
		"ack peer=1 next=8 window=128\n",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no line has %q", want)
		}
	}
	if t.Failed() {
		t.Log(text)
	}
}

func TestDamagedPacketsInAKnownFlowAreShown(t *testing.T) {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.Open(false)
	s.A.Send([]byte{0x7f})
	s.A.Send(dt.Ping, dt.Ack(0, 1))
	last := &s.Datagrams[len(s.Datagrams)-1]
	last.Data = last.Data[:len(last.Data)-1]
	s.A.Send(dt.Ping)
	s.Datagrams[len(s.Datagrams)-1].Data[2] = 9
	got := readAll(dt.File(s.Datagrams))
	wantWarning(t, got, "could not parse 3 packets")
	for i, want := range []string{"malformed", "length field", "unknown version"} {
		if line := got.Lines[6+i]; !strings.Contains(line, want) {
			t.Errorf("got %q, want %q in it", line, want)
		}
	}
}

func TestFilters(t *testing.T) {
	ds := dt.Sample()
	native := slices.IndexFunc(ds, func(d dt.Datagram) bool { return d.Src.Addr().Is6() })
	hosts := func(s string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(s)} }
	for _, c := range []struct {
		opts decode.Options
		want int
	}{
		{decode.Options{Ports: []uint16{7471}}, native},
		{decode.Options{Ports: []uint16{7471, 40002}}, len(ds)},
		{decode.Options{Hosts: hosts("fd00::2/128")}, len(ds) - native},
		{decode.Options{Hosts: hosts("10.0.0.0/8"), Ports: []uint16{40002}}, 0},
	} {
		got := read(bytes.NewReader(dt.File(ds)), c.opts)
		if len(got.Lines) != c.want || int(got.totals.Filtered) != len(ds)-c.want {
			t.Errorf("%+v: %d packets and %d filtered, want %d of %d", c.opts, len(got.Lines), got.totals.Filtered, c.want, len(ds))
		}
	}
}

// encryptedScript has 6 packets of opening, and then a message under each of 5 keys.
func encryptedScript() *dt.Script {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.Open(true)
	for range 5 {
		s.A.Send(s.A.Records(dt.Record(wire.Message, 5)))
		s.A.Rekey()
	}
	return s
}

func readEncrypted(t *testing.T, ds []dt.Datagram, log string) result {
	t.Helper()
	keys, err := decode.ReadKeyLog(strings.NewReader(log))
	if err != nil {
		t.Fatal(err)
	}
	return read(bytes.NewReader(dt.File(ds)), decode.Options{Keys: keys})
}

func opened(r result) int { return strings.Count(strings.Join(r.Lines, "\n"), `message len=5 "mmmmm"`) }

func TestEncryptedWithoutKeys(t *testing.T) {
	got := readAll(dt.File(encryptedScript().Datagrams))
	wantWarning(t, got, "only the headers of 7 encrypted packets")
	if line := got.Lines[7]; !strings.HasSuffix(line, "#2 encrypted phase=1") || opened(got) != 0 {
		t.Errorf("got %q", line)
	}
}

func TestKeyLog(t *testing.T) {
	s := encryptedScript()
	ds, log := s.Datagrams, s.KeyLog.String()
	swapped := slices.Clone(ds)
	swapped[7], swapped[8] = swapped[8], swapped[7]
	for name, c := range map[string]struct {
		ds   []dt.Datagram
		log  string
		want int
	}{
		"whole":                   {ds, log, 5},
		"begun four keys later":   {ds[10:], log, 1},
		"reordered across update": {swapped, log, 5},
		"saved by an editor":      {ds, "\ufeff# keys\r\n\r\nCLIENT_RANDOM 00 11\r\n " + strings.TrimSpace(strings.ReplaceAll(log, "\n", " \r\n")), 5},
	} {
		if got := readEncrypted(t, c.ds, c.log); opened(got) != c.want || got.Warnings != nil {
			t.Errorf("%s: opened %d, want %d; warnings %q", name, opened(got), c.want, got.Warnings)
		}
	}
	wantWarning(t, readEncrypted(t, ds, ""), "no key for 7 encrypted packets")
	wantWarning(t, readEncrypted(t, ds, strings.ReplaceAll(log, "00\n", "01\n")), "does not open 7 encrypted packets")
}

func TestKeyLogThatGrows(t *testing.T) {
	s := encryptedScript()
	var log bytes.Buffer
	keys, err := decode.ReadKeyLog(&log)
	if err != nil {
		t.Fatal(err)
	}
	log.Write(s.KeyLog.Bytes())
	if n := opened(read(bytes.NewReader(dt.File(s.Datagrams)), decode.Options{Keys: keys})); n != 5 {
		t.Errorf("opened %d packets, want 5", n)
	}
}

func TestBadKeyLogIsNotQuoted(t *testing.T) {
	secret := strings.Repeat("5e", 32)
	for _, log := range []string{secret, secret + "\n", "RXD_TRAFFIC_KEY xyz " + secret + "\n", "RXD_TRAFFIC_KEY 01 5e5e\n", strings.Repeat(secret, 1000)} {
		_, err := decode.ReadKeyLog(strings.NewReader(log))
		if err == nil || !strings.Contains(err.Error(), "line 1") || strings.Contains(err.Error(), "5e5e") {
			t.Errorf("%.30q: got error %v", log, err)
		}
	}
}

func FuzzKeyLog(f *testing.F) {
	s := encryptedScript()
	file := dt.File(s.Datagrams[:7])
	f.Add(s.KeyLog.String())
	f.Fuzz(func(t *testing.T, log string) {
		if keys, err := decode.ReadKeyLog(strings.NewReader(log)); err == nil {
			if got := read(bytes.NewReader(file), decode.Options{Keys: keys}); len(got.Lines) != 7 {
				t.Fatalf("%d packets, want 7 whatever the keys", len(got.Lines))
			}
		}
	})
}

func TestCutStreamFrameIsNotCalledAFirstTry(t *testing.T) {
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.Send(dt.Segment(wire.Segment{Resend: true, Offset: 1 << 20, Data: []byte("again")}))
	d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: bytes.NewReader(dt.Format{Snap: 42 + wire.HeaderLen + 2}.File(s.Datagrams))})
	if err != nil {
		t.Fatal(err)
	}
	p, err := d.Next()
	if err != nil {
		t.Fatal(err)
	}
	if b, err := p.MarshalJSON(); err != nil || bytes.Contains(b, []byte(`"resend":false`)) {
		t.Errorf("got %s and %v", b, err)
	}
}
