package rxd_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

func listen(t *testing.T, cfg rxd.Config) *rxd.Endpoint {
	t.Helper()
	cfg.Addr = "127.0.0.1:0"
	e, err := rxd.Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	return e
}

func TestCloseEndsAWaitThatSpins(t *testing.T) {
	e := listen(t, rxd.Config{Spin: time.Hour})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	wait := inBackground(func() error {
		_, err := e.RxCQ().Wait(ctx, make([]cq.Entry, 1))
		return err
	})
	e.Close()
	if err := wait(); !errors.Is(err, net.ErrClosed) || ctx.Err() != nil {
		t.Fatalf("Wait returned %v, with its context at %v", err, ctx.Err())
	}
}

// Only a poll can make room, so calls that wait for none must not keep it from the lock.
func TestRetryingAfterErrAgainDoesNotStopProgress(t *testing.T) {
	const depth = 64
	a, b := listen(t, rxd.Config{TxDepth: depth}), listen(t, rxd.Config{})
	to, err := a.AV().Insert(b.LocalAddr())
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	var senders sync.WaitGroup
	defer senders.Wait()
	defer cancel()
	for range 8 {
		senders.Go(func() {
			for ctx.Err() == nil {
				if err := a.Inject(to, nil); err != nil && !errors.Is(err, rxd.ErrAgain) {
					t.Error(err)
					return
				}
			}
		})
	}
	for i := range 5 * depth {
		if _, _, err := b.Recv(ctx, nil); err != nil {
			t.Fatalf("message %d: %v", i, err)
		}
	}
}

func TestWaitDrivesAnEndpointThatAnotherSpinnerLeaves(t *testing.T) {
	q := cq.New(0)
	cfg := rxd.Config{TxCQ: q, RxCQ: q, ManualProgress: true, Spin: time.Hour}
	a, b := listen(t, cfg), listen(t, cfg)
	to, err := a.AV().Insert(b.LocalAddr())
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	first, leave := context.WithCancel(ctx)
	received := inBackground(func() error {
		_, _, err := b.Recv(first, nil)
		return err
	})
	var entries [1]cq.Entry
	waited := inBackground(func() error {
		_, err := q.Wait(ctx, entries[:])
		return err
	})
	leave()
	if err := received(); !errors.Is(err, rxd.ErrCanceled) {
		t.Fatalf("Recv returned %v", err)
	}
	if _, err := a.Post(rxd.Op{Kind: rxd.OpSend, Peer: to}); err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(waited(), entries[0].Err); err != nil {
		t.Fatal(err)
	}
}

func TestSimTriggerDuringGoodbyeStartsNothing(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 1)
	b.crash() // so that the goodbye takes a while
	var c cq.Counter
	if _, err := a.PostAfter(&c, 1, rxd.Op{Kind: rxd.OpSend, Peer: a.handle(a)}); err != nil {
		t.Fatal(err)
	}
	n.After(time.Millisecond, func() { c.Add(1) })
	a.shutDown()
	if err := a.next().Err; !errors.Is(err, net.ErrClosed) || !errors.Is(err, rxd.ErrNotSent) {
		t.Errorf("the send ended with %v", err)
	}
}

// A Discard ends with the first bytes of its message, whichever of the two came first.
func TestSimDiscardThatWasPostedFirstDropsOneMessage(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 1)
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Discard})
	passed := 0
	n.Hook = func(d *sim.Datagram) bool {
		passed += len(d.Data)
		return passed < 8000
	}
	a.post(rxd.Op{Kind: rxd.OpSend, Peer: a.handle(b), Buf: simBytes()[:60_000]})
	n.Run(10 * time.Millisecond)
	if got := b.poll(); len(got) != 1 || got[0].Err != nil || got[0].Len != 60_000 {
		t.Fatalf("with a part of its message there, the Discard made the entries %+v", got)
	}
	a.crash()
	n.Hook = nil
	n.Run(2 * simTimeout)
	n.open(rxd.Config{}).delivers(b, 100)
}
