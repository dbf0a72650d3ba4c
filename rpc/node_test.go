package rpc

import (
	"context"
	"errors"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func beginShutdown(t *testing.T, n *Node) <-chan error {
	ctx, result := rxdtest.Context(t), make(chan error, 1)
	go func() { result <- n.Shutdown(ctx) }()
	n.eventually(t, "it is draining", func() bool { return n.draining })
	return result
}

func TestShutdownDrains(t *testing.T) {
	server := openServer(t)
	backend := clientOf(t, server, openServer(t).ep)
	g, c := addGate(t, server), openClient(t, server)
	server.Handle("forward", func(ctx context.Context, r *Request) ([]byte, error) {
		g.arrived <- ctx
		<-g.opened.Done()
		return server.Call(ctx, backend.server, "echo", r.Body, nil)
	})
	results := []<-chan error{c.begin(c.ctx, "gate", nil), c.begin(c.ctx, "gate", make([]byte, large)), c.begin(c.ctx, "forward", nil)}
	for range results {
		g.next()
	}

	stopped := beginShutdown(t, server)
	wantNotSent(t, c.try(c.ctx, "echo", nil), ErrShutdown)
	wantNotSent(t, backend.try(c.ctx, "echo", nil), net.ErrClosed)
	g.open()
	for _, result := range append(results, stopped) {
		rxdtest.Must(t, <-result)
	}
}

func TestShutdownWaitsForOwnCalls(t *testing.T) {
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	result := c.begin(c.ctx, "gate", make([]byte, large))
	g.next()
	stopped := beginShutdown(t, c.Node)
	g.open()
	rxdtest.Must(t, errors.Join(<-result, <-stopped))
	wantNothingLeft(t, server)
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	result := c.begin(c.ctx, "gate", nil)
	served := g.next()
	ctx, cancel := context.WithTimeout(c.ctx, 10*time.Millisecond)
	defer cancel()
	wantMayHaveRun(t, server.Shutdown(ctx), context.DeadlineExceeded)
	wantMayHaveRun(t, served.Err(), context.Canceled)
	wantMayHaveRun(t, <-result, rxd.ErrUnreachable)
}

func TestCloseEndsCallsAtBothEnds(t *testing.T) {
	for name, closeNode := range map[string]func(*Node) error{
		"node":     (*Node).Close,
		"endpoint": func(n *Node) error { return n.Endpoint().Close() },
	} {
		t.Run(name, func(t *testing.T) {
			server := openServer(t)
			g, c := addGate(t, server), openClient(t, server, MaxCallsPerPeer(1))
			running := c.begin(c.ctx, "gate", nil)
			served := g.next()
			waiting := c.begin(c.ctx, "gate", nil)
			rxdtest.Must(t, closeNode(c.Node))
			wantMayHaveRun(t, <-running, net.ErrClosed)
			wantNotSent(t, <-waiting, net.ErrClosed)
			wantNotSent(t, c.try(c.ctx, "echo", nil), net.ErrClosed)
			wantNotSent(t, c.try(c.ctx, "echo", make([]byte, large)), net.ErrClosed)
			await(t, "the handler's context to end", served.Done())
			wantMayHaveRun(t, c.Shutdown(c.ctx), net.ErrClosed)
			g.open()
			wantNothingLeft(t, server)
		})
	}
}

func TestFirstCallReachesARestartedServer(t *testing.T) {
	server := openServer(t)
	c, addr := openClient(t, server), server.ep.LocalAddr().String()
	for range 5 {
		c.wantEcho(1)
		c.wantEcho(1)
		rxdtest.Must(t, server.Shutdown(c.ctx))
		rxdtest.Eventually(t, "the client has had the goodbye", func() bool { return c.ep.Stats().Peers == 0 })
		server = openNode(t, rxd.Config{Addr: addr})
		server.Handle("echo", echo)
	}
}

func TestIdleNodesKeepNoPeersOrWorkers(t *testing.T) {
	events := make(chan rxd.PeerEvent, 8)
	server := openNode(t, rxd.Config{OnPeer: func(e rxd.PeerEvent) { events <- e }})
	server.Handle("echo", echo)
	c := openClient(t, server)
	c.wantEcho(1)
	rxdtest.Must(t, await(t, "the application's own OnPeer", events).Err)
	for _, n := range []*Node{c.Node, server} {
		n.eventually(t, "the peer is let go", func() bool { return len(n.peers) == 0 && n.sweeper == nil })
	}
	stacks := make([]byte, 1<<20)
	rxdtest.Eventually(t, "the workers have gone", func() bool {
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "(*Node).work")
	})
	c.wantEcho(1)
}

func TestNodeThatOnlyCallsStillRefuses(t *testing.T) {
	server := openServer(t)
	c := openClient(t, server)
	for range 3 {
		c.wantEcho(1)
	}
	wantNotSent(t, clientOf(t, server, c.ep).try(c.ctx, "echo", nil), ErrUnknownMethod)
}
