package interop

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/udpfab/udpfab/rxd"
)

// sizes lie on both sides of each point where the layout of packets changes.
var sizes = []int{
	0, 1, 1400, 1401, 1408, 1416, 1424, 1425, 1432, 1433, 1440, 1441, 1448, 1449, 1456, 1457,
	2872, 2873, 2880, 2881, 100_000, 1 << 20,
}

func TestInterop(t *testing.T) {
	for name, s := range map[string]setup{
		"clean": {}, "ipv6": {ipv6: true}, "lossy": {loss: 0.02}, "disordered": {loss: 0.01, disorder: 0.01},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, s)
			// One session runs through them all, so that later operations
			// meet what earlier ones left in libfabric's uninitialised fields.
			for _, step := range []struct {
				name string
				run  func(*rig)
			}{
				{"messages", messages}, {"unexpected", unexpected}, {"writes", writes}, {"reads", reads},
				{"spans", spans}, {"read then write", readThenWrite}, {"burst", burst}, {"atomics", atomics},
				{"atomic spans", atomicSpans}, {"largest atomics", largestAtomics},
			} {
				if !t.Run(step.name, func(t *testing.T) { r.t, r.c.t = t, t; step.run(r) }) {
					t.Fatalf("%+v", r.ep.Stats())
				}
			}
			if n := r.ep.Stats().Drops["malformed"]; n > 0 {
				t.Errorf("%d of libfabric's packets were taken for malformed", n)
			}
		})
	}
}

// withTagAndData sets the flags for a tag and data that are not zero.
func withTagAndData(op rxd.Op) rxd.Op {
	if op.Tag != 0 {
		op.Flags |= rxd.Tagged
	}
	if op.Data != 0 {
		op.Flags |= rxd.HasData
	}
	return op
}

func (r *rig) receive(size, seed int, tag, data uint64) {
	r.t.Helper()
	e := r.do(withTagAndData(rxd.Op{Kind: rxd.OpRecv, Tag: tag, Buf: make([]byte, size+1)}))
	if !bytes.Equal(e.Buf, pattern(size, seed)) || e.Tag != tag || e.Data != data || (e.Flags&rxd.HasData != 0) != (data != 0) {
		r.t.Fatalf("got %d bytes with tag %#x and data %#x, want the pattern of %d with %#x and %#x",
			e.Len, e.Tag, e.Data, size, tag, data)
	}
}

func messages(r *rig) {
	for i, size := range sizes {
		for _, tag := range []uint64{0, 0x1122334455667788} {
			for _, data := range []uint64{0, 0xcafe00000000beef} {
				b := pattern(size, i)
				r.c.ask("recv", size+1, tag)
				r.do(withTagAndData(rxd.Op{Kind: rxd.OpSend, Buf: b, Tag: tag, Data: data}))
				r.equal("message to C", r.c.answer(), size, hash(b), tag, data)

				r.c.ask("send", size, i, tag, data)
				r.receive(size, i, tag, data)
				r.c.answer()
			}
		}
	}
}

// unexpected completes every send before any receive is posted, then receives in reverse.
func unexpected(r *rig) {
	for i, size := range sizes {
		r.do(withTagAndData(rxd.Op{Kind: rxd.OpSend, Buf: pattern(size, i), Tag: uint64(i + 1), Data: 7}))
		r.c.do("send", size, i, i+1, 8)
	}
	for i := len(sizes) - 1; i >= 0; i-- {
		r.equal("message to C", r.c.do("recv", sizes[i], i+1), sizes[i], hash(pattern(sizes[i], i)), i+1, 7)
		r.receive(sizes[i], i, uint64(i+1), 8)
	}
}

func (r *rig) hash(offset, size int) (h string) {
	r.region.Do(func(mem []byte) { h = hash(mem[offset:][:size]) })
	return h
}

