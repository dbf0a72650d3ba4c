package rxd_test

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

func TestSimSlowReceiverHoldsSendersBack(t *testing.T) {
	const senders, each, size, budget, share = 8, 300, 10_000, 1 << 20, 192 << 10
	n := newSimNet(t)
	n.Faults.Loss = 0.01
	server := n.open(rxd.Config{MaxUnexpected: budget, RxDepth: 2})
	var clients []*simNode
	for range senders {
		c := n.open(rxd.Config{})
		for i := range each {
			c.send(server, simBytes()[i:][:size])
		}
		clients = append(clients, c)
	}
	before := simHeap()
	n.Run(8 * simTimeout)
	held, grown := server.Stats().Unexpected, simHeap()-before
	if limit := budget + senders*share; held > limit || held < limit/2 || grown > 3*limit {
		t.Errorf("the receiver holds %d bytes in a heap that grew by %d; its limit is %d", held, grown, limit)
	}
	for _, c := range clients {
		if s, _ := c.PeerStats(c.handle(server)); s.Limit != rxd.LimitCredit {
			t.Errorf("a sender is limited by %q", s.Limit)
		}
	}

	for i := range each {
		for _, c := range clients {
			server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Peer: server.handle(c)})
			if got := server.succeeds(1); string(got.Buf) != string(simBytes()[i:][:size]) {
				t.Fatalf("message %d of %v is wrong", i, got.From)
			}
		}
	}
	for _, c := range clients {
		c.succeeds(each)
	}
	server.holdsNothing()
}

func TestSimReservedShareOutlastsAFlood(t *testing.T) {
	n := newSimNet(t)
	server, flooder, other := n.open(rxd.Config{MaxUnexpected: 1 << 20}), n.open(rxd.Config{}), n.open(rxd.Config{})
	for range 100 {
		flooder.send(server, simBytes()[:60_000])
	}
	n.Run(time.Second)
	other.send(server, simBytes()[:64<<10])
	other.succeeds(1) // with no receive posted

	// Nor does the flood hide a later message of the same sender.
	flooder.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: flooder.handle(server), Buf: []byte("behind")})
	server.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc})
	if got := server.succeeds(1); string(got.Buf) != "behind" {
		t.Errorf("received %q", got.Buf)
	}
}

func TestSimUnreadQueueHoldsWritersBack(t *testing.T) {
	const writes = 3000
	n := newSimNet(t)
	a, b := n.open(rxd.Config{}), n.open(rxd.Config{MaxUnexpected: 1, RxDepth: 1})
	region, err := b.Register(make([]byte, 1), rxd.RemoteWrite)
	if err != nil {
		t.Fatal(err)
	}
	for i := range uint64(writes) {
		a.post(rxd.Op{Kind: rxd.OpWrite, Flags: rxd.HasData, Data: i, Peer: a.handle(b), Key: region.Key()})
	}
	n.Run(8 * simTimeout)
	entries := b.poll()
	if limit := 192 << 10 / 256; len(entries) == 0 || len(entries) > limit {
		t.Errorf("the queue grew to %d entries, and its limit is %d", len(entries), limit)
	}
	for len(entries) < writes {
		entries = append(entries, b.succeeds(1))
	}
	for i, e := range entries {
		if e.Data != uint64(i) {
			t.Fatalf("entry %d is that of write %d", i, e.Data)
		}
	}
	a.succeeds(writes)
}

func TestSimSmallMessagePassesALargeOne(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Limit.Rate = 1e9
	a, b := n.pair()
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
	a.send(b, simBytes()[:8<<20])
	n.Run(20 * time.Millisecond)
	start := n.Now()
	a.send(b, []byte("small"))
	b.receives([]byte("small"))
	if n.Now().Sub(start) > 2*time.Millisecond {
		t.Errorf("it took %v", n.Now().Sub(start))
	}
}

// simHeap returns the size of the live heap.
func simHeap() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // for what pools hold
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

// visits has so many clients deliver a message each, and then leave as told.
func (e *simNode) visits(clients int, leave func(*simNode)) {
	for range clients {
		c := e.net.open(rxd.Config{})
		c.send(e, []byte("hello"))
		e.receives([]byte("hello"))
		c.succeeds(1)
		leave(c)
		c.host.Remove()
	}
}

func TestSimIdlePeersAreSmallAndLeaveNoTrace(t *testing.T) {
	n := newSimNet(t)
	server := n.open(rxd.Config{})
	simBytes() // They are made once, and stay.
	before := simHeap()
	server.visits(simCrowd, (*simNode).crash) // which leaves only the server's side in the heap
	n.Run(2 * time.Second)
	const sharedByAll = 512 << 10 // the server's own pools, which a small crowd would not hide
	each := (simHeap() - before - sharedByAll) / simCrowd
	t.Logf("%d bytes for each of %d idle peers", each, simCrowd)
	if peers := server.Stats().Peers; peers != simCrowd || each > 4<<10 {
		t.Errorf("%d peers take %d bytes each", peers, each)
	}
	n.open(rxd.Config{}).delivers(server, 100_000)

	n.Run(7 * simTimeout)
	server.checkEmpty(before)
}

func TestSimClientsComeAndGo(t *testing.T) {
	n := newSimNet(t)
	server := n.open(rxd.Config{MaxPeers: 10})
	before := simHeap()
	server.visits(min(simCrowd, 20_000), func(c *simNode) { c.Close() })
	n.Run(time.Millisecond)
	server.checkEmpty(before)
}

