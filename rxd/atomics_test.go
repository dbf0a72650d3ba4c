package rxd

import (
	"bytes"
	"encoding/binary"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/udpfab/udpfab/internal/wire"
)

type (
	integer interface {
		int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
	}
	ordered interface{ integer | float32 | float64 }
	number  interface {
		ordered | complex64 | complex128
	}
)

// A model says in Go's own operators what each operation leaves in an element.
type model[T number] map[AtomicOp]func(old, arg, cmp T) T

func pick[T any](cond bool, yes, no T) T {
	if cond {
		return yes
	}
	return no
}

func numberModel[T number]() model[T] {
	return model[T]{
		AtomicSum:        func(old, arg, _ T) T { return old + arg },
		AtomicProd:       func(old, arg, _ T) T { return old * arg },
		AtomicLogicalOr:  func(old, arg, _ T) T { return pick[T](old != 0 || arg != 0, 1, 0) },
		AtomicLogicalAnd: func(old, arg, _ T) T { return pick[T](old != 0 && arg != 0, 1, 0) },
		AtomicLogicalXor: func(old, arg, _ T) T { return pick[T]((old != 0) != (arg != 0), 1, 0) },
		AtomicRead:       func(old, _, _ T) T { return old },
		AtomicWrite:      func(_, arg, _ T) T { return arg },
		AtomicSwapEq:     func(old, arg, cmp T) T { return pick(cmp == old, arg, old) },
		AtomicSwapNe:     func(old, arg, cmp T) T { return pick(cmp != old, arg, old) },
	}
}

func orderedModel[T ordered]() model[T] {
	m := numberModel[T]()
	m[AtomicMin] = func(old, arg, _ T) T { return pick(arg < old, arg, old) }
	m[AtomicMax] = func(old, arg, _ T) T { return pick(arg > old, arg, old) }
	m[AtomicSwapLe] = func(old, arg, cmp T) T { return pick(cmp <= old, arg, old) }
	m[AtomicSwapLt] = func(old, arg, cmp T) T { return pick(cmp < old, arg, old) }
	m[AtomicSwapGe] = func(old, arg, cmp T) T { return pick(cmp >= old, arg, old) }
	m[AtomicSwapGt] = func(old, arg, cmp T) T { return pick(cmp > old, arg, old) }
	return m
}

func checkInteger[T integer](t *testing.T, typ Datatype) {
	m := orderedModel[T]()
	m[AtomicOr] = func(old, arg, _ T) T { return old | arg }
	m[AtomicAnd] = func(old, arg, _ T) T { return old & arg }
	m[AtomicXor] = func(old, arg, _ T) T { return old ^ arg }
	m[AtomicSwapMask] = func(old, arg, cmp T) T { return arg&cmp | old&^cmp }
	top := T(1) << (8*typ.size() - 1)
	check(t, typ, m, []T{0, 1, 2, 0x5a, top - 1, top, top + 3, ^T(0)})
}

func checkFloat[T float32 | float64](t *testing.T, typ Datatype) {
	negativeZero := T(math.Copysign(0, -1))
	check(t, typ, orderedModel[T](), []T{0, negativeZero, 1, -2.5, 0.1, 1e-40, 3e38, T(math.Inf(-1)), T(math.NaN())})
}

func checkComplex[T complex64 | complex128](t *testing.T, typ Datatype) {
	// Their products are exact, so no fused multiply-add can change the model's.
	check(t, typ, numberModel[T](), []T{0, 1, 1i, 1 + 1i, -2.5 + 3i, 0.25 - 8i})
}

func encode[T number](values ...T) []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, values)
	return b
}

