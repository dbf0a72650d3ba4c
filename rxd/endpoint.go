package rxd

import (
	"cmp"
	crand "crypto/rand"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/loop"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

// An Endpoint sends and receives reliably at one address. All its methods are
// safe for concurrent use.
type Endpoint struct {
	cfg        Config
	group      *group
	role                 // its place in the engine set of a layer, if it has one
	front      *Endpoint // the one that the program has, which may be this
	context    uint8
	local      netip.AddrPort
	hasSecret  bool
	simulated  bool
	expressOff bool // see expressSwitch
	inbox      inbox
	events     eventQueue
	closeOnce  sync.Once
	ledger     ledger // of a front: it and the engines behind it

	// The engine's lock guards everything below.
	engine   progress.Engine
	phase    phase
	cause    error // what operations fail with once the endpoint is no longer running
	link     link
	wire     channel.Channel // takes the link's packets, and reaches every address
	loop     *loop.Loop
	stats    channel.Stats
	random   io.Reader     // never fails
	dirty    bool          // a call has given a channel something to send
	calledAt clock.Instant // see callTime
	skipped  int           // polls in a row that left the timers alone

	peers       peerTable
	operations  operationTable
	completions completions
	fences      fenceTable
	inbound     inbound
	memory      remoteMemory
	bytes       container.Bytes
	attached    attached
	expressing  container.List[session] // those that have express sends

	changes progress.Counter // moves whenever something that await looks at may have changed
	awaited atomic.Int32
}

// Listen returns an endpoint at addr with the default settings.
func Listen(addr string) (*Endpoint, error) { return Open(Config{Addr: addr}) }

// Open returns an endpoint. It fails in a testing/synctest bubble.
func Open(cfg Config) (*Endpoint, error) {
	eps, err := OpenContexts(cfg, 1)
	if err != nil {
		return nil, err
	}
	return eps[0], nil
}

// OpenContexts returns a scalable endpoint: n endpoints behind one address, for
// n cores. Each has its own queues, link, progress and limits, and is closed on
// its own. They share the address vector and the regions. A sender reaches
// context i through [av.Addr.WithContext].
func OpenContexts(cfg Config, n int) ([]*Endpoint, error) {
	opts, err := cfg.complete()
	switch {
	case err != nil:
	case n < 1 || n > 256:
		err = fmt.Errorf("%d contexts; there can be 1 to 256", n)
	case n > 1 && (cfg.TxCQ != nil || cfg.RxCQ != nil):
		err = errors.New("each context has its own queues, so Config.TxCQ and RxCQ must be nil")
	case n > 1 && cfg.Wire != Native:
		err = errors.New("the Libfabric wire has no contexts")
	}
	if err != nil {
		return nil, fmt.Errorf("rxd: open: %w", err)
	}
	g := &group{contexts: make([]atomic.Pointer[Endpoint], n)}
	var eps []*Endpoint
	r := newEngineSet(&cfg, &opts)
	for i := range n {
		opts.Context = uint8(i)
		e, err := open(cfg, opts, g, r)
		if errors.Is(err, errors.ErrUnsupported) && r.shards > 0 { // This system cannot share a port.
			r.shards = 0
			e, err = open(cfg, opts, g, r)
		}
		if err != nil {
			r.set.close()
			for _, e := range eps {
				_ = e.Close()
			}
			return nil, fmt.Errorf("rxd: open: %w", err)
		}
		eps = append(eps, e)
		host, _, _ := net.SplitHostPort(cfg.Addr)
		cfg.Addr = net.JoinHostPort(host, fmt.Sprint(e.local.Port()))
	}
	return eps, nil
}

// inSynctestBubble relies on a bubble's clock being the only one without monotonic readings.
func inSynctestBubble() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal would ignore the monotonic reading.
}

