package rxd

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/mux"
	layer "github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

// One lock covers an endpoint, so it uses about one core. An endpoint of package stream
// or rpc therefore starts further engines as its load calls for them. Each is a whole
// Endpoint that the program never sees, and they share only the address vector, the
// regions and the tables in this file. There are two kinds:
//
//   - A shard shares the front endpoint's port, and takes the sessions that steer.go gives it.
//   - A dialer has a port of its own, and only dials. See family.go and restart.go.

// An engineSet is the endpoint that a layer has opened, and those behind it. It is that layer's session.Host.
type engineSet struct {
	front   *Endpoint
	layer   *layer.Layer
	limit   int              // engines that carry load
	network *hostnet.Network // nil if the link allows no further engines
	windows mux.Budget

	all      atomic.Pointer[[]*Endpoint] // The front is first.
	byHandle sync.Map                    // the engines of private sessions, but for the front's
	steering steering
	moves    *moveTable // apart, so that its timers keep no closed endpoint alive

	familyByParentID sync.Map // those whose parent a peer has opened
	familyByHandle   sync.Map // those of ours whose members take the calls to a handle

	mu      sync.Mutex     // It is taken under an engine's lock. The holder locks only the engine that it starts.
	opts    native.Options // for a further engine
	closed  bool
	vacated atomic.Bool
	// occupant listens at the port again after the front has vacated it. It may be nil.
	occupant *Endpoint
	shards   int
	// The dialers for restarts are apart from those for load, whose ports a draining server already has.
	forLoad    [wire.MaxShards]*Endpoint
	forRestart [restartPorts]*Endpoint
}

// A role is an engine's place in its set. The zero value is that of a plain endpoint.
type role struct {
	set   *engineSet
	shard int // among those that share a port
	// shards is how many may come to share it, or zero if the engine has its port to itself.
	shards int
	// dialsOnly gives the engine a port that the system chooses.
	dialsOnly bool
}

// newEngineSet returns the role of a front endpoint, if cfg.Driver is a layer's, and unwraps that.
func newEngineSet(cfg *Config, opts *native.Options) role {
	l, ok := cfg.Driver.(*layer.Layer)
	if !ok {
		return role{}
	}
	cfg.Driver = l.Driver
	set := &engineSet{layer: l, limit: 1, shards: 1, moves: new(moveTable)}
	sockets, onSockets := cfg.Driver.(udpx.Sockets)
	if cfg.Driver != nil && !onSockets || cfg.ManualProgress {
		return role{set: set}
	}
	set.network = hostnet.Current()
	// One processor is left to the program, which has its own work for each message.
	set.limit = min(max(runtime.GOMAXPROCS(0)-1, 1), wire.MaxShards)
	if accept := cfg.Accept; accept != nil {
		var mu sync.Mutex // It keeps several engines from calling accept at the same time.
		cfg.Accept = func(from netip.AddrPort) bool {
			mu.Lock()
			defer mu.Unlock()
			return accept(from)
		}
	}
	set.opts = *opts
	if set.limit == 1 || runtime.GOOS != "linux" || sockets.Interface != "" || sockets.ReuseAddr {
		return role{set: set}
	}
	return role{set: set, shards: set.limit}
}

// join gives e its role before it first polls, and returns what its streams are for.
func (e *Endpoint) join(r role, opts *native.Options) wire.Service {
	e.role, e.front = r, e
	set := r.set
	if set == nil {
		return wire.NoService
	}
	if set.front == nil {
		set.front = e
		set.all.Store(&[]*Endpoint{e})
		set.layer.Host = set
		set.steering.byShard[0].Store(e)
	}
	e.front = set.front
	e.memory.regions = &e.front.group.regions
	e.attached.streams = mux.Engine{Rules: set.layer.Rules, Budget: &set.windows, Now: e.engine.Now}
	opts.Engines = max(e.front.shards, 1)
	if r.shards > 0 {
		opts.Shard, opts.Steer = uint8(r.shard), e.steer
	}
	return set.layer.Service
}

