package rxd

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// Once Shutdown has begun, a receive is accepted only for a message that is here
// whole. A sender that waits for a receive might wait for ever, so its message is
// refused. A message whose sender has seen success stays until Close.

// holdsMessageFor reports whether op is a receive whose message is here whole.
func (e *Endpoint) holdsMessageFor(op *Op) bool {
	if op.Kind != OpRecv {
		return false
	}
	if op.Flags&(Peek|Claim) == Claim {
		m := e.inbound.claimed.Get(op.ID)
		return m != nil && m.state == buffered
	}
	var source *match.Source[receive, message]
	if op.Peer != av.Any {
		d, err := e.resolve(op.Peer)
		if err != nil {
			return false
		}
		defer e.peers.releaseAddress(d.address)
		if e.life.phase == closed && d.address.unproved(d.name) != nil {
			return false // No poll is left to end the check of its name.
		}
		source = &d.address.peer.source
	}
	m := e.inbound.matcher.MessageFor(source, patternOf(op))
	return m != nil && m.state == buffered
}

// countWhole counts the messages that have arrived whole and have not been received.
func (in *inbound) countWhole() (n int) {
	for _, messages := range []iter.Seq[*message]{in.matcher.Messages, in.claimed.Values()} {
		for m := range messages {
			if m.state == buffered {
				n++
			}
		}
	}
	return n
}

// isStranded reports whether m, which has no receive, should be refused now. An
// eager message must first arrive whole, and libfabric's wire has no refusal.
func (m *message) isStranded() bool {
	e := m.session.e
	arriving := m.eager && m.state != buffered
	return e.life.phase != running && e.cfg.Wire == Native && m.ticket.Reply && m.state != lost && !arriving
}

// refuseIfStranded takes a message that has no receive, and reports whether it has ended.
func (m *message) refuseIfStranded() (refused bool) {
	if !m.isStranded() {
		return false
	}
	if m.match.Queued() {
		m.dequeue()
	}
	m.state, m.claimed = lost, false
	m.Finish(false)
	return true
}

// refuseOnArrival takes an eager message that is now whole, and has no receive.
func (m *message) refuseOnArrival() {
	switch {
	case m.match.Queued():
		m.refuseIfStranded()
	case m.claimed && m.isStranded():
		m.session.e.refuseStranded() // Only the table of claims knows the ID to give up.
	}
}

// refuseStranded looks at every message that waits, or that a Peek has reserved.
func (e *Endpoint) refuseStranded() {
	in := &e.inbound
	waiting := slices.Collect(in.matcher.Messages)
	for id, m := range maps.Collect(in.claimed.All()) {
		if m.isStranded() {
			in.claimed.Delete(id)
			waiting = append(waiting, m)
		}
	}
	slices.SortFunc(waiting, func(a, b *message) int { return cmp.Compare(a.seq, b.seq) })
	for _, m := range waiting {
		m.refuseIfStranded()
	}
}
