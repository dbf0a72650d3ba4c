// Package pcap finds the UDP datagrams in a capture file: pcap or pcapng,
// gzipped or not, under the link layers that tcpdump and Wireshark write, and
// inside tunnels and ICMP errors.
//
// It does not build on gopacket's readers, which cannot represent link types
// above 255, allocate whatever length a block claims, and take a file that
// ends in mid-block for a whole one.
package pcap

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"
	"unicode"
)

// ErrCutShort reports a file that ends in the middle of a record.
var ErrCutShort = errors.New("the capture is cut short")

var errEmpty = errors.New("the capture is empty")

// maxRecord bounds a packet record, at twice the largest train that Linux builds.
const maxRecord = 1 << 20

var be, le = binary.BigEndian, binary.LittleEndian

// A frame is one record of a file. Its data is good until the next is read.
type frame struct {
	time      time.Time
	untimed   bool             // the file has no time for it, so it borrows that of the frame before
	order     binary.ByteOrder // of the file, which some link types follow
	linkType  uint16
	iface     uint32
	direction uint8 // in or out, if the file says
	data      []byte
	length    uint32 // before the snap length applied
}

// An input lends the bytes of a file, without waiting for more than it is
// asked for, so that a live capture is decoded as it arrives.
type input struct {
	*bufio.Reader
	at, end int64 // where the current record starts, and how far the file is consumed
}

// start returns the first n bytes of the next record without consuming them. It
// returns io.EOF if the file ends cleanly before the record.
func (in *input) start(n int) ([]byte, error) {
	in.at = in.end
	b, err := in.Peek(n)
	if len(b) == 0 && errors.Is(err, io.EOF) {
		return nil, io.EOF
	}
	return b, in.explain(err)
}

// take skips some bytes and then consumes n, which are good until the next call.
func (in *input) take(skip, n int) ([]byte, error) {
	// The buffer gets its full size only once the file is well under way, so
	// that many files can wait their turn in little memory.
	const underWay = 128 << 10
	if in.end > underWay {
		in.Reader = bufio.NewReaderSize(in.Reader, maxRecord)
	} else if n > in.Size() {
		in.Reader = bufio.NewReaderSize(in.Reader, min(2*n, maxRecord))
	}
	_, skipErr := in.Discard(skip)
	b, err := in.Peek(n)
	_, _ = in.Discard(len(b)) // These are in the buffer.
	in.end += int64(skip + n)
	return b, in.explain(cmp.Or(skipErr, err))
}

func (in *input) explain(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: it ends inside the record at byte %d", ErrCutShort, in.at)
	}
	return err
}

func (in *input) damaged(format string, args ...any) error {
	return fmt.Errorf("the capture is damaged at byte %d: %s", in.at, fmt.Sprintf(format, args...))
}

// open recognises a file by its first bytes, and returns what reads its next frame.
func open(r io.Reader, stats *Stats) (func(*frame) error, error) {
	in := input{Reader: bufio.NewReader(r)}
	if magic, _ := in.Peek(2); string(magic) == "\x1f\x8b" {
		z, err := gzip.NewReader(in.Reader)
		if err != nil {
			return nil, fmt.Errorf("the capture's gzip header is damaged: %w", err)
		}
		in.Reader = bufio.NewReader(z)
	}
	magic, err := in.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF):
		return nil, err
	case len(magic) == 0:
		return nil, errEmpty
	case len(magic) < 4:
		return nil, fmt.Errorf("not a capture: it has only %d bytes", len(magic))
	case be.Uint32(magic) == blockSection:
		f := &ngFile{input: in, stats: stats}
		return f.next, nil
	case isClassic(magic):
		f := &classicFile{input: in}
		return f.next, f.readHeader()
	}
	head, _ := in.Peek(min(in.Buffered(), 64))
	return nil, fmt.Errorf("not a pcap or pcapng capture: %s", identify(head))
}

