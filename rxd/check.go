package rxd

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

// maxInject bounds what a full depth of injected operations can hold.
const maxInject = 8 << 10

// wireLimits are the sizes that each wire can carry, and so what an endpoint accepts, even for its own address.
var wireLimits = [...]struct{ spans, atomic int }{
	Native:    {wire.MaxSpans, wire.MaxSmall},
	Libfabric: {fiwire.MaxTargets, fiwire.MaxAtomic},
}

var allowedFlags = [...]Flags{
	OpSend:    More | Silent | Unordered | Inject | DeliveryComplete | HasData | Tagged,
	OpRecv:    More | Silent | Tagged | Alloc | MultiRecv | Peek | Claim | Discard,
	OpWrite:   More | Silent | Unordered | Inject | DeliveryComplete | HasData,
	OpRead:    More | Silent | Unordered,
	OpAtomic:  More | Silent | Unordered | Inject | DeliveryComplete,
	OpFetch:   More | Silent | Unordered | Inject,
	OpCompare: More | Silent | Unordered | Inject,
}

// fields is a set of those fields of an Op that only some kinds use.
type fields uint16

const (
	fieldBuf fields = 1 << iota
	fieldBufs
	fieldTag
	fieldIgnore
	fieldData
	fieldKey
	fieldOffset
	fieldSpans
	fieldAtomicOp
	fieldDatatype
	fieldOperand
	fieldCompare
	fieldCompareBuf
	fieldResult

	bufferFields = fieldBuf | fieldBufs
	remoteFields = fieldKey | fieldOffset | fieldSpans
	atomicFields = bufferFields | remoteFields | fieldAtomicOp | fieldDatatype | fieldOperand
)

var fieldNames = [...]string{
	"Buf", "Bufs", "Tag", "Ignore", "Data", "Key", "Offset", "Spans",
	"AtomicOp", "Datatype", "Operand", "Compare", "CompareBuf", "Result",
}

func (f fields) first() string { return fieldNames[bits.TrailingZeros16(uint16(f))] }

var allowedFields = [...]fields{
	OpSend:    bufferFields | fieldTag | fieldData,
	OpRecv:    bufferFields | fieldTag | fieldIgnore,
	OpWrite:   bufferFields | remoteFields | fieldData,
	OpRead:    bufferFields | remoteFields,
	OpAtomic:  atomicFields,
	OpFetch:   atomicFields | fieldResult,
	OpCompare: atomicFields | fieldResult | fieldCompare | fieldCompareBuf,
}

func when(set bool, f fields) fields {
	if set {
		return f
	}
	return 0
}

func (op *Op) fields() fields {
	return when(len(op.Buf) > 0, fieldBuf) | when(len(op.Bufs) > 0, fieldBufs) |
		when(op.Tag != 0, fieldTag) | when(op.Ignore != 0, fieldIgnore) | when(op.Data != 0, fieldData) |
		when(op.Key != 0, fieldKey) | when(op.Offset != 0, fieldOffset) | when(len(op.Spans) > 0, fieldSpans) |
		when(op.AtomicOp != 0, fieldAtomicOp) | when(op.Datatype != 0, fieldDatatype) |
		when(op.Operand != 0, fieldOperand) | when(op.Compare != 0, fieldCompare) |
		when(len(op.CompareBuf) > 0, fieldCompareBuf) | when(len(op.Result) > 0, fieldResult)
}

// simple reports whether op is a send or a receive of one buffer, with at most a
// tag. Those are the commonest operations, and need no more checks.
func (op *Op) simple() bool {
	flags := op.Flags &^ (More | Tagged)
	return (op.Kind == OpSend && flags&^Unordered == 0 || op.Kind == OpRecv && flags == 0) && (op.Tag == 0 || op.Flags&Tagged != 0) &&
		op.Ignore|op.Data|op.Key|op.Offset|op.Operand|op.Compare|uint64(op.AtomicOp)|uint64(op.Datatype) == 0 &&
		len(op.Bufs)|len(op.Spans)|len(op.CompareBuf)|len(op.Result) == 0
}

// check refuses an operation that is not well formed, and otherwise returns its length.
func (e *Endpoint) check(op *Op) (int, error) {
	if op.simple() {
		return len(op.Buf), nil
	}
	if op.Kind < OpSend || op.Kind > OpCompare {
		return 0, errors.New("its Kind is not valid")
	}
	size := len(op.Buf)
	for _, b := range op.Bufs {
		size += len(b)
	}
	set, flags := op.fields(), op.Flags
	switch {
	case flags&^allowedFlags[op.Kind] != 0:
		return 0, fmt.Errorf("it does not take the flag %v", flags&^allowedFlags[op.Kind])
	case set&^allowedFields[op.Kind] != 0:
		return 0, fmt.Errorf("it does not use the field %s", (set &^ allowedFields[op.Kind]).first())
	case set&bufferFields == bufferFields:
		return 0, errors.New("both Buf and Bufs are set")
	case set&(fieldTag|fieldIgnore) != 0 && flags&Tagged == 0:
		return 0, fmt.Errorf("the field %s needs the flag Tagged", (set &^ bufferFields).first())
	case set&fieldData != 0 && flags&HasData == 0:
		return 0, errors.New("the field Data needs the flag HasData")
	case flags&Inject != 0 && size > maxInject:
		return 0, fmt.Errorf("%w: Inject takes %d bytes, not %d", ErrTooLarge, maxInject, size)
	case flags&Silent != 0 && op.Counter == nil && flags&Discard == 0 && (flags&Inject == 0 || op.Kind >= OpFetch):
		return 0, errors.New("the flag Silent needs a Counter, or Inject on an operation that returns nothing")
	}

	switch op.Kind {
	case OpSend:
		return size, nil
	case OpRecv:
		return size, checkRecv(op, set)
	case OpAtomic, OpFetch, OpCompare:
		var err error
		size, err = e.checkAtomic(op, set, size)
		if err != nil {
			return 0, err
		}
	}
	return size, e.checkSpans(op, set, size)
}