func open(cfg Config, opts native.Options, g *group, r role) (*Endpoint, error) {
	sim, _ := cfg.Driver.(progress.Simulation)
	if sim == nil && inSynctestBubble() {
		return nil, errors.New("it cannot run in a testing/synctest bubble, whose clock stands still while it waits for the network")
	}
	opts.Contexts = len(g.contexts)
	// A NIC may join a datagram to another context's train.
	opts.Forward = func(to uint8, p udpx.Packet) { g.contexts[to].Load().takeForwarded(p) }
	burst := udpx.BurstConfig{DontFragment: cfg.Wire == Native, Contexts: len(g.contexts), Context: int(opts.Context), ContextOffset: wire.ContextOffset}
	if r.shards > 0 {
		burst.Contexts, burst.Context, burst.ContextOffset = r.shards, r.shard, wire.ShardOffset
	}
	driver := &keepingDriver{Driver: cmp.Or[udpx.Driver](cfg.Driver, udpx.Sockets{})}
	udp, err := udpx.Open(udpx.Config{Addr: cfg.Addr, AV: cfg.AV, Driver: driver, Burst: &burst})
	if err != nil {
		return nil, err
	}

	e := &Endpoint{cfg: cfg, group: g, cause: net.ErrClosed, context: opts.Context, local: udp.LocalAddr(), hasSecret: opts.Secrets != nil, random: crand.Reader}
	e.peers.vector, e.memory.regions, e.events.onPeer = (*addrtab.Table)(cfg.AV), &g.regions, cfg.OnPeer
	service := e.join(r, &opts)
	e.link.Endpoint, e.link.opened = udp, driver.opened
	e.link.onFail = func(f udpx.Failure) { e.link.failures = append(e.link.failures, f) }
	udp.WatchICMP(e.onICMP)
	e.initQueues()
	e.peers.policy = opts.TLS
	opts.Offload, opts.ExpectedNames, opts.Logger = e.offload, e.peers.namesAt, e.cfg.Logger
	if opts.TLS != nil && !opts.TLS.HasOneName() {
		e.peers.vector.SeparateNames()
	}
	if sim != nil {
		e.simulated = true
		e.random, opts.KeyLifetime = rand.NewChaCha8(sim.Seed()), simulatedKeyLifetime
	}
	if s, ok := cfg.Driver.(expressSwitch); ok {
		e.expressOff = s.ExpressOff()
	}
	err = e.openChannels(channel.Config{
		Host: host{e}, Link: &e.link, Rand: e.random, Stats: &e.stats,
		PeerTimeout: cfg.PeerTimeout, KeepAlive: cfg.KeepAlive, FailFast: cfg.FailFast,
		MaxUnexpected: cfg.MaxUnexpected, EagerLimit: cfg.EagerLimit, Service: service,
	}, opts)
	if err == nil {
		err = e.engine.Start(poller{e}, progress.Options{Spin: cfg.Spin, Manual: cfg.ManualProgress, Simulation: sim})
	}
	if err != nil {
		e.closeChannels(0, err)
		_ = udp.Close()
		return nil, err
	}
	e.completions.tx.batch.Queue.Bind(&e.engine)
	e.completions.rx.batch.Queue.Bind(&e.engine)
	e.changes.Bind(&e.engine)
	g.add(e)
	if why := e.Info().Link.Fallback; why != "" {
		cfg.Logger.Info("rxd: link fell back", "local", e.local, "reason", why)
	}
	return e, nil
}

// simulatedKeyLifetime is short, so that simulations go through key updates.
const simulatedKeyLifetime = 64

// AV returns the address vector.
func (e *Endpoint) AV() *av.Vector { return e.cfg.AV }

// TxCQ returns the queue for everything but receives.
func (e *Endpoint) TxCQ() *cq.Queue { return e.cfg.TxCQ }

// RxCQ returns the queue for receives, and for the entries that peers' writes make.
func (e *Endpoint) RxCQ() *cq.Queue { return e.cfg.RxCQ }

// LocalAddr returns the address that the endpoint is bound to.
func (e *Endpoint) LocalAddr() netip.AddrPort { return e.local }

// SetSecrets replaces Config.Secret and Config.OtherSecrets of an endpoint that
// was opened with a secret. A session whose secret is no longer among them goes on only
// if its peer shows one that is, which pauses it for two round trips.
func (e *Endpoint) SetSecrets(secret []byte, others ...[]byte) error {
	all, err := copySecrets(secret, others)
	if err == nil && !e.hasSecret {
		err = errors.New("the endpoint was opened without a secret")
	}
	if err != nil {
		return fmt.Errorf("rxd: set secrets: %w", err)
	}
	if set := e.set; set != nil {
		set.mu.Lock()
		set.opts.Secrets = all
		set.mu.Unlock()
	}
	for _, e := range e.allEngines() {
		e.engine.Lock()
		e.wire.(*native.Channel).SetSecrets(e.callTime(), all)
		e.dirty = true
		e.unlock()
	}
	return nil
}

// A group is what the contexts of a scalable endpoint share.
type group struct {
	regions  sync.Map // each *Region, by its key
	contexts []atomic.Pointer[Endpoint]

	mu      sync.Mutex
	open    int
	retired []*udpx.Endpoint
}

func (g *group) add(e *Endpoint) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open++
	g.contexts[e.context].Store(e)
	e.front.ledger.engines.Store(e, nil)
	if !e.simulated {
		process.engines.Store(e, nil)
	}
}

// retireLink takes the link of a context that has closed, and closes them all with
// the last. The kernel steers by a socket's place among those on the port, so
// closing one sooner would send another context's packets astray.
func (g *group) retireLink(l *udpx.Endpoint) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.retired = append(g.retired, l)
	if len(g.retired) < g.open {
		return nil
	}
	for _, l := range g.retired {
		err = errors.Join(err, l.Close())
	}
	return err
}
