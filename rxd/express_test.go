package rxd_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/testnet/sim"
	"github.com/udpfab/udpfab/rxd"
)

// Small sends and simple receives take a shorter path than other operations.
// These tests mix the two kinds, and check that the guarantees hold across them.

// A tracked is an accepted operation. Its ID is its index in its ledger.
type tracked struct {
	op       rxd.Op
	message  []byte // of a send, whose own buffer is overwritten once it is free
	entry    *cq.Entry
	canceled bool
}

func (x *tracked) err() error {
	if x.entry == nil {
		return nil
	}
	return x.entry.Err
}

// A ledger follows the operations of one endpoint, all in one direction.
type ledger struct {
	*simNode
	depth   int
	ops     []*tracked
	order   []*tracked // as their entries came
	silent  int        // operations that have had no entry, and need have none
	counter cq.Counter
}

// postSome posts what there is room for, and checks that room against the depth.
func (l *ledger) postSome(ops []rxd.Op) {
	t := l.net.t
	for i := range ops {
		ops[i].ID = uint64(len(l.ops) + i)
	}
	n, err := l.Post(ops...)
	for _, op := range ops[:n] {
		x := &tracked{op: op}
		l.ops = append(l.ops, x)
		if op.Kind == rxd.OpSend {
			x.message = append(bytes.Join(op.Bufs, nil), op.Buf...)
		}
		if op.Flags&rxd.Inject != 0 {
			clear(op.Buf)
		}
		if op.Flags&rxd.Silent != 0 {
			l.silent++
		}
	}
	most := len(l.ops) - len(l.order)
	if err != nil && (!errors.Is(err, rxd.ErrAgain) || most < l.depth) || most-l.silent > l.depth {
		t.Fatalf("with %d to %d of %d pending, Post returned %v", most-l.silent, most, l.depth, err)
	}
}

// collect reads the entries that are there.
func (l *ledger) collect() {
	for _, entry := range l.poll() {
		x := l.ops[entry.ID]
		if x.entry != nil || entry.Context != x.op.Context || x.canceled != errors.Is(entry.Err, rxd.ErrCanceled) {
			l.net.t.Fatalf("entry %+v for an operation with context %v, cancelled: %v, and the earlier entry %+v",
				entry, x.op.Context, x.canceled, x.entry)
		}
		if x.op.Flags&rxd.Silent != 0 {
			l.silent--
		}
		if x.op.Kind == rxd.OpSend {
			clear(x.op.Buf)
		}
		x.entry, l.order = &entry, append(l.order, x)
	}
}

// cancelOne cancels one of the latest operations, which may have ended.
func (l *ledger) cancelOne() {
	if len(l.ops) == 0 {
		return
	}
	l.collect()
	x := l.ops[len(l.ops)-1-l.net.Rand.IntN(min(len(l.ops), 100))]
	n := l.Cancel(x.op.ID)
	if pending := x.entry == nil; n > 1 || (n == 1) != pending && (!pending || x.op.Flags&rxd.Silent == 0) {
		l.net.t.Fatalf("Cancel found %d operations for one with the entry %+v", n, x.entry)
	}
	x.canceled = x.canceled || n == 1
}

var expressSizes = []int{0, 1, 2, 8, 64, 126, 127, 128, 129, 500, 1023, 1024, 1025, 3000}

const expressMaxSize = 3000

