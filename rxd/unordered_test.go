package rxd_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// exposedTo returns the start of an operation by peer on a new region of e's, and the region's memory.
func (e *simNode) exposedTo(peer *simNode, size int) (rxd.Op, []byte) {
	mem := make([]byte, size)
	region, err := e.Register(mem, rxd.RemoteRead|rxd.RemoteWrite)
	if err != nil {
		e.net.t.Fatal(err)
	}
	return rxd.Op{Peer: peer.handle(e), Key: region.Key()}, mem
}

func TestSimUnorderedPassesLargeTransfers(t *testing.T) {
	for _, large := range []rxd.Op{
		{Kind: rxd.OpWrite}, {Kind: rxd.OpRead},
		{Kind: rxd.OpWrite, Flags: rxd.Unordered}, {Kind: rxd.OpRead, Flags: rxd.Unordered},
	} {
		n := newSimNet(t)
		n.Faults.Limit.Rate = 1e9
		a, b := n.pair()
		target, _ := b.exposedTo(a, 8<<20)
		large.Peer, large.Key, large.Buf, large.ID = target.Peer, target.Key, make([]byte, 8<<20), 1
		a.post(large)
		n.Run(10 * time.Millisecond)
		for _, small := range []rxd.Op{
			{Kind: rxd.OpSend, Buf: make([]byte, 64)},
			{Kind: rxd.OpRead, Key: target.Key, Buf: make([]byte, 8<<10)},
			{Kind: rxd.OpWrite, Key: target.Key, Buf: make([]byte, 8<<10)},
			{Kind: rxd.OpFetch, Key: target.Key, Datatype: rxd.Uint64, AtomicOp: rxd.AtomicRead},
		} {
			small.Peer, small.Flags = target.Peer, rxd.Unordered
			start := n.Now()
			a.post(small)
			if first, took := a.succeeds(1), n.Now().Sub(start); first.ID != 0 || took > 2*time.Millisecond {
				t.Errorf("a small %v took %v beside a large %v with the flags %v", small.Kind, took, large.Kind, large.Flags)
			}
		}
		a.succeeds(1)
	}
}

func TestSimUnorderedPassesMessagesOutOfCredit(t *testing.T) {
	n := newSimNet(t)
	a, b := n.open(rxd.Config{}), n.open(rxd.Config{MaxUnexpected: 1})
	for range 1000 {
		a.send(b, simBytes()[:1000])
	}
	n.Run(time.Second)
	a.poll()

	write, mem := b.exposedTo(a, 100_000)
	write.Kind, write.Flags, write.Buf = rxd.OpWrite, rxd.Unordered, simBytes()[:len(mem)]
	a.post(write, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Unordered | rxd.Tagged, Peer: write.Peer, Buf: []byte("alive")})
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Alloc})
	a.succeeds(2)
	if got := b.succeeds(1); string(got.Buf) != "alive" || !bytes.Equal(mem, write.Buf) {
		t.Errorf("received %q, or the write is wrong", got.Buf)
	}
}

func TestSimUnorderedMixKeepsUpWithWrites(t *testing.T) {
	const depth, count, size = 32, 640, 8 << 10
	timeOf := func(kinds ...rxd.Kind) time.Duration {
		n := newSimNet(t)
		n.Faults = sim.Faults{Delay: 5 * time.Millisecond}
		a, b := n.pair()
		op, _ := b.exposedTo(a, size)
		op.Flags, op.Buf = rxd.Unordered, make([]byte, size)
		for i := range count {
			if i >= depth {
				a.succeeds(1)
			}
			op.Kind = kinds[i%len(kinds)]
			a.post(op)
		}
		a.succeeds(depth)
		return n.Elapsed()
	}
	if writes, mix := timeOf(rxd.OpWrite), timeOf(rxd.OpWrite, rxd.OpRead); mix > writes*10/9 {
		t.Errorf("the mix took %v, and writes alone %v", mix, writes)
	}
}

func TestSimCancelStopsUnorderedBytes(t *testing.T) {
	for _, kind := range []rxd.Kind{rxd.OpSend, rxd.OpWrite, rxd.OpRead} {
		n := newSimNet(t)
		n.Faults.Limit.Rate = 1e9
		a, b := n.pair()
		op, _ := b.exposedTo(a, 8<<20)
		op.Kind, op.Flags, op.Buf, op.ID = kind, rxd.Unordered, make([]byte, 8<<20), 1
		if kind == rxd.OpSend {
			op.Key = 0
		}
		b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc})
		a.post(op)
		n.Run(10 * time.Millisecond)
		sent := func() uint64 { return a.Stats().BytesSent + b.Stats().BytesSent }
		before := sent()
		a.Cancel(1)
		if err := a.next().Err; !errors.Is(err, rxd.ErrCanceled) {
			t.Fatalf("%v ended with %v", kind, err)
		}
		n.Run(time.Second)
		if after := sent() - before; before < 500_000 || after > 100_000 {
			t.Errorf("%v: %d bytes were sent before Cancel, and %d after", kind, before, after)
		}
	}
}
