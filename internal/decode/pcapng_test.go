package decode_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	dt "github.com/udpfab/udpfab/internal/decode/decodetest"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// These follow draft-ietf-opsawg-pcapng, in the parts that common writers seldom use.

var little dt.Format

// option returns a little-endian option with an integer of size bytes.
func option(code, size uint16, v uint64) []byte {
	le := binary.LittleEndian
	return le.AppendUint64(le.AppendUint16(le.AppendUint16(nil, code), size), v)[:4+(size+3)&^3]
}

// enhanced returns an enhanced packet block, without the option that ends the options.
func enhanced(ip []byte, ticks uint64, options ...[]byte) []byte {
	body := slices.Concat(ip, make([]byte, -len(ip)&3), slices.Concat(options...))
	return little.Block(6, body, 0, uint32(ticks>>32), uint32(ticks), uint32(len(ip)), uint32(len(ip)))
}

// rawSection starts a section whose one interface has raw IP and some options.
func rawSection(options ...[]byte) []byte {
	return append(little.Section(nil, nil), little.Block(1, slices.Concat(options...), 101, 0)...)
}

func TestTimeResolutionAndOffset(t *testing.T) {
	const resolution, offset = 9, 14
	for _, c := range []struct {
		options []byte
		ticks   uint64
		want    time.Time
	}{
		{nil, 1_500_000, time.Unix(1, 5e8)},
		{option(resolution, 1, 0), 7, time.Unix(7, 0)},
		{option(resolution, 1, 12), 2_000_000_003_000, time.Unix(2, 3)},
		{option(resolution, 1, 0x80|10), 1024 + 256, time.Unix(1, 25e7)},
		{option(resolution, 1, 0x80|32), 1<<62 | 1<<31, time.Unix(1<<30, 5e8)},
		{slices.Concat(option(2, 3, 'x'), option(offset, 8, 1234)), 1e6, time.Unix(1235, 0)},
		{option(offset, 8, 1<<64-10), 30e6, time.Unix(20, 0)}, // it is signed
	} {
		file := append(rawSection(c.options), enhanced(dt.Sample()[0].IP(), c.ticks)...)
		d, err := decode.NewDecoder(decode.Options{}, pcap.File{Reader: bytes.NewReader(file)})
		if err != nil {
			t.Fatal(err)
		}
		if p, err := d.Next(); err != nil || !p.Time.Equal(c.want) {
			t.Errorf("options % x: got %+v and %v, want the time %v", c.options, p, err, c.want)
		}
	}
}

func TestMinorVersion2IsRead(t *testing.T) {
	ds := dt.Sample()
	file := little.Section([]uint16{101}, dt.Frames(ds, raw))
	file[14] = 2
	wantSame(t, readAll(file), readAll(dt.File(ds)))
}

func TestSimpleAndObsoleteBlocks(t *testing.T) {
	ds := dt.Sample()
	a, b := ds[0].IP(), ds[1].IP()
	got := readAll(slices.Concat(rawSection(), little.Block(2, a, 0, 0, 0, uint32(len(a)), uint32(len(a))), little.Block(3, b, uint32(len(b)))))
	wantWarning(t, got, "no time for 1 frame")
	got.Warnings = nil
	wantSame(t, got, readAll(dt.File(ds[:2])))
}

func TestDropsToldTwiceCountOnce(t *testing.T) {
	const dropCount, ifDrop, osDrop = 4, 5, 7
	ds := dt.Sample()
	file := slices.Concat(rawSection(), enhanced(ds[0].IP(), 0, option(dropCount, 8, 2)), enhanced(ds[1].IP(), 0, option(dropCount, 8, 3)))
	wantWarning(t, readAll(file), "missed 5 packets")
	file = append(file, little.Block(5, slices.Concat(option(ifDrop, 8, 2), option(osDrop, 8, 4)), 0, 0, 0)...)
	wantWarning(t, readAll(file), "missed 6 packets")
}

func TestPacketInAndOutOfOneInterfaceIsNotAResend(t *testing.T) {
	const flags, in, out = 2, 1, 2
	s := dt.NewScript("10.0.0.1:1", "10.0.0.2:2")
	s.A.FabricSend(11)
	ip := s.Datagrams[0].IP()
	for second, want := range map[uint64]int{out: 1, in: 2} {
		got := readAll(slices.Concat(rawSection(), enhanced(ip, 0, option(flags, 4, in)), enhanced(ip, 1000, option(flags, 4, second))))
		if len(got.Lines) != want {
			t.Errorf("direction %d, then %d: %d packets, want %d", in, second, len(got.Lines), want)
		}
	}
}