// checkForLibfabric refuses, by name, an outbound operation that only the native wire can carry.
func checkForLibfabric(op *Op, size int) error {
	switch {
	case op.Peer.Context() != 0:
		return fmt.Errorf("the Libfabric wire cannot address a peer's Context: %w", errors.ErrUnsupported)
	case op.Kind == OpSend && op.Flags&DeliveryComplete != 0:
		return fmt.Errorf("the Libfabric wire cannot carry DeliveryComplete: %w", errors.ErrUnsupported)
	case op.Datatype == Complex128:
		// The usual builds of libfabric lack it, and call a null handler if they get one.
		return fmt.Errorf("the Libfabric wire cannot carry atomics on Complex128: %w", errors.ErrUnsupported)
	case op.Kind == OpCompare && size > fiwire.MaxAtomic/2:
		return fmt.Errorf("%w: the Libfabric wire limits OpCompare to %d bytes, and this has %d",
			ErrTooLarge, fiwire.MaxAtomic/2, size)
	}
	return nil
}

func checkRecv(op *Op, set fields) error {
	mode := op.Flags & (Alloc | MultiRecv | Peek | Claim | Discard)
	switch mode {
	case 0, Alloc, MultiRecv, Discard, Peek, Peek | Claim, Peek | Discard, Claim, Claim | Alloc, Claim | Discard:
	default:
		return fmt.Errorf("the flags %v do not go together", mode)
	}
	switch {
	case mode&(Alloc|Peek|Discard) != 0 && set&bufferFields != 0:
		return fmt.Errorf("with %v it does not use the field %s", mode, set.first())
	case mode == MultiRecv && set&fieldBuf == 0:
		return errors.New("the flag MultiRecv needs a Buf")
	case op.Flags&Silent != 0 && mode&(Alloc|MultiRecv|Peek) != 0 && mode&Discard == 0:
		return fmt.Errorf("the flag Silent would lose the result of %v", mode)
	}
	return nil
}

func (op *Op) scalar() bool { return len(op.Buf)|len(op.Bufs)|len(op.CompareBuf)|len(op.Result) == 0 }

var wireKinds = [...]wire.Kind{
	OpSend: wire.Message, OpWrite: wire.Write, OpRead: wire.Read,
	OpAtomic: wire.Atomic, OpFetch: wire.Fetch, OpCompare: wire.Compare,
}

// checkAtomic returns how many bytes of the peer's memory op covers.
func (e *Endpoint) checkAtomic(op *Op, set fields, size int) (int, error) {
	t, fn := op.Datatype, op.AtomicOp
	switch {
	case t < Int8 || t > Complex128:
		return 0, errors.New("its Datatype is not valid")
	case !fn.fits(wireKinds[op.Kind]):
		return 0, fmt.Errorf("it does not take the AtomicOp %v", op.AtomicOp)
	case !t.supports(fn):
		return 0, fmt.Errorf("%w: %v on %v", errors.ErrUnsupported, op.AtomicOp, op.Datatype)
	case fn == AtomicRead && set&(bufferFields|fieldOperand) != 0:
		return 0, fmt.Errorf("with AtomicRead it does not use the field %s", (set & (bufferFields | fieldOperand)).first())
	case op.scalar() && t.size() > 8:
		return 0, errors.New("a Complex128 does not fit in Operand: use Buf")
	case op.scalar() && op.Kind != OpAtomic && op.Flags&Silent != 0:
		return 0, errors.New("the flag Silent would lose the result: use Result")
	case op.scalar():
		return t.size(), nil
	case set&(fieldOperand|fieldCompare) != 0:
		return 0, errors.New("both a scalar (Operand, Compare) and an array (Buf, CompareBuf, Result) are set")
	case fn == AtomicRead:
		size = len(op.Result)
	}
	switch {
	case size%t.size() != 0:
		return 0, fmt.Errorf("%d bytes are not a whole number of %v", size, op.Datatype)
	case size > wireLimits[e.cfg.Wire].atomic:
		return 0, fmt.Errorf("%w: an atomic takes %d bytes, not %d", ErrTooLarge, wireLimits[e.cfg.Wire].atomic, size)
	case op.Kind != OpAtomic && len(op.Result) != size:
		return 0, fmt.Errorf("the field Result has %d bytes, and the operands %d", len(op.Result), size)
	case op.Kind == OpCompare && len(op.CompareBuf) != size:
		return 0, fmt.Errorf("the field CompareBuf has %d bytes, and the operands %d", len(op.CompareBuf), size)
	}
	return size, nil
}

func (e *Endpoint) checkSpans(op *Op, set fields, size int) error {
	switch {
	case len(op.Spans) == 0:
		return nil
	case set&(fieldKey|fieldOffset) != 0:
		return fmt.Errorf("both Spans and %s are set", (set & (fieldKey | fieldOffset)).first())
	case len(op.Spans) > wireLimits[e.cfg.Wire].spans:
		return fmt.Errorf("%w: an operation takes %d Spans, not %d", ErrTooLarge, wireLimits[e.cfg.Wire].spans, len(op.Spans))
	}
	left := size
	for _, s := range op.Spans {
		left -= s.Len
		if s.Len < 0 || left < 0 {
			left = -1
			break
		}
	}
	if left != 0 {
		return fmt.Errorf("the lengths of Spans do not add up to its %d bytes", size)
	}
	return nil
}
