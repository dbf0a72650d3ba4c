package model

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/test/testca"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

const (
	maxNodes = 4
	port     = 7000
)

// A node is a host on which one process after another has the same port.
type node struct {
	index int
	host  *sim.Host
	addrs []netip.Addr
	cfg   rxd.Config
	// Nobody can insert the address of a node behind a NAT. Peers answer it
	// by the handles in their entries.
	nat bool

	*process
	past     []*process
	inbound  []*op // the messages sent to it
	to       [maxNodes]direction
	paused   bool
	pausedAt clock.Instant // when a pause last ended
	muted    bool          // its packets vanish
	sessions map[uint64]bool
}

// A process is one life of an endpoint.
type process struct {
	ep      *rxd.Endpoint
	born    int // a stamp
	leaving bool
	closed  int  // a stamp
	swept   bool // it held no message when it closed
	drained bool // Shutdown succeeded

	queues    []queue
	neglected bool // its queues are not being read
	handles   [maxNodes]av.Addr
	removed   [maxNodes]bool // the handle has changed at some time
	pending   []*op
	receives  []*op // all that were accepted
	claims    []*op // messages that it has reserved
	confirmed []*op // messages whose senders have been told that a receive has them

	regions [maxNodes]*region // each for one peer alone
	shared  *sharedWords
	gate    gate
}

type queue struct {
	*cq.Queue
	ready <-chan struct{}
}

func (n *node) String() string { return string(rune('A' + n.index)) }

func (n *node) running() bool { return !n.paused && !n.leaving }

// groupTLS serves every run. TLS draws its own random bytes, but its messages have
// fixed sizes, so a seed still decides all that happens.
var groupTLS = sync.OnceValue(testca.Group)

func (w *world) isEncrypted() bool { return w.secret != nil || w.tls != nil }

// build chooses the network and the nodes.
func (w *world) build() {
	w.timeout = pick(w, 500*time.Millisecond, 2*time.Second, 10*time.Second)
	w.delay = pick(w, 5*time.Microsecond, 10*time.Microsecond, 100*time.Microsecond, w.timeout/400)
	w.largest = pick(w, 2000, 20_000, 80_000, 80_000, 300_000, 600_000)
	w.bytesLeft = 1_500_000
	w.rails, w.twins = w.chance(0.15), w.chance(0.25)
	w.unordered = pick(w, 0, 0, 0.3, 0.8)
	switch protection := w.rand.Float64(); {
	case protection < 0.3:
		w.secret = content(w.rand.IntN(1000), rxd.SecretLen)
		w.counts["secret"]++
	case protection < 0.4:
		w.tls = groupTLS()
		w.counts["certificates"]++
	}
	w.net.Faults = w.randomFaults()
	w.corruption, w.net.Hook = pick(w, 0, 0, 0.03), w.see
	w.logf("timeout %v, secret %v, TLS %v, rails %v, express %v, %+v", w.timeout, w.secret != nil, w.tls != nil, w.rails, !w.noExpress, w.net.Faults)

	format := pick(w, "10.%d.0.%d", "10.%d.0.%d", "fd00:%d::%d")
	for i := range 2 + w.rand.IntN(maxNodes-1) {
		n := &node{index: i, nat: i > 0 && !w.rails && w.chance(0.15), sessions: make(map[uint64]bool)}
		n.addrs = []netip.Addr{netip.MustParseAddr(fmt.Sprintf(format, 0, i+1))}
		if w.rails {
			n.addrs = append(n.addrs, netip.MustParseAddr(fmt.Sprintf(format, 1, i+1)))
		}
		n.host = w.net.NewHost(n.addrs...)
		n.host.Rails, n.host.NoOffload = w.rails, w.chance(0.2)
		n.host.ICMP, n.host.NoExpress = w.chance(0.5), w.noExpress
		n.host.MTU = pick(w, 1500, 1500, 1280, 9000)
		n.host.RecvBuffer = pick(w, 0, 0, 200<<10, 16<<10)
		n.cfg = rxd.Config{
			Addr: fmt.Sprint(":", port), Driver: n.host, Secret: w.secret, TLS: w.tls,
			PeerTimeout:   w.timeout * pick[time.Duration](w, 1, 1, 2),
			Paths:         pick(w, 0, 0, 0, 2, 4),
			TxDepth:       pick(w, 4096, 4096, 32, 4),
			RxDepth:       pick(w, 4096, 4096, 32, 4),
			MaxUnexpected: pick(w, 64<<20, 256<<10, 1),
			MaxMessage:    pick(w, 256<<20, 256<<20, 100_000),
			EagerLimit:    pick(w, 64<<10, 64<<10, 10_000, 100),
		}
		c := &n.cfg
		w.logf("%v: nat %v, MTU %d, buffer %d, PeerTimeout %v, depths %d and %d, MaxUnexpected %d, MaxMessage %d, EagerLimit %d",
			n, n.nat, n.host.MTU, n.host.RecvBuffer, c.PeerTimeout, c.TxDepth, c.RxDepth, c.MaxUnexpected, c.MaxMessage, c.EagerLimit)
		w.nodes = append(w.nodes, n)
	}
	for _, n := range w.nodes {
		w.start(n)
	}
}

