package rpc

import (
	"context"
	"errors"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func beginShutdown(t *testing.T, n *Node) <-chan error {
	ctx, result := rxdtest.Context(t), make(chan error, 1)
	go func() { result <- n.Shutdown(ctx) }()
	rxdtest.Eventually(t, "it is draining", n.draining.Load)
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
			wantMayHaveRun(t, context.Cause(c.Context()), net.ErrClosed)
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

func TestIdleNodesKeepNoWorkers(t *testing.T) {
	events := make(chan rxd.PeerEvent, 8)
	server := openNode(t, rxd.Config{OnPeer: func(e rxd.PeerEvent) { events <- e }})
	server.Handle("echo", echo)
	c := openClient(t, server)
	c.wantEcho(1)
	rxdtest.Must(t, await(t, "the application's own OnPeer", events).Err)
	stacks := make([]byte, 1<<20)
	rxdtest.Eventually(t, "the workers have gone", func() bool {
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "(*crew).work")
	})
	c.wantEcho(1)
}

func TestNodeThatOnlyCallsStillRefuses(t *testing.T) {
	server := openServer(t)
	c := openClient(t, server)
	for range 3 {
		c.wantEcho(1)
	}
	c.mu.Lock()
	c.startedBy = time.Now().Add(10 * time.Millisecond)
	c.mu.Unlock()
	wantNotSent(t, clientOf(t, server, c.ep).try(c.ctx, "echo", nil), ErrUnknownMethod)
}

func TestCallWaitsForItsHandler(t *testing.T) {
	server := openNode(t, rxd.Config{})
	c := openClient(t, server)
	small, long := c.begin(c.ctx, "echo", nil), c.begin(c.ctx, "echo", make([]byte, large))
	absent := c.begin(c.ctx, "absent", nil)
	server.eventually(t, "the calls wait", 3, func(s *Session) int { return s.serving })
	server.Handle("first", echo)
	server.Handle("echo", echo)
	rxdtest.Must(t, errors.Join(<-small, <-long))
	wantNotSent(t, <-absent, ErrUnknownMethod)
	wantNothingLeft(t, c.Node, server)
}

func TestShutdownRefusesACallThatWaitsForItsHandler(t *testing.T) {
	server := openNode(t, rxd.Config{})
	c := openClient(t, server)
	result := c.begin(c.ctx, "echo", nil)
	server.eventually(t, "the call waits", 1, func(s *Session) int { return s.serving })
	rxdtest.Must(t, server.Shutdown(c.ctx))
	wantNotSent(t, <-result, ErrNotSent)
}

func TestClosedPortFailsACallAtOnce(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux's link reads ICMP errors")
	}
	server := openServer(t)
	c := clientOf(t, openNode(t, rxd.Config{PeerTimeout: time.Hour}), server.ep)
	rxdtest.Must(t, server.Close())
	wantNotSent(t, c.try(c.ctx, "echo", nil), rxd.ErrUnreachable)
}

func TestCallThatHasNotRunCountsOnce(t *testing.T) {
	server := openServer(t)
	g, c := addGate(t, server), openClient(t, server)
	result := c.begin(c.ctx, "gate", nil)
	g.next()
	stopped := beginShutdown(t, server)
	wantNotSent(t, c.try(c.ctx, "echo", nil), ErrShutdown) // That takes two attempts.
	g.open()
	rxdtest.Must(t, errors.Join(<-result, <-stopped))
	ended, cancel := context.WithCancel(c.ctx)
	cancel()
	wantNotSent(t, c.try(ended, "echo", nil), context.Canceled) // That gets no session.

	counts, want := observe.CountEndpoint(c.ep), [len(observe.Outcomes)]uint64{observe.Refused: 1, observe.Canceled: 1}
	if got := counts.Of(observe.Client, observe.MethodOf(observe.Client, "echo")).Outcomes; got != want {
		t.Errorf("the outcomes %v are counted as %v, want %v", observe.Outcomes, got, want)
	}
}

func TestShutdownLeavesNoCallInDoubt(t *testing.T) {
	for range 10 {
		server := openServer(t)
		var ran, succeeded atomic.Int64
		server.Handle("count", func(context.Context, *Request) ([]byte, error) { ran.Add(1); return nil, nil })
		c := openClient(t, server)
		var callers sync.WaitGroup
		for range 32 {
			callers.Go(func() {
				err := c.try(c.ctx, "count", nil)
				for ; err == nil; err = c.try(c.ctx, "count", nil) {
					succeeded.Add(1)
				}
				if !errors.Is(err, ErrNotSent) {
					t.Errorf("a call is in doubt: %v", err)
				}
			})
		}
		rxdtest.Eventually(t, "calls succeed", func() bool { return succeeded.Load() > 200 })
		rxdtest.Must(t, server.Shutdown(c.ctx))
		callers.Wait()
		if ran.Load() != succeeded.Load() {
			t.Fatalf("%d calls ran, and %d succeeded", ran.Load(), succeeded.Load())
		}
	}
}

func TestSessionTellsOfItsEnd(t *testing.T) {
	server := openServer(t)
	c := openClient(t, server)
	reply, err := c.CallWith(c.ctx, c.server, "echo", nil, nil, CallOptions{})
	rxdtest.Must(t, errors.Join(err, reply.Session.Context().Err()))
	if local, remote := reply.Session.Addrs(); local != c.ep.LocalAddr() || remote != server.ep.LocalAddr() {
		t.Errorf("the session is from %v to %v", local, remote)
	}
	rxdtest.Must(t, server.Shutdown(c.ctx))
	await(t, "the session to end", reply.Session.Context().Done())
	wantMayHaveRun(t, mayHaveRun{context.Cause(reply.Session.Context())}, rxd.ErrUnreachable)
}
