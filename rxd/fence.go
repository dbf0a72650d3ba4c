package rxd

import (
	"fmt"
	"slices"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// An ordered write or atomic is a fence: what is posted behind it may rely on its
// effect. When one fails, its channel fails the ordered operations that it has
// behind it. This file fails those that are posted later still, in this session or
// the next, until the application has been handed the failure.

// A fenceTable has the failed fences whose entries may be unread.
type fenceTable struct {
	byPeer container.Map[dialKey, []failedFence] // A key outlasts the sessions with that peer.
	unread container.Ring[failedFence]           // in the order of the queue

	// While a fence is being cancelled, the operations that fail behind it wait
	// in withheld. They end after it, and after any other that Cancel is for.
	withholding bool
	withheld    []*outbound
}

type failedFence struct {
	peer     dialKey
	nthEntry uint64            // counts the entries of TxCQ from 1
	counter  *progress.Counter // may be nil
	nthError uint64            // of the counter
}

// noteFailedFence is for a fence that has just made its entry and told its counter.
func (o *outbound) noteFailedFence() {
	e, peer := o.e, o.key()
	t := &e.fences
	e.forgetReadFences()
	f := failedFence{peer: peer, nthEntry: e.completions.tx.made, counter: (*progress.Counter)(o.counter)}
	if f.counter != nil {
		f.nthError = f.counter.Errors()
	}
	t.byPeer.Set(peer, append(t.byPeer.Get(peer), f))
	*t.unread.Push() = f
}

// fenceError returns the error for an ordered operation that starts now, to an
// address under a name, or nil.
func (e *Endpoint) fenceError(a *address, name string) error {
	if e.fences.unread.Len() == 0 {
		return nil
	}
	e.forgetReadFences()
	if e.unreportedFences(dialKey{a.Address, name}) == 0 {
		return nil
	}
	return errUnreadFailure
}

var errUnreadFailure = fmt.Errorf("%w, and its entry has not been read", channel.ErrBehindFailure)

func (e *Endpoint) forgetReadFences() {
	unread := &e.fences.unread
	for read := e.completions.tx.tally.Read(); unread.Len() > 0 && unread.At(0).nthEntry <= read; unread.Pop() {
		e.unreportedFences(unread.At(0).peer)
	}
}

// unreportedFences forgets a peer's oldest failures for as long as the application
// has been handed them, by the queue or by a counter, and returns how many are left.
func (e *Endpoint) unreportedFences(peer dialKey) int {
	failures, read := e.fences.byPeer.Get(peer), e.completions.tx.tally.Read()
	first := slices.IndexFunc(failures, func(f failedFence) bool {
		return f.nthEntry > read && (f.counter == nil || f.nthError > f.counter.Reported())
	})
	if first < 0 {
		e.fences.byPeer.Delete(peer)
		return 0
	}
	e.fences.byPeer.Set(peer, failures[first:])
	return len(failures) - first
}

// withholdBehindName is for a fence that is cancelled while it may be waiting for
// its peer to prove a name. No channel has the operations behind it yet.
func (o *outbound) withholdBehindName() {
	for _, s := range o.address.sessions {
		behind := false
		s.cert.takeWaiting(func(other *operation) bool {
			later, isOutbound := other.request.(*outbound)
			fails := behind && isOutbound && later.name == o.name && !later.op.IsUnordered()
			if fails {
				o.e.fences.withheld = append(o.e.fences.withheld, later)
			}
			behind = behind || later == o
			return fails
		})
	}
}

// failWithheld ends the operations that were behind a fence which has been cancelled.
func (e *Endpoint) failWithheld() {
	t := &e.fences
	for _, o := range t.withheld {
		if o.pending { // otherwise the same Cancel has ended it
			o.complete(channel.ErrBehindFailure)
			o.recycle()
		}
	}
	t.withheld = nil
}
