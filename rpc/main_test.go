package rpc

import (
	"context"
	"errors"
	"testing"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/internal/testnet"
	"github.com/udpfab/udpfab/rxd"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// large is the size of a body that is lent.
const large = 200_000

// openNode returns a node that closes when the test ends, on loopback unless cfg
// has an address.
func openNode(t testing.TB, cfg rxd.Config, options ...Option) *Node {
	t.Helper()
	if cfg.Addr == "" {
		cfg.Addr = "127.0.0.1:0"
	}
	n, err := Open(cfg, options...)
	rxdtest.Must(t, err)
	t.Cleanup(func() { _ = n.Close() })
	return n
}

func echo(_ context.Context, r *Request) ([]byte, error) { return r.Body, nil }

// openServer returns a node that serves the method "echo".
func openServer(t testing.TB, options ...Option) *Node {
	t.Helper()
	n := openNode(t, rxd.Config{}, options...)
	n.Handle("echo", echo)
	return n
}

// A client is a node that calls one server.
type client struct {
	*Node
	t      testing.TB
	ctx    context.Context
	server av.Addr
}

func openClient(t testing.TB, server *Node, options ...Option) *client {
	t.Helper()
	return clientOf(t, openNode(t, rxd.Config{}, options...), server.ep)
}

func clientOf(t testing.TB, n *Node, server *rxd.Endpoint) *client {
	t.Helper()
	return &client{Node: n, t: t, ctx: rxdtest.Context(t), server: rxdtest.Handle(t, n.ep, server)}
}

func (c *client) try(ctx context.Context, method string, request []byte) error {
	_, err := c.Call(ctx, c.server, method, request, nil)
	return err
}

// begin makes a call on another goroutine.
func (c *client) begin(ctx context.Context, method string, request []byte) <-chan error {
	result := make(chan error, 1)
	go func() { result <- c.try(ctx, method, request) }()
	return result
}

func (c *client) wantEcho(size int) {
	c.t.Helper()
	request := rxdtest.Pattern(size, size)
	reply, err := c.Call(c.ctx, c.server, "echo", request, nil)
	rxdtest.Must(c.t, err)
	rxdtest.Same(c.t, reply, request)
}

// wantNotSent checks the error of a call that must be safe to repeat.
func wantNotSent(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) || !errors.Is(err, ErrNotSent) {
		t.Fatalf("got error %v, want %v with ErrNotSent", err, want)
	}
}

// wantMayHaveRun checks the error of a call that must not seem safe to repeat.
func wantMayHaveRun(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) || errors.Is(err, ErrNotSent) {
		t.Fatalf("got error %v, want %v without ErrNotSent", err, want)
	}
}

// A gate is a handler that echoes once it is opened, whatever its context does.
type gate struct {
	t       testing.TB
	arrived chan context.Context
	opened  context.Context
	open    func()
}

// addGate serves the method "gate".
func addGate(t testing.TB, n *Node) *gate {
	g := &gate{t: t, arrived: make(chan context.Context, 4096)}
	g.opened, g.open = context.WithCancel(t.Context())
	n.Handle("gate", func(ctx context.Context, r *Request) ([]byte, error) {
		g.arrived <- ctx
		<-g.opened.Done()
		return r.Body, nil
	})
	return g
}

// next waits for a call to arrive, and returns its handler's context.
func (g *gate) next() context.Context {
	g.t.Helper()
	return await(g.t, "a call to arrive", g.arrived)
}

func await[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-rxdtest.Context(t).Done():
		t.Fatalf("gave up waiting for %s", what)
	}
	return value
}

// sum adds up a count of each of the node's sessions.
func (n *Node) sum(count func(*Session) int) (total int) {
	for s := range n.host.Sessions {
		total += count(sessionOf(s))
	}
	return total
}

// eventually waits until the sum of a count is as wanted.
func (n *Node) eventually(t testing.TB, what string, want int, count func(*Session) int) {
	t.Helper()
	rxdtest.Eventually(t, what, func() bool { return n.sum(count) == want })
}

func unanswered(s *Session) int { return s.unanswered }

// wantNothingLeft waits until the nodes hold nothing of any call.
func wantNothingLeft(t testing.TB, nodes ...*Node) {
	t.Helper()
	for _, n := range nodes {
		n.eventually(t, "no call is left", 0, func(s *Session) int {
			return s.unanswered | s.started | s.serving | s.replying | s.buffered | s.inner.Streams().Len()
		})
		rxdtest.Eventually(t, "no handler is left", func() bool { return n.running.Load()|n.runningBytes.Load() == 0 })
	}
}
