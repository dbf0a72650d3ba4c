package libfabric_test

import (
	"math"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// share is what a peer may hold beyond the budget: its Share, and one announced message.
const share = channel.Share + channel.Overhead

// A puppet is a peer whose every packet the test writes.
type puppet struct {
	n        *node
	addr     netip.AddrPort
	id       uint32 // that the node chose
	expected uint64 // by the node, in its latest ack
	sent     uint64 // one more than the node's highest sequence number
	txID     uint32 // of the node's latest request
	openings int    // RTS and CTS from the node; no fewer than its sessions
}

// puppet opens a session with n from a port of an address that no host has.
func (n *node) puppet(port uint16, d dialect) *puppet {
	p := &puppet{n: n, addr: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), port)}
	n.w.tap = func(g *sim.Datagram, q *fiwire.Packet) bool {
		switch {
		case g.To != p.addr:
		case q.Type == fiwire.TypeCTS:
			p.id, p.openings = uint32(q.CTSAddr), p.openings+1
		case q.Type == fiwire.TypeRTS:
			p.id, p.openings = uint32(q.RTSAddr), p.openings+1
		case q.Type == fiwire.TypeAck:
			p.expected = q.Seq
		case !q.IsProbe():
			p.sent = max(p.sent, q.Seq+1)
			if q.Type == fiwire.TypeRead || q.Type == fiwire.TypeFetch {
				p.txID = q.TxID
			}
		}
		return true
	}
	p.greet(1, d)
	return p
}

func (p *puppet) greet(id uint64, d dialect) {
	rts := fiwire.Packet{Type: fiwire.TypeRTS, RTSAddr: id, Source: p.addr}
	if d == extended {
		rts.Payload = fiwire.Offer{Window: 1024}.Append(nil)
	}
	p.send(rts)
}

func (p *puppet) encode(q fiwire.Packet) []byte {
	q.Peer = p.id
	return q.Append(nil)
}

func (p *puppet) send(q fiwire.Packet) { p.inject(p.encode(q)) }

func (p *puppet) inject(b []byte) {
	p.n.w.Inject(sim.Datagram{From: p.addr, To: p.n.LocalAddr(), Data: b})
	p.n.w.Run(time.Microsecond)
}

func TestBadPacketsAreCountedDrops(t *testing.T) {
	w := newWorld(t, 1, extended)
	n := w.open(w.NewHost(), rxd.Config{Wire: rxd.Libfabric})
	p := n.puppet(1, plain)
	message := fiwire.Packet{Type: fiwire.TypeMsg, Flags: fiwire.Inline, Payload: []byte("good")}
	target := [fiwire.MaxTargets]wire.Span{{Key: key, Len: 8}}
	write := p.encode(fiwire.Packet{Type: fiwire.TypeWrite, Size: 8, NumSegs: 1, NumTargets: 1, Targets: target, Payload: make([]byte, 8)})
	with := func(b []byte, at int, v byte) []byte {
		b = slices.Clone(b)
		b[at] = v
		return b
	}
	for _, c := range []struct {
		name, reason string
		data         []byte
	}{
		{"empty", "malformed", nil},
		{"cut header", "malformed", write[:30]},
		{"too long", "malformed", append(p.encode(message), make([]byte, fiwire.MaxPacket)...)},
		{"unknown type", "malformed", with(write, 1, 14)},
		{"five targets", "malformed", with(write, 36, 5)},
		{"size beyond its targets", "malformed", with(write, 16, 9)},
		{"wrong num_segs", "malformed", with(write, 24, 2)},
		{"data without a transfer", "malformed", p.encode(fiwire.Packet{Type: fiwire.TypeData})},
		{"RTS without an id", "malformed", p.encode(fiwire.Packet{Type: fiwire.TypeRTS, Source: p.addr})},
		{"another version", "foreign", with(write, 0, 3)},
		{"another id", "unknown_session", with(write, 4, ^write[4])},
		{"far ahead", "beyond_window", with(write, 10, 1)},
		{"stray reply", "stray_reply", p.encode(fiwire.Packet{Type: fiwire.TypeDataRead})},
		{"ack of nothing", "ack_beyond_sent", p.encode(fiwire.Packet{Type: fiwire.TypeAck, Seq: 1})},
	} {
		before := n.Stats().Drops[c.reason]
		p.inject(c.data)
		if n.Stats().Drops[c.reason] != before+1 {
			t.Errorf("%s: not counted as %s: %v", c.name, c.reason, n.Stats().Drops)
		}
	}
	p.send(message)
	rxdtest.Same(t, n.want(n.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc}), nil).Buf, message.Payload)
}

