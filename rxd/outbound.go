package rxd

import (
	"encoding/binary"
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

type outboundState uint8

const (
	unstarted outboundState = iota // it may be waiting for its trigger
	submitted                      // a session has it as a channel.Op
	appended                       // a session has a copy of its bytes; see promoteSends
	canceling                      // the session is letting go of its buffers
)

// An outbound is a request that goes to a peer, which is any but a receive. It
// can outlast its completion, since a channel keeps a cancelled Op until OpDone.
type outbound struct {
	operation
	kind    Kind
	state   outboundState
	scalar  bool     // it is an atomic whose values are in words
	session *session // the one that has it, or nil
	op      channel.Op
	copied  []byte   // what op.Src was copied to
	words   [24]byte // a scalar's operand, value to compare and result
}

// describe fills in what the channel needs to know of op.
func (o *outbound) describe(op *Op, size int) {
	o.kind, o.state, o.scalar = op.Kind, unstarted, false
	c := &o.op
	c.Reset()
	c.Kind, c.Flags, c.Len, c.Tag, c.Data = wireKinds[op.Kind], wireFlags(op.Flags), uint64(size), op.Tag, op.Data
	if op.Kind != OpSend {
		for _, s := range op.Spans {
			c.Spans = append(c.Spans, wire.Span{Key: s.Key, Offset: s.Offset, Len: uint64(s.Len)})
		}
		if len(op.Spans) == 0 {
			c.Spans = append(c.Spans, wire.Span{Key: op.Key, Offset: op.Offset, Len: c.Len})
		}
	} else if op.Flags&DeliveryComplete != 0 {
		c.Flags |= wire.Confirm
	}
	if op.Flags&Unordered != 0 {
		c.Flags |= wire.Unordered
	}
	switch {
	case op.Kind == OpRead:
		setBuffers(&c.Dst, op)
	case op.Kind >= OpAtomic:
		o.describeAtomic(op, size)
	case op.Flags&Inject != 0:
		o.copyBuffers(op, size)
	default:
		setBuffers(&c.Src, op)
	}
}

func wireFlags(f Flags) (w wire.Flags) {
	if f&Tagged != 0 {
		w |= wire.Tagged
	}
	if f&HasData != 0 {
		w |= wire.HasData
	}
	return w
}

func setBuffers(v *channel.Buffers, op *Op) {
	if len(op.Bufs) > 0 {
		v.Many = append(v.Many, op.Bufs...)
	} else {
		v.One = op.Buf
	}
}

// copyBuffers makes the source a copy of op's bytes, in a buffer of the given size.
func (o *outbound) copyBuffers(op *Op, size int) {
	o.copied = o.e.bytes.Get(size)
	at := copy(o.copied, op.Buf)
	for _, b := range op.Bufs {
		at += copy(o.copied[at:], b)
	}
	copy(o.copied[at:], op.CompareBuf)
	o.op.Src.One = o.copied
}

func (o *outbound) describeAtomic(op *Op, size int) {
	c := &o.op
	c.Datatype, c.AtomicOp = uint8(op.Datatype-1), uint8(op.AtomicOp-1)
	operands := int(op.AtomicOp.operandLen(c.Len))
	o.scalar = op.scalar()
	if !o.scalar {
		o.copyBuffers(op, operands)
		c.Dst.One = op.Result
		return
	}
	clear(o.words[:])
	binary.LittleEndian.PutUint64(o.words[:], op.Operand)
	binary.LittleEndian.PutUint64(o.words[size:], op.Compare)
	c.Src.One = o.words[:operands]
	if op.Kind != OpAtomic {
		c.Dst.One = o.words[16:][:size]
	}
}

func (o *outbound) start() {
	e := o.e
	if o.state == unstarted && !o.op.IsUnordered() {
		if err := e.fenceError(o.address, o.name); err != nil {
			o.cancel(err)
			return
		}
	}
	s, err := e.sessionFor(&o.destination)
	if err != nil {
		o.cancel(err)
		return
	}
	if o.state == unstarted { // otherwise its first session was superseded
		o.state = submitted
		e.completions.submitted++
	}
	if !s.hasProved(o.name) {
		s.awaitName(&o.operation, o.start)
		return
	}
	o.session, e.dirty = s, true
	s.conn.Submit(&o.op)
}

// cancel may leave operations withheld if the application asks for it, and
// Endpoint.failWithheld must then follow.
func (o *outbound) cancel(err error) {
	o.disarm()
	if o.session == nil && o.op.IsFence() {
		o.withholdBehindName()
	}
	if o.session != nil && o.state == submitted {
		// The channel decides only in this call whether the peer can have heard
		// of the operation, so OpDone leaves the completion to us.
		o.state, o.e.dirty = canceling, true
		o.e.fences.withholding = true
		o.session.conn.Cancel(&o.op)
		o.e.fences.withholding = false
	}
	o.complete(err)
	if o.session == nil {
		o.recycle()
	}
}

// OpDone implements channel.Handler.
func (s *session) OpDone(op *channel.Op, err error) {
	o := op.Owner.(*outbound)
	o.session = nil
	switch {
	case !o.pending:
		o.recycle()
	case o.state == canceling:
	case s.e.fences.withholding:
		s.e.fences.withheld = append(s.e.fences.withheld, o)
	case err != nil && errors.Is(err, channel.ErrSuperseded):
		s.superseded = append(s.superseded, o)
	default:
		o.complete(err)
		o.recycle()
	}
}

// recycle takes back an outbound that has completed and that no channel has.
func (o *outbound) recycle() {
	o.op.Dst.Reset()
	o.op.Src.Reset()
	o.e.bytes.Put(o.copied)
	o.copied = nil
	o.e.operations.outbounds.Keep(o)
}
