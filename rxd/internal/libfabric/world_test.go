package libfabric_test

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
)

// Every node has a region of this key and size.
const key, regionSize = 0x1234, 256 << 10

// A dialect is a kind of session.
type dialect string

const (
	extended dialect = "extended"
	// The network makes each side take the other for libfabric. Unlike libfabric,
	// though, a side acknowledges nothing while it doubts the other, so this does
	// not survive an outage. Package interop has the real peer for that.
	plain dialect = "plain"
)

func eachDialect(t *testing.T, f func(*testing.T, dialect)) {
	for _, d := range []dialect{extended, plain} {
		t.Run(string(d), func(t *testing.T) { f(t, d) })
	}
}

// A world is a simulated network that checks each packet of this wire.
type world struct {
	*sim.Network
	t *testing.T
	// tap, if set, sees each of them, and drops it by returning false.
	tap func(*sim.Datagram, *fiwire.Packet) bool
	// ids has the id that each endpoint last put in a packet.
	ids map[netip.AddrPort]uint32
}

func newWorld(t *testing.T, seed uint64, d dialect) *world {
	w := &world{Network: sim.New(seed), t: t, ids: map[netip.AddrPort]uint32{}}
	w.Hook = func(g *sim.Datagram) bool {
		if g.Data[0] != fiwire.Version {
			return true
		}
		var p fiwire.Packet
		if err := errors.Join(p.Parse(g.Data), p.Check(len(g.Data))); err != nil {
			t.Errorf("we sent a bad packet (%v): %x", err, g.Data)
		}
		if d == plain && !w.imitate(g, &p) {
			return false
		}
		return w.tap == nil || w.tap(g, &p)
	}
	return w
}

// imitate strips offers, and answers an RTS within a session as libfabric does,
// with the same id again. It reports whether the datagram goes on.
func (w *world) imitate(g *sim.Datagram, p *fiwire.Packet) bool {
	switch {
	case p.Type == fiwire.TypeRTS && w.ids[g.To] == uint32(p.RTSAddr) && w.ids[g.From] != 0:
		cts := fiwire.Packet{Type: fiwire.TypeCTS, RTSAddr: p.RTSAddr, CTSAddr: uint64(w.ids[g.From])}
		w.Inject(sim.Datagram{From: g.To, To: g.From, Data: cts.Append(nil), Delay: 2 * sim.DefaultDelay})
		return false
	case p.Type == fiwire.TypeRTS || p.Type == fiwire.TypeCTS:
		g.Data = g.Data[:p.HeaderLen()]
	default:
		w.ids[g.From] = p.Peer
	}
	return true
}

// A node is an endpoint in a world.
type node struct {
	*rxd.Endpoint
	w      *world
	host   *sim.Host
	region *rxd.Region
	mem    []byte
	peer   av.Addr

	posted uint64 // operations, whose IDs count from 1
	done   map[uint64]cq.Entry
}

func (w *world) open(h *sim.Host, cfg rxd.Config) *node {
	w.t.Helper()
	cfg.Driver = h
	n := &node{Endpoint: rxdtest.Open(w.t, cfg), w: w, host: h, mem: make([]byte, regionSize), done: map[uint64]cq.Entry{}}
	var err error
	n.region, err = n.RegisterKey(n.mem, rxd.RemoteRead|rxd.RemoteWrite, key)
	rxdtest.Must(w.t, err)
	return n
}

// pair opens two nodes on this wire that know each other.
func (w *world) pair(cfg rxd.Config, addrs ...netip.Addr) (a, b *node) {
	w.t.Helper()
	cfg.Wire = rxd.Libfabric
	a, b = w.open(w.NewHost(addrs[:len(addrs)/2]...), cfg), w.open(w.NewHost(addrs[len(addrs)/2:]...), cfg)
	a.meet(b.LocalAddr())
	b.meet(a.LocalAddr())
	return a, b
}

func (n *node) meet(addr netip.AddrPort) {
	var err error
	n.peer, err = n.AV().Insert(addr)
	rxdtest.Must(n.w.t, err)
}

func (n *node) aim(op rxd.Op) rxd.Op {
	if op.Kind != rxd.OpRecv && op.Peer == av.Any {
		op.Peer = n.peer
	}
	return op
}

// post starts op, by default towards the node's peer, and returns its ID.
func (n *node) post(op rxd.Op) uint64 {
	n.w.t.Helper()
	n.posted++
	op.ID = n.posted
	_, err := n.Post(n.aim(op))
	rxdtest.Must(n.w.t, err)
	return op.ID
}

// ended reports whether an operation has its entry, and fails the test if any has two.
func (n *node) ended(id uint64) bool {
	for entry := make([]cq.Entry, 1); n.RxCQ().Read(entry) > 0; {
		if _, again := n.done[entry[0].ID]; again && entry[0].Flags&rxd.Remote == 0 {
			n.w.t.Fatalf("a second entry: %+v", entry[0])
		}
		n.done[entry[0].ID] = entry[0]
	}
	_, ok := n.done[id]
	return ok
}

// await runs the world until an operation has ended.
func (n *node) await(id uint64) cq.Entry {
	n.w.t.Helper()
	if !n.w.RunUntil(func() bool { return n.ended(id) }, time.Minute) {
		n.w.t.Fatalf("operation %d of %v does not end: %+v", id, n.LocalAddr(), n.Stats())
	}
	return n.done[id]
}

func (n *node) want(id uint64, want error) cq.Entry {
	n.w.t.Helper()
	e := n.await(id)
	if !errors.Is(e.Err, want) {
		n.w.t.Fatalf("operation %d of %v (%v): got error %v, want %v", id, n.LocalAddr(), e.Flags, e.Err, want)
	}
	return e
}

// exchange passes a message of several packets each way.
func exchange(a, b *node) {
	a.w.t.Helper()
	for i, from := range []*node{a, b} {
		to, data := []*node{b, a}[i], rxdtest.Pattern(int(a.posted), 5000)
		from.want(from.post(rxd.Op{Kind: rxd.OpSend, Buf: data}), nil)
		rxdtest.Same(a.w.t, to.want(to.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: to.peer}), nil).Buf, data)
	}
}
