package diag

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// ownToken marks the responder's trains among those of rxd.
	ownToken = ^uint64(0)
	// responderSpin is rxd's default spin. The endpoint never sees test
	// datagrams, so it would otherwise sleep between any two of them.
	responderSpin = 100 * time.Microsecond
	// dropsEvery spares a stream the system call behind a link's statistics.
	dropsEvery = time.Millisecond
)

// A responder is a link that answers test datagrams itself and passes the rest
// up, so that one port serves both kinds of client.
type responder struct {
	udpx.Link
	name     string
	openedAt time.Time
	knowsAge bool // whether the link tells how long a packet has waited

	flows container.Recent[flowKey, *status]

	receivedAt time.Time // when Recv last found test datagrams
	dropsAt    time.Time
	drops      uint64
	unsent     bool
	scratch    [statusLen]byte
	failures   []udpx.Failure // of rxd's trains, met while flushing ours
	onFailure  func(udpx.Failure)
}

type flowKey struct {
	from netip.AddrPort
	test uint16
}

func newResponder(inner udpx.Link) udpx.Link {
	r := &responder{Link: inner, name: inner.Info().Name, flows: container.Recent[flowKey, *status]{Limit: maxClients}}
	r.openedAt, r.knowsAge = time.Now(), runtime.GOOS == "linux" && r.name == "sockets"
	r.onFailure = func(f udpx.Failure) {
		if f.Token != ownToken {
			r.failures = append(r.failures, f)
		}
	}
	return r
}

func (r *responder) Unwrap() udpx.Link { return r.Link }

func (r *responder) Recv(pkts []udpx.Packet) (int, error) {
	n, err := r.Link.Recv(pkts)
	kept := 0
	for i := range pkts[:n] {
		if _, ours := parseHeader(pkts[i].Data); ours {
			if kept == i { // it is the first of them
				r.receivedAt = time.Now()
			}
			r.answerTrain(&pkts[i])
			continue
		}
		if kept != i {
			pkts[kept] = pkts[i]
		}
		kept++
	}
	if r.unsent {
		r.unsent = r.Link.Flush(r.onFailure)
	}
	return kept, err
}

func (r *responder) Flush(failed func(udpx.Failure)) bool {
	pending := r.Link.Flush(r.onFailure)
	for _, f := range r.failures {
		failed(f)
	}
	r.failures = r.failures[:0]
	return pending
}

func (r *responder) Arm(w *udpx.Waker) bool {
	return time.Since(r.receivedAt) < responderSpin || r.Link.Arm(w)
}

func (r *responder) answerTrain(p *udpx.Packet) {
	var flow *status
	var test uint16
	for b := range slices.Chunk(p.Data, cmp.Or(p.Segment, len(p.Data), 1)) {
		h, ok := parseHeader(b)
		switch {
		case !ok || len(b) > MaxDatagram:
		case h.kind == kindPing:
			r.answer(&p.Route, kindPong, b)
		case h.kind == kindData:
			if flow == nil || test != h.test {
				flow, test = r.flow(flowKey{p.Route.Peer, h.test}), h.test
			}
			flow.Received++
			if h.verify && !datagramPattern().matches(h.seq, b[headerLen:]) {
				flow.Corrupt++
			}
		case h.kind == kindQuery:
			r.answerQuery(p, h, b)
		}
	}
}

func (r *responder) answerQuery(p *udpx.Packet, h header, b []byte) {
	query, ok := parseStatus(b)
	if !ok {
		return
	}
	s := *r.flow(flowKey{p.Route.Peer, h.test})
	if now := time.Now(); now.Sub(r.dropsAt) > dropsEvery {
		r.drops, r.dropsAt = r.Stats().RxDropped, now
	}
	s.SocketDrops = r.drops
	s.SentAt, s.ArrivedAt, s.Waited = query.SentAt, r.receivedAt.Sub(r.openedAt)-p.Age, -1
	if r.knowsAge {
		s.Waited = p.Age + time.Since(r.receivedAt)
	}
	copy(s.Link[:], r.name)
	copy(s.Version[:], Version())
	r.answer(&p.Route, kindStatus, s.datagram(&r.scratch, h))
}

// answer sends b as the given kind. If the link is full it is lost, like any other datagram.
func (r *responder) answer(route *udpx.Route, k kind, b []byte) {
	r.unsent = true
	room := r.Reserve(route, len(b))
	if room == nil {
		r.Link.Flush(r.onFailure)
		room = r.Reserve(route, len(b))
	}
	if room != nil {
		copy(room, b)
		room[kindOffset] = byte(k)
		r.Commit(udpx.Train{Len: len(b), Token: ownToken})
	}
}

func (r *responder) flow(key flowKey) *status {
	s, ok := r.flows.Get(key)
	if !ok {
		s = new(status)
		r.flows.Put(key, s)
	}
	return s
}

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

// datagram builds a query or its answer in b.
func (s status) datagram(b *[statusLen]byte, h header) []byte {
	h.put(b[:])
	_, _ = binary.Encode(b[headerLen:], le, s) // It fits.
	return b[:]
}

// parseStatus reads a datagram that has a header.
func parseStatus(b []byte) (s status, ok bool) {
	_, err := binary.Decode(b[headerLen:], le, &s)
	return s, err == nil
}

func paddedText(b []byte) string { return Printable(string(bytes.TrimRight(b, "\x00"))) }

// datagramPattern serves every size: a payload is the start of the longest.
var datagramPattern = sync.OnceValue(func() pattern { return newPattern(MaxDatagram) })
