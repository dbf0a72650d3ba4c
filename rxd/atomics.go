package rxd

import "github.com/udpfab/udpfab/internal/wire"

// An AtomicOp is what an atomic does to each element. Zero is invalid.
type AtomicOp uint8

// These are for OpAtomic and OpFetch. The logical ones store 0 or 1, the
// bitwise ones take integers, and complex numbers have no order.
const (
	AtomicMin AtomicOp = 1 + iota
	AtomicMax
	AtomicSum
	AtomicProd
	AtomicLogicalOr
	AtomicLogicalAnd
	AtomicOr
	AtomicAnd
	AtomicLogicalXor
	AtomicXor
	AtomicRead // OpFetch only; takes no operands
	AtomicWrite
)

// These are for OpCompare. All but the last store the operand if the value to
// compare stands in that relation to the element.
const (
	AtomicSwapEq AtomicOp = AtomicWrite + 1 + iota
	AtomicSwapNe
	AtomicSwapLe
	AtomicSwapLt
	AtomicSwapGe
	AtomicSwapGt
	AtomicSwapMask // stores the operand's bits where the value to compare has ones
)

var atomicOpNames = [...]string{
	"", "AtomicMin", "AtomicMax", "AtomicSum", "AtomicProd", "AtomicLogicalOr", "AtomicLogicalAnd",
	"AtomicOr", "AtomicAnd", "AtomicLogicalXor", "AtomicXor", "AtomicRead", "AtomicWrite",
	"AtomicSwapEq", "AtomicSwapNe", "AtomicSwapLe", "AtomicSwapLt", "AtomicSwapGe", "AtomicSwapGt", "AtomicSwapMask",
}

// String returns the constant's name.
func (op AtomicOp) String() string { return enumName(atomicOpNames[:], "AtomicOp", op) }

// A Datatype is the type of an atomic's elements. Zero is invalid.
type Datatype uint8

// The datatypes.
const (
	Int8 Datatype = 1 + iota
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float32
	Float64
	Complex64
	Complex128
)

var datatypeNames = [...]string{
	"", "Int8", "Uint8", "Int16", "Uint16", "Int32", "Uint32", "Int64", "Uint64",
	"Float32", "Float64", "Complex64", "Complex128",
}

// String returns the constant's name.
func (t Datatype) String() string { return enumName(datatypeNames[:], "Datatype", t) }

// On the wire, operations and datatypes have libfabric's numbers, which are ours less one.

var datatypeSizes = [...]int{Int8: 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16}

// size returns the bytes in one element.
func (t Datatype) size() int { return datatypeSizes[t] }

func (t Datatype) align() int {
	if t >= Complex64 {
		return t.size() / 2
	}
	return t.size()
}

// fits reports whether a record of this kind can carry op.
func (op AtomicOp) fits(kind wire.Kind) bool {
	if kind == wire.Compare {
		return op >= AtomicSwapEq && op <= AtomicSwapMask
	}
	return op >= AtomicMin && op < AtomicSwapEq && (op != AtomicRead || kind == wire.Fetch)
}

// supports reports whether op is defined for t.
func (t Datatype) supports(op AtomicOp) bool {
	last := Complex128
	switch op {
	case AtomicOr, AtomicAnd, AtomicXor, AtomicSwapMask:
		last = Uint64
	case AtomicMin, AtomicMax, AtomicSwapLe, AtomicSwapLt, AtomicSwapGe, AtomicSwapGt:
		last = Float64
	}
	return t >= Int8 && t <= last && op >= AtomicMin && op <= AtomicSwapMask
}

// operandLen returns the payload size of an operation on n bytes.
func (op AtomicOp) operandLen(n uint64) uint64 {
	switch {
	case op == AtomicRead:
		return 0
	case op >= AtomicSwapEq:
		return 2 * n
	}
	return n
}
