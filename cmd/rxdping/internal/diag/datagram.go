package diag

import (
	"bytes"
	"encoding/binary"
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
	kindQuery       // padded to statusLen, or to timedStatusLen to ask for a timing too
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

// A status is what the server has counted of a test.
type status struct {
	received, corrupt uint64
	socketDrops       uint64 // of the server's link since it opened
	link              string
}

const (
	linkNameOffset = headerLen + 3*8
	statusLen      = linkNameOffset + 24
)

// put fills in what follows the header.
func (s status) put(b []byte) {
	clear(b[headerLen:statusLen])
	le.PutUint64(b[headerLen:], s.received)
	le.PutUint64(b[headerLen+8:], s.corrupt)
	le.PutUint64(b[headerLen+16:], s.socketDrops)
	copy(b[linkNameOffset:statusLen], s.link)
}

func parseStatus(b []byte) (s status, ok bool) {
	if len(b) < statusLen {
		return s, false
	}
	return status{le.Uint64(b[headerLen:]), le.Uint64(b[headerLen+8:]), le.Uint64(b[headerLen+16:]), paddedText(b[linkNameOffset:statusLen])}, true
}

func paddedText(b []byte) string { return string(bytes.TrimRight(b, "\x00")) }

// A timing follows the status if the query had room for it. It shows where the
// datagrams around the query have waited. An old server leaves it out.
type timing struct {
	sentAt    time.Duration // on the client's clock, copied from the query
	arrivedAt time.Duration // at the server's host, on the server's clock
	waited    time.Duration // in that host; negative if its link cannot tell
	version   string        // the server's
}

const (
	versionOffset  = statusLen + 3*8
	timedStatusLen = versionOffset + 56
)

func (t timing) put(b []byte) {
	clear(b[statusLen:timedStatusLen])
	le.PutUint64(b[statusLen:], uint64(t.sentAt))
	le.PutUint64(b[statusLen+8:], uint64(t.arrivedAt))
	le.PutUint64(b[statusLen+16:], uint64(t.waited))
	copy(b[versionOffset:timedStatusLen], t.version)
}

func parseTiming(b []byte) (t timing, ok bool) {
	if len(b) < timedStatusLen {
		return t, false
	}
	at := func(offset int) time.Duration { return time.Duration(le.Uint64(b[offset:])) }
	return timing{at(statusLen), at(statusLen + 8), at(statusLen + 16), paddedText(b[versionOffset:timedStatusLen])}, true
}

// datagramPattern serves every size: a payload is the start of the longest.
type datagramPattern struct{ pattern }

func newDatagramPattern() datagramPattern { return datagramPattern{newPattern(MaxDatagram)} }

func (p datagramPattern) fill(seq uint64, datagram []byte) {
	copy(datagram[headerLen:], p.payload(seq))
}

func (p datagramPattern) intact(seq uint64, datagram []byte) bool {
	body, want := datagram[headerLen:], p.payload(seq)
	return len(body) <= len(want) && string(body) == string(want[:len(body)])
}