func heap() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// Each flood must meet a limit, and most would otherwise hold 5 MB or more. The
// peer never acknowledges, and the application never receives.
func TestFloodsAreBounded(t *testing.T) {
	full := make([]byte, 1400)
	message := func(p *puppet, seq uint64) {
		p.send(fiwire.Packet{Type: fiwire.TypeMsg, Flags: fiwire.Inline, Seq: seq, Payload: full})
	}
	request := func(typ fiwire.Type, size uint64, payload []byte) func(*puppet, uint64) {
		return func(p *puppet, i uint64) {
			p.send(fiwire.Packet{
				Type: typ, Seq: i, Size: size, NumSegs: fiwire.Segments(size), Payload: payload,
				NumTargets: 1, Targets: [fiwire.MaxTargets]wire.Span{{Key: key, Len: size}},
			})
		}
	}
	eachDialect(t, func(t *testing.T, d dialect) {
		for name, flood := range map[string]func(p *puppet, i uint64){
			"messages":      message,
			"early packets": func(p *puppet, i uint64) { message(p, i+1) },
			"reads":         request(fiwire.TypeRead, regionSize, nil),
			"fetches":       request(fiwire.TypeFetch, 1200, full[:1200]),
			"one endless message": func(p *puppet, i uint64) {
				if i == 0 {
					p.send(fiwire.Packet{Type: fiwire.TypeMsg, Size: 1 << 40, NumSegs: 1 + fiwire.Segments(1<<40)})
				}
				p.send(fiwire.Packet{Type: fiwire.TypeData, Seq: i + 1, SegNo: i, Payload: make([]byte, fiwire.SegmentSize)})
			},
			"new sessions": func(p *puppet, i uint64) {
				if i%50 == 0 {
					p.greet(2+i, d)
				}
				message(p, i%50)
			},
			"new ports": func(p *puppet, i uint64) {
				if i%50 == 0 {
					p.addr = netip.AddrPortFrom(p.addr.Addr(), p.addr.Port()+1)
					p.greet(1, d)
				}
				message(p, i%50)
			},
		} {
			t.Run(name, func(t *testing.T) {
				w := newWorld(t, 1, extended)
				a, b := w.pair(rxd.Config{MaxUnexpected: 64 << 10, MaxPeers: 8})
				exchange(a, b)
				p, before := a.puppet(1, d), heap()
				for i := range uint64(4000) {
					flood(p, i)
				}
				if grown := heap() - before; grown > 3<<20 || len(a.Stats().Drops) == 0 {
					t.Errorf("the heap grew by %d KiB: %+v", grown>>10, a.Stats())
				}
				exchange(a, b)
			})
		}
	})
}

// choices turns a fuzzer's bytes into decisions.
type choices []byte

func (c *choices) byte() byte {
	if len(*c) == 0 {
		return 0
	}
	b := (*c)[0]
	*c = (*c)[1:]
	return b
}

func pick[T any](c *choices, from ...T) T { return from[int(c.byte())%len(from)] }