func writes(r *rig) {
	const offset = 4099
	for i, size := range sizes {
		for data := range uint64(2) {
			seed := 2*i + int(data)
			b := pattern(size, seed)
			r.do(withTagAndData(rxd.Op{Kind: rxd.OpWrite, Buf: b, Key: key, Offset: offset, Data: data}))
			r.equal("write to C", r.c.do("hash", offset, size), hash(b))
			r.c.do("write", key, offset, size, seed, data, 1)
			r.equal("write to Go", r.hash(offset, size), hash(b))
			if data == 0 {
				continue
			}
			r.equal("data to C", r.c.do("event"), data)
			if e := r.entry(); e.Flags != rxd.Remote|rxd.Write|rxd.HasData || e.Data != data || e.Len != size {
				r.t.Fatalf("a write of %d bytes made the entry %+v", size, e)
			}
		}
	}
}

// fill puts the same pattern at the start of both regions.
func (r *rig) fill(size, seed int) []byte {
	b := pattern(size, seed)
	r.c.do("fill", 0, size, seed)
	r.region.Do(func(mem []byte) { copy(mem, b) })
	return b
}

func reads(r *rig) {
	mem := r.fill(room, 5)
	for offset, size := range sizes {
		want := hash(mem[offset:][:size])
		r.equal("read from C", hash(r.do(rxd.Op{Kind: rxd.OpRead, Buf: make([]byte, size), Key: key, Offset: uint64(offset)}).Buf), want)
		r.equal("read from Go", r.c.do("read", key, offset, size, 1), want)
	}
}

func spans(r *rig) {
	for n := 2; n <= 4; n++ {
		for _, each := range []int{8, 3000} {
			b, want := pattern(n*each, n), r.fill(n*(each+gap), 9)
			var spans []rxd.Span
			for i := range n {
				spans = append(spans, rxd.Span{Key: key, Offset: uint64(i * (each + gap)), Len: each})
				copy(want[i*(each+gap):], b[i*each:][:each])
			}
			r.do(rxd.Op{Kind: rxd.OpWrite, Buf: b, Spans: spans})
			r.equal("write to C", r.c.do("hash", 0, len(want)), hash(want))
			r.equal("read from C", hash(r.do(rxd.Op{Kind: rxd.OpRead, Buf: make([]byte, len(b)), Spans: spans}).Buf), hash(b))

			r.c.do("write", key, 0, len(b), n, 0, n)
			r.equal("write to Go", r.hash(0, len(want)), hash(want))
			r.equal("read from Go", r.c.do("read", key, 0, len(b), n), hash(b))
		}
	}
}

// readThenWrite posts a short write to the end of a long read, which would
// otherwise land long before the read got there.
func readThenWrite(r *rig) {
	const size = 1 << 20
	before, got := r.fill(size, 1), make([]byte, size)
	for _, e := range r.post(
		rxd.Op{Kind: rxd.OpRead, Buf: got, Key: key},
		rxd.Op{Kind: rxd.OpWrite, Buf: make([]byte, 100), Key: key, Offset: size - 100},
	) {
		r.must(e.Err)
	}
	r.equal("read from C", hash(got), hash(before))
	r.equal("read from Go", r.c.do("readwrite", key, size, 100), hash(before))
	r.equal("write to Go", r.hash(size-100, 100), hash(make([]byte, 100)))
}

// burst has many operations of every kind under way at once.
func burst(r *rig) {
	const rounds, counter = 200, 1 << 20
	r.c.do("poke", counter, "0000000000000000")
	var ops []rxd.Op
	for i := range rounds {
		size := 1 + i*37
		ops = append(ops,
			rxd.Op{Kind: rxd.OpWrite, Buf: pattern(size, i), Key: key},
			rxd.Op{Kind: rxd.OpRead, Buf: make([]byte, size), Key: key},
			rxd.Op{Kind: rxd.OpFetch, AtomicOp: rxd.AtomicSum, Datatype: rxd.Uint64, Operand: 1, Key: key, Offset: counter},
			rxd.Op{Kind: rxd.OpSend, Buf: pattern(size, i)})
	}
	entries := r.post(ops...)
	for _, e := range entries {
		r.must(e.Err)
	}
	for i := range rounds {
		want := pattern(1+i*37, i)
		r.equal("read", hash(entries[4*i+1].Buf), hash(want))
		r.equal("fetch", fmt.Sprint(entries[4*i+2].Data), i)
		r.equal("message", r.c.do("recv", 1<<16, 0), len(want), hash(want), 0, 0)
	}
}
