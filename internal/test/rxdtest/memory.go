package rxdtest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"sync"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/test/linktest"
	"github.com/udpfab/udpfab/rxd"
)

const readWrite = rxd.RemoteRead | rxd.RemoteWrite

func words(values ...uint64) (b []byte) {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint64(b, v)
	}
	return b
}

func sum(sizes []int) (total int) {
	for _, n := range sizes {
		total += n
	}
	return total
}

func (p suite) WriteAndRead() {
	sizes := boundaries()
	total := sum(sizes) + len(sizes) // A byte lies between the ranges, and must stay zero.
	r := p.B.Expose(make([]byte, total), readWrite)
	data, want, got := Pattern(5, total), make([]byte, total), make([]byte, total)
	var entries []cq.Entry
	at := 0
	for i, n := range sizes {
		write, read, part := sendID+uint64(i), recvID+uint64(i), data[at:at+n]
		copy(want[at:], part)
		p.A.Start(
			rxd.Op{Kind: rxd.OpWrite, ID: write, Key: r.Key(), Offset: uint64(at), Buf: part},
			rxd.Op{Kind: rxd.OpRead, ID: read, Key: r.Key(), Offset: uint64(at), Buf: got[at : at+n]},
		)
		entries = append(entries,
			cq.Entry{ID: write, Flags: rxd.Write, Len: n, Peer: p.A.Peer},
			cq.Entry{ID: read, Flags: rxd.Read, Len: n, Peer: p.A.Peer, Buf: part})
		at += n + 1
	}
	for _, e := range entries {
		p.wantEntry(p.A.Next(e.ID), e)
	}
	Same(p.t, got, want)
	Same(p.t, Snapshot(r), want)
}

func (p suite) Spans() {
	for _, n := range classes {
		x, y := p.B.Expose(make([]byte, n), readWrite), p.B.Expose(make([]byte, n), readWrite)
		q := n / 4
		spans := []rxd.Span{
			{Key: x.Key(), Offset: uint64(3 * q), Len: q},
			{Key: y.Key(), Offset: uint64(q), Len: 2 * q},
			{Key: y.Key(), Offset: uint64(n)},
			{Key: x.Key(), Len: q},
		}
		data, got, gap := Pattern(n, n), make([]byte, n), make([]byte, q)
		p.A.Run(rxd.Op{Kind: rxd.OpWrite, Spans: spans, Bufs: cut(data, 3)})
		Same(p.t, Snapshot(x), slices.Concat(data[3*q:], gap, gap, data[:q]))
		Same(p.t, Snapshot(y), slices.Concat(gap, data[q:3*q], gap))
		p.A.Run(rxd.Op{Kind: rxd.OpRead, Spans: spans, Bufs: cut(got, 5)})
		Same(p.t, got, data)
	}
}

func (p suite) WriteWithData() {
	p.B.Start(rxd.Op{Kind: rxd.OpRecv, ID: recvID}) // which no write may use
	for _, n := range classes {
		mem, data := make([]byte, n), Pattern(n, n)
		r := p.B.Expose(mem, rxd.RemoteWrite)
		op := rxd.Op{Kind: rxd.OpWrite, Flags: rxd.HasData | rxd.DeliveryComplete, Data: 42, ID: sendID, Key: r.Key(), Buf: slices.Clone(data)}
		if n <= p.A.Info().MaxInject {
			op.Flags |= rxd.Inject
		}
		p.A.Start(op)
		if op.Flags&rxd.Inject != 0 {
			clear(op.Buf)
		}
		p.wantEntry(p.B.Next(0), cq.Entry{
			Flags: rxd.Remote | rxd.Write | rxd.HasData, Len: n, Data: 42, Peer: p.B.Peer, From: p.A.LocalAddr(),
		})
		Same(p.t, mem, data) // the entry makes the bytes ours to read
		p.A.Want(sendID, nil)
	}
	p.B.cancel(recvID)
}

// AccessOrder posts a chain in which every step depends on the one before.
func (p suite) AccessOrder() {
	mem := make([]byte, large)
	r := p.B.Expose(mem, readWrite)
	first, second, between, last := Pattern(6, large), Pattern(7, large), make([]byte, large), uint64(large-8)
	ops := []rxd.Op{
		{Kind: rxd.OpWrite, Key: r.Key(), Buf: first},
		{Kind: rxd.OpRead, Key: r.Key(), Buf: between},
		{Kind: rxd.OpWrite, Key: r.Key(), Buf: second},
		{Kind: rxd.OpWrite, Key: r.Key(), Offset: last, Buf: words(100)},
		{Kind: rxd.OpAtomic, Key: r.Key(), Offset: last, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Buf: words(1)},
		{Kind: rxd.OpSend},
	}
	p.A.Start(ops...)
	p.B.Run(rxd.Op{Kind: rxd.OpRecv})
	Same(p.t, mem, slices.Concat(second[:last], words(101)))
	for range ops {
		p.A.Want(0, nil)
	}
	Same(p.t, between, first)
}

