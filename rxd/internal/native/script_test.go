package native

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

const (
	shortTrip   = 100 * time.Microsecond
	longTrip    = 10 * time.Millisecond
	peerTimeout = 10 * time.Second
	eagerLimit  = 500
	peerID      = 77
)

var peerAddr = netip.MustParseAddrPort("192.0.2.1:7000")

// A script plays the peer, the link and the application of one real Channel.
// What the channel does is logged as lines, and want checks all of them, so a
// test asserts silence as well as traffic. A packet's line names its frames and
// records, but an ack only if it is alone. An upcall's line starts with "->".
type script struct {
	t    *testing.T
	ch   *Channel
	conn *conn
	now  clock.Instant
	trip time.Duration
	log  []string

	// The link.
	info     udpx.LinkInfo
	linkFull bool
	room     []byte
	segment  int
	route    udpx.Route
	sent     [][]byte
	header   wire.Header // of the latest packet
	proof    uint64      // the latest challenge

	// The peer. Its packets come along path, from an address.
	session  uint64
	path     uint8
	from     netip.AddrPort
	number   uint64
	received [wire.MaxPaths]uint64 // one more than the highest number that the channel sent
	laneEnd  [laneCount]uint64
	marks    uint64
	ackWait  wire.AckWait
	demand   wire.Demand

	// The application.
	receives int            // that wait for plain messages
	ticket   channel.Ticket // the latest
}

func newScript(t *testing.T, opts Options, rails ...netip.AddrPort) *script {
	s := &script{t: t, now: start, trip: shortTrip, from: peerAddr}
	s.info = udpx.LinkInfo{RecvBuffer: 4 << 20, MaxDatagram: wire.BaseMTU, Rails: rails}
	s.ch = New(channel.Config{
		Host: s, Link: s, Rand: rand.NewChaCha8([32]byte{opts.Context}), Stats: new(channel.Stats),
		PeerTimeout: peerTimeout, MaxUnexpected: 1 << 20, EagerLimit: eagerLimit,
	}, opts)
	return s
}

func peerParams() *wire.Params {
	return &wire.Params{Lease: time.Minute, Credit: baseCredit, Window: 1 << 20, MaxMTU: wire.MaxMTU}
}

// openScript returns a script whose session has just opened, over a path with this round trip.
func openScript(t *testing.T, trip time.Duration) *script {
	s := newScript(t, Options{})
	s.trip = trip
	s.open(peerParams())
	return s
}

func (s *script) dial() {
	s.conn = s.ch.Dial(channel.Address{AddrPort: peerAddr}, s).(*conn)
}

func (s *script) open(params *wire.Params) {
	s.t.Helper()
	s.dial()
	s.want("it dials", "hello")
	s.welcome(params)
	s.want("it confirms", "ping")
	s.ack()
	s.log = nil
}

func (s *script) welcome(params *wire.Params) {
	s.session, s.now = s.header.Number, s.now.Add(s.trip)
	s.packet(wire.Header{Type: wire.TypeWelcome, Session: s.session, Number: peerID}, params.Append(nil))
}

func (s *script) poll(parking bool) {
	s.ch.Expire(s.now)
	s.ch.Transmit(s.now, parking)
	s.ch.Flushed(s.now)
}

// take polls, and returns the lines since it was last called.
func (s *script) take() []string {
	s.poll(true)
	lines := s.log
	s.log = nil
	return lines
}

// want checks what the channel has done, and does now.
func (s *script) want(why string, lines ...string) {
	s.t.Helper()
	if got := s.take(); !slices.Equal(got, lines) {
		s.t.Fatalf("%s:\n got %q\nwant %q", why, got, lines)
	}
}

// wantNext checks that the channel is silent now, and what it does next unprompted.
func (s *script) wantNext(why string, lines ...string) {
	s.t.Helper()
	s.want(why + ", but not yet")
	s.runTimers()
	s.want(why, lines...)
}

func (s *script) runTimers() {
	for len(s.log) == 0 && s.ch.Deadline() != clock.Never {
		s.now = max(s.now, s.ch.Deadline())
		s.poll(true)
	}
}

