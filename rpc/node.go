package rpc

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

// A Node serves and makes calls on one endpoint. All its methods are safe for
// concurrent use.
type Node struct {
	ep     *rxd.Endpoint
	host   session.Host
	front  *session.Frontend // nil unless package grpcfab has opened the node
	limits limits
	logger *slog.Logger // may be nil
	life   context.Context
	crews  sync.Map // for each session.Engine, its *crew

	snapshot atomic.Pointer[map[string]*method] // a copy of methods; nil after a change
	draining atomic.Bool                        // Shutdown or Close has been called

	// mu is taken under an engine's lock and never the other way round, and not for each call.
	mu        sync.Mutex
	methods   map[string]*method
	startedBy time.Time // see firstHandlerWait

	// These are last, so that they share no cache line with what every call reads.
	running      atomic.Int64 // handlers
	runningBytes atomic.Int64 // of their long requests
}

// leastCallsPerSession is the smallest share of MaxCallsPerPeer that is worth a session of its own.
const leastCallsPerSession = 64

// rules let most replies flow with no grant, since the caller has asked for them. A server
// takes little until it has seen how long the request is.
var rules = mux.Rules{OpenerWindow: 4 << 20, AcceptorWindow: 64 << 10}

// Open returns a node on a new endpoint, whose wire must be rxd.Native. A handler's
// panic goes to cfg.Logger with its stack, or to slog's default logger if that is nil.
func Open(cfg rxd.Config, options ...Option) (*Node, error) {
	limits, err := newLimits(options)
	if err == nil && cfg.Wire != rxd.Native {
		err = fmt.Errorf("Config.Wire is %v, and calls need the guarantees of the native wire", cfg.Wire)
	}
	if err != nil {
		return nil, fmt.Errorf("rpc: open: %w", err)
	}
	n := &Node{limits: limits, logger: cfg.Logger, methods: make(map[string]*method), startedBy: time.Now().Add(firstHandlerWait)}
	layer := &session.Layer{Driver: cfg.Driver, Service: wire.Calls, Rules: rules, Attach: n.attach}
	n.life, layer.Stopped = context.WithCancelCause(context.Background())
	layer.MaxSessions = max(limits.callsPerPeer/leastCallsPerSession, 1)
	if front, ok := cfg.Driver.(*session.Frontend); ok {
		n.front = front
		layer.Driver = front.Driver
		front.Layer = layer
	}
	cfg.Driver = layer
	n.ep, err = rxd.Open(cfg)
	if err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	n.host = layer.Host
	return n, nil
}

// Endpoint returns the node's endpoint, for its address vector, its statistics and any
// operation of package rxd.
func (n *Node) Endpoint() *rxd.Endpoint { return n.ep }

// Context returns a context that ends when the node has closed or its link has failed. Its cause is
// net.ErrClosed or that failure. A server waits on it, where one on TCP would wait for Serve to return.
func (n *Node) Context() context.Context { return n.life }

// Shutdown refuses new calls, and lets another process bind the node's address. It waits
// until the calls in progress in both directions have been answered, says goodbye to each
// peer and closes the node. Meanwhile a running handler may still make calls under its own
// context. If ctx ends first, Shutdown closes the node at once and returns ctx's error.
func (n *Node) Shutdown(ctx context.Context) error {
	n.draining.Store(true)
	_ = n.host.Vacate() // A link that cannot do so keeps the address until the end.
	if !session.Await(ctx, n.isIdle) {
		_ = n.Close() // The context's error says more.
		return ctx.Err()
	}
	return n.ep.Shutdown(ctx)
}

// isIdle reports whether Shutdown has nothing to wait for.
func (n *Node) isIdle() bool {
	for inner := range n.host.Sessions {
		if s := sessionOf(inner); s.unanswered+s.serving+s.replying > 0 {
			return false
		}
	}
	return n.running.Load() == 0 || n.life.Err() != nil
}

// Close closes the node at once. Its own calls fail with net.ErrClosed, and the
// contexts of its handlers end. It does not wait for the handlers to return.
func (n *Node) Close() error {
	n.draining.Store(true)
	return n.ep.Close()
}
