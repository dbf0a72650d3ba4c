package rxd

import (
	"cmp"
	"maps"
	"slices"
)

// Once Shutdown has begun, no receive can be posted. A sender that waits for one
// would wait for ever if it were shutting down too, so its message is refused.
// A message whose sender has seen success stays, for a receive that comes free.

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
