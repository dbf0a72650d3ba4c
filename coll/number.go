package coll

import (
	"cmp"
	"fmt"
	"reflect"
	"unsafe"
)

// Number is any type of element that the operations take.
type Number interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// An Op says how a reduction combines elements. Zero is invalid.
type Op uint8

// These work as Go's +, *, min and max do. Complex numbers have no Min or Max.
const (
	Sum Op = 1 + iota
	Prod
	Min
	Max
)

// String returns the constant's name.
func (op Op) String() string {
	if op < Sum || op > Max {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return [...]string{Sum: "Sum", Prod: "Prod", Min: "Min", Max: "Max"}[op]
}

// combiners has the function for each kind of Number.
var combiners = [...]func(op Op, dst, src []byte){
	reflect.Int: combineOrdered[int], reflect.Uint: combineOrdered[uint], reflect.Uintptr: combineOrdered[uintptr],
	reflect.Int8: combineOrdered[int8], reflect.Uint8: combineOrdered[uint8],
	reflect.Int16: combineOrdered[int16], reflect.Uint16: combineOrdered[uint16],
	reflect.Int32: combineOrdered[int32], reflect.Uint32: combineOrdered[uint32],
	reflect.Int64: combineOrdered[int64], reflect.Uint64: combineOrdered[uint64],
	reflect.Float32: combineOrdered[float32], reflect.Float64: combineOrdered[float64],
	reflect.Complex64: combine[complex64], reflect.Complex128: combine[complex128],
}

type orderedNumber interface {
	Number
	cmp.Ordered
}

// combineOrdered combines each element of from into that of to. The two are equally
// long, and aligned for T.
func combineOrdered[T orderedNumber](op Op, to, from []byte) {
	switch dst, src := view[T](to), view[T](from); op {
	case Min:
		for i, x := range src {
			dst[i] = min(dst[i], x)
		}
	case Max:
		for i, x := range src {
			dst[i] = max(dst[i], x)
		}
	default:
		combine[T](op, to, from)
	}
}

// combine is combineOrdered for Sum and Prod, which every Number has.
func combine[T Number](op Op, to, from []byte) {
	dst, src := view[T](to), view[T](from)
	if op == Sum {
		add(dst, src)
		return
	}
	for i, x := range src {
		dst[i] *= x
	}
}

// add is unrolled, because sums are most of what jobs ask for.
func add[T Number](dst, src []T) {
	for ; len(dst) >= 4 && len(src) >= 4; dst, src = dst[4:], src[4:] {
		dst[0] += src[0]
		dst[1] += src[1]
		dst[2] += src[2]
		dst[3] += src[3]
	}
	for i, x := range src {
		dst[i] += x
	}
}

func sizeOf[T Number]() int { return int(unsafe.Sizeof(T(0))) }

// view returns the memory of s as elements of another type.
func view[To, From Number](s []From) []To {
	if len(s) == 0 {
		return nil
	}
	return unsafe.Slice((*To)(unsafe.Pointer(&s[0])), len(s)*sizeOf[From]()/sizeOf[To]())
}

func overlap(a, b []byte) bool {
	start := func(s []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }
	return start(a) < start(b)+uintptr(len(b)) && start(b) < start(a)+uintptr(len(a))
}

// A buffer is memory that is aligned for every Number, and kept from call to call.
type buffer []uint64

// sized returns n bytes, whose contents are undefined.
func (b *buffer) sized(n int) []byte {
	if words := (n + 7) / 8; words > len(*b) {
		*b = make(buffer, words)
	}
	return view[byte](*b)[:n]
}

func (b *buffer) copyOf(src []byte) []byte {
	dst := b.sized(len(src))
	copy(dst, src)
	return dst
}
