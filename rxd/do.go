package rxd

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/progress"
)

// A waiter takes the entry of an operation that Do runs.
type waiter struct {
	entry cq.Entry
	progress.Waiter
}

var waiters = sync.Pool{New: func() any { return new(waiter) }}

// Do runs one operation to its end and returns its entry, and that entry's
// error. The entry goes to no queue, and Do takes no room from the depths.
//
// If ctx ends first, Do cancels the operation as Cancel does, and the error
// matches both ErrCanceled and ctx's error.
func (e *Endpoint) Do(ctx context.Context, op Op) (entry cq.Entry, err error) {
	if bad := op.Flags & (MultiRecv | Silent); bad != 0 {
		return entry, fmt.Errorf("rxd: %v: Do returns one entry, so it does not take the flag %v", op.Kind, bad)
	}
	if ctx.Err() != nil {
		if op.Kind == OpRecv {
			return entry, canceled(ctx)
		}
		return entry, sendError(canceled(ctx), false)
	}
	e = e.engineOf(op.Peer)
	if op.Flags&Peek != 0 {
		e.engine.Poll(e.engine.Now())
	}
	w := waiters.Get().(*waiter)
	defer waiters.Put(w)

	e.engine.Lock()
	r, err := e.accept(&op, w)
	if err != nil {
		e.unlock()
		return entry, err
	}
	r.start()
	e.unlockBatched()
	if w.Wait(ctx, &e.engine) != nil {
		e.engine.Lock()
		if !w.Done() {
			r.cancel(canceled(ctx))
			e.failWithheld()
		}
		e.unlock()
	}
	entry, w.entry = w.entry, cq.Entry{}
	w.Reset()
	return entry, entry.Err
}

func canceled(ctx context.Context) error { return fmt.Errorf("%w: %w", ErrCanceled, ctx.Err()) }

// Send sends b as one message, and returns once the peer's endpoint holds it.
// A message longer than EagerLimit waits for its receive.
func (e *Endpoint) Send(ctx context.Context, to av.Addr, b []byte) error {
	_, err := e.Do(ctx, Op{Kind: OpSend, Peer: to, Buf: b})
	return err
}

// Recv receives the next untagged message from any peer into b, and returns how
// many bytes b has. If the message was longer, the error is ErrTruncated.
func (e *Endpoint) Recv(ctx context.Context, b []byte) (n int, from av.Addr, err error) {
	entry, err := e.Do(ctx, Op{Kind: OpRecv, Buf: b})
	return len(entry.Buf), entry.Peer, err
}

// FetchAdd adds delta to a uint64 in a peer's region and returns its old value.
func (e *Endpoint) FetchAdd(ctx context.Context, to av.Addr, key, offset, delta uint64) (old uint64, err error) {
	entry, err := e.Do(ctx, Op{
		Kind: OpFetch, AtomicOp: AtomicSum, Datatype: Uint64, Peer: to, Key: key, Offset: offset, Operand: delta,
	})
	return entry.Data, err
}

// CompareSwap stores v in a uint64 in a peer's region if that equals want, and
// returns the value that it found.
func (e *Endpoint) CompareSwap(ctx context.Context, to av.Addr, key, offset, want, v uint64) (old uint64, err error) {
	entry, err := e.Do(ctx, Op{
		Kind: OpCompare, AtomicOp: AtomicSwapEq, Datatype: Uint64, Peer: to, Key: key, Offset: offset,
		Operand: v, Compare: want,
	})
	return entry.Data, err
}

// WaitRoom blocks, after ErrAgain, until an operation for the given peer can be
// posted, or a receive if that is av.Any. An entry holds its room until it is
// read, so someone must be reading the queue unless the operations are Silent.
func (e *Endpoint) WaitRoom(ctx context.Context, to av.Addr) error {
	var refused error
	err := e.await(ctx, func() bool {
		switch {
		case e.phase != running:
			refused = e.cause
			return true
		case to == av.Any:
			return e.rxRoom() > 0
		}
		var d destination
		d, refused = e.resolve(to)
		if refused != nil {
			return true
		}
		defer e.peers.releaseAddress(d.address)
		return e.txRoom(d.address) > 0
	})
	return errors.Join(err, refused)
}

// await drives the endpoint until cond, which runs under the lock, holds.
func (e *Endpoint) await(ctx context.Context, cond func() bool) error {
	e.awaited.Add(1)
	defer e.awaited.Add(-1)
	e.engine.Lock()
	defer e.engine.Unlock()
	for {
		switch {
		case e.phase == closed:
			return e.cause
		case cond():
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		}
		next := e.changes.Value() + 1
		e.engine.Unlock()
		_ = e.changes.Wait(ctx, next) // The next turn looks at ctx.
		e.engine.Lock()
	}
}
