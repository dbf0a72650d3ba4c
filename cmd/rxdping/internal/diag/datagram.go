package diag

import (
	"bytes"
	"encoding/binary"
	"sync"
	"time"
)

// The sizes that a datagram test can have.
const (
	MinDatagram = headerLen
	MaxDatagram = 65507
)

// A test datagram starts with a header:
//
//	0  "rxdp", which neither wire of rxd starts with
//	4  kind
//	5  1 if the payload is to be verified
//	6  the test's number, 16 bits
//	8  a sequence number, 64 bits
//
// The rest of a ping or of data is the pattern. An answer is never longer than
// what it answers, and is never answered, so a forged sender gains nothing.
const (
	datagramMagic = "rxdp"
	headerLen     = 16
	kindOffset    = 4
)

type kind uint8

const (
	kindPing   kind = 1 + iota
	kindPong        // the ping, sent back
	kindData        // counted, and not answered
	kindQuery       // has a status, in which only SentAt is set
	kindStatus      // answers a query, with its sequence number
)

var le = binary.LittleEndian

type header struct {
	kind   kind
	verify bool
	test   uint16
	seq    uint64
}

func (h header) put(b []byte) {
	copy(b, datagramMagic)
	b[kindOffset], b[5] = byte(h.kind), 0
	if h.verify {
		b[5] = 1
	}
	le.PutUint16(b[6:], h.test)
	le.PutUint64(b[8:], h.seq)
}

func parseHeader(b []byte) (h header, ok bool) {
	if len(b) < headerLen || string(b[:len(datagramMagic)]) != datagramMagic {
		return h, false
	}
	return header{kind(b[kindOffset]), b[5] == 1, le.Uint16(b[6:]), le.Uint64(b[8:])}, true
}

// A status follows the header of a query or of its answer. It has what the server
// has counted of a test, and shows where the datagrams around the query have waited.
type status struct {
	Received, Corrupt uint64
	SocketDrops       uint64 // of the server's link since it opened
	Link              [24]byte

	SentAt    time.Duration // on the client's clock, copied from the query
	ArrivedAt time.Duration // at the server's host, on the server's clock
	Waited    time.Duration // in that host; negative if its link cannot tell
	Version   [56]byte      // the server's
}

const statusLen = headerLen + 6*8 + len(status{}.Link) + len(status{}.Version)

// put fills in a datagram of statusLen, after its header.
func (s status) put(b []byte) { _, _ = binary.Encode(b[headerLen:], le, s) }

// parseStatus reads a datagram that has a header.
func parseStatus(b []byte) (s status, ok bool) {
	_, err := binary.Decode(b[headerLen:], le, &s)
	return s, err == nil
}

func paddedText(b []byte) string { return Printable(string(bytes.TrimRight(b, "\x00"))) }

// datagramPattern serves every size: a payload is the start of the longest.
var datagramPattern = sync.OnceValue(func() pattern { return newPattern(MaxDatagram) })
