package rxd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
)

// A phase is how far an endpoint has got toward closing. It only ever grows.
type phase uint8

const (
	running  phase = iota
	draining       // Shutdown refuses new operations, and waits for those accepted
	goodbye        // Shutdown is ending the sessions, so nothing may start
	closed
)

// A lifecycle is an endpoint's phase, and the reason for it.
type lifecycle struct {
	phase phase
	cause error // what operations fail with; nil while running
}

// advance moves on to p, unless the endpoint is already that far.
func (l *lifecycle) advance(p phase, cause error) {
	if p > l.phase {
		l.phase, l.cause = p, cause
	}
}

// Shutdown refuses new operations, waits for those accepted to end, says
// goodbye to each peer and closes the endpoint. Receives that have not matched
// by then, and triggered operations that have not started, fail with
// net.ErrClosed. So does a receive whose message of up to EagerLimit has only
// partly arrived, and its sender fails too. A peer's send that waits for a receive
// fails at once with ErrUnreachable. If ctx ends first, Shutdown closes at once
// and returns ctx's error.
//
// Shutdown drops no message whose send has succeeded. A receive for one is still
// accepted, during Shutdown and after it, and any other fails with net.ErrClosed.
// If some are left at the end, the error matches ErrUnreceived.
func (e *Endpoint) Shutdown(ctx context.Context) error {
	othersErr := e.endOthers(func(other *Endpoint) error { return other.Shutdown(ctx) })
	return cmp.Or(e.shutdown(ctx), othersErr)
}

func (e *Endpoint) shutdown(ctx context.Context) error {
	e.engine.Lock()
	e.life.advance(draining, net.ErrClosed)
	e.refuseStranded()
	e.dirty = true
	e.unlock()
	err := e.await(ctx, func() bool {
		return e.completions.submitted == 0 && e.inbound.allocator.unasked == 0 && !e.inbox.pending.Load()
	})
	if err == nil {
		e.engine.Lock()
		if e.life.phase != closed {
			e.life.advance(goodbye, net.ErrClosed)
			e.channels.loop.Close(net.ErrClosed) // It has nobody to say goodbye to.
			e.channels.wire.Shutdown()
			e.dirty = true
		}
		e.unlock()
		err = e.await(ctx, func() bool { return e.peers.live == 0 })
	}
	if closeErr := e.closeKeepingMessages(); err == nil {
		err = closeErr
	}
	e.engine.Lock()
	defer e.engine.Unlock()
	if n := e.inbound.countWhole(); n > 0 {
		return errors.Join(err, fmt.Errorf("rxd: shutdown: %w: it holds %d, whose sends have succeeded", ErrUnreceived, n))
	}
	return err
}

// Close closes the endpoint at once. Pending operations fail with
// net.ErrClosed, and messages that no receive has taken are dropped. Entries
// stay in their queues to be read.
func (e *Endpoint) Close() error {
	othersErr := e.endOthers((*Endpoint).Close)
	err := cmp.Or(e.closeKeepingMessages(), othersErr)
	e.engine.Lock()
	defer e.engine.Unlock()
	e.inbound = inbound{}
	return err
}

func (e *Endpoint) closeKeepingMessages() error {
	err := net.ErrClosed
	e.closeOnce.Do(func() {
		e.engine.Lock()
		e.stop(net.ErrClosed)
		err = e.group.retireLink(e.link.Endpoint)
		e.engine.Unlock()
		e.engine.Join()
		process.retire(e)
	})
	return err
}

// stop ends all work for good.
func (e *Endpoint) stop(err error) {
	if e.life.phase == closed {
		return
	}
	e.life.advance(closed, err)
	e.group.contexts[e.context].Store(nil)
	e.channels.close(e.engine.Now(), err)
	e.link.flush()
	e.promoteAllReceives()
	for _, o := range e.operations.all {
		if o.pending {
			o.request.cancel(err)
		}
	}
	e.publish()
	if e.set != nil && e == e.front && e.set.layer.Stopped != nil {
		e.set.layer.Stopped(err)
	}
	e.engine.Stop()
	e.completions.tx.batch.Queue.Unbind(&e.engine)
	e.completions.rx.batch.Queue.Unbind(&e.engine)
	e.completions.rx.batch.Source = nil // A receive may yet make an entry, but there is nothing to poll.
}
