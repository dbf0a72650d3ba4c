package flow

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

// operations follows the records and bodies of a stream.
type operations struct {
	lanes [2]rangeSet // the bytes seen of each

	credit stall // from a Blocked record to the next Credit
	tight  bool  // the latest Credit said that no more will come for now

	announced []uint64 // messages that await a Grant
	grant     stall
	squeezed  bool // some were announced only for want of credit
}

type bodyKey struct {
	session uint64
	stream  wire.Stream
	id      uint64
}

// chunks counts what is new in a packet, however a resend has cut it, and
// reports whether anything was.
func (a *Analyzer) chunks(st *stream, p *decode.Packet) (news bool) {
	n, now := &p.Native, p.Elapsed
	// Requests go first: those beside a Blocked record came before it.
	for _, lane := range [...]wire.Stream{wire.Requests, wire.Control} {
		c, has := &n.Frames.Requests, wire.HasRequests
		if lane == wire.Control {
			c, has = &n.Frames.Control, wire.HasControl
		}
		if n.Frames.Has&has == 0 {
			continue
		}
		seen := &st.lanes[lane]
		var headers uint64
		for i := range n.Records {
			if r := &n.Records[i]; r.Lane == lane && !seen.Contains(r.Offset) {
				headers += uint64(r.Size)
				st.record(r, now)
			}
		}
		fresh := seen.add(c.Offset, c.Offset+uint64(c.Len), a.limit.ranges)
		st.side.carried(now, fresh-min(fresh, headers))
		news = news || fresh > 0
	}
	if c := &n.Frames.Body; n.Frames.Has&wire.HasBody != 0 {
		news = a.body(st, bodyKey{st.id, c.Stream, c.ID}, c.Offset, c.Len, now) || news
		st.grant.since = now // a sender that is sending a body is not stalled
	}
	return a.streamFrames(st, p) || news
}

// body counts n bytes of a body or a pipe, and reports whether any are new.
func (a *Analyzer) body(st *stream, key bodyKey, offset uint64, n int, now time.Duration) bool {
	seen, ok := a.bodies.Get(key)
	if !ok {
		seen = new(rangeSet)
		a.bodies.Put(key, seen)
	}
	room := cap(seen.RangeSet)
	fresh := seen.add(offset, offset+uint64(n), maxRanges)
	st.side.carried(now, fresh)
	a.bodies.Charge(cap(seen.RangeSet) - room)
	return fresh > 0
}

func (st *stream) record(r *decode.Record, now time.Duration) {
	s := st.side
	switch r.Kind {
	case wire.Message:
		s.Messages++
		st.progress(now)
	case wire.Announce:
		s.Messages++
		st.progress(now)
		if len(st.announced) < s.limit.ranges {
			st.announced = append(st.announced, r.Offset)
			st.squeezed = st.squeezed || st.tight && r.Len <= wire.MaxEager
			st.grant.begin(now)
		}
	case wire.Write:
		s.Writes++
		st.progress(now)
	case wire.Read:
		s.Reads++
	case wire.Atomic, wire.Fetch, wire.Compare:
		s.Atomics++
	case wire.Abort:
		st.resolve(r.ID, now)
	case wire.Blocked:
		if !st.closed() {
			st.credit.begin(now)
		}
	case wire.Reply:
		if r.Status != wire.OK && r.Status != wire.Aborted && r.Status != wire.Skipped {
			s.note(Rejected, once(now, r.Status.String()))
		}
	}
	switch asker := st.partner; {
	case asker == nil:
	case r.Kind == wire.Grant, r.Kind == wire.Reply:
		asker.resolve(r.ID, now)
	case r.Kind == wire.Credit:
		asker.tight = r.Flags&wire.Tight != 0
		asker.endCreditStall(now, false)
	}
}

// progress notes a new operation, so any stall counts only from now. A stall
// for credit ends here unless the receiver has said that credit is tight: the
// Blocked record that began it must have crossed a Credit on the way.
func (st *stream) progress(now time.Duration) {
	st.credit.active = st.credit.active && st.tight
	st.credit.since, st.grant.since = now, now
}

// resolve notes that the operation at id no longer waits for a Grant.
func (st *stream) resolve(id uint64, now time.Duration) {
	i := slices.Index(st.announced, id)
	if i < 0 {
		return
	}
	st.announced = slices.Delete(st.announced, i, i+1)
	st.endGrantStall(now, false)
	if len(st.announced) > 0 {
		st.grant.begin(now)
	} else {
		st.squeezed = false
	}
}

// endCreditStall ends the wait for a Credit. A squeezed sender waits for a
// Grant at the same time, so ending either wait restarts the other's clock, and
// the time counts once.
func (st *stream) endCreditStall(now time.Duration, open bool) {
	if st.credit.active && st.squeezed {
		st.grant.since = now
	}
	st.side.note(CreditStall, st.credit.end(now, open))
}

func (st *stream) endGrantStall(now time.Duration, open bool) {
	kind := ReceiveStall
	if st.squeezed {
		kind, st.credit.since = CreditStall, now
	}
	st.side.note(kind, st.grant.end(now, open))
}

// giveUp ends the stalls of a stream that is over.
func (st *stream) giveUp(now time.Duration) {
	// Without the peer's whole control lane, the relief may have gone unseen.
	if p := st.partner; p != nil && !p.opaque && len(p.lanes[wire.Control].RangeSet) <= 1 {
		st.endCreditStall(now, true)
		st.endGrantStall(now, true)
	}
	st.credit, st.grant, st.announced = stall{}, stall{}, nil
}
