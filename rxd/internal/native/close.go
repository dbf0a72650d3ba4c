package native

import (
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A farewell is the Goodbye of a closing session. It carries the last ack, so
// it is repeated until a Reset shows that the peer has ended its side.
type farewell struct {
	retryAt clock.Instant
	tries   int
}

const goodbyeTries = 12

// leave ends the session of an endpoint that is shutting down, once it is idle.
func (c *conn) leave() {
	switch {
	case c.busy():
	case c.state <= tentative:
		c.close(net.ErrClosed)
	default:
		c.state = closing
		c.endHello()
		c.repeatGoodbye()
	}
}

func (c *conn) repeatGoodbye() {
	f := &c.farewell
	if f.tries == goodbyeTries {
		c.close(net.ErrClosed)
		return
	}
	c.sendGoodbye()
	f.retryAt = c.ch.now.Add(min(c.bestPath().rtt.probeTimeout()<<f.tries, c.ch.maxBackoff()))
	f.tries++
}

func (c *conn) sendGoodbye() {
	for _, p := range c.paths {
		if p != nil && p.up {
			c.sendFrames(p, &p.route, wire.AppendGoodbye(c.ch.scratch, c.requestsIn.next))
		}
	}
}

// abandon ends the session now, with one try at telling the peer.
func (c *conn) abandon(err error) {
	if c.state == closed {
		return
	}
	if c.state == open && c.controlOut.hasData() {
		c.ch.budget = wire.BaseMTU
		c.sendOn(c.bestPath(), true)
	}
	if c.state > tentative {
		c.sendGoodbye()
	}
	c.close(err)
}

// handleGoodbye ends the session. The peer has taken the request lane up to
// the given offset and will take no more.
func (c *conn) handleGoodbye(taken uint64) {
	if c.state == rechecking {
		c.close(channel.ErrSuperseded)
		return
	}
	c.requestsOut.next = min(taken, c.requestsOut.next)
	c.requestsAcked(0, c.requestsOut.next)
	for op := c.started.Front(); op != nil; op = op.Next() {
		op.Started = op.Pos < taken
	}
	c.fail(channel.ErrUnreachable, "it has closed its endpoint")
}

func (c *conn) timeOut() {
	reason := fmt.Sprintf("no answer in %v", c.ch.PeerTimeout)
	if c.heardAt != 0 && c.ch.now.Sub(c.heardAt) < c.ch.PeerTimeout/2 {
		reason = fmt.Sprintf("its packets arrive, but it has acked none of ours in %v", c.ch.PeerTimeout)
	}
	if c.sendErr != nil {
		reason += fmt.Sprintf("; sending failed: %v", c.sendErr)
	}
	if c.hello != nil && c.hello.refusal != wire.NotRefused {
		reason = refusedBecause(c.hello.refusal)
	}
	c.fail(channel.ErrUnreachable, reason)
}

// forgotten ends a session that the peer no longer has.
func (c *conn) forgotten() {
	if c.state < open {
		c.close(channel.ErrSuperseded)
		return
	}
	c.fail(channel.ErrPeerRestarted, "it no longer has this session")
}

func (c *conn) fail(kind error, reason string) {
	err := &channel.PeerError{Err: kind, Peer: c.addr, Reason: reason}
	if c.heardAt != 0 {
		err.Heard, err.Silent = true, c.ch.now.Sub(c.heardAt)
	}
	c.close(err)
}

// close is where every session ends.
func (c *conn) close(err error) {
	ch := c.ch
	c.setLimit(channel.NoLimit)
	c.state = closed
	c.endHello()
	ch.byID.Delete(c.id)
	ch.timers.remove(c)
	ch.unlink(c)
	ch.held -= c.held
	c.refund(0)
	if c.handler == nil {
		return
	}

	for op := c.started.Front(); op != nil; op = c.started.Front() {
		c.failExpress(op.Pos, err)
		c.started.Remove(op)
		c.handler.OpDone(op, err)
	}
	c.failExpress(c.expressEnd, err)
	for op := c.queue.Front(); op != nil; op = c.queue.Front() {
		c.queue.Remove(op)
		c.handler.OpDone(op, err)
	}
	// Every message goes before any receive is set free, or the receive
	// could match the next of them.
	var unasked, asked []channel.Sink
	for _, id := range slices.Sorted(maps.Keys(c.announced)) {
		if b := c.announced[id]; b.size == 0 {
			unasked = append(unasked, b.sink)
		} else {
			asked = append(asked, b.sink)
		}
	}
	c.announced = nil
	for _, sink := range append(unasked, asked...) {
		sink.Finish(false)
	}
	c.requestsIn.abandon()
	c.endWrite(false)
	for _, id := range slices.Sorted(maps.Keys(c.serving)) {
		c.serving[id].source.Finish(false)
	}
	c.handler.Closed(err)

	// Unsettled tickets keep the conn alive, so keep only what Settle needs.
	*c = conn{ch: ch, state: closed, grant: c.grant}
}

func (ch *Channel) unlink(c *conn) {
	if ch.last == c {
		ch.last = nil
	}
	ch.unlinkPeerID(c)
	prev := ch.byAddr.Get(c.addr)
	switch {
	case prev != c:
		for prev.sibling != c {
			prev = prev.sibling
		}
		prev.sibling = c.sibling
	case c.sibling != nil:
		ch.byAddr.Set(c.addr, c.sibling)
	default:
		ch.byAddr.Delete(c.addr)
	}
}

func (ch *Channel) unlinkPeerID(c *conn) {
	if ch.byPeerID.Get(c.peerID) == c {
		ch.byPeerID.Delete(c.peerID)
	}
}