func (p suite) Atomics() {
	r := p.B.Expose(make([]byte, p.A.Info().MaxAtomic), readWrite)
	key := r.Key()
	wantOld := func(want uint64) func(uint64, error) {
		return func(old uint64, err error) {
			p.t.Helper()
			Must(p.t, err)
			linktest.Equal(p.t, "the old value", old, want)
		}
	}
	wantOld(0)(p.A.FetchAdd(p.A.Ctx, p.A.Peer, key, 8, 5))
	wantOld(5)(p.A.CompareSwap(p.A.Ctx, p.A.Peer, key, 8, 4, 99))
	wantOld(5)(p.A.CompareSwap(p.A.Ctx, p.A.Peer, key, 8, 5, math.MaxUint64))
	wantOld(math.MaxUint64)(p.A.FetchAdd(p.A.Ctx, p.A.Peer, key, 8, 8))

	array := func(kind rxd.Kind, fn rxd.AtomicOp, operands, compares, result []byte) cq.Entry {
		return p.A.Run(rxd.Op{Kind: kind, AtomicOp: fn, Datatype: rxd.Int64, Key: key, Buf: operands, CompareBuf: compares, Result: result})
	}
	linktest.Equal(p.t, "flags", array(rxd.OpAtomic, rxd.AtomicSum, words(1, 2, 3), nil, nil).Flags, rxd.Atomic|rxd.Write)
	Same(p.t, array(rxd.OpFetch, rxd.AtomicMax, words(5, 5, 5), nil, make([]byte, 24)).Buf, words(1, 9, 3))
	Same(p.t, array(rxd.OpCompare, rxd.AtomicSwapGt, words(0, 0, 0), words(6, 6, 5), make([]byte, 24)).Buf, words(5, 9, 5))
	Same(p.t, array(rxd.OpFetch, rxd.AtomicRead, nil, nil, make([]byte, 32)).Buf, words(0, 9, 5, 0))

	// The largest atomics span several packets each way.
	before := Snapshot(r)
	data := Pattern(8, len(before))
	e := array(rxd.OpCompare, rxd.AtomicSwapEq, data, before, make([]byte, len(data)))
	linktest.Equal(p.t, "flags", e.Flags, rxd.Atomic|rxd.Read)
	Same(p.t, e.Buf, before)
	Same(p.t, Snapshot(r), data)
}

func (p suite) ConcurrentAtomics() {
	const workers, each = 8, 25
	r := p.B.Expose(make([]byte, 8), readWrite)
	olds := make([]uint64, workers*each)
	errs := make([]error, len(olds))
	var wg sync.WaitGroup
	for w := range workers {
		wg.Go(func() {
			for i := w * each; i < (w+1)*each; i++ {
				olds[i], errs[i] = p.A.FetchAdd(p.A.Ctx, p.A.Peer, r.Key(), 0, 1)
			}
		})
	}
	wg.Wait()
	Must(p.t, errors.Join(errs...))
	slices.Sort(olds)
	for i, old := range olds {
		linktest.Equal(p.t, "the next old value", old, uint64(i))
	}
}

func (p suite) BadAccess() {
	mem := Pattern(9, 2*large)
	both, closed := p.B.Expose(mem, readWrite).Key(), p.B.Expose(mem, readWrite)
	readOnly, writeOnly := p.B.Expose(mem, rxd.RemoteRead).Key(), p.B.Expose(mem, rxd.RemoteWrite).Key()
	p.A.Run(rxd.Op{Kind: rxd.OpRead, Key: closed.Key()})
	Must(p.t, closed.Close())
	size := uint64(len(mem))

	var ops []rxd.Op
	for _, n := range classes[1:] {
		for kind, forbidden := range map[rxd.Kind]uint64{rxd.OpWrite: readOnly, rxd.OpRead: writeOnly} {
			for _, op := range []rxd.Op{
				{Key: both + 1},
				{Key: closed.Key()},
				{Key: forbidden},
				{Key: both, Offset: size - uint64(n) + 1},
				{Key: both, Offset: math.MaxUint64 - 7},
				{Spans: []rxd.Span{{Key: both, Len: n - 1}, {Key: both, Offset: size, Len: 1}}},
			} {
				op.Kind, op.Buf = kind, make([]byte, n)
				ops = append(ops, op)
			}
		}
	}
	for _, op := range []rxd.Op{
		{Kind: rxd.OpAtomic, Key: readOnly},
		{Kind: rxd.OpFetch, Key: writeOnly},
		{Kind: rxd.OpFetch, Key: closed.Key()},
		{Kind: rxd.OpFetch, Key: both, Offset: size},
		{Kind: rxd.OpAtomic, Key: both, Offset: 4},
		{Kind: rxd.OpAtomic, Buf: words(1, 1), Spans: []rxd.Span{{Key: both, Len: 8}, {Key: both, Offset: 9, Len: 8}}},
	} {
		op.AtomicOp, op.Datatype = rxd.AtomicWrite, rxd.Uint64
		ops = append(ops, op)
	}
	// A good read follows each. Only a write or an atomic takes it down.
	good := rxd.Op{Kind: rxd.OpRead, ID: recvID, Key: readOnly, Buf: make([]byte, 16)}
	for _, op := range ops {
		op.ID = sendID
		p.A.Start(op, good)
		p.A.Want(sendID, rxd.ErrAccess)
		if op.Kind != rxd.OpRead {
			p.A.Want(recvID, rxd.ErrNotSent)
			p.A.Start(good)
		} else {
			Same(p.t, op.Buf, make([]byte, len(op.Buf)))
		}
		Same(p.t, p.A.Want(recvID, nil).Buf, mem[:16])
	}
	Same(p.t, mem, Pattern(9, len(mem)))
}