// A pcapng file starts with "\n\r\r\n", which any conversion of line ends alters.
const textMode = "it looks like pcapng whose line ends were converted; copy it again as a binary file"

var otherFormats = []struct{ magic, advice string }{
	{"\x28\xb5\x2f\xfd", "it is compressed with zstd; pipe it through zstdcat"},
	{"\xfd7zXZ", "it is compressed with xz; pipe it through xzcat"},
	{"BZh", "it is compressed with bzip2; pipe it through bzcat"},
	{"\x04\x22\x4d\x18", "it is compressed with lz4; pipe it through lz4cat"},
	{"\x1f\x8b", "it is gzipped twice; pipe it through zcat"},
	{"PK\x03\x04", "it is a zip archive; unpack it first"},
	{"snoop\x00", "it is in snoop format; convert it with editcap"},
	{"\x34\xcd\xb2\xa1", "it is in the \"modified\" pcap format of some routers; convert it with editcap"},
	{"GMBU", "it is in Network Monitor format; convert it with editcap"},
	{"\r\n\r\r", textMode},
	{"\n\r\n", textMode},
	{"\xff\xfe", "it is UTF-16 text, as PowerShell's > makes of any output; save it with tcpdump -w FILE"},
}

// identify says what a file that starts with head is instead of a capture.
func identify(head []byte) string {
	for _, f := range otherFormats {
		if bytes.HasPrefix(head, []byte(f.magic)) {
			return f.advice
		}
	}
	binary := func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsPrint(r) && !unicode.IsSpace(r) }
	if !bytes.ContainsFunc(head, binary) {
		return "it is text; save the packets with tcpdump -w FILE"
	}
	return fmt.Sprintf("it starts with the bytes % x", head[:4])
}

const (
	magicMicros = 0xa1b2c3d4
	magicNanos  = 0xa1b23c4d

	fileHeaderLen   = 24
	recordHeaderLen = 16

	// Some writers leave a link header out of the original length.
	lengthSlack = 64
)

// A classicFile reads the pcap format.
type classicFile struct {
	input
	order    binary.ByteOrder
	tick     time.Duration
	linkType uint16
}

func isClassic(b []byte) bool {
	l, m := le.Uint32(b), be.Uint32(b)
	return l == magicMicros || l == magicNanos || m == magicMicros || m == magicNanos
}

func (f *classicFile) readHeader() error {
	b, err := f.take(0, fileHeaderLen)
	if err != nil {
		return err
	}
	f.order, f.tick = le, time.Microsecond
	if b[0] == magicMicros>>24 {
		f.order = be
	}
	if f.order.Uint32(b) == magicNanos {
		f.tick = time.Nanosecond
	}
	if major := f.order.Uint16(b[4:]); major != 2 {
		return fmt.Errorf("pcap version %d.%d is not supported", major, f.order.Uint16(b[6:]))
	}
	f.linkType = uint16(f.order.Uint32(b[20:])) // the upper bits describe a frame check sequence
	return nil
}

func (f *classicFile) next(fr *frame) error {
	b, err := f.start(recordHeaderLen)
	// Files joined by cat have a file header where a record would start.
	for ; err == nil && isClassic(b); b, err = f.start(recordHeaderLen) {
		if err := f.readHeader(); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	when := time.Unix(int64(f.order.Uint32(b)), int64(f.order.Uint32(b[4:]))*int64(f.tick))
	kept, length := f.order.Uint32(b[8:]), f.order.Uint32(b[12:])
	switch {
	case kept > maxRecord-recordHeaderLen:
		return f.damaged("a record claims a length of %d bytes, and the limit is %d", kept, maxRecord-recordHeaderLen)
	case kept > lengthSlack && kept-lengthSlack > length:
		return f.damaged("a record claims a length of %d bytes for a packet of %d", kept, length)
	}
	b, err = f.take(recordHeaderLen, int(kept))
	*fr = frame{time: when, order: f.order, linkType: f.linkType, data: b, length: length}
	return err
}
