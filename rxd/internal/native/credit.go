package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

const (
	// announceReserve is credit that message bytes may not use, so that a
	// receiver whose budget is full still sees what else it could match.
	announceReserve = 64 << 10
	// baseCredit is what every peer has, whatever the others hold.
	baseCredit = channel.Share + announceReserve
	// overdraft is how far unordered operations may pass the limit, so that ordered
	// messages which have used it up do not hold them back.
	overdraft = 16 << 10
	// eagerRoom is the credit with which any eager message can be sent.
	eagerRoom = announceReserve + wire.MaxEager + channel.Overhead
)

// sendCredit is the sender's account. Both figures count from the session's start.
type sendCredit struct {
	used, limit unit.Bytes
	tight       bool // waiting would not help, so what does not fit is announced
	asked       bool // Blocked has been sent since the last Credit
}

func (s *sendCredit) left() unit.Bytes        { return s.limit - s.used }
func (s *sendCredit) forMessages() unit.Bytes { return s.left() - announceReserve }
func (s *sendCredit) spend(n unit.Bytes)      { s.used += n }

// overdraftFor returns how far past the limit a record with op's flags may go.
func overdraftFor(op *wire.Op) unit.Bytes {
	if op.IsUnordered() {
		return overdraft
	}
	return 0
}

func (s *sendCredit) raise(limit unit.Bytes, tight bool) {
	s.limit, s.tight, s.asked = max(s.limit, limit), tight, false
}

// A creditPool is the endpoint's budget beyond each peer's baseCredit.
type creditPool struct {
	size, free unit.Bytes
	holders    int // peers that have some of it
}

// isOverdrawnBy reports whether the pool is short, and a peer with this much of
// it has more than an equal part of what is given out.
func (p *creditPool) isOverdrawnBy(extra unit.Bytes) bool {
	return p.free < p.size/4 && extra*unit.Bytes(p.holders) > p.size*3/4
}

// recvCredit is the receiver's account of one peer. Its figures count from the
// session's start.
type recvCredit struct {
	used, refunded, limit unit.Bytes
	extra                 unit.Bytes // its part of the pool
	blocked               bool       // the peer waits for news
	tight                 bool       // as last told
}

// window is how much the peer may have unsettled, counting what it has not yet sent.
func (r *recvCredit) window() unit.Bytes { return baseCredit + r.extra }

func (r *recvCredit) unsettled() unit.Bytes    { return r.used - r.refunded }
func (r *recvCredit) allows(n unit.Bytes) bool { return r.used+n <= r.limit }

func (r *recvCredit) setExtra(pool *creditPool, extra unit.Bytes) {
	pool.holders += int(min(extra, 1) - min(r.extra, 1))
	pool.free -= extra - r.extra
	r.extra = extra
}

// onBlocked doubles the window of a peer that has run out, and leaves most of
// the pool for the next one.
func (r *recvCredit) onBlocked(pool *creditPool) {
	r.blocked = true
	if more := min(r.window(), pool.free/4); more >= channel.Overhead {
		r.setExtra(pool, r.extra+more)
	}
}

// mayHaveNews reports whether the peer has asked, or its limit can rise by a
// quarter of the window. That keeps the rest of a small window above eagerRoom.
func (r *recvCredit) mayHaveNews() bool {
	return r.blocked || r.refunded+r.window() >= r.limit+r.window()>>2
}

var errBeyondCredit = errors.New("more messages than its credit allows")

// charge takes n bytes of the peer's credit for something that has arrived.
func (c *conn) charge(n, overdraft unit.Bytes) error {
	if !c.recvCredit.allows(n - overdraft) {
		return errBeyondCredit
	}
	c.recvCredit.used += n
	c.ch.Stats.Unexpected += int(n)
	return nil
}

// refund undoes a charge, once the application has what it was for. Credit that has been given
// cannot be withdrawn, so a peer that holds too much of the pool loses it by not having it renewed.
func (c *conn) refund(n unit.Bytes) {
	r, pool := &c.recvCredit, &c.ch.credit
	c.ch.Stats.Unexpected -= int(n)
	r.refunded += n
	switch {
	case c.state == closed: // It keeps only as much as its waiting messages still take.
		r.setExtra(pool, min(r.extra, max(0, r.unsettled()-baseCredit)))
	case pool.isOverdrawnBy(r.extra):
		r.setExtra(pool, max(0, r.extra-n))
	}
	if r.mayHaveNews() {
		c.Activate()
	}
}

// sendCreditNews brings the peer's limit up to date, and tells the peer if anything has changed.
func (c *conn) sendCreditNews() {
	r := &c.recvCredit
	limit := max(r.limit, r.refunded+r.window())
	tight := r.blocked && limit-r.used < eagerRoom
	if limit == r.limit && (!tight || r.tight) {
		return
	}
	r.limit, r.tight, r.blocked = limit, tight, false
	rec := wire.Op{Kind: wire.Credit, Len: uint64(limit)}
	if tight {
		rec.Flags = wire.Tight
	}
	c.out.pushRecord(&rec, 0)
}