// BehindFailure posts every kind of operation behind a write that fails: in the
// same call, and again once its failure is in the queue.
func (p suite) BehindFailure() {
	r := p.B.Expose(make([]byte, large), readWrite)
	behind := []rxd.Op{{Kind: rxd.OpFetch, Key: r.Key(), AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 1}}
	for _, n := range classes {
		behind = append(behind,
			rxd.Op{Kind: rxd.OpSend, Buf: Pattern(n, n)},
			rxd.Op{Kind: rxd.OpWrite, Flags: rxd.HasData, Key: r.Key(), Buf: Pattern(n, n)},
			rxd.Op{Kind: rxd.OpRead, Key: r.Key(), Buf: make([]byte, n)})
	}
	for _, n := range classes {
		p.A.Start(append([]rxd.Op{{Kind: rxd.OpWrite, ID: sendID, Key: r.Key() + 1, Buf: make([]byte, n)}}, behind...)...)
		<-p.A.TxCQ().Ready()
		p.A.Start(behind...)
		p.A.Fail(rxd.Op{Kind: rxd.OpSend}, rxd.ErrNotSent)
		p.A.Want(sendID, rxd.ErrAccess)
		for range 2 * len(behind) {
			p.A.Want(0, rxd.ErrNotSent)
		}
		p.A.Run(rxd.Op{Kind: rxd.OpSend, Buf: []byte("after")})
		p.B.wantMessage([]byte("after"))
	}
	Same(p.t, Snapshot(r), make([]byte, large))

	// A counter hands the failure over too.
	var c cq.Counter
	p.A.Start(rxd.Op{Kind: rxd.OpWrite, Flags: rxd.Silent, ID: sendID, Key: r.Key() + 1, Counter: &c})
	if err := c.Wait(p.A.Ctx, 1); !errors.Is(err, rxd.ErrAccess) {
		p.t.Fatalf("the counter reports %v", err)
	}
	p.A.Run(rxd.Op{Kind: rxd.OpWrite, Key: r.Key()})
	p.A.Want(sendID, rxd.ErrAccess)
}

// Triggers has B forward what A writes, with no part taken by its application.
func (p suite) Triggers() {
	mem, data := make([]byte, large), Pattern(10, large)
	r := p.B.Expose(mem, readWrite)
	var written cq.Counter
	r.SetCounter(&written, rxd.RemoteWrite)
	_, err := p.B.PostAfter(&written, 2, rxd.Op{Kind: rxd.OpSend, Peer: p.B.Peer, ID: sendID, Buf: mem})
	Must(p.t, err)
	_, err = p.B.PostAfter(&written, 3, rxd.Op{Kind: rxd.OpSend, Peer: p.B.Peer, ID: sendID + 1})
	Must(p.t, err)

	p.A.Run(rxd.Op{Kind: rxd.OpWrite, Key: r.Key(), Buf: data[:10]})
	p.A.Run(rxd.Op{Kind: rxd.OpRead, Key: r.Key()})
	p.B.Sync()
	p.A.Fail(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Peek}, rxd.ErrNoMessage)
	p.A.Run(rxd.Op{Kind: rxd.OpWrite, Key: r.Key(), Offset: 10, Buf: data[10:]})
	p.A.wantMessage(data)
	p.B.Want(sendID, nil)
	if err := p.B.cancel(sendID + 1).Err; !errors.Is(err, rxd.ErrNotSent) {
		p.t.Fatalf("a trigger that never fired ended with %v, want ErrNotSent", err)
	}
}

// CancelAccess cancels writes and reads under way, and takes their buffers back.
func (p suite) CancelAccess() {
	data := bytes.Repeat([]byte{1}, 1<<20)
	r := p.B.Expose(slices.Clone(data), readWrite)
	for _, kind := range []rxd.Kind{rxd.OpWrite, rxd.OpRead} {
		buf := slices.Clone(data)
		p.A.Start(rxd.Op{Kind: kind, ID: sendID, Key: r.Key(), Buf: buf})
		var want error
		if p.A.Cancel(sendID) == 1 {
			want = rxd.ErrCanceled
		}
		clear(buf)
		p.A.Want(sendID, want)
		p.A.Sync()
		Same(p.t, buf, make([]byte, len(buf)))
		Same(p.t, Snapshot(r), data)
	}
}
