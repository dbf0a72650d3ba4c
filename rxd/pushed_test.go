package rxd_test

import (
	"errors"
	"testing"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

const (
	pushedSize = 256 << 10
	pushedTrip = time.Millisecond
)

// pushingPair returns endpoints whose credit and window have grown to hold a large message.
func pushingPair(t *testing.T) (n *simNet, a, b *simNode) {
	n = newSimNet(t)
	n.Faults.Delay = pushedTrip / 2
	a, b = n.pair()
	for range 10 {
		a.delivers(b, pushedSize)
	}
	return n, a, b
}

func TestLoneLargeMessageTakesOneWay(t *testing.T) {
	n, a, b := pushingPair(t)
	began, before := n.Now(), b.Stats().PacketsSent
	a.delivers(b, pushedSize)
	if took := n.Now().Sub(began); took > pushedTrip*5/4 {
		t.Errorf("it was confirmed after %v, on a round trip of %v", took, pushedTrip)
	}
	if back := b.Stats().PacketsSent - before; back > 2 {
		t.Errorf("%d packets came back", back)
	}
}

func TestPushedMessageWaitsForItsReceive(t *testing.T) {
	n, a, b := pushingPair(t)
	a.send(b, simBytes()[:pushedSize])
	n.Run(time.Second)
	if entries, held := a.poll(), b.Stats().Unexpected; len(entries) > 0 || held < pushedSize {
		t.Fatalf("the send has %d entries, and the peer holds %d bytes", len(entries), held)
	}
	// It has left the reserved share alone.
	a.send(b, simBytes()[:60_000])
	a.send(b, simBytes()[:60_000])
	a.succeeds(2)
	b.receives(simBytes()[:pushedSize])
	a.succeeds(1)
}

func TestPushedMessageCanBeWithdrawn(t *testing.T) {
	n, a, b := pushingPair(t)
	a.post(rxd.Op{Kind: rxd.OpSend, ID: 7, Peer: a.handle(b), Buf: simBytes()[:pushedSize]})
	n.Run(time.Second)
	if held := b.Stats().Unexpected; held < pushedSize {
		t.Fatalf("the peer holds only %d bytes", held)
	}
	a.Cancel(7)
	if err := a.next().Err; !errors.Is(err, rxd.ErrCanceled) {
		t.Fatal(err)
	}
	b.holdsNothing()
	a.delivers(b, 10)
}
