package main

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

func Example() {
	main()
	// Output:
	// 1ms: "slept 1ms", <nil>
	// 1h: "", operation canceled: context deadline exceeded
	// soon: "", time: invalid duration "soon"
}

func start(t *testing.T, h handler) (*client, *rxdtest.Pair) {
	p := rxdtest.Loopback(t, rxd.Config{})
	go serve(p.B.Endpoint, h)
	return &client{ep: p.A.Endpoint, server: p.A.Peer}, p
}

func TestCallsRunAtOnce(t *testing.T) {
	const calls = 200
	var arrived, done sync.WaitGroup
	arrived.Add(calls)
	c, p := start(t, func(_ context.Context, request []byte) ([]byte, error) {
		arrived.Done()
		arrived.Wait()
		return request, nil
	})
	for i := range calls {
		done.Go(func() {
			request := rxdtest.Pattern(i, i*i*3)
			if reply, err := c.call(p.A.Ctx, request); err != nil || string(reply) != string(request) {
				t.Errorf("call %d got %d bytes: %v", i, len(reply), err)
			}
		})
	}
	done.Wait()
}

func TestLateReplyIsDropped(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	late := make(chan struct{})
	c, p := start(t, func(context.Context, []byte) ([]byte, error) {
		cancel()
		<-late
		return make([]byte, 50_000), nil
	})
	if _, err := c.call(ctx, nil); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	close(late)
	rxdtest.Eventually(t, "the reply has come and gone", func() bool {
		s := p.A.Stats()
		return s.BytesReceived > 50_000 && s.Unexpected == 0
	})
}

func TestCallFailsWithItsServer(t *testing.T) {
	arrived := make(chan struct{})
	c, p := start(t, func(context.Context, []byte) ([]byte, error) {
		close(arrived)
		<-t.Context().Done()
		return nil, nil
	})
	c.ep = rxdtest.Open(t, rxd.Config{Addr: "127.0.0.1:0", AV: p.A.AV(), PeerTimeout: time.Second})
	go func() {
		<-arrived
		p.B.Close()
	}()
	if _, err := c.call(p.A.Ctx, nil); !errors.Is(err, rxd.ErrUnreachable) {
		t.Fatal(err)
	}
}