// allEngines returns the endpoints that make up e, which is first.
func (e *Endpoint) allEngines() []*Endpoint {
	if e.set == nil || e != e.front {
		return []*Endpoint{e}
	}
	return *e.set.all.Load()
}

// start opens a further engine, or returns nil. The caller holds mu.
func (set *engineSet) start(r role) *Endpoint {
	if set.closed || set.network == nil {
		return nil
	}
	e, err := set.open(r)
	if err != nil {
		set.front.cfg.Logger.Warn("rxd: no further engine", "local", set.front.local, "err", err)
	}
	return e
}

func (set *engineSet) open(r role) (e *Endpoint, err error) {
	cfg, port := set.front.cfg, set.front.local.Port()
	cfg.TxCQ, cfg.RxCQ = nil, nil
	if r.dialsOnly {
		port = 0
		cfg.Accept = func(netip.AddrPort) bool { return false }
	}
	host := set.front.local.Addr().String()
	if given, _, _ := net.SplitHostPort(cfg.Addr); given == "" {
		host = ""
	}
	cfg.Addr = net.JoinHostPort(host, strconv.Itoa(int(port)))
	err = set.network.Do(func() (err error) {
		e, err = open(cfg, set.opts, &group{contexts: make([]atomic.Pointer[Endpoint], 1)}, r)
		return err
	})
	if err != nil {
		return nil, err
	}
	set.all.Store(new(append(slices.Clip(*set.all.Load()), e)))
	return e, nil
}

// isFull reports whether more load should go to the engines that there are.
func (set *engineSet) isFull() bool { return len(*set.all.Load()) >= set.limit }

// loadDialer returns the engine for the i-th session with a peer. Once the set is full, that may be a shard.
func (set *engineSet) loadDialer(i int) *Endpoint {
	i %= set.limit
	set.mu.Lock()
	defer set.mu.Unlock()
	if i > 0 && set.forLoad[i] == nil && !set.isFull() {
		set.forLoad[i] = set.start(role{set: set, dialsOnly: true})
	}
	all := *set.all.Load()
	return cmp.Or(set.forLoad[i], all[i%len(all)])
}

// restartDialer returns the engine with the i-th port for restarts, of which the front's is the first.
func (set *engineSet) restartDialer(i int) *Endpoint {
	if i == 0 {
		return set.front
	}
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.forRestart[i] == nil {
		set.forRestart[i] = set.start(role{set: set, dialsOnly: true})
	}
	return cmp.Or(set.forRestart[i], set.front)
}

// close has no further engine start. set may be nil.
func (set *engineSet) close() {
	if set == nil {
		return
	}
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.network != nil {
		set.network.Close()
	}
	set.closed = true
}

// endOthers ends the engines behind e, side by side.
func (e *Endpoint) endOthers(end func(*Endpoint) error) error {
	if e != e.front {
		return nil
	}
	e.set.close()
	others := e.allEngines()[1:]
	errs := make([]error, len(others))
	var wg sync.WaitGroup
	for i, other := range others {
		wg.Go(func() {
			if err := end(other); !errors.Is(err, net.ErrClosed) {
				errs[i] = err
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// engineOf returns the engine whose session carries the operations for a handle.
func (e *Endpoint) engineOf(h av.Addr) *Endpoint {
	if e.set == nil || len(*e.set.all.Load()) == 1 && e.set.moves.recent.Load() == 0 {
		return e
	}
	if other, ok := e.set.byHandle.Load(h); ok {
		return other.(*Endpoint)
	}
	if e.set.moves.recent.Load() > 0 {
		if entry, ok := e.peers.vector.Lookup(uint64(h.WithContext(0))); ok && !entry.Stranger {
			return e.set.restartDialer(e.set.moves.dialerFor(entry.Addr))
		}
	}
	return e.front
}

// sessionsElsewhere returns how many sessions the other engines count against MaxPeers.
func (e *Endpoint) sessionsElsewhere() (n int) {
	for _, other := range e.front.allEngines() {
		if other != e {
			n += int(other.peers.live.Load())
		}
	}
	return n
}