// start gives n a new process.
func (w *world) start(n *node) {
	cfg := n.cfg
	if w.chance(0.5) {
		cfg.TxCQ, cfg.RxCQ = cq.New(1), cq.New(1)
	}
	ep, err := rxd.Open(cfg)
	w.must(err)
	p := &process{ep: ep, born: w.stamp()}
	p.queues = []queue{{ep.RxCQ(), ep.RxCQ().Ready()}}
	if cfg.TxCQ != nil {
		p.queues = append(p.queues, queue{ep.TxCQ(), ep.TxCQ().Ready()})
	}
	n.process, n.past = p, append(n.past, p)
	for _, peer := range w.known(n) {
		w.insert(n, peer)
	}
	w.logf("%v: started", n)
}

// known returns the nodes whose addresses n can insert.
func (w *world) known(n *node) []*node {
	return slices.DeleteFunc(slices.Clone(w.nodes), func(peer *node) bool { return peer.nat && peer != n })
}

func (w *world) insert(n, peer *node) {
	h, err := n.ep.AV().Insert(netip.AddrPortFrom(peer.addrs[0], port))
	w.must(err)
	n.handles[peer.index] = h
}

func (w *world) must(err error) {
	if err != nil {
		w.failf("unexpected error: %v", err)
	}
}

// other returns any node but n.
func (w *world) other(n *node) *node {
	return w.nodes[(n.index+1+w.rand.IntN(len(w.nodes)-1))%len(w.nodes)]
}

// peerOf returns a node for which n has a handle, at times n itself.
func (w *world) peerOf(n *node) *node {
	for _, peer := range [...]*node{w.other(n), w.nodes[0]} {
		if n.handles[peer.index] != av.Any && w.chance(0.9) {
			return peer
		}
	}
	return n
}

// nodeAt returns the node that has an address, or nil.
func (w *world) nodeAt(a netip.Addr) *node {
	for _, n := range w.nodes {
		if a == n.addrs[0] || w.rails && a == n.addrs[1] {
			return n
		}
	}
	return nil
}

// observe takes in what has completed. It never reads an empty queue: that would
// poll the endpoint, and so hide a timer that it had failed to set.
func (w *world) observe() {
	for _, n := range w.nodes {
		if !n.paused && !n.neglected {
			w.drain(n)
		}
	}
	w.observeSilent()
}

// caughtUp reports whether the model has seen all of p's entries.
func (p *process) caughtUp() bool {
	return len(p.queues[0].ready)+len(p.queues[len(p.queues)-1].ready) == 0
}

func (w *world) drain(n *node) {
	for _, q := range n.queues {
		for len(q.ready) > 0 {
			var entries [4]cq.Entry
			for i := range q.Read(entries[:]) {
				w.entry(n, &entries[i])
			}
		}
	}
	for _, m := range n.confirmed {
		if m.taker == nil {
			w.failf("guarantee 2: %v succeeded with DeliveryComplete before a receive had it", m)
		}
	}
	n.confirmed = nil
}
