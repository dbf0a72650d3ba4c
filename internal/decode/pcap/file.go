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
	length    int // before the snap length applied
}

// A format reads the next frame from one kind of file.
type format func(*frame) error

// An input lends the bytes of a file, without waiting for more than it is
// asked for, so that a live capture is decoded as it arrives.
type input struct {
	r      *bufio.Reader
	offset int64
}

func newInput(r io.Reader) *input { return &input{r: bufio.NewReader(r)} }

// makeRoom grows the buffer to hold n bytes, and to its full size once the file
// is well under way. Many files can then wait their turn in little memory.
func (in *input) makeRoom(n int) {
	const underWay = 128 << 10
	if in.offset > underWay {
		n = maxRecord
	}
	if n > in.r.Size() {
		in.r = bufio.NewReaderSize(in.r, min(2*n, maxRecord))
	}
}

// start returns the first n bytes of a record without consuming them. It
// returns io.EOF if the file ends cleanly before the record.
func (in *input) start(n int) ([]byte, error) {
	b, err := in.r.Peek(n)
	if len(b) == 0 && errors.Is(err, io.EOF) {
		return nil, io.EOF
	}
	return b, in.explain(err)
}

// take consumes n bytes, which are good until the next call.
func (in *input) take(n int) ([]byte, error) {
	in.makeRoom(n)
	b, err := in.r.Peek(n)
	if err != nil {
		return nil, in.explain(err)
	}
	return b, in.skip(n)
}

func (in *input) skip(n int) error {
	_, err := in.r.Discard(n)
	if err == nil {
		in.offset += int64(n)
	}
	return in.explain(err)
}

func (in *input) explain(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: it ends inside the record at byte %d", ErrCutShort, in.offset)
	}
	return err
}

func damaged(offset int64, format string, args ...any) error {
	return fmt.Errorf("the capture is damaged at byte %d: %s", offset, fmt.Sprintf(format, args...))
}

// open recognises a file by its first bytes.
func open(r io.Reader, stats *Stats) (format, error) {
	in := newInput(r)
	if magic, _ := in.r.Peek(2); string(magic) == "\x1f\x8b" {
		z, err := gzip.NewReader(in.r)
		if err != nil {
			return nil, fmt.Errorf("the capture's gzip header is damaged: %w", err)
		}
		in = newInput(z)
	}
	magic, err := in.r.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF):
		return nil, err
	case len(magic) == 0:
		return nil, errEmpty
	case len(magic) < 4:
		return nil, fmt.Errorf("not a capture: it has only %d bytes", len(magic))
	case be.Uint32(magic) == blockSection:
		f := &ngFile{in: in, stats: stats}
		return f.next, nil
	case isClassic(magic):
		f := &classicFile{in: in}
		return f.next, f.readHeader()
	}
	head, _ := in.r.Peek(min(in.r.Buffered(), 64))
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
