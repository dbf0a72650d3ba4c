package rxd

import (
	"cmp"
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

// unreceived returns the messages that wait or that a Peek has reserved, oldest first.
func (in *inbound) unreceived() []*message {
	all := slices.AppendSeq(slices.Collect(in.matcher.Messages), in.claimed.Values())
	slices.SortFunc(all, func(a, b *message) int { return cmp.Compare(a.seq, b.seq) })
	return all
}

// countWhole counts the messages that have arrived whole and have not been received.
func (in *inbound) countWhole() int {
	return len(slices.DeleteFunc(in.unreceived(), func(m *message) bool { return m.state != buffered }))
}

// refuseStranded is for the start of Shutdown.
func (e *Endpoint) refuseStranded() {
	for _, m := range e.inbound.unreceived() {
		m.refuseIfStranded()
	}
}

// refuseIfStranded takes a message that has no receive, and reports whether it has ended.
// An eager message must first arrive whole, and libfabric's wire has no refusal.
func (m *message) refuseIfStranded() (refused bool) {
	e := m.session.e
	arriving := m.eager && m.state != buffered
	if e.life.phase == running || e.cfg.Wire != Native || !m.ticket.Reply || m.state == lost || arriving {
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
