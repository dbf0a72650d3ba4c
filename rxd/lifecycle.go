package rxd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
)

// A phase is how far an endpoint has got toward closing. It only ever grows.
type phase uint8

const (
	running  phase = iota
	draining       // Shutdown refuses new operations, and waits for those accepted
	goodbye        // Shutdown is ending the sessions, so nothing may start
	closed
)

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
	e.phase = max(e.phase, draining)
	for _, m := range e.inbound.unreceived() {
		m.refuseIfStranded()
	}
	e.dirty = true
	e.unlock()
	err := e.await(ctx, func() bool {
		return e.completions.submitted == 0 && e.inbound.allocator.unasked == 0 && !e.inbox.pending.Load()
	})
	if err == nil {
		e.engine.Lock()
		if e.phase != closed {
			e.phase = goodbye
			e.loop.Close(net.ErrClosed) // It has nobody to say goodbye to.
			e.wire.Shutdown()
			e.dirty = true
		}
		e.unlock()
		err = e.await(ctx, func() bool { return e.peers.live.Load() == 0 })
	}
	closeErr := e.closeKeepingMessages()
	e.engine.Lock()
	defer e.engine.Unlock()
	whole := slices.DeleteFunc(e.inbound.unreceived(), func(m *message) bool { return m.state != buffered })
	if len(whole) > 0 {
		return errors.Join(cmp.Or(err, closeErr), fmt.Errorf("rxd: shutdown: %w: it holds %d, whose sends have succeeded", ErrUnreceived, len(whole)))
	}
	return cmp.Or(err, closeErr)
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
	if e.phase == closed {
		return
	}
	e.phase, e.cause = closed, err
	e.group.contexts[e.context].Store(nil)
	e.closeChannels(e.engine.Now(), err)
	e.link.flush()
	e.promoteAllReceives()
	for _, o := range e.operations.all {
		if o.pending {
			o.cancel(err)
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

// Once Shutdown has begun, a receive is accepted only for a message that is here
// whole. A sender that waits for a receive might wait for ever, so its message is
// refused. A message whose sender has seen success stays until Close.

// holdsMessageFor reports whether op, whose Peer is from, is a receive whose message is here whole.
func (e *Endpoint) holdsMessageFor(op *Op, from destination) bool {
	var m *message
	switch {
	case op.Kind != OpRecv:
	case op.Flags&(Peek|Claim) == Claim:
		m = e.inbound.claimed.Get(op.ID)
	case e.phase == closed && from.address.unproved(from.name) != nil: // No poll is left to end the check of its name.
	default:
		m = e.inbound.matcher.MessageFor(from.source(), patternOf(op))
	}
	return m != nil && m.state == buffered
}

// unreceived returns the messages that wait or that a Peek has reserved, oldest first.
func (in *inbound) unreceived() []*message {
	all := slices.AppendSeq(in.matcher.Messages(), in.claimed.Values())
	slices.SortFunc(all, func(a, b *message) int { return cmp.Compare(a.seq, b.seq) })
	return all
}

// refuseIfStranded takes a message that has no receive, and reports whether it has ended.
// An eager message must first arrive whole, and libfabric's wire has no refusal.
func (m *message) refuseIfStranded() (refused bool) {
	e := m.session.e
	arriving := m.eager && m.state != buffered
	if e.phase == running || e.cfg.Wire != Native || !m.ticket.Reply || m.state == lost || arriving {
		return false
	}
	if m.claimed {
		e.inbound.claimed.Delete(m.claimID)
	} else if m.match.Queued() {
		m.dequeue()
	}
	m.state, m.claimed = lost, false
	m.Finish(false)
	return true
}
