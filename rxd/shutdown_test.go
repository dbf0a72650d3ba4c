package rxd_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// beginShutdown calls Shutdown, and returns a function that checks that it succeeds within limit.
func (e *simNode) beginShutdown() (endsWithin func(limit time.Duration)) {
	pending := errors.New("it has not returned")
	result := pending
	e.net.Go(10*simTimeout, func() { _, _ = e.Post() }, func(ctx context.Context) { result = e.Shutdown(ctx) })
	return func(limit time.Duration) {
		e.net.t.Helper()
		e.net.RunUntil(func() bool { return !errors.Is(result, pending) }, limit)
		if result != nil {
			e.net.t.Fatalf("at %v, Shutdown: %v", e.net.Elapsed(), result)
		}
	}
}

// largeTransfers readies b for a large operation of each kind, and returns those.
func largeTransfers(a, b *simNode, size int) map[string]rxd.Op {
	region, err := b.Register(make([]byte, size), rxd.RemoteRead|rxd.RemoteWrite)
	rxdtest.Must(a.net.t, err)
	b.post(rxd.Op{Kind: rxd.OpRecv, Buf: make([]byte, size)})
	buf := make([]byte, size)
	return map[string]rxd.Op{
		"send":  {Kind: rxd.OpSend, ID: 1, Peer: a.handle(b), Buf: buf},
		"read":  {Kind: rxd.OpRead, ID: 1, Peer: a.handle(b), Buf: buf, Key: region.Key()},
		"write": {Kind: rxd.OpWrite, ID: 1, Peer: a.handle(b), Buf: buf, Key: region.Key()},
	}
}

func TestSimCancelWhileThePeerShutsDown(t *testing.T) {
	for _, kind := range []string{"send", "read"} {
		t.Run(kind, func(t *testing.T) {
			n := newSimNet(t)
			n.Faults.Limit.Rate = 1e7
			a, b := n.pair()
			a.post(largeTransfers(a, b, 4<<20)[kind])
			n.Run(20 * time.Millisecond)
			endsWithin := b.beginShutdown()
			n.Run(20 * time.Millisecond)
			a.send(b, nil) // The Abort must get past it.
			if a.Cancel(1) != 1 {
				t.Fatal("the transfer was over too soon")
			}
			endsWithin(time.Second)
		})
	}
}

func TestSimShutdownOutlastsTheTimeoutForATransferThatMoves(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Limit.Rate = 3e5
	a, b := n.pair()
	a.post(largeTransfers(a, b, 1<<20)["send"])
	n.Run(time.Second)
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged})
	endsWithin := b.beginShutdown()
	a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: a.handle(b)})
	endsWithin(5 * simTimeout)
	a.succeeds(2)
	if n.Elapsed() < 2*simTimeout {
		t.Errorf("the transfer took only %v", n.Elapsed())
	}
}

func TestSimEndlessReadsDoNotHoldShutdownUp(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Limit.Rate = 1e8
	a, b := n.pair()
	read := largeTransfers(a, b, 100_000)["read"]
	a.post(read, read, read)
	var again func()
	again = func() {
		for _, e := range a.poll() {
			if e.Err == nil {
				a.post(read)
			}
		}
		n.After(time.Millisecond, again)
	}
	again()
	n.Run(50 * time.Millisecond)
	b.beginShutdown()(time.Second)
}

func TestSimPeersThatWaitForEachOthersReceivesShutDown(t *testing.T) {
	for name, op := range map[string]rxd.Op{
		"large":     {Kind: rxd.OpSend, Buf: make([]byte, 1<<20)},
		"confirmed": {Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, Buf: make([]byte, 60_000)},
	} {
		for _, arrived := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/arrived=", arrived), func(t *testing.T) {
				const count = 400 // This is more than the credit lets a peer announce.
				n := newSimNet(t)
				a, b := n.open(rxd.Config{MaxUnexpected: 1}), n.open(rxd.Config{MaxUnexpected: 1})
				a.delivers(b, 1)
				toA, toB := op, op
				toA.Peer, toB.Peer = b.handle(a), a.handle(b)
				for range count {
					a.post(toB)
					b.post(toA)
				}
				if arrived {
					n.Run(time.Second)
				}
				aEndsWithin, bEndsWithin := a.beginShutdown(), b.beginShutdown()
				aEndsWithin(time.Second)
				bEndsWithin(time.Second)
				wantErrorSaying(t, a.next().Err, rxd.ErrUnreachable, "is shutting down")
			})
		}
	}
}

func TestSimShutdownDoesNotWaitForAMessageWithoutAReceive(t *testing.T) {
	for name, receive := range map[string]rxd.Op{
		"cancelled": {Kind: rxd.OpRecv, ID: 1, Buf: make([]byte, 8<<20)},
		"claimed":   {Kind: rxd.OpRecv, ID: 1, Flags: rxd.Peek | rxd.Claim},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(t)
			n.Faults.Limit.Rate = 1e7
			a, b := n.pair()
			a.send(b, make([]byte, 8<<20))
			n.Run(20 * time.Millisecond)
			b.post(receive)
			n.Run(20 * time.Millisecond)
			b.Cancel(1)
			b.beginShutdown()(100 * time.Millisecond)
			wantErrorSaying(t, a.next().Err, rxd.ErrUnreachable, "is shutting down")
		})
	}
}

func TestSimShutdownRefusesAClaimedMessageThatIsStillArriving(t *testing.T) {
	n := newSimNet(t)
	n.Faults.Limit.Rate = 1e7
	a, b := n.pair()
	a.delivers(b, 1)
	a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, Peer: a.handle(b), Buf: make([]byte, 60_000)})
	b.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.DeliveryComplete, Peer: b.handle(a), Buf: make([]byte, 60_000)})
	n.Run(20 * time.Millisecond)
	for _, e := range []*simNode{a, b} {
		e.post(rxd.Op{Kind: rxd.OpRecv, ID: 1, Flags: rxd.Peek | rxd.Claim})
		if err := e.next().Err; err != nil {
			t.Fatal(err)
		}
	}
	aEndsWithin, bEndsWithin := a.beginShutdown(), b.beginShutdown()
	aEndsWithin(time.Second)
	bEndsWithin(time.Second)
	wantErrorSaying(t, a.next().Err, rxd.ErrUnreachable, b.LocalAddr().String())
}
