package native

import (
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// Each ack has a window, and together those fit the link's receive buffer. Every
// peer that is sending has an equal share. Where a share is too small for a
// train, the peers that want more pool theirs and take turns: a few get a useful
// window, and the others wait with one of zero.

const (
	// maxLinkWindow keeps a receiver's backlog, and so the wait of a small message
	// behind it, under a millisecond at the speed of a core.
	maxLinkWindow = 2 << 20
	// minShare is the least share with which a peer sends faster than by turns.
	minShare = 48 << 10
	// A turn has a window of up to maxTurnWindow. It lasts for turnTime from its first
	// packet, which is long beside the waking of the next sender, and then for one window more.
	maxTurnWindow = 256 << 10
	turnTime      = 500 * time.Microsecond
	// A peer that is silent in its turn is told again after turnReminder, and then after
	// twice as long each time. After turnReminders of those it loses the turn.
	turnReminder  = time.Millisecond
	turnReminders = 3
	// persistTime is how often a sender with a window of zero sends a packet all
	// the same, in case the receiver has forgotten it (RFC 9293, section 3.8.6.1).
	persistTime = 50 * time.Millisecond
	// senderEpoch is for how long a peer counts as sending, at the least.
	senderEpoch = 10 * time.Millisecond
)

// A linkBuffer divides the link's receive buffer among the peers.
type linkBuffer struct {
	size unit.Bytes // the part that windows may fill

	// senders counts the peers other than contenders that have sent in bulk, in this
	// epoch and in the one before. The parity of an epoch's number is its index.
	senders     [2]int
	epoch       uint32
	epochEndsAt clock.Instant

	contenders int
	waiting    container.List[conn] // in order of arrival
	lent       unit.Bytes           // the windows of the turns under way
	pool       container.Pool[contender]
}

// A linkShare is one peer's part of a linkBuffer.
type linkShare struct {
	countedIn [2]uint32  // the latest epochs in which it was among the senders
	contender *contender // nil unless it takes turns
}

// A contender is a peer that has a turn, or waits for one.
type contender struct {
	inWaiting container.Node[conn]
	demand    unit.Bytes

	window    unit.Bytes    // of its turn; zero without one
	remindAt  clock.Instant // likewise
	endsAt    clock.Instant // zero before the turn's first packet
	reminders int
}

// share returns the window of a peer that takes no turns.
func (b *linkBuffer) share() unit.Bytes {
	senders := max(b.senders[0], b.senders[1]) + b.contenders
	if senders <= 1 {
		return min(b.size, maxLinkWindow)
	}
	return min(max(b.size/unit.Bytes(senders), wire.WindowUnit), maxLinkWindow)
}

// linkWindow returns how many bytes the peer may have waiting in our link.
func (c *conn) linkWindow() uint64 {
	if t := c.linkShare.contender; t != nil {
		return uint64(t.window)
	}
	return uint64(c.ch.linkBuffer.share())
}

// count counts a peer that is not a contender, once an epoch.
func (b *linkBuffer) count(now clock.Instant, s *linkShare) {
	if now >= b.epochEndsAt {
		b.epoch++
		if now >= b.epochEndsAt.Add(senderEpoch) {
			b.epoch += 2
			b.senders = [2]int{}
		}
		b.senders[b.epoch%2], b.epochEndsAt = 0, now.Add(senderEpoch)
	}
	if i := b.epoch % 2; s.contender == nil && s.countedIn[i] != b.epoch {
		s.countedIn[i] = b.epoch
		b.senders[i]++
	}
}

// onLinkBytes takes packets of data that have come through the link, and the demand of the last.
func (c *conn) onLinkBytes(size unit.Bytes, demand wire.Demand) {
	b, t, wanted := &c.ch.linkBuffer, c.linkShare.contender, unit.Bytes(demand.Bytes())
	if size > wire.BaseMTU/2 {
		b.count(c.ch.now, &c.linkShare)
	}
	if wanted == 0 && t == nil {
		return
	}
	hasTurn := t != nil && t.window > 0
	if share := b.share(); wanted == 0 || share >= minShare || wanted <= share && !hasTurn {
		c.stopContending()
		return
	}
	if t == nil {
		t = c.startContending()
	}
	t.demand = wanted
	if hasTurn {
		b.useTurn(c.ch.now, t, size)
	}
	if t.window == 0 {
		b.waiting.Add(&t.inWaiting, c)
	}
	b.startTurns()
}

// startContending moves the peer from the senders to the contenders.
func (c *conn) startContending() *contender {
	b, s := &c.ch.linkBuffer, &c.linkShare
	for i, epoch := range s.countedIn {
		if epoch != 0 && b.epoch-epoch <= 1 {
			b.senders[i]--
		}
	}
	b.contenders++
	*s = linkShare{contender: b.pool.Get()}
	return s.contender
}

// stopContending returns the peer to a plain share, and passes its turn on.
func (c *conn) stopContending() {
	b, t := &c.ch.linkBuffer, c.linkShare.contender
	if t == nil {
		return
	}
	if t.inWaiting.Listed() {
		b.waiting.Remove(&t.inWaiting)
	}
	b.contenders--
	b.lent -= t.window
	*t, c.linkShare = contender{}, linkShare{}
	b.pool.Put(t)
	b.count(c.ch.now, &c.linkShare)
	b.startTurns()
}

// useTurn counts bytes against a turn. The window shrinks toward the end, so
// that nothing is still on its way when the next turn takes its room.
func (b *linkBuffer) useTurn(now clock.Instant, t *contender, size unit.Bytes) {
	t.remindAt, t.reminders = now.Add(turnReminder), 0
	if t.endsAt == 0 {
		t.endsAt = now.Add(turnTime)
	}
	if now < t.endsAt {
		return
	}
	b.lent -= t.window
	t.window -= size
	if t.window < wire.WindowUnit {
		t.window, t.remindAt, t.endsAt = 0, 0, 0
	}
	b.lent += t.window
}

// startTurns gives turns to the peers that have waited longest, as far as their pooled
// shares go. One with a window of two trains sends faster than two with one each.
func (b *linkBuffer) startTurns() {
	for c := b.waiting.First(); c != nil; c = b.waiting.First() {
		t, share := c.linkShare.contender, b.share()
		pooled := min(share*unit.Bytes(b.contenders), b.size)
		window := min(t.demand, max(share, min(pooled, maxTurnWindow)))
		if b.lent > 0 && b.lent+window > pooled {
			return
		}
		b.waiting.Remove(&t.inWaiting)
		b.lent += window
		t.window = window
		c.announceTurn()
	}
}

// announceTurn sends the peer its window.
func (c *conn) announceTurn() {
	t, now := c.linkShare.contender, c.ch.now
	t.remindAt = now.Add(turnReminder << t.reminders)
	for _, p := range c.paths.all {
		if p.up && p.acks.Next() > 0 {
			p.acks.OweBy(now)
		}
	}
	c.Activate()
}

func (c *conn) remindOfTurnAt() clock.Instant {
	if t := c.linkShare.contender; t != nil {
		return t.remindAt
	}
	return 0
}

// remindOfTurn answers the silence of a peer whose turn it is.
func (c *conn) remindOfTurn() {
	if t := c.linkShare.contender; t.reminders < turnReminders {
		t.reminders++
		c.announceTurn()
	} else {
		c.stopContending()
	}
}
