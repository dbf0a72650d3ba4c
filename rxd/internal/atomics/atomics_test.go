package atomics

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
type model[T number] map[Op]func(old, arg, cmp T) T

func pick[T any](cond bool, yes, no T) T {
	if cond {
		return yes
	}
	return no
}

func numberModel[T number]() model[T] {
	return model[T]{
		Sum:        func(old, arg, _ T) T { return old + arg },
		Prod:       func(old, arg, _ T) T { return old * arg },
		LogicalOr:  func(old, arg, _ T) T { return pick[T](old != 0 || arg != 0, 1, 0) },
		LogicalAnd: func(old, arg, _ T) T { return pick[T](old != 0 && arg != 0, 1, 0) },
		LogicalXor: func(old, arg, _ T) T { return pick[T]((old != 0) != (arg != 0), 1, 0) },
		Read:       func(old, _, _ T) T { return old },
		Write:      func(_, arg, _ T) T { return arg },
		SwapEq:     func(old, arg, cmp T) T { return pick(cmp == old, arg, old) },
		SwapNe:     func(old, arg, cmp T) T { return pick(cmp != old, arg, old) },
	}
}

func orderedModel[T ordered]() model[T] {
	m := numberModel[T]()
	m[Min] = func(old, arg, _ T) T { return pick(arg < old, arg, old) }
	m[Max] = func(old, arg, _ T) T { return pick(arg > old, arg, old) }
	m[SwapLe] = func(old, arg, cmp T) T { return pick(cmp <= old, arg, old) }
	m[SwapLt] = func(old, arg, cmp T) T { return pick(cmp < old, arg, old) }
	m[SwapGe] = func(old, arg, cmp T) T { return pick(cmp >= old, arg, old) }
	m[SwapGt] = func(old, arg, cmp T) T { return pick(cmp > old, arg, old) }
	return m
}

func checkInteger[T integer](t *testing.T, typ Type) {
	m := orderedModel[T]()
	m[Or] = func(old, arg, _ T) T { return old | arg }
	m[And] = func(old, arg, _ T) T { return old & arg }
	m[Xor] = func(old, arg, _ T) T { return old ^ arg }
	m[SwapMask] = func(old, arg, cmp T) T { return arg&cmp | old&^cmp }
	top := T(1) << (8*typ.Size() - 1)
	check(t, typ, m, []T{0, 1, 2, 0x5a, top - 1, top, top + 3, ^T(0)})
}

func checkFloat[T float32 | float64](t *testing.T, typ Type) {
	negativeZero := T(math.Copysign(0, -1))
	check(t, typ, orderedModel[T](), []T{0, negativeZero, 1, -2.5, 0.1, 1e-40, 3e38, T(math.Inf(-1)), T(math.NaN())})
}

func checkComplex[T complex64 | complex128](t *testing.T, typ Type) {
	// Their products are exact, so no fused multiply-add can change the model's.
	check(t, typ, numberModel[T](), []T{0, 1, 1i, 1 + 1i, -2.5 + 3i, 0.25 - 8i})
}

func encode[T number](values ...T) []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, values)
	return b
}

// check applies every operation to one array with every triple of the values.
func check[T number](t *testing.T, typ Type, m model[T], values []T) {
	var olds, args, cmps []T
	for _, old := range values {
		for _, arg := range values {
			for _, cmp := range values {
				olds, args, cmps = append(olds, old), append(args, arg), append(cmps, cmp)
			}
		}
	}
	for op := range SwapMask + 2 {
		if typ.Supports(op) != (m[op] != nil) {
			t.Errorf("type %d: Supports(%d) = %v", typ, op, typ.Supports(op))
		}
		if m[op] == nil {
			continue
		}
		got := append([]T(nil), olds...)
		mem := unsafe.Slice((*byte)(unsafe.Pointer(&got[0])), len(got)*typ.Size())
		payload := append(encode(args...), encode(cmps...)...)
		payload = payload[:op.OperandLen(uint64(len(mem)))]
		split, result := min(len(mem), len(payload)), make([]byte, len(mem))
		Apply(typ, op, mem, payload[:split], payload[split:], result)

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
		for typ := int(Complex128) + 1; typ < 256; typ++ {
			if Type(typ).Supports(Op(op)) {
				t.Fatalf("type %d supports op %d", typ, op)
			}
		}
		for kind, want := range map[wire.Kind]bool{
			wire.Atomic: op <= 11 && op != 10, wire.Fetch: op <= 11, wire.Compare: op >= 12 && op <= 18,
		} {
			if Op(op).Fits(kind) != want {
				t.Errorf("op %d fits kind %v: %v", op, kind, !want)
			}
		}
	}
}

func TestAligned(t *testing.T) {
	var words [5]atomic.Uint64
	mem := unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 40)
	for typ, align := range map[Type]int{Uint8: 1, Int16: 2, Float32: 4, Uint64: 8, Complex64: 4, Complex128: 8} {
		for at := range 8 {
			for n := range 33 {
				if want := n == 0 || at%align == 0 && n%typ.Size() == 0; typ.Aligned(mem[at:at+n]) != want {
					t.Errorf("type %d: %d bytes at %d: Aligned = %v", typ, n, at, !want)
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
		Apply(Uint64, Sum, unsafe.Slice((*byte)(unsafe.Pointer(&wide)), 8), one, nil, nil)
		Apply(Uint32, Sum, unsafe.Slice((*byte)(unsafe.Pointer(&narrow)), 4), one[:4], nil, nil)
	}
	wg.Wait()
	if wide.Load() != 2*adds || narrow.Load() != 2*adds {
		t.Errorf("%d adds counted %d and %d", 2*adds, wide.Load(), narrow.Load())
	}
}