func (s *script) logf(format string, args ...any) {
	s.log = append(s.log, fmt.Sprintf(format, args...))
}

func (s *script) submit(op wire.Op) *channel.Op {
	o := &channel.Op{Op: op}
	if op.Kind != wire.Message {
		o.Spans = []wire.Span{{Len: op.Len}}
	}
	o.Dst.One = make([]byte, op.Len)
	if op.Kind != wire.Read {
		o.Src.One = make([]byte, op.Len)
	}
	s.conn.Submit(o)
	return o
}

// The peer's side.

func (s *script) packet(h wire.Header, body []byte) {
	s.ch.Receive(s.now, &udpx.Packet{Route: udpx.Route{Peer: s.from, Rail: s.path}, Data: h.Append(nil, body)})
}

func (s *script) frames(b []byte) {
	s.packet(wire.Header{Path: s.path, Session: s.session, Number: s.number, AckWait: s.ackWait, Demand: s.demand}, b)
	s.number++
}

// ack lets a round trip pass, and acks every packet but those lost, given in ascending order.
func (s *script) ack(lost ...uint64) {
	s.now = s.now.Add(s.trip)
	ack, lo := wire.Ack{Window: 1 << 20, Marked: s.marks}, uint64(0)
	for _, hi := range append(lost, s.received[s.path]) {
		if lo < hi {
			ack.Ranges = slices.Insert(ack.Ranges, 0, wire.Range{Lo: lo, Hi: hi})
		}
		lo = hi + 1
	}
	s.frames(ack.Append(nil, wire.BaseMTU))
}

func chunk(stream wire.Stream, id, offset uint64, data []byte) []byte {
	b := append(wire.AppendChunk(nil, stream, false, id, offset), data...)
	wire.FinishChunk(b, stream, 0, len(data))
	return b
}

// write adds a record to the peer's lane, and returns its bytes and offset without sending it.
func (s *script) write(rec wire.Record) (b []byte, offset uint64) {
	if rec.Kind >= wire.Write && rec.Kind <= wire.Compare {
		rec.Spans = []wire.Span{{Len: rec.Len}}
	}
	b = append(rec.Append(nil, rec.ID, rec.Status, rec.Payload), make([]byte, rec.Payload)...)
	offset = s.laneEnd[rec.Kind.Lane()]
	s.laneEnd[rec.Kind.Lane()] += uint64(len(b))
	return b, offset
}

// record sends a record about the given id, with a payload of zeros.
func (s *script) record(kind wire.Kind, id, length, payload uint64) {
	b, offset := s.write(wire.Record{Op: wire.Op{Kind: kind, Len: length}, ID: id, Payload: payload})
	s.frames(chunk(kind.Lane(), 0, offset, b))
}

func (s *script) reset() { s.packet(wire.Header{Type: wire.TypeReset, Number: peerID}, nil) }

// The link.

func (s *script) Info() udpx.LinkInfo       { return s.info }
func (s *script) MaxPayload(udpx.Route) int { return wire.MaxMTU }

func (s *script) Reserve(r *udpx.Route, size int) []byte {
	if s.linkFull {
		return nil
	}
	s.room, s.segment, s.route = make([]byte, 8*size), size, *r
	return s.room
}

func (s *script) Commit(t udpx.Train) {
	for b := range slices.Chunk(s.room[:t.Len], s.segment) {
		line := s.describe(b)
		if s.route.Peer != peerAddr {
			line += " to " + s.route.Peer.String()
		}
		s.sent, s.log = append(s.sent, b), append(s.log, line)
	}
}

