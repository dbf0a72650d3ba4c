package main

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A worker lends each worker a region: a counter, an array for atomics, and
// room for writes. Their keys are random, so an operation that was meant for an
// earlier life fails. They are listed under directoryKey.
const (
	directoryKey = 1

	counterAt = 0
	arrayAt   = 8
	arrayLen  = 512
	bytesAt   = arrayAt + arrayLen
)

// lendMemory returns the handles of the workers.
func (w *worker) lendMemory() (borrowers []av.Addr) {
	var directory []byte
	for _, addr := range w.Addrs {
		r := must(w.ep.Register(make([]byte, bytesAt+2*maxSize), rxd.RemoteRead|rxd.RemoteWrite))
		directory = binary.LittleEndian.AppendUint64(directory, r.Key())
		// A region with a chosen key serves only inserted peers.
		borrowers = append(borrowers, must(w.ep.AV().Insert(addr)))
	}
	must(w.ep.RegisterKey(directory, rxd.RemoteRead, directoryKey))
	return borrowers
}

// A borrower is the only user of one region, so it knows what that must hold.
type borrower struct {
	key uint64
	// The counter is between these. They differ by the adds that failed.
	least, most uint64
	buf         []byte
}

func (b *borrower) round(s *stream) bool {
	entries, clean := s.run(s.ep.Post, rxd.Op{Kind: rxd.OpRead, Key: directoryKey, Offset: 8 * uint64(s.Self), Buf: make([]byte, 8)})
	if !clean {
		return false
	}
	if key := binary.LittleEndian.Uint64(entries[0].Buf); key != b.key {
		*b = borrower{key: key, most: 1 << 62, buf: make([]byte, maxSize)} // an earlier life of ours may have counted
	}
	return b.count(s) && b.sum(s) && b.writeAndRead(s) && b.cancelRead(s)
}

// count checks that each add applies once, in order.
func (b *borrower) count(s *stream) bool {
	ops := make([]rxd.Op, batchSize)
	for i := range ops {
		ops[i] = rxd.Op{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Key: b.key, Offset: counterAt, Operand: 1}
	}
	entries, clean := s.run(s.ep.Post, ops...)
	for _, e := range entries {
		switch {
		case e.Err == nil && (e.Data < b.least || e.Data > b.most):
			s.fatalf("the counter was %d, and must be from %d to %d", e.Data, b.least, b.most)
		case e.Err == nil:
			b.least, b.most = e.Data+1, e.Data+1
		case !errors.Is(e.Err, rxd.ErrNotSent):
			b.most++
		}
	}
	return clean
}

// sum runs a chain of atomics on the array, each of which depends on the last.
func (b *borrower) sum(s *stream) bool {
	x, y, z := cut(s.rng.Uint64(), arrayLen), cut(s.rng.Uint64(), arrayLen), cut(s.rng.Uint64(), arrayLen)
	sum := make([]byte, arrayLen)
	for i := range sum {
		sum[i] = x[i] + y[i]
	}
	ops := []rxd.Op{
		{Kind: rxd.OpAtomic, AtomicOp: rxd.AtomicWrite, Datatype: rxd.Uint16, Buf: x},
		{Kind: rxd.OpAtomic, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint8, Buf: y},
		{Kind: rxd.OpCompare, AtomicOp: rxd.AtomicSwapEq, Datatype: rxd.Int64, Buf: z, CompareBuf: sum, Result: make([]byte, arrayLen)},
		{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicRead, Datatype: rxd.Uint32, Result: make([]byte, arrayLen)},
	}
	for i := range ops {
		ops[i].Key, ops[i].Offset = b.key, arrayAt
	}
	entries, clean := s.run(s.ep.Post, ops...)
	if clean {
		s.wantSame("a sum", entries[2].Buf, sum)
		s.wantSame("a swapped array", entries[3].Buf, z)
	}
	return clean
}

// writeAndRead has a read between two writes, which must see all of the first
// and none of the second. A counter triggers the three.
func (b *borrower) writeAndRead(s *stream) bool {
	n := s.size(maxSize)
	split := s.rng.IntN(n + 1)
	spans := []rxd.Span{{Key: b.key, Offset: bytesAt + maxSize, Len: split}, {Key: b.key, Offset: bytesAt, Len: n - split}}
	data := cut(s.rng.Uint64(), n)
	triggered := func(ops ...rxd.Op) (int, error) {
		var c cq.Counter
		defer c.Add(1)
		return s.ep.PostAfter(&c, 1, ops...)
	}
	entries, clean := s.run(triggered,
		rxd.Op{Kind: rxd.OpWrite, Spans: spans, Buf: data, Flags: rxd.HasData, Data: ^uint64(n)},
		rxd.Op{Kind: rxd.OpRead, Spans: spans, Buf: b.buf[:n]},
		rxd.Op{Kind: rxd.OpWrite, Spans: spans, Buf: cut(s.rng.Uint64(), n)},
	)
	if clean {
		s.wantSame("a read", entries[1].Buf, data)
	}
	return clean
}

// cancelRead gives up a read at any stage. The next one reuses its buffer, and
// would show a byte that came late.
func (b *borrower) cancelRead(s *stream) bool {
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(s.rng.IntN(500))*time.Microsecond)
	defer cancel()
	_, err := s.ep.Do(ctx, rxd.Op{Kind: rxd.OpRead, Peer: s.peer, Key: b.key, Offset: bytesAt, Buf: b.buf[:s.size(maxSize)]})
	return errors.Is(err, rxd.ErrCanceled) || s.succeeded(err)
}
