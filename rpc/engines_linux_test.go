package rpc

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/rxd"
)

// openAt returns a node that lasts for the test.
func openAt(t *testing.T, addr string) *Node {
	t.Helper()
	n, err := Open(rxd.Config{Addr: addr})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = n.Close() })
	return n
}

func handleAt(t *testing.T, n *Node, addr netip.AddrPort) av.Addr {
	t.Helper()
	h, err := n.Endpoint().AV().Insert(addr)
	if err != nil {
		t.Fatal(err)
	}
	return h
}

func countServingEngines(n *Node) int {
	engines := make(map[session.Engine]bool)
	for s := range n.host.Sessions {
		engines[s.Engine()] = true
	}
	return len(engines)
}

func TestCallsSpreadAndKeepTheirPeer(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(9))
	server, client := openAt(t, "127.0.0.1:0"), openAt(t, "127.0.0.1:0")
	to, from := handleAt(t, client, server.Endpoint().LocalAddr()), handleAt(t, server, client.Endpoint().LocalAddr())
	region, err := client.Endpoint().RegisterFor(to, []byte("memory"), rxd.RemoteRead)
	if err != nil {
		t.Fatal(err)
	}
	server.Handle("read", func(ctx context.Context, r *Request) ([]byte, error) {
		if r.Peer != from {
			return nil, errors.New("the caller is not known by its inserted handle")
		}
		buf := make([]byte, 6)
		_, err := server.Endpoint().Do(ctx, rxd.Op{Kind: rxd.OpRead, Peer: r.Peer, Key: region.Key(), Buf: buf})
		return buf, err
	})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for range 32 {
		wg.Go(func() {
			for left := 20; left > 0; {
				if reply, err := client.Call(ctx, to, "read", nil, nil); string(reply) != "memory" {
					t.Errorf("with %d engines, a call gave %q and %v", countServingEngines(server), reply, err)
					return
				}
				if countServingEngines(server) >= 4 {
					left--
				}
			}
		})
	}
	wg.Wait()
	if err := client.Endpoint().AV().Remove(to); err != nil {
		t.Fatal(err)
	}
	if _, err := client.Call(ctx, to, "read", nil, nil); !errors.Is(err, av.ErrUnknown) {
		t.Errorf("a call to a removed handle gave %v", err)
	}
}

func TestANewNodeTakesOverWhileTheOldDrains(t *testing.T) {
	old, client := openAt(t, "127.0.0.1:0"), openAt(t, "127.0.0.1:0")
	addr := old.Endpoint().LocalAddr()
	to := handleAt(t, client, addr)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	running, finish := make(chan struct{}), make(chan struct{})
	old.Handle("who", func(context.Context, *Request) ([]byte, error) {
		close(running)
		<-finish
		return []byte("old"), nil
	})
	var wg sync.WaitGroup
	var shutDown atomic.Bool
	call := func(want string) {
		if reply, err := client.Call(ctx, to, "who", nil, nil); string(reply) != want {
			t.Errorf("a call gave %q and %v, want %q", reply, err, want)
		}
	}
	wg.Go(func() { call("old") })
	<-running
	wg.Go(func() { shutDown.Store(old.Shutdown(ctx) == nil) })

	next, err := Open(rxd.Config{Addr: addr.String()})
	for ; err != nil && ctx.Err() == nil; time.Sleep(time.Millisecond) {
		next, err = Open(rxd.Config{Addr: addr.String()})
	}
	if err != nil {
		t.Fatal(err)
	}
	defer next.Close()
	next.Handle("who", func(context.Context, *Request) ([]byte, error) { return []byte("new"), nil })
	call("new")
	close(finish)
	wg.Wait()
	call("new")
	if !shutDown.Load() {
		t.Error("the old node's Shutdown failed")
	}
}