func (s *script) describe(b []byte) string {
	h := &s.header
	if err := h.Parse(b); err != nil {
		s.t.Fatalf("it sent %x: %v", b, err)
	}
	if h.Type != wire.TypeData || h.Sealed {
		return h.Type.String()
	}
	var f wire.Frames
	if err := f.Parse(b[wire.HeaderLen:]); err != nil {
		s.t.Fatalf("it sent %x: %v", b, err)
	}
	s.received[h.Path] = h.Number + 1
	if f.Has&wire.HasChallenge != 0 {
		s.proof = f.Challenge
	}
	var words []string
	for _, frame := range []struct {
		has  wire.Has
		name string
	}{
		{wire.HasPing, "ping"}, {wire.HasResponse, "response"}, {wire.HasChallenge, "challenge"}, {wire.HasGoodbye, "goodbye"},
		{wire.HasControl, describeChunk(&f.Control)}, {wire.HasRequests, describeChunk(&f.Requests)}, {wire.HasBody, describeChunk(&f.Body)},
	} {
		if f.Has&frame.has != 0 {
			words = append(words, frame.name)
		}
	}
	if len(words) == 0 {
		return "ack"
	}
	return strings.Join(words, " ")
}

func describeChunk(k *wire.Chunk) string {
	var words []string
	if k.Resend {
		words = append(words, "resent")
	}
	if k.Stream >= laneCount || k.Skip == k.Len {
		return strings.Join(append(words, k.Stream.String()), " ")
	}
	var rec wire.Record
	for b := k.Data[k.Skip:]; len(b) > 0; {
		n, err := rec.Parse(b)
		if err != nil {
			return err.Error()
		}
		words, b = append(words, rec.Kind.String()), b[min(len(b), n+int(rec.Payload)):]
	}
	return strings.Join(words, " ")
}

// The application.

func (s *script) Admit(channel.Address) wire.Refusal { return wire.NotRefused }
func (s *script) Opened()                            { s.logf("-> opened") }
func (s *script) Moved(netip.AddrPort)               {}
func (s *script) Joined(channel.Handler)             {}
func (s *script) Idle()                              { s.logf("-> idle") }
func (s *script) Closed(err error)                   { s.logf("-> closed: %s", outcome(err)) }
func (s *script) OpDone(op *channel.Op, err error)   { s.logf("-> %v: %s", op.Kind, outcome(err)) }

func outcome(err error) string {
	if peer, ok := errors.AsType[*channel.PeerError](err); ok {
		return peer.Reason
	}
	switch {
	case err == nil:
		return "ok"
	case errors.Is(err, net.ErrClosed):
		return "by us"
	}
	return err.Error()
}

func (s *script) Accept(_ channel.Address, c channel.Conn) channel.Handler {
	s.conn = c.(*conn)
	s.logf("-> accepted")
	return s
}

func (s *script) ExpressDone(pos uint64, err error, _ bool) {
	if err == nil {
		s.logf("-> express up to %d", pos)
	}
}

func (s *script) DeliverRun(run *channel.Run) int {
	n := min(run.N, s.receives)
	if n > 0 {
		s.receives -= n
		s.logf("-> run of %d", n)
	}
	return n
}

func (s *script) DeliverWhole(op *wire.Op, t channel.Ticket, _ []byte) { s.inbound("whole", op, t) }
func (s *script) BeginEager(op *wire.Op, t channel.Ticket) channel.Sink {
	return s.inbound("eager", op, t)
}
func (s *script) Announce(op *wire.Op, t channel.Ticket) channel.Sink {
	return s.inbound("announced", op, t)
}
func (s *script) Read(*wire.Op) (channel.Source, wire.Status) { return source{s}, wire.OK }
func (s *script) Atomic(*wire.Op, []byte, []byte) wire.Status { return wire.OK }

func (s *script) Write(op *wire.Op, t channel.Ticket) (channel.Sink, wire.Status) {
	return s.inbound("written", op, t), wire.OK
}

func (s *script) inbound(how string, op *wire.Op, t channel.Ticket) channel.Sink {
	s.ticket = t
	s.logf("-> %s %d", how, op.Len)
	return sink{s}
}

type sink struct{ s *script }

func (sink) Put([]byte, uint64) {}

func (k sink) Finish(whole bool) wire.Status {
	k.s.logf("-> arrived %v", whole)
	return wire.OK
}

type source struct{ s *script }

func (source) Get([]byte, uint64) wire.Status { return wire.OK }

func (r source) Finish(whole bool) wire.Status {
	r.s.logf("-> served %v", whole)
	return wire.OK
}
