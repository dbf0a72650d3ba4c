package libfabric

import (
	"net/netip"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/udpx"
)

// At least so many of the latest sessions to end are remembered, and at most twice as many.
const minEndedSessions = 1 << 16

// An endedSession is what is kept of a plain session once it has ended. libfabric
// never forgets a session, and is silent whenever its program computes, so one
// that we gave up on may come back with the old id and the old counts.
type endedSession struct {
	local      netip.Addr
	id, peerID uint32 // id is zero if nothing is kept
	rxNext     uint64
	resume     resume
}

// A resume is a set of sequence numbers from which we can go on sending: those
// between two transfers. Which of our last packets arrived is not known until
// the peer answers. The zero value has only 0.
type resume struct {
	lone     uint64
	from, to uint64 // inclusive
}

func (r resume) allows(seq uint64) bool { return seq == r.lone || r.from <= seq && seq <= r.to }

// resume returns the points from which a later session could go on.
func (t *sender) resume() resume {
	r := resume{lone: fiwire.ProbeSeq, from: t.next(), to: t.next()}
	n := t.flights.Len()
	if n > 0 && t.flights.At(0).seg == 0 {
		r.lone = t.acked
	}
	if t.current.segs > 0 {
		r.from++
		return r
	}
	for ; n > 0 && t.flights.At(n-1).seg == 0; n-- {
		r.from--
	}
	return r
}

// remember keeps the id of a session that is about to end, and also its counts
// if the peer may still have them.
func (c *conn) remember(counts bool) {
	e := c.e
	if c.extended || e.closing {
		return
	}
	m := endedSession{local: c.route.Local, id: c.id}
	if counts && c.rx.transfer.left == 0 && c.rx.refusal == wire.OK {
		m.peerID, m.rxNext, m.resume = c.peerID, c.rx.next, c.resume
		if c.synced {
			m.resume = c.tx.resume()
		}
	}
	e.past.Put(c.route.Peer, m)
}

// revive opens a session for a remembered peer that has sent a packet with its
// old id. It returns nil for any other.
func (e *endpoint) revive(from *udpx.Route, id uint32) *conn {
	if m, ok := e.past.Get(from.Peer); !ok || m.id != id || e.admit(from.Peer) != wire.NotRefused {
		return nil
	}
	c := e.newConn(from.Peer)
	c.route = *from
	c.greet()
	if !c.handOver() {
		c.remember(true)
		return nil
	}
	return c
}

// evictIdle ends the sessions that nothing has used for PeerTimeout, and
// reports whether there were any. libfabric closes without a word, so a server
// would otherwise be full of its former clients until they lapse.
func (e *endpoint) evictIdle() (evicted bool) {
	if e.now < e.evictAt {
		return false
	}
	e.evictAt = e.now.Add(e.PeerTimeout / 8)
	for _, c := range e.timers.Values() {
		if c.idle() && e.now.Sub(c.heardAt) >= e.PeerTimeout {
			c.leave(fiwire.Unknown, channel.ErrSuperseded)
			evicted = true
		}
	}
	return evicted
}
