package model

import (
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// held reports whether m must be waiting in p: its sender saw success, and no
// entry that the model has read accounts for it.
func (p *process) held(m *op) bool {
	return m.succeeded() && m.posted > p.born && m.taker == nil && m.claimer == nil
}

// mustMatch is matches, without the messages that o is also allowed to pass over.
func (o *op) mustMatch(m *op) bool { return o.matches(m) && (o.peer == nil || !m.mayBeUnnamed) }

// checkNoneWaits is for a receive that has found nothing.
func (w *world) checkNoneWaits(r *op) {
	for _, m := range r.node.inbound {
		if r.by.held(m) && r.mustMatch(m) && !r.toStranger() && (m.ended < r.posted || r.Flags&rxd.Peek == 0) {
			w.failf("guarantee 2: %v has not found %v, which succeeded", r, m)
		}
	}
}

// reservedShare is what each session may hold beyond MaxUnexpected.
const reservedShare = 208 << 10

// checkBudget bounds the messages that wait at n, by the model's own count and by Stats.
func (w *world) checkBudget(n *node) {
	if n.leaving || !n.caughtUp() {
		return
	}
	held, own := 0, 0
	if _, ok := n.ep.PeerStats(n.handles[n.index]); ok {
		own = n.cfg.MaxUnexpected + reservedShare // its session with itself has a budget apart
	}
	for _, m := range n.inbound {
		if m.node == n {
			own += 256
		} else if n.held(m) {
			held += m.size + 256
		}
	}
	limit := n.cfg.MaxUnexpected + reservedShare*len(n.sessions)
	if held > limit {
		w.failf("guarantee 4: %v holds %d bytes of messages, and its limit is %d", n, held, limit)
	}
	if w.chance(0.1) {
		if counted := n.ep.Stats().Unexpected; counted < held || counted > limit+own {
			w.failf("guarantee 4: %v counts %d bytes of messages; it holds %d, and its limit is %d", n, counted, held, limit+own)
		}
	}
}

// checkMessages runs once every message that will arrive at n has.
func (w *world) checkMessages(n *node) {
	for i, m := range n.inbound {
		mayBeDropped := func(p *process) bool { return p.closed > m.posted && (!p.swept || m.claimer != nil) }
		if m.succeeded() && m.taker == nil && !slices.ContainsFunc(n.past, mayBeDropped) {
			w.failf("guarantee 2: %v succeeded and never arrived", m)
		}
		w.checkTruncation(m)
		if m.taker == nil || !m.keepsOrder() {
			continue
		}
		for _, earlier := range n.inbound[:i] {
			if earlier.by == m.by && earlier.keepsOrder() && overtook(m, earlier) {
				w.failf("guarantee 3: %v in %v overtook %v in %v", m, m.taker, earlier, earlier.taker)
			}
		}
	}
}

// checkTruncation checks that a send which waited for its receive has failed if
// that cut it short, and that no other has failed so.
func (w *world) checkTruncation(m *op) {
	waited := m.size > m.node.cfg.EagerLimit || m.Flags&rxd.DeliveryComplete != 0
	if errors.Is(m.err, rxd.ErrTruncated) {
		w.counts["truncated send"]++
	}
	if m.cutShort && waited && m.err == nil && !m.untracked || !m.cutShort && errors.Is(m.err, rxd.ErrTruncated) {
		w.failf("guarantee 2: %v ended with %v; cut short by its receive: %v", m, m.err, m.cutShort)
	}
}

// overtook reports whether m went to a receive that should have had the earlier message.
func overtook(m, earlier *op) bool {
	r := m.taker
	if r.claimed != nil {
		r = m.claimer
	}
	if earlier.taker == nil || earlier.taker.by != r.by || earlier.from != m.from || earlier.place < m.place || !r.mustMatch(earlier) {
		return false
	}
	if r.toStranger() && earlier.sender != m.sender {
		return false // The receive names one session, and the earlier message came in another.
	}
	if earlier.place == m.place { // in one MultiRecv buffer
		at := func(b []byte) uintptr { return reflect.ValueOf(b).Pointer() }
		if len(m.received) == 0 || len(earlier.received) == 0 || at(earlier.received) < at(m.received) {
			return false
		}
	}
	// A receive that had the earlier message may have let it go.
	for _, other := range r.by.receives {
		if other.canceled && other.ended > earlier.posted && (other.posted < r.ended || other.claimed != nil) && other.matches(earlier) {
			return false
		}
	}
	// Or r may have been taken up with a message that then never came.
	return !slices.ContainsFunc(r.node.inbound, func(lost *op) bool {
		return lost.err != nil && !lost.notSent() && lost.taker == nil && lost.posted < r.ended && r.matches(lost)
	})
}

// promptly is how long a message may wait for a receive that another peer's holds.
const promptly = 250 * time.Millisecond

// checkIsolation looks at n's youngest receive. Every older one has had its pick, so
// no order is at stake, and within the default budget any message can give way.
func (w *world) checkIsolation(n *node) {
	if n.leaving || !n.caughtUp() || len(n.receives) == 0 {
		return
	}
	r := n.receives[len(n.receives)-1]
	if r.ended != 0 || r.peer != nil || r.Flags&(rxd.Claim|rxd.MultiRecv) != 0 || n.cfg.MaxMessage < w.largest*maxNodes {
		return
	}
	for _, m := range n.inbound {
		waited := w.now().Sub(max(m.endedAt, r.postedAt, n.pausedAt))
		mayBeAhead := func(other *op) bool { return other.node == m.node }
		if n.held(m) && r.matches(m) && waited > promptly && !n.hasArriving(mayBeAhead) {
			w.failf("guarantee 5: %v has waited %v for %v", m, waited, r)
		}
	}
}

// hasArriving reports whether a message that which accepts is on its way, and so may occupy a receive.
func (n *node) hasArriving(which func(*op) bool) bool {
	return slices.ContainsFunc(n.inbound, func(m *op) bool { return m.taker == nil && !m.succeeded() && which(m) })
}
