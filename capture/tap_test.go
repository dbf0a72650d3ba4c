package capture_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/gopacket/pcapgo"
	"go.uber.org/goleak"

	"github.com/udpfab/udpfab/capture"
	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/udpx"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func closeTap(t *testing.T, tap *capture.Tap) {
	t.Helper()
	if err := tap.Close(); err != nil {
		t.Fatal(err)
	}
}

func datagrams(t *testing.T, file []byte) (all []capture.Datagram) {
	t.Helper()
	r, err := capture.NewReader(bytes.NewReader(file))
	for err == nil {
		var d capture.Datagram
		d, err = r.Next()
		if err == nil {
			d.Data = slices.Clone(d.Data)
			all = append(all, d)
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return all
}

func TestTapConformance(t *testing.T) {
	linktest.Run(t, func(t *testing.T) linktest.Pair {
		tap := capture.NewTap(nil, io.Discard)
		t.Cleanup(func() { closeTap(t, tap) })
		on := linktest.On("127.0.0.1")
		// The queue grows to what the writer falls behind by.
		return linktest.Pair{A: linktest.Open(t, tap, on), B: linktest.Open(t, tap, on), Allocates: true}
	})
}

// IPv6 forbids a UDP checksum of 0. This payload is chosen to make the sum come to that.
func TestTapNeverWritesAZeroChecksum(t *testing.T) {
	var file bytes.Buffer
	tap := capture.NewTap(nil, &file)
	ours, theirs := linktest.Open(t, tap, linktest.On("::1")), linktest.Open(t, udpx.Sockets{}, linktest.On("::1"))
	const loopback, protocol, length = 1, 17, 10
	sum := 2*loopback + protocol + 2*length + uint32(ours.Info().LocalAddr.Port()) + uint32(theirs.Info().LocalAddr.Port())
	linktest.Send(t, ours, linktest.To(theirs), binary.BigEndian.AppendUint16(nil, uint16(0xffff-sum%0xffff)))
	closeTap(t, tap)
	r, err := pcapgo.NewNgReader(&file, pcapgo.DefaultNgReaderOptions)
	if err != nil {
		t.Fatal(err)
	}
	frame, _, err := r.ReadPacketData()
	if err != nil {
		t.Fatal(err)
	}
	if got := binary.BigEndian.Uint16(frame[len(frame)-4:]); got != 0xffff {
		t.Errorf("the checksum is %#x, want 0xffff", got)
	}
}

func TestTapRecordsBothDirections(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for _, ip := range []string{"127.0.0.1", "::1"} {
		var file bytes.Buffer
		tap := capture.NewTap(nil, &file)
		ours, theirs := linktest.Open(t, tap, linktest.On(ip)), linktest.Open(t, udpx.Sockets{}, linktest.On(ip))
		data := linktest.Pattern(1, 2500)
		linktest.Queue(ours, linktest.To(theirs), data, 1000, udpx.Train{ECN: udpx.ECT0})
		linktest.Flush(t, ours)
		linktest.Queue(theirs, linktest.To(ours), data, 1000, udpx.Train{})
		linktest.Flush(t, theirs)
		linktest.Send(t, theirs, linktest.To(ours), nil)
		linktest.Recv(t, ours, 4)
		closeTap(t, tap)
		linktest.Send(t, ours, linktest.To(theirs), data[:1]) // it works on, unrecorded
		linktest.Recv(t, theirs, 4)
		if _, ok := udpx.As[udpx.Multicaster](ours); !ok {
			t.Error("the tap hides multicast")
		}

		got, ends := datagrams(t, file.Bytes()), []netip.AddrPort{ours.Info().LocalAddr, theirs.Info().LocalAddr}
		parts := [][]byte{data[:1000], data[1000:2000], data[2000:]}
		want := slices.Concat(parts, parts, [][]byte{{}})
		if len(got) != len(want) || tap.Stats() != (capture.TapStats{Written: 7}) || got[0].ECN != udpx.ECT0 {
			t.Fatalf("%s: %d datagrams with stats %+v, want 7 of which the first is ECT0", ip, len(got), tap.Stats())
		}
		for i, d := range got {
			from := min(i/3, 1)
			if d.Src != ends[from] || d.Dst != ends[1-from] || !bytes.Equal(d.Data, want[i]) {
				t.Errorf("datagram %d: %v > %v with %d bytes", i, d.Src, d.Dst, len(d.Data))
			}
		}
		if _, err := pcapgo.NewNgReader(&file, pcapgo.DefaultNgReaderOptions); err != nil {
			t.Error(err)
		}
		ours.Close()
		theirs.Close()
	}
}

func TestTapLearnsItsAddress(t *testing.T) {
	var file bytes.Buffer
	p, tap := testnet.NewPair(t, testnet.Config{}), capture.NewTap(nil, &file)
	var ours, theirs udpx.Link
	p.A.Do(func() { ours = linktest.Open(t, tap, udpx.LinkConfig{}) })
	p.B.Do(func() { theirs = linktest.Open(t, udpx.Sockets{}, linktest.On(p.B.IPv4.String())) })
	linktest.Send(t, ours, linktest.To(theirs), nil)
	linktest.Send(t, theirs, linktest.Recv(t, theirs, 1)[0].Route, nil)
	linktest.Recv(t, ours, 1)
	linktest.Send(t, ours, linktest.To(theirs), nil)
	closeTap(t, tap)
	got := datagrams(t, file.Bytes())
	if got[0].Src.Addr() != netip.IPv4Unspecified() || got[1].Dst.Addr() != p.A.IPv4 || got[2].Src != got[1].Dst {
		t.Errorf("got %+v", got)
	}
}

func TestEmptyTapWritesAValidFile(t *testing.T) {
	var file bytes.Buffer
	tap := capture.NewTap(nil, &file)
	closeTap(t, tap)
	closeTap(t, tap)
	if got := datagrams(t, file.Bytes()); got != nil {
		t.Errorf("got %v", got)
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(b []byte) (int, error) { return f(b) }

// flood sends n large datagrams through a tap to its own link, which does not read them.
func flood(t *testing.T, tap *capture.Tap, n int) udpx.Link {
	l, data := linktest.Open(t, tap, linktest.On("127.0.0.1")), make([]byte, 8000)
	for range n {
		linktest.Send(t, l, linktest.To(l), data)
	}
	return l
}

func TestStuckDiskDoesNotStallTheLink(t *testing.T) {
	const n = 5000 // more than the queue holds
	var file bytes.Buffer
	release := make(chan struct{})
	tap := capture.NewTap(nil, writerFunc(func(b []byte) (int, error) {
		<-release
		return file.Write(b)
	}))
	l := flood(t, tap, n)
	l.Close()
	close(release)
	closeTap(t, tap)

	s := tap.Stats()
	if s.Dropped == 0 || s.Written+s.Dropped != n || l.Stats().Extra["tap_dropped"] != s.Dropped {
		t.Errorf("stats %+v and %v after %d datagrams", s, l.Stats().Extra, n)
	}
	d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: &file})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := d.Next(); !errors.Is(err, io.EOF) || d.Totals().Other != s.Written {
		t.Errorf("the file has %+v and ends with %v; want %d datagrams", d.Totals(), err, s.Written)
	}
	if w := d.Warnings(); len(w) != 1 || !strings.HasSuffix(w[0], "missed "+decode.Count(s.Dropped, "packet")) {
		t.Errorf("warnings %q, want one of %d missed packets", w, s.Dropped)
	}
}

func TestFullDiskIsReported(t *testing.T) {
	tap := capture.NewTap(nil, writerFunc(func([]byte) (int, error) { return 0, syscall.ENOSPC }))
	flood(t, tap, 200)
	if err := tap.Close(); !errors.Is(err, syscall.ENOSPC) || tap.Stats() != (capture.TapStats{Dropped: 200}) {
		t.Errorf("got error %v and stats %+v", err, tap.Stats())
	}
}
