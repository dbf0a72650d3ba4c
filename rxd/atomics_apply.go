package rxd

import (
	"encoding/binary"
	"math"
	"sync/atomic"
	"unsafe"
)

// This file is the arithmetic of atomics. Operands and results are little-endian, and the memory is in the host's order.

// apply applies op to each element of mem, which is aligned, and stores the old
// values in result unless that is empty. Operands and compares are as long as
// mem if op takes them. The caller keeps other calls off mem; elements of 32
// and 64 bits are atomic against package sync/atomic as well.
func (t Datatype) apply(op AtomicOp, mem, operands, compares, result []byte) {
	size := t.size()
	for at := 0; at < len(mem); at += size {
		var arg, against element
		if len(operands) > 0 {
			arg = t.decode(operands[at:])
		}
		if len(compares) > 0 {
			against = t.decode(compares[at:])
		}
		old := t.update(mem[at:at+size], op, arg, against)
		if len(result) > 0 {
			t.encode(result[at:], old)
		}
	}
}

// An element is held as the bits of its real part, then its imaginary one.
type element [2]uint64

func (t Datatype) decode(b []byte) (v element) {
	part := t.align()
	for i, c := range b[:t.size()] {
		v[i/part] |= uint64(c) << (8 * (i % part))
	}
	return v
}

func (t Datatype) encode(b []byte, v element) {
	part := t.align()
	for i := range b[:t.size()] {
		b[i] = byte(v[i/part] >> (8 * (i % part)))
	}
}

// update applies op to one element and returns its old value.
func (t Datatype) update(mem []byte, op AtomicOp, arg, against element) element {
	re, im := mem[:t.align()], mem[t.align():]
	for {
		old := element{loadWord(re), loadWord(im)}
		v := t.compute(op, old, arg, against)
		if v == old {
			return old
		}
		if swapWord(re, old[0], v[0]) {
			swapWord(im, old[1], v[1])
			return old
		}
	}
}

func pointerTo(mem []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(mem)) }

// aligned reports whether mem holds whole elements of t at their natural alignment.
func (t Datatype) aligned(mem []byte) bool {
	return len(mem) == 0 || len(mem)%t.size() == 0 && uintptr(pointerTo(mem))%uintptr(t.align()) == 0
}

// loadWord reads the word that fills mem, or zero if it is empty.
func loadWord(mem []byte) uint64 {
	switch len(mem) {
	case 8:
		return atomic.LoadUint64((*uint64)(pointerTo(mem)))
	case 4:
		return uint64(atomic.LoadUint32((*uint32)(pointerTo(mem))))
	case 2:
		return uint64(binary.NativeEndian.Uint16(mem))
	case 1:
		return uint64(mem[0])
	}
	return 0
}

// swapWord stores v unless the word has changed from old, which only one of 32 or
// 64 bits may do.
func swapWord(mem []byte, old, v uint64) bool {
	switch len(mem) {
	case 8:
		return atomic.CompareAndSwapUint64((*uint64)(pointerTo(mem)), old, v)
	case 4:
		return atomic.CompareAndSwapUint32((*uint32)(pointerTo(mem)), uint32(old), uint32(v))
	case 2:
		binary.NativeEndian.PutUint16(mem, uint16(v))
	case 1:
		mem[0] = byte(v)
	}
	return true
}

// compute returns an element's new value.
func (t Datatype) compute(op AtomicOp, old, arg, against element) element {
	var stores bool // the operand, or else it leaves the element alone
	switch op {
	case AtomicOr:
		return element{old[0] | arg[0]}
	case AtomicAnd:
		return element{old[0] & arg[0]}
	case AtomicXor:
		return element{old[0] ^ arg[0]}
	case AtomicSwapMask:
		return element{arg[0]&against[0] | old[0]&^against[0]}
	case AtomicSum, AtomicProd:
		return t.arithmetic(op, old, arg)
	case AtomicLogicalOr:
		return t.truth(!t.equal(old, element{}) || !t.equal(arg, element{}))
	case AtomicLogicalAnd:
		return t.truth(!t.equal(old, element{}) && !t.equal(arg, element{}))
	case AtomicLogicalXor:
		return t.truth(t.equal(old, element{}) != t.equal(arg, element{}))
	case AtomicWrite:
		stores = true
	case AtomicMin:
		stores = t.less(arg, old)
	case AtomicMax:
		stores = t.less(old, arg)
	case AtomicSwapEq, AtomicSwapNe:
		stores = t.equal(against, old) == (op == AtomicSwapEq)
	case AtomicSwapLt, AtomicSwapLe:
		stores = t.less(against, old) || op == AtomicSwapLe && t.equal(against, old)
	case AtomicSwapGt, AtomicSwapGe:
		stores = t.less(old, against) || op == AtomicSwapGe && t.equal(against, old)
	}
	if stores {
		return arg
	}
	return old
}

func (t Datatype) float(bits uint64) float64 {
	if t.align() == 4 {
		return float64(math.Float32frombits(uint32(bits)))
	}
	return math.Float64frombits(bits)
}

func (t Datatype) bits(f float64) uint64 {
	if t.align() == 4 {
		return uint64(math.Float32bits(float32(f)))
	}
	return math.Float64bits(f)
}

func (t Datatype) equal(a, b element) bool {
	if t < Float32 {
		return a == b
	}
	return t.float(a[0]) == t.float(b[0]) && t.float(a[1]) == t.float(b[1])
}

func (t Datatype) less(a, b element) bool {
	switch t {
	case Float32, Float64:
		return t.float(a[0]) < t.float(b[0])
	case Int8, Int16, Int32, Int64:
		shift := 64 - 8*t.size()
		return int64(a[0]<<shift) < int64(b[0]<<shift)
	}
	return a[0] < b[0]
}

func (t Datatype) truth(b bool) element {
	switch {
	case !b:
		return element{}
	case t < Float32:
		return element{1}
	}
	return element{t.bits(1)}
}

// arithmetic adds or multiplies. Integers wrap. A float32 result is exact
// although it is computed as a float64, which has over twice its digits.
func (t Datatype) arithmetic(op AtomicOp, a, b element) element {
	if t < Float32 {
		v := a[0] + b[0]
		if op == AtomicProd {
			v = a[0] * b[0]
		}
		return element{v & (math.MaxUint64 >> (64 - 8*t.size()))}
	}
	ar, ai, br, bi := t.float(a[0]), t.float(a[1]), t.float(b[0]), t.float(b[1])
	switch {
	case op == AtomicSum:
		return element{t.bits(ar + br), t.bits(ai + bi)}
	case t < Complex64:
		return element{t.bits(ar * br)}
	}
	// Each product is rounded, so that every architecture gives the same bits.
	mul := func(x, y float64) float64 { return t.float(t.bits(x * y)) }
	return element{t.bits(mul(ar, br) - mul(ai, bi)), t.bits(mul(ar, bi) + mul(ai, br))}
}
