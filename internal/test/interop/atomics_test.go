package interop

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"slices"

	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd"
)

// The datatypes and operations, each at libfabric's number for it.
var (
	datatypes = []rxd.Datatype{
		rxd.Int8, rxd.Uint8, rxd.Int16, rxd.Uint16, rxd.Int32, rxd.Uint32, rxd.Int64, rxd.Uint64,
		rxd.Float32, rxd.Float64, rxd.Complex64, rxd.Complex128,
	}
	atomicOps = []rxd.AtomicOp{
		rxd.AtomicMin, rxd.AtomicMax, rxd.AtomicSum, rxd.AtomicProd, rxd.AtomicLogicalOr, rxd.AtomicLogicalAnd,
		rxd.AtomicOr, rxd.AtomicAnd, rxd.AtomicLogicalXor, rxd.AtomicXor, rxd.AtomicRead, rxd.AtomicWrite,
		rxd.AtomicSwapEq, rxd.AtomicSwapNe, rxd.AtomicSwapLe, rxd.AtomicSwapLt, rxd.AtomicSwapGe, rxd.AtomicSwapGt,
		rxd.AtomicSwapMask,
	}
	classes = []rxd.Kind{rxd.OpAtomic, rxd.OpFetch, rxd.OpCompare}
)

// Element by element, these cover less, equal and greater, zero on either side,
// both signs, and sums and products that overflow the narrow types.
var (
	targets  = []int64{5, 5, 5, 0, 0, -3, 7, 100, -100, 1, -1, 30000}
	operands = []int64{9, 2, 0, 6, 0, 4, -8, 100, -100, 1, -1, 30001}
	compares = []int64{5, 4, 6, 0, 1, 3, -7, 100, -99, 0, -1, 12345}
)

func encode(t rxd.Datatype, values []int64) []byte {
	var b []byte
	le := binary.LittleEndian
	for _, v := range values {
		// Quarters keep the arithmetic exact, and the imaginary part of 0 is 0.
		re, im := float64(v)/4, float64(v%3)
		switch t {
		case rxd.Int8, rxd.Uint8:
			b = append(b, byte(v))
		case rxd.Int16, rxd.Uint16:
			b = le.AppendUint16(b, uint16(v))
		case rxd.Int32, rxd.Uint32:
			b = le.AppendUint32(b, uint32(v))
		case rxd.Int64, rxd.Uint64:
			b = le.AppendUint64(b, uint64(v))
		case rxd.Float32:
			b = le.AppendUint32(b, math.Float32bits(float32(re)))
		case rxd.Float64:
			b = le.AppendUint64(b, math.Float64bits(re))
		case rxd.Complex64:
			b = le.AppendUint32(le.AppendUint32(b, math.Float32bits(float32(re))), math.Float32bits(float32(im)))
		case rxd.Complex128:
			b = le.AppendUint64(le.AppendUint64(b, math.Float64bits(re)), math.Float64bits(im))
		}
	}
	return b
}

// atomics runs every pair that libfabric offers in both directions. What
// libfabric computes as the target is what we must compute as the target.
func atomics(r *rig) {
	const offset = 4096
	pairs := 0
	for class, kind := range classes {
		for typeNumber, datatype := range datatypes {
			initial, operand, compare := encode(datatype, targets), encode(datatype, operands), encode(datatype, compares)
			for opNumber, atomicOp := range atomicOps {
				name := fmt.Sprint(kind, " ", atomicOp, " ", datatype)
				op := rxd.Op{Kind: kind, AtomicOp: atomicOp, Datatype: datatype, Key: key, Offset: offset}
				if atomicOp != rxd.AtomicRead {
					op.Buf = operand
				}
				if kind != rxd.OpAtomic {
					op.Result = make([]byte, len(initial))
				}
				if kind == rxd.OpCompare {
					op.CompareBuf = compare
				}
				if r.c.do("offers", class, typeNumber, opNumber) == "0" {
					if _, err := r.try(op); err == nil {
						r.t.Fatalf("%s: we sent what libfabric does not offer", name)
					}
					continue
				}
				pairs++

				r.c.do("poke", offset, hex.EncodeToString(initial))
				if _, err := r.try(op); err != nil {
					r.t.Fatalf("%s: %v", name, err)
				}
				oracle := r.c.do("peek", offset, len(initial))

				r.region.Do(func(mem []byte) { copy(mem[offset:], initial) })
				result := r.c.do("atomic", class, typeNumber, opNumber, len(targets), key, offset,
					hex.EncodeToString(operand), hex.EncodeToString(compare))
				var got string
				r.region.Do(func(mem []byte) { got = hex.EncodeToString(mem[offset:][:len(initial)]) })
				if got != oracle {
					r.t.Errorf("%s: we leave\n%s, and libfabric\n%s", name, got, oracle)
				}
				if kind != rxd.OpAtomic {
					r.equal(name+", old values from C", hex.EncodeToString(op.Result), hex.EncodeToString(initial))
					r.equal(name+", old values from Go", result, hex.EncodeToString(initial))
				}
			}
		}
	}
	if r.t.Log(pairs, "pairs"); pairs < 250 {
		r.t.Errorf("only %d pairs were tried", pairs)
	}
}

// atomicSpans sets two words that lie apart, with each class.
func atomicSpans(r *rig) {
	words := func(values ...int64) []byte { return encode(rxd.Int64, values) }
	r.c.do("poke", 0, hex.EncodeToString(words(0, -1, 0)))
	for i, kind := range classes {
		n := int64(i)
		op := rxd.Op{
			Kind: kind, AtomicOp: rxd.AtomicWrite, Datatype: rxd.Int64, Buf: words(n+1, 10*n+10),
			Spans: []rxd.Span{{Key: key, Len: 8}, {Key: key, Offset: 16, Len: 8}},
		}
		if kind == rxd.OpCompare {
			op.AtomicOp, op.CompareBuf = rxd.AtomicSwapEq, words(n, 10*n)
		}
		if kind != rxd.OpAtomic {
			op.Result = make([]byte, 16)
		}
		if r.do(op); op.Result != nil {
			r.equal("old values", hex.EncodeToString(op.Result), hex.EncodeToString(words(n, 10*n)))
		}
		r.equal("memory", r.c.do("peek", 0, 24), hex.EncodeToString(words(n+1, -1, 10*n+10)))
	}
}

// largestAtomics stores as many bytes as each class can carry, in both directions.
func largestAtomics(r *rig) {
	for class, kind := range classes {
		size, atomicOp := fiwire.MaxAtomic, rxd.AtomicWrite
		if kind == rxd.OpCompare {
			size, atomicOp = size/2, rxd.AtomicSwapEq
		}
		old, b := r.fill(size, 1), pattern(size, 2)
		op := rxd.Op{Kind: kind, AtomicOp: atomicOp, Datatype: rxd.Uint8, Key: key, Buf: b}
		if kind == rxd.OpCompare {
			op.CompareBuf = old
		}
		if kind != rxd.OpAtomic {
			op.Result = make([]byte, size)
		}
		r.do(op)
		result := r.c.do("atomic", class, slices.Index(datatypes, rxd.Uint8), slices.Index(atomicOps, atomicOp), size, key, 0,
			hex.EncodeToString(b), hex.EncodeToString(old))
		r.equal("memory of C", r.c.do("hash", 0, size), hash(b))
		r.equal("memory of Go", r.hash(0, size), hash(b))
		if kind != rxd.OpAtomic {
			r.equal("old values from C", hash(op.Result), hash(old))
			r.equal("old values from Go", result, hex.EncodeToString(old))
		}
	}
}
