package rxd

import (
	"errors"
	"fmt"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
)

// Post starts operations, in order, and never blocks. It accepted the first n,
// and each of them will complete exactly once. If n < len(ops), err says why
// ops[n] was refused; ErrAgain is returned bare, and means "later".
func (e *Endpoint) Post(ops ...Op) (n int, err error) {
	e.engine.Lock()
	for ; n < len(ops); n++ {
		n += e.postExpress(ops[n:])
		if n == len(ops) {
			break
		}
		var r *operation
		r, err = e.accept(&ops[n], nil)
		if err != nil {
			break
		}
		r.start()
	}
	if n > 1 {
		e.calledAt = 0 // that may have taken long enough to show in a round trip
	}
	if err == nil && n > 0 && ops[n-1].Flags&More != 0 {
		e.unlockLater()
	} else {
		e.unlock()
	}
	return n, err
}

// A trigger starts a request when a counter reaches a threshold.
type trigger struct {
	progress.Trigger
	counter *progress.Counter
}

// disarm stops o from waiting for a counter, if it does.
func (o *operation) disarm() {
	if t := o.trigger; t != nil {
		t.counter.Unset(&t.Trigger)
		o.trigger = nil
	}
}

// PostAfter is Post for operations that start once c has counted threshold
// successes. They start in the order of their thresholds, then as posted. Their
// buffers are read only then, unless they have Inject or are atomics.
func (e *Endpoint) PostAfter(c *cq.Counter, threshold uint64, ops ...Op) (n int, err error) {
	if c == nil {
		return 0, errors.New("rxd: PostAfter needs a counter")
	}
	e.engine.Lock()
	defer e.unlock()
	for ; n < len(ops); n++ {
		if e.phase != running { // A receive might be accepted, and its trigger would never fire.
			return n, fmt.Errorf("rxd: %v: %w", ops[n].Kind, e.cause)
		}
		o, err := e.accept(&ops[n], nil)
		if err != nil {
			return n, err
		}
		t := &trigger{counter: (*progress.Counter)(c)}
		start := func(clock.Instant) {
			if o.trigger == t { // otherwise it has been cancelled since
				o.trigger = nil
				o.start()
			}
		}
		t.Threshold, t.Fire = threshold, func() { e.callInPoll(start) }
		o.trigger = t
		t.counter.Bind(&e.engine)
		t.counter.Set(&t.Trigger)
	}
	return n, nil
}

// Inject sends a copy of b, of up to Info.MaxInject bytes, and never blocks.
// It returns ErrAgain when TxDepth is used up. Only a failure makes an entry,
// which holds its room until it is read, so read TxCQ now and then.
func (e *Endpoint) Inject(to av.Addr, b []byte) error {
	if len(b) > maxInject {
		return fmt.Errorf("rxd: inject: %w: it takes %d bytes, not %d", ErrTooLarge, maxInject, len(b))
	}
	e.engine.Lock()
	defer e.unlock()
	if e.injectExpress(to, b) {
		return nil
	}
	// b stays out of the Op, so that it does not escape.
	r, err := e.accept(&Op{Kind: OpSend, Flags: Inject | Silent, Peer: to}, nil)
	if err != nil {
		return err
	}
	o := r.request.(*outbound)
	o.copyBuffers(&Op{Buf: b}, len(b))
	o.op.Len = uint64(len(b))
	o.start()
	return nil
}

// Cancel ends every pending posted operation that has this ID with ErrCanceled,
// and returns how many there were. Their buffers are free when it returns.
//
// A cancelled receive consumes no message. A cancelled send arrives once or not
// at all, and a write may be partial, unless the error has ErrNotSent. Cancelling
// an ordered write or atomic fails the ordered operations that wait behind it.
func (e *Endpoint) Cancel(id uint64) (n int) {
	e.engine.Lock()
	defer e.unlock()
	e.promoteSends()
	e.promoteAllReceives()
	for o := e.operations.oldestWithID(id); o != nil; o = e.operations.oldestWithID(id) {
		o.cancel(ErrCanceled)
		n++
	}
	e.failWithheld()
	return n
}

// accept turns op into a request that has not started, or says why not. If w is
// not nil it takes the entry, and the request needs no room.
func (e *Endpoint) accept(op *Op, w *waiter) (*operation, error) {
	r, err := e.newRequest(op, w)
	if err != nil && err != ErrAgain { //nolint:errorlint // never wrapped, so that callers can compare it cheaply
		err = fmt.Errorf("rxd: %v: %w", op.Kind, err)
	}
	return r, err
}

func (e *Endpoint) newRequest(op *Op, w *waiter) (*operation, error) {
	size, err := e.check(op)
	if err != nil {
		return nil, err
	}
	var to destination
	if op.Peer != av.Any {
		to, err = e.resolve(op.Peer)
	} else if op.Kind != OpRecv {
		err = errors.New("it needs a Peer, and av.Any names none")
	}
	switch {
	case e.phase != running && (err != nil || !e.holdsMessageFor(op, to)):
		err = e.cause
	case err != nil:
	case w == nil && (op.Kind == OpRecv && e.rxRoom() <= 0 || op.Kind != OpRecv && e.txRoom(to.address) <= 0):
		err = ErrAgain
	case e.cfg.Wire == Libfabric && op.Kind != OpRecv:
		err = checkForLibfabric(op, size)
	}
	if err != nil {
		e.peers.releaseAddress(to.address)
		return nil, err
	}

	if op.Kind == OpRecv {
		r := e.newReceive(op.ID)
		r.match.Pattern, r.state, r.used = patternOf(op), matched, 0
		setBuffers(&r.buffers, op)
		r.bind(op, to, w)
		e.completions.receives += r.depth()
		return &r.operation, nil
	}
	o := e.newOutbound(op.ID)
	o.describe(op, size)
	o.bind(op, to, w)
	o.address.pending += o.depth()
	return &o.operation, nil
}

// bind notes whom o is for, and who hears of its end.
func (o *operation) bind(op *Op, to destination, w *waiter) {
	o.flags, o.handle, o.context, o.counter = op.Flags, op.Peer, op.Context, op.Counter
	o.destination, o.waiter = to, w
	if o.counter != nil {
		(*progress.Counter)(o.counter).Bind(&o.e.engine)
	}
}