// sends returns a batch, in which neighbours are mostly alike.
func (l *ledger) sends(to av.Addr) (ops []rxd.Op) {
	r := l.net.Rand
	var like rxd.Op
	var size, kind int
	for i, change := 0, 1+r.IntN(60); i < change+r.IntN(150); i++ {
		if i == 0 || r.IntN(change) == 0 {
			like, size, kind = rxd.Op{Kind: rxd.OpSend, Peer: to}, expressSizes[r.IntN(len(expressSizes))], r.IntN(24)
			if r.IntN(4) == 0 {
				like.Flags, like.Tag = rxd.Tagged, r.Uint64N(3)
			}
			if r.IntN(6) == 0 {
				like.Flags, like.Data = like.Flags|rxd.HasData, r.Uint64N(3)
			}
		}
		op := like
		op.Buf = bytes.Clone(simBytes()[r.IntN(1<<20):][:size])
		switch kind {
		case 0:
			op.Flags |= rxd.DeliveryComplete
		case 1:
			op.Counter = &l.counter
		case 2:
			op.Buf, op.Bufs = nil, [][]byte{op.Buf[:size/2], op.Buf[size/2:]}
		case 3, 4:
			op.Flags |= rxd.Inject | rxd.Silent
		case 5, 6:
			op.Flags |= rxd.Inject
		case 7, 8:
			op.Flags |= rxd.More
		}
		if r.IntN(3) == 0 {
			op.Context = r.Int()
		}
		ops = append(ops, op)
	}
	return ops
}

// receiveBatch returns n receives that match any message that is tagged, or any that is not.
func (l *ledger) receiveBatch(from av.Addr, tagged bool, n int) []rxd.Op {
	r := l.net.Rand
	ops, rarity := make([]rxd.Op, n), 4+r.IntN(200)
	for i := range ops {
		op := &ops[i]
		op.Kind, op.Buf = rxd.OpRecv, make([]byte, expressMaxSize)
		switch r.IntN(rarity) {
		case 0:
			op.Peer = from
		case 1:
			op.Flags, op.Buf = rxd.Alloc, nil
		case 2:
			op.Buf = op.Buf[:expressSizes[r.IntN(len(expressSizes))]]
		case 3:
			op.Counter = &l.counter
		}
		if tagged {
			op.Flags, op.Ignore = op.Flags|rxd.Tagged, ^uint64(0)
		}
		if r.IntN(3) == 0 {
			op.Context = r.Int()
		}
	}
	return ops
}

// class returns the operations that are tagged, or those that are not, as keep chooses.
func (l *ledger) class(tagged bool, keep func(*tracked) bool) (some []*tracked) {
	for _, x := range l.ops {
		if (x.op.Flags&rxd.Tagged != 0) == tagged && keep(x) {
			some = append(some, x)
		}
	}
	return some
}

// checkSends checks the entries of sends, which may have failed with failure.
func (l *ledger) checkSends(failure error) {
	t, next := l.net.t, uint64(0)
	if missing := len(l.ops) - len(l.order) - l.silent; missing != 0 {
		t.Fatalf("%d sends have not completed", missing)
	}
	for _, x := range l.order {
		e, op := x.entry, &x.op
		if e.Flags != rxd.Send|op.Flags&rxd.Tagged || e.Len != len(x.message) || e.Tag != op.Tag || e.Peer != op.Peer ||
			e.Err == nil && op.Flags&rxd.Silent != 0 || e.Err != nil && !x.canceled && !errors.Is(e.Err, failure) {
			t.Fatalf("a send of %d bytes with %v has the entry %+v", len(x.message), op.Flags, e)
		}
		if x.canceled || op.Flags&rxd.DeliveryComplete != 0 {
			continue
		}
		if op.ID < next {
			t.Fatalf("send %d completed after send %d: %+v", op.ID, next-1, e)
		}
		next = op.ID + 1
	}
}

