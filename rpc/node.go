package rpc

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A Request is a call as its handler sees it.
type Request struct {
	// Peer is the caller. The handler may call it back, and read or write its regions.
	Peer   av.Addr
	Method string
	// Body is valid until the handler returns, and may be part of its reply.
	Body []byte
	// TLS describes the handshake in which the caller proved its certificate, and must
	// not be changed. It is nil without Config.TLS, and in a node's calls to itself.
	TLS *tls.ConnectionState
}

// A Handler serves a method. Each call runs on a goroutine of its own.
//
// The context ends at the caller's deadline, when the caller cancels or goes
// away, when the node closes, and when the handler returns. The node goes on
// reading the reply after the handler has returned, so do not change its bytes.
type Handler func(ctx context.Context, r *Request) ([]byte, error)

type method struct {
	name    string
	handler Handler
}

// A Node serves and makes calls on one endpoint. All its methods are safe for
// concurrent use.
type Node struct {
	ep     *rxd.Endpoint
	limits limits
	logger *slog.Logger
	reader reader
	// woken counts the goroutines that have been given a call or a reply and
	// have not run yet. They are likely to send something soon.
	woken atomic.Int32

	// mu guards the rest, and every peer and call. It is never held during a
	// call to the endpoint.
	mu      sync.Mutex
	methods map[string]method
	peers   map[av.Addr]*peer
	calls   map[uint64]*call // our own that have no outcome yet, by id
	outbox  outbox
	running int              // handlers
	workers chan *servedCall // idle workers receive from it; nil once the node has closed
	sweeper *time.Timer      // nil while there are no peers

	unfinished int           // calls in both directions, and replies on their way
	draining   bool          // Shutdown or Close has been called
	drained    chan struct{} // closed once draining is set and nothing is unfinished
}

// noDepth turns off the endpoint's own bounds on pending operations. They would
// let one peer's backlog refuse a post for another, and the node has its own.
const noDepth = 1 << 30

// Open returns a node on a new endpoint.
//
// The node owns the endpoint's queues, so cfg.TxCQ and cfg.RxCQ must be nil, and
// MaxCallsPerPeer takes the place of cfg.TxDepth and cfg.RxDepth. The wire must
// be rxd.Native. A handler's panic goes to cfg.Logger, with its stack.
func Open(cfg rxd.Config, options ...Option) (*Node, error) {
	limits, err := newLimits(options)
	switch {
	case err != nil:
	case cfg.TxCQ != nil || cfg.RxCQ != nil:
		err = errors.New("a node reads its endpoint's queues, so Config.TxCQ and RxCQ must be nil")
	case cfg.Wire != rxd.Native:
		err = fmt.Errorf("Config.Wire is %v, and calls need the guarantees of the native wire", cfg.Wire)
	}
	if err != nil {
		return nil, fmt.Errorf("rpc: open: %w", err)
	}
	n := &Node{
		limits:  limits,
		logger:  cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		methods: make(map[string]method),
		peers:   make(map[av.Addr]*peer),
		calls:   make(map[uint64]*call),
		workers: make(chan *servedCall),
		drained: make(chan struct{}),
	}
	onPeer := cfg.OnPeer
	cfg.OnPeer = func(event rxd.PeerEvent) {
		if event.Err == nil {
			n.sessionOpened(event.Peer)
		}
		if onPeer != nil {
			onPeer(event)
		}
	}
	cfg.TxDepth, cfg.RxDepth = noDepth, noDepth
	n.ep, err = rxd.Open(cfg)
	if err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	n.startReading()
	return n, nil
}

// Endpoint returns the node's endpoint, for its address vector, statistics and
// regions, and for reads, writes and atomics with Do. Its messages and its queues
// belong to the node.
func (n *Node) Endpoint() *rxd.Endpoint { return n.ep }

// Handle makes h serve a method from now on, in place of any earlier handler.
// It panics if h is nil or the name is longer than 255 bytes.
func (n *Node) Handle(name string, h Handler) {
	if h == nil {
		panic(fmt.Sprintf("rpc: the handler of method %q is nil", name))
	}
	if len(name) > maxMethod {
		panic(fmt.Sprintf("rpc: %v", longMethodError(name)))
	}
	n.mu.Lock()
	n.methods[name] = method{name, h}
	n.mu.Unlock()
	n.reader.keepReading()
}

func longMethodError(name string) error {
	return fmt.Errorf("the method's name has %d bytes, and at most %d are possible", len(name), maxMethod)
}

// Shutdown refuses new calls, waits until those in progress in both directions
// have been answered, says goodbye to each peer and closes the node. Meanwhile a
// running handler may still make calls under its own context. If ctx ends
// first, Shutdown closes the node at once and returns ctx's error.
func (n *Node) Shutdown(ctx context.Context) error {
	n.startDraining()
	var err error
	select {
	case <-n.drained:
		err = n.ep.Shutdown(ctx)
	case <-n.reader.exited:
		err = n.ep.Close()
	case <-ctx.Done():
		err = ctx.Err()
		_ = n.ep.Close() // the context's error says more
	}
	<-n.reader.exited
	return err
}

// Close closes the node at once. Its own calls fail with net.ErrClosed, and the
// contexts of its handlers end. It does not wait for the handlers to return.
func (n *Node) Close() error {
	n.startDraining()
	err := n.ep.Close()
	<-n.reader.exited
	return err
}

func (n *Node) startDraining() {
	n.mu.Lock()
	n.draining = true
	n.noteIfDrained()
	n.mu.Unlock()
	n.reader.keepReading()
}

// hold counts something that Shutdown waits for and that keeps p in the table.
func (n *Node) hold(p *peer) {
	n.unfinished++
	p.users++
}

// release undoes hold.
func (n *Node) release(p *peer) {
	n.unfinished--
	p.users--
	n.noteIfDrained()
}

func (n *Node) noteIfDrained() {
	if !n.draining || n.unfinished > 0 {
		return
	}
	select {
	case <-n.drained:
	default:
		close(n.drained)
	}
}
