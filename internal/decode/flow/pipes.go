package flow

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/wire"
)

// shownStalls is how many of a sender's pipes get a finding for their reader.
const shownStalls = 3

// A pipe is what the wire calls a stream: a connection or a call. Encryption hides a session's
// service, but a connection has a label before any bytes, and a call starts with its open frame.
type pipe struct {
	opener *stream
	number uint64
	first  time.Duration
	label  uint64  // of a connection
	halves [2]half // the opener's is first
	call
}

// A half is the bytes that one side of a pipe sends.
type half struct {
	end, limit uint64 // the highest offset sent, and the highest that the receiver has allowed
	ended      bool
	frames     frameReader

	// A sender at its limit waits for the reader only once its bytes have arrived.
	blocked bool
	path    uint8
	packet  uint64 // whose ack shows that they have
	stall   stall
	stalls  incident
}

// pipes follows the pipes that one side of a session has opened.
type pipes struct {
	open    map[uint64]*pipe
	settled rangeSet
	unacked []*half // the side's halves that are blocked, and not yet stalled
	cut     bool    // the capture hides some frames of the side
}

// pipe returns the pipe that st names in a frame, or nil if that is not followed.
func (a *Analyzer) pipe(st *stream, id wire.StreamID, now time.Duration) *pipe {
	opener, number := st, id.Number()
	if !id.OpenedBySender() {
		opener = st.partner
	}
	if opener == nil {
		return nil
	}
	if p := opener.open[number]; p != nil || opener.settled.Contains(number) {
		return p
	}
	if len(opener.open) >= a.limit.entries {
		a.settleAll(opener, now, false)
	}
	if opener.open == nil {
		opener.open = make(map[uint64]*pipe)
	}
	opener.open[number] = &pipe{opener: opener, number: number, first: now}
	return opener.open[number]
}

// streamFrames takes a packet's segments and statuses, and reports whether it has new bytes.
func (a *Analyzer) streamFrames(st *stream, packet *decode.Packet) (news bool) {
	n, now := &packet.Native, packet.Elapsed
	st.cut = st.cut || packet.Cut || n.Opaque
	for i := range n.Frames.Segments {
		f := &n.Frames.Segments[i]
		news = a.body(st, bodyKey{st.id, wire.StreamBytes, uint64(f.ID)}, f.Offset, f.Len, now) || news
		p := a.pipe(st, f.ID, now)
		if p == nil {
			continue
		}
		h := &p.halves[f.ID&1]
		if f.Resend {
			h.stall.since = now // The reader may have been waiting for these bytes.
		}
		if end := f.Offset + uint64(f.Len); end > h.end || f.Fin {
			h.end = max(h.end, end)
			h.unblock(now, false)
		}
		h.ended = h.ended || f.Fin
		if h.end == h.limit {
			st.block(h, n)
		}
		if p.label == 0 {
			a.callSegment(p, f, now)
		}
		a.settleIfOver(p, now)
	}
	for i := range n.Frames.Statuses {
		f := &n.Frames.Statuses[i]
		if p := a.pipe(st, f.ID, now); p != nil {
			p.takeStatus(f, now)
			if f.Blocked {
				st.block(&p.halves[f.ID&1], n)
			}
			a.settleIfOver(p, now)
		}
	}
	return news
}

func (p *pipe) takeStatus(f *wire.StreamStatus, now time.Duration) {
	theirs := &p.halves[f.ID.Mirror()&1]
	if !f.ID.OpenedBySender() && p.label == 0 && f.Label != 0 {
		p.label = f.Label
		p.opener.side.Connections++
	}
	if !f.Closed {
		theirs.limit = max(theirs.limit, f.Limit)
		if theirs.limit > theirs.end {
			theirs.unblock(now, false)
		}
		return
	}
	theirs.ended = true
	theirs.unblock(now, true)
	if f.Code != wire.CloseClean {
		p.halves[f.ID&1].ended = true
		p.abort(f, now)
	}
}

// block notes that a packet has taken h to its limit, unless a higher one is on its way.
func (st *stream) block(h *half, n *decode.NativePacket) {
	if !h.blocked && !h.ended && h.limit <= h.end && len(st.unacked) < st.side.limit.ranges {
		h.blocked, h.path, h.packet = true, n.Path, n.Number
		st.unacked = append(st.unacked, h)
	}
}

// beginReaderStalls follows an ack of st's packets.
func (st *stream) beginReaderStalls(now time.Duration) {
	st.unacked = slices.DeleteFunc(st.unacked, func(h *half) bool {
		if h.blocked && st.paths[h.path].acked.end() > h.packet {
			h.stall.begin(now)
		}
		return !h.blocked || h.stall.active
	})
}

// unblock ends any wait for the reader. Open says that it was never relieved.
func (h *half) unblock(now time.Duration, open bool) {
	h.blocked, h.stalls = false, h.stalls.plus(h.stall.end(now, open))
}

func (a *Analyzer) settleIfOver(p *pipe, now time.Duration) {
	if p.outcome != "" && p.named || p.halves[0].ended && p.halves[1].ended && p.label != 0 {
		a.settle(p, now, true)
	}
}

// settleAll ends the pipes that st has opened. Whole says that what they wait for has not happened unseen.
func (a *Analyzer) settleAll(st *stream, now time.Duration, whole bool) {
	for _, number := range slices.Sorted(maps.Keys(st.open)) {
		a.settle(st.open[number], now, whole)
	}
}

// isWhole reports whether the capture has all frames of st, which may be nil.
func (st *stream) isWhole() bool {
	return st != nil && !st.cut && !slices.ContainsFunc(st.paths[:], func(p *path) bool { return p != nil && p.missed > 0 })
}

// settle adds a pipe to the figures of its sides, and forgets it.
func (a *Analyzer) settle(p *pipe, now time.Duration, whole bool) {
	delete(p.opener.open, p.number)
	p.opener.settled.add(p.number, p.number+1, a.limit.ranges)
	for i, s := range [...]*side{p.opener.side, p.opener.side.peer} {
		h := &p.halves[i]
		h.stall.active = h.stall.active && whole
		h.unblock(now, true)
		a.heldBytes -= len(h.frames.held)
		h.frames = frameReader{}
		if h.stalls.isLong(now - p.first) {
			h.stalls.detail = p.name()
			s.readerStalls = append(s.readerStalls, h.stalls)
			slices.SortStableFunc(s.readerStalls, func(a, b incident) int { return cmp.Compare(b.total, a.total) })
			s.readerStalls = s.readerStalls[:min(len(s.readerStalls), shownStalls)]
		}
	}
	if p.named {
		p.countCall(now, whole)
	}
}

func (p *pipe) name() string {
	switch {
	case p.label != 0:
		return fmt.Sprintf("the connection from port %d (stream %d)", wire.LabelPort(p.label), p.number)
	case p.named:
		return fmt.Sprintf("a call of %+q (stream %d)", p.method, p.number)
	}
	return fmt.Sprintf("stream %d", p.number)
}