// checkArrivals checks that receives took, in order, the messages that may have
// left: all that succeeded, and none with ErrNotSent.
func checkArrivals(t *testing.T, tx, rx *ledger, tagged bool) {
	sent := tx.class(tagged, func(x *tracked) bool { return !errors.Is(x.err(), rxd.ErrNotSent) })
	got := rx.class(tagged, func(x *tracked) bool { return x.err() == nil || errors.Is(x.err(), rxd.ErrTruncated) })
	if len(got) > len(sent) {
		t.Fatalf("%d messages arrived of %d sent", len(got), len(sent))
	}
	for i, s := range sent {
		if i >= len(got) {
			if s.err() == nil {
				t.Fatalf("send %d succeeded, and did not arrive", s.op.ID)
			}
			continue
		}
		e, want := got[i].entry, s.message
		if got[i].op.Flags&rxd.Alloc == 0 {
			want = want[:min(len(want), len(got[i].op.Buf))]
		}
		if !bytes.Equal(e.Buf, want) || e.Len != len(s.message) || (e.Err != nil) != (len(want) < e.Len) ||
			e.Tag != s.op.Tag || e.Data != s.op.Data || e.Flags != rxd.Recv|s.op.Flags&(rxd.Tagged|rxd.HasData) ||
			e.From != tx.LocalAddr() || e.Peer != rx.handle(tx.simNode) {
			t.Fatalf("send %d, of %d bytes with %v, arrived as %+v", s.op.ID, len(s.message), s.op.Flags, e)
		}
	}
}

func (e *simNode) shutDown() {
	var err error
	done := false
	e.net.Go(10*simTimeout, func() { e.post() }, func(ctx context.Context) { err, done = e.Shutdown(ctx), true })
	if e.net.RunUntil(func() bool { return done }, 20*simTimeout); !done || err != nil {
		e.net.t.Fatalf("Shutdown has not succeeded: %v", err)
	}
}

func TestSimExpressMixesWithTheRest(t *testing.T) {
	for _, c := range []struct {
		name    string
		end     func(a, b *simNode)
		failure error
	}{
		{"to the end", func(_, _ *simNode) {}, nil},
		{"sender shuts down", func(a, _ *simNode) { a.shutDown() }, nil},
		{"sender closes", func(a, _ *simNode) { a.Close() }, net.ErrClosed},
		{"receiver shuts down", func(_, b *simNode) { b.shutDown() }, rxd.ErrUnreachable},
		{"receiver dies", func(_, b *simNode) { b.crash() }, rxd.ErrUnreachable},
	} {
		for seed := range uint64(12) {
			t.Run(fmt.Sprint(c.name, "/", seed), func(t *testing.T) {
				tx, rx := expressTraffic(t, seed)
				c.end(tx.simNode, rx.simNode)
				tx.net.Run(2 * simTimeout)
				tx.collect()
				rx.Close()
				rx.collect()
				tx.checkSends(c.failure)
				if len(rx.order) != len(rx.ops) {
					t.Fatalf("%d of %d receives have completed", len(rx.order), len(rx.ops))
				}
				checkArrivals(t, tx, rx, false)
				checkArrivals(t, tx, rx, true)
			})
		}
	}
}

// expressTraffic returns in mid-flight, with a receive posted for every send.
func expressTraffic(t *testing.T, seed uint64) (tx, rx *ledger) {
	n := &simNet{Network: sim.New(seed), t: t}
	r := n.Rand
	if seed%4 == 3 {
		n.secret = simSecret(0)
	}
	tx, rx = &ledger{depth: 50 + r.IntN(600)}, &ledger{depth: 1 << 16}
	tx.simNode, rx.simNode = n.open(rxd.Config{TxDepth: tx.depth}), n.open(rxd.Config{RxDepth: rx.depth})
	tx.host.MTU, rx.host.MTU = 9000, 9000
	to, from := tx.handle(rx.simNode), rx.handle(tx.simNode)
	tx.delivers(rx.simNode, 1<<18) // opens the session and raises its MTU
	if seed%3 > 0 {
		n.Faults = sim.Faults{Loss: r.Float64() / 5, Duplicate: 0.02, Reorder: 0.1}
	}
	for range 60 {
		switch r.IntN(12) {
		case 0, 1, 2:
			tx.postSome(tx.sends(to))
		case 3, 4:
			rx.postSome(rx.receiveBatch(from, r.IntN(4) == 0, r.IntN(200)))
		case 5:
			tx.cancelOne()
		case 6:
			rx.cancelOne()
		case 7:
			n.Faults.MTU = []int{0, 0, 1280, 1500}[r.IntN(4)]
		default:
			n.Run(time.Duration(r.IntN(1 << r.IntN(22))))
			tx.collect()
			rx.collect()
		}
	}
	tx.postSome(tx.sends(to))
	for _, tagged := range []bool{false, true} {
		sends := tx.class(tagged, func(*tracked) bool { return true })
		receives := rx.class(tagged, func(x *tracked) bool { return !x.canceled })
		rx.postSome(rx.receiveBatch(from, tagged, max(0, len(sends)-len(receives))+3))
	}
	n.Run(time.Duration(r.IntN(30)) * time.Microsecond)
	return tx, rx
}