// checkEmpty checks that the endpoint's tables, and the heap, are as they began.
// Its maps keep room for a few thousand entries.
func (e *simNode) checkEmpty(heap int) {
	e.net.t.Helper()
	if grown := simHeap() - heap; e.Stats().Peers != 0 || e.AV().Len() != 0 || grown > 1<<20 {
		e.net.t.Errorf("left are %d sessions, %d handles and %d bytes", e.Stats().Peers, e.AV().Len(), grown)
	}
	runtime.KeepAlive(e)
}

// simHello returns a plain Hello.
func simHello(id uint64, cookie []byte) []byte {
	body := wire.Hello{Message: (&wire.Params{Lease: time.Minute, MaxMTU: wire.BaseMTU}).Append(nil)}
	copy(body.Cookie[:], cookie)
	return (&wire.Header{Type: wire.TypeHello, Number: id}).Append(nil, body.Append(nil))
}

// simStranger returns the i-th of many addresses that no host has.
func simStranger(i int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(i)}), uint16(1+i>>8))
}

func TestSimFloodOfOpenings(t *testing.T) {
	const openings = min(30_000, 10*simCrowd) // more than may be in progress
	for name, c := range map[string]struct {
		proves bool
		limit  int
	}{
		"from addresses that never answer": {false, 240_000}, // less than any state for each would take
		"that stop after the Welcome":      {true, 8192 * 4 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			server, client := n.pair()
			client.delivers(server, 1000)
			welcomes := 0
			n.Hook = func(d *sim.Datagram) bool {
				switch h := simHeader(d); {
				case d.From != server.LocalAddr() || d.To.Addr().IsPrivate():
				case len(d.Data) > wire.MinHelloLen:
					t.Fatalf("a Hello drew %d bytes", len(d.Data))
				case h.Type == wire.TypeWelcome:
					welcomes++
				case c.proves:
					n.Inject(sim.Datagram{From: d.To, To: d.From, Data: simHello(h.Session, d.Data[wire.HeaderLen:])})
				}
				return true
			}
			before := simHeap()
			for i := range openings {
				n.Inject(sim.Datagram{From: simStranger(i), To: server.LocalAddr(), Data: simHello(uint64(i+1), nil)})
				if i%100 == 99 {
					client.delivers(server, 1000)
				}
			}
			if grown := simHeap() - before; grown > c.limit || server.Stats().Peers != 1 || (welcomes == openings) != c.proves {
				t.Errorf("%d Welcomes left %d bytes and %d sessions", welcomes, grown, server.Stats().Peers)
			}
			newcomer := n.open(rxd.Config{})
			newcomer.delivers(server, 1000)
			n.Run(7 * simTimeout)
			server.checkEmpty(before)
		})
	}
}

func TestSimBadPacketsAreCountedDrops(t *testing.T) {
	plainAndSealed(t, func(t *testing.T, n *simNet) {
		a, b := n.pair()
		seen := n.record()
		a.delivers(b, 3000)
		n.Hook = nil
		drops := func() (sum uint64) {
			for _, count := range b.Stats().Drops {
				sum += count
			}
			return sum
		}
		drop := func(kind string, data []byte) {
			t.Helper()
			before := drops()
			n.Inject(sim.Datagram{From: a.LocalAddr(), To: b.LocalAddr(), Data: data})
			n.Run(time.Microsecond)
			if drops() != before+1 {
				t.Fatalf("%s packet %x made %d drops", kind, data, drops()-before)
			}
		}

		for size := range 2000 {
			drop("random", simBytes()[size:][:size])
		}
		var data wire.Header
		for _, d := range *seen {
			if d.To != b.LocalAddr() {
				continue
			}
			for size := range len(d.Data) {
				drop("truncated", d.Data[:size])
			}
			drop("extended", append(d.Data, 0))
			data = simHeader(&d)
		}
		data.Number += 1000
		for kind, frames := range map[string][]byte{
			"empty":          nil,
			"unknown frame":  {0x7f},
			"repeated frame": wire.AppendPing(wire.AppendPing(nil)),
			"early ack":      (&wire.Ack{Ranges: []wire.Range{{Lo: 0, Hi: 1 << 30}}}).Append(nil, 100),
			"short chunk":    binary.LittleEndian.AppendUint16([]byte{0x10, 0, 0, 0}, 100),
		} {
			drop(kind, data.Append(nil, frames))
		}
		b.holdsNothing()
		a.delivers(b, 100_000)
	})
}

func TestSimPeerThatBreaksTheProtocolFailsAlone(t *testing.T) {
	n := newSimNet(t)
	bad, server := n.pair()
	good := n.open(rxd.Config{})
	good.delivers(server, 1)
	server.post(rxd.Op{Kind: rxd.OpRecv, Peer: server.handle(bad)})
	n.Hook = func(d *sim.Datagram) bool {
		var f wire.Frames
		if simHeader(d).Type == wire.TypeData && f.Parse(d.Data[wire.HeaderLen:]) == nil && f.Has&wire.HasRequests != 0 {
			f.Requests.Data[0], n.Hook = 0x0f, nil // no record has this kind
		}
		return true
	}
	bad.send(server, nil)
	if err := server.next().Err; !errors.Is(err, rxd.ErrUnreachable) || server.Stats().Drops["protocol_violation"] != 1 {
		t.Errorf("got %v, and the drops %v", err, server.Stats().Drops)
	}
	good.delivers(server, 1)
}