// packet returns a packet that is well-formed more often than not, and near
// its turn, so that it gets past the parser.
func (p *puppet) packet(c *choices) fiwire.Packet {
	size := pick[uint64](c, 8, 8, 0, 1, 1440, 2880, 3000, 200_000, 1<<40)
	q := fiwire.Packet{
		Type:  fiwire.Type(c.byte() % 14),
		Flags: pick(c, 0, 0, 0, fiwire.Inline, fiwire.Inline|fiwire.HasData, fiwire.HasTag|fiwire.HasData),
		Seq:   p.expected + pick[uint64](c, 0, 0, 0, 0, 0, 0, 1, 2, 127, math.MaxUint64, fiwire.ProbeSeq-p.expected),
		Size:  size, TxID: p.txID, SegNo: pick[uint64](c, 0, 0, 1, 2),
	}
	payload := pick(c, min(size, 1200), 0, min(size, fiwire.SegmentSize))
	q.NumSegs = 1 + fiwire.Segments(size-payload)
	switch q.Type {
	case fiwire.TypeRTS, fiwire.TypeCTS:
		q.RTSAddr, q.CTSAddr, q.Source = pick(c, 1, 2, uint64(p.id)), pick[uint64](c, 1, 1, 2), p.addr
		q.Payload = pick(c, nil, fiwire.Offer{Window: pick[uint16](c, 0, 128, math.MaxUint16), Known: pick(c, 0, p.id, 7)}.Append(nil))
		return q
	case fiwire.TypeAck:
		q.Seq, q.Window = p.sent-pick[uint64](c, 0, 1, 2, 3, 30, p.sent, math.MaxUint64), pick[uint16](c, 128, 0, 1, math.MaxUint16)
		report := fiwire.Report{
			State: pick(c, fiwire.Ready, fiwire.Ready, fiwire.Busy, fiwire.Refused, fiwire.Refused, fiwire.State(c.byte()%8)), Status: wire.Status(c.byte() % 8),
			Echo: pick[uint64](c, 0, 1, p.sent), Held: pick(c, nil, []byte{c.byte(), c.byte()}),
		}
		q.Payload = pick(c, nil, report.Append(nil))
		return q
	case fiwire.TypeDataRead:
		q.RxID = pick[uint32](c, 0, 0, 1, 300)
	case fiwire.TypeRead:
		payload, q.NumSegs = 0, fiwire.Segments(size)
	case fiwire.TypeAtomic, fiwire.TypeFetch, fiwire.TypeCompare:
		q.Datatype, q.AtomicOp = uint32(c.byte()%16), uint32(c.byte()%20)
		q.NumSegs = pick[uint64](c, 1, 0, 3, 1<<40)
		if q.Type == fiwire.TypeCompare {
			payload *= 2
		}
	}
	if q.Type.HasTargets() {
		q.NumTargets = pick(c, 1, 1, 1, 0, 2, 4)
		for i := range q.NumTargets {
			offset := pick[uint64](c, 0, 0, 0, 8, 3, regionSize-1, math.MaxUint64)
			q.Targets[i] = wire.Span{Key: pick[uint64](c, key, key, key, 0), Offset: offset, Len: pick(c, size, size, size, size/2)}
		}
	}
	q.Payload = make([]byte, payload)
	return q
}

// FuzzChannel has a peer send anything at all while the application works with
// it. Every operation must end once, all that we send must be well-formed, the
// budget must hold, and another peer must not notice.
func FuzzChannel(f *testing.F) {
	for seed := range 200 {
		f.Add(rxdtest.Pattern(seed, 200+10*seed))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		const budget = 64 << 10
		c := choices(script[:min(len(script), 4096)])
		w := newWorld(t, 1, extended)
		a, b := w.pair(rxd.Config{MaxUnexpected: budget, MaxMessage: 1 << 20, PeerTimeout: time.Second})
		p := a.puppet(1, pick(&c, extended, plain))
		to, err := a.AV().Insert(p.addr)
		rxdtest.Must(t, err)
		for len(c) > 0 {
			switch step := c.byte() % 32; {
			case step < 22:
				p.send(p.packet(&c))
			case step < 24:
				data := p.encode(p.packet(&c))
				data[int(c.byte())%len(data)] = c.byte()
				p.inject(data[:len(data)-int(c.byte())%len(data)*pick(&c, 0, 1)])
			case step < 28:
				buf := make([]byte, pick(&c, 8, 0, 1440, 3000, 200_000))
				a.post(pick(&c,
					rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: buf},
					rxd.Op{Kind: rxd.OpRecv, Peer: to, Buf: buf},
					rxd.Op{Kind: rxd.OpRecv, Peer: to, Flags: rxd.Tagged | pick(&c, rxd.Alloc, rxd.Discard)},
					rxd.Op{Kind: rxd.OpWrite, Peer: to, Buf: buf},
					rxd.Op{Kind: rxd.OpRead, Peer: to, Buf: buf},
					rxd.Op{Kind: rxd.OpFetch, Peer: to, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64}))
			case step == 28:
				a.Cancel(a.posted - uint64(c.byte()%4))
			case step == 29:
				rxdtest.Must(t, a.region.Close())
				a.region, err = a.RegisterKey(a.mem, rxd.RemoteRead|rxd.RemoteWrite, key)
				rxdtest.Must(t, err)
			default:
				w.Run(pick(&c, 50*time.Microsecond, time.Millisecond, 6*time.Millisecond, 60*time.Millisecond, 2*time.Second))
			}
			if held := a.Stats().Unexpected; held < 0 || held > budget+p.openings*share {
				t.Fatalf("%d bytes are held", held)
			}
		}
		exchange(a, b)
		for id := range a.posted {
			a.await(id + 1)
		}
	})
}