// check applies every operation to one array with every triple of the values.
func check[T number](t *testing.T, typ Datatype, m model[T], values []T) {
	var olds, args, cmps []T
	for _, old := range values {
		for _, arg := range values {
			for _, cmp := range values {
				olds, args, cmps = append(olds, old), append(args, arg), append(cmps, cmp)
			}
		}
	}
	for op := range AtomicSwapMask + 2 {
		if typ.supports(op) != (m[op] != nil) {
			t.Errorf("type %d: supports(%d) = %v", typ, op, typ.supports(op))
		}
		if m[op] == nil {
			continue
		}
		got := append([]T(nil), olds...)
		mem := unsafe.Slice((*byte)(unsafe.Pointer(&got[0])), len(got)*typ.size())
		payload := append(encode(args...), encode(cmps...)...)
		payload = payload[:op.operandLen(uint64(len(mem)))]
		split, result := min(len(mem), len(payload)), make([]byte, len(mem))
		typ.apply(op, mem, payload[:split], payload[split:], result)

		if !bytes.Equal(result, encode(olds...)) {
			t.Errorf("type %d, op %d: the result is not the old values", typ, op)
		}
		for i := range got {
			want := m[op](olds[i], args[i], cmps[i])
			bothNaN := want != want && got[i] != got[i] //nolint:staticcheck // how a generic number is tested for NaN
			if !bothNaN && !bytes.Equal(encode(got[i]), encode(want)) {
				t.Errorf("type %d, op %d on %v with operand %v and compare %v: got %v, want %v", typ, op, olds[i], args[i], cmps[i], got[i], want)
				break
			}
		}
	}
}

func TestEveryOperationOnEveryType(t *testing.T) {
	checkInteger[int8](t, Int8)
	checkInteger[uint8](t, Uint8)
	checkInteger[int16](t, Int16)
	checkInteger[uint16](t, Uint16)
	checkInteger[int32](t, Int32)
	checkInteger[uint32](t, Uint32)
	checkInteger[int64](t, Int64)
	checkInteger[uint64](t, Uint64)
	checkFloat[float32](t, Float32)
	checkFloat[float64](t, Float64)
	checkComplex[complex64](t, Complex64)
	checkComplex[complex128](t, Complex128)
}

// A peer chooses these numbers, so every one must get an answer.
func TestUnknownNumbersAreRefused(t *testing.T) {
	for op := range 256 {
		for typ := int(Complex128); typ < 256; typ++ {
			if Datatype(typ + 1).supports(AtomicOp(op + 1)) {
				t.Fatalf("type %d supports op %d", typ, op)
			}
		}
		for kind, want := range map[wire.Kind]bool{
			wire.Atomic: op <= 11 && op != 10, wire.Fetch: op <= 11, wire.Compare: op >= 12 && op <= 18,
		} {
			if AtomicOp(op+1).fits(kind) != want {
				t.Errorf("op %d fits kind %v: %v", op, kind, !want)
			}
		}
	}
}

func TestAligned(t *testing.T) {
	var words [5]atomic.Uint64
	mem := unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 40)
	for typ, align := range map[Datatype]int{Uint8: 1, Int16: 2, Float32: 4, Uint64: 8, Complex64: 4, Complex128: 8} {
		for at := range 8 {
			for n := range 33 {
				if want := n == 0 || at%align == 0 && n%typ.size() == 0; typ.aligned(mem[at:at+n]) != want {
					t.Errorf("type %d: %d bytes at %d: aligned = %v", typ, n, at, !want)
				}
			}
		}
	}
}

func TestAtomicAgainstSyncAtomic(t *testing.T) {
	const adds = 100_000
	var wide atomic.Uint64
	var narrow atomic.Uint32
	var wg sync.WaitGroup
	wg.Go(func() {
		for range adds {
			wide.Add(1)
			narrow.Add(1)
		}
	})
	one := encode[uint64](1)
	for range adds {
		Uint64.apply(AtomicSum, unsafe.Slice((*byte)(unsafe.Pointer(&wide)), 8), one, nil, nil)
		Uint32.apply(AtomicSum, unsafe.Slice((*byte)(unsafe.Pointer(&narrow)), 4), one[:4], nil, nil)
	}
	wg.Wait()
	if wide.Load() != 2*adds || narrow.Load() != 2*adds {
		t.Errorf("%d adds counted %d and %d", 2*adds, wide.Load(), narrow.Load())
	}
}