// However its operations ended, an endpoint has its whole depth again once
// their entries are read, and no sooner.
func TestSimExpressGivesItsRoomBack(t *testing.T) {
	const depth = 100
	n := newSimNet(t)
	a, b := n.open(rxd.Config{TxDepth: depth}), n.open(rxd.Config{RxDepth: depth})
	a.delivers(b, 1)
	takes := func(e *simNode, op rxd.Op, want int) {
		t.Helper()
		ops := make([]rxd.Op, depth+1)
		for i := range ops {
			ops[i] = op
			ops[i].ID = uint64(i % 2)
		}
		if got, err := e.Post(ops...); got != want || !errors.Is(err, rxd.ErrAgain) {
			t.Fatalf("Post took %d of %v, not %d: %v", got, op.Kind, want, err)
		}
	}
	send, recv := rxd.Op{Kind: rxd.OpSend, Peer: a.handle(b)}, rxd.Op{Kind: rxd.OpRecv}
	for _, end := range []func(){
		func() {},
		func() { a.Cancel(1) },
		func() { b.crash() },
	} {
		takes(b, recv, depth)
		takes(a, send, depth)
		end()
		n.Run(2 * simTimeout)
		takes(a, send, 0)
		if sent, received := len(a.poll()), len(b.poll()); sent != depth || received != depth {
			t.Fatalf("%d sends and %d receives have completed, of %d each", sent, received, depth)
		}
	}
	takes(a, send, depth)
}

func TestSimExpressKnowsWhatNeverLeft(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 1)
	a.send(b, []byte("flushed"))
	a.post(rxd.Op{Kind: rxd.OpSend, Flags: rxd.More, Peer: a.handle(b), Buf: []byte("held back")})
	a.Close()
	for _, safe := range []bool{false, true} {
		if err := a.next().Err; !errors.Is(err, net.ErrClosed) || errors.Is(err, rxd.ErrNotSent) != safe {
			t.Errorf("a send that is safe to retry (%v) failed with %v", safe, err)
		}
	}
	b.receives([]byte("flushed"))
	b.holdsNothing()
}

// Messages of one size travel as a run, whatever their tags.
func TestSimEachMessageOfARunIsMatchedByItsOwnTag(t *testing.T) {
	n := newSimNet(t)
	a, b := n.pair()
	a.delivers(b, 1)
	// The masked receive is the oldest, so it takes the first message that it matches.
	b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: 4, Ignore: 1, Buf: make([]byte, 1), ID: 100})
	for id, tag := range []uint64{1, 2, 4, 3, 6, 4} {
		b.post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: tag, Buf: make([]byte, 1), ID: uint64(id)})
	}
	tags, takenBy := []uint64{1, 2, 4, 4, 6, 3, 4}, []uint64{0, 1, 100, 2, 4, 3, 5}
	var sends []rxd.Op
	for i, tag := range tags {
		sends = append(sends, rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Tag: tag, Peer: a.handle(b), Buf: []byte{byte(i)}})
	}
	a.post(sends...)
	for i, tag := range tags {
		if got := b.succeeds(1); got.ID != takenBy[i] || got.Tag != tag || got.Buf[0] != byte(i) {
			t.Errorf("message %d, with tag %d, should go to receive %d: %+v", i, tag, takenBy[i], got)
		}
	}
}
