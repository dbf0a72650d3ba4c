package native

import (
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// laneCount is the number of lanes each way. A lane's index is its wire.Stream.
const laneCount = wire.Control + 1

// A chunkWriter holds all that a session has to send. It chooses what goes
// into each packet, and learns of each packet's fate. It knows no paths.
type chunkWriter struct {
	conn   *conn
	lanes  [laneCount]sendLane
	bodies bodySchedule
	// laneLead is how many more bytes the request lane has lately sent than the bodies.
	laneLead lead
	// streamLead is the same for the streams, against those two together.
	streamLead lead
}

// A lead is how many more bytes one of two rivals has lately sent than the other.
type lead int

func (l *lead) add(n int) { *l = min(max(*l+lead(n), -maxLead), maxLead) }

// A sentRanges is our note of what a sent packet had. The further packets of a run
// each have as many bytes again, which follow on in the same stream.
type sentRanges struct {
	laneAt   [laneCount]unit.Offset
	bodyAt   unit.Offset
	body     *outBody
	streams  mux.Sent
	serial   uint32 // of body
	laneLen  [laneCount]uint16
	bodyLen  uint16
	inTrain  bool
	keyEpoch keyEpoch
}

// liveBody returns the body that the packet had bytes of, or nil if that has been dropped.
func (k *sentRanges) liveBody() *outBody {
	if k.body != nil && k.body.serial == k.serial {
		return k.body
	}
	return nil
}

// extent returns the bytes of a stream that s had, given those in the first packet of its record.
func extent(s sentPackets, at unit.Offset, each uint16) (lo, hi unit.Offset) {
	lo = at + unit.Offset(s.From*int(each))
	return lo, lo + unit.Offset(s.Count*int(each))
}

// A packetPlan says which streams the next packet takes from.
type packetPlan struct {
	lanes  [laneCount]bool
	resend bool
	body   *outBody
	// streams share a packet with none of the others.
	streams bool
}

const (
	// stripeBytes is the backlog at which the request lane also uses the
	// slower paths. Below it, they would only delay what is behind.
	stripeBytes = 32 << 10
	// maxLead is the most that the request lane or the bodies can save up while idle.
	maxLead = 64 << 10
	// minChunkRoom is the least room in which a chunk is started.
	minChunkRoom = wire.MaxChunkHeader + 16
)

func (w *chunkWriter) requests() *sendLane { return &w.lanes[wire.Requests] }
func (w *chunkWriter) control() *sendLane  { return &w.lanes[wire.Control] }

// hasUnacked reports whether a lane holds a record that the peer may lack.
func (w *chunkWriter) hasUnacked() bool {
	return w.requests().pieces.Len()+w.control().pieces.Len() > 0
}

// pushRecord adds a record that has no payload to the lane of its kind.
func (w *chunkWriter) pushRecord(header *wire.Op, id unit.Offset) {
	ch := w.conn.ch
	w.lanes[header.Kind.Lane()].push(&ch.bytes, header.Append(ch.scratch, uint64(id), 0, 0), 0)
	w.conn.Activate()
}

func (p *packetPlan) hasLane() bool { return p.lanes != [laneCount]bool{} }
func (p *packetPlan) isEmpty() bool { return !p.hasLane() && p.body == nil && !p.streams }

// backlog estimates how many bytes wait to be sent, and is at least one.
func (w *chunkWriter) backlog(p *packetPlan) unit.Bytes {
	n := max(1, w.requests().unsent())
	if queue := &w.conn.initiator.queue; !queue.isEmpty() {
		n += unit.Bytes(queue.len()) * unit.Bytes(min(queue.front().Len, wire.MaxEager))
	}
	if in := &w.conn.initiator; in.writing != nil {
		n += unit.Bytes(in.writing.Len - in.written)
	}
	if b := p.body; b != nil {
		n += unit.Bytes(b.end - b.Next)
	}
	if p.streams {
		n += unit.Bytes(w.conn.streams.Backlog())
	}
	return n
}

// plan chooses the streams for the next packet on a path. Resent bytes travel
// alone, so that a receiver which cannot take one stream does not hold up another.
func (w *chunkWriter) plan(p *packetPlan, mtu int, bestPath bool) {
	*p = packetPlan{}
	c, control, requests := w.conn, w.control(), w.requests()
	if c.state != open || c.keys.isSuspended() {
		return
	}
	if c.initiator.hasUnwritten() {
		want := unit.Bytes(mtu)
		if !bestPath {
			want = stripeBytes
		}
		c.initiator.fillLane(want)
	}
	switch {
	case control.HasLost():
		p.lanes[wire.Control], p.resend = true, true
	case requests.HasLost():
		p.lanes[wire.Requests], p.resend = true, true
	default:
		if !w.bodies.isEmpty() {
			p.body = w.nextBody()
		}
		p.lanes[wire.Control] = bestPath && control.unsent() > 0
		p.lanes[wire.Requests] = requests.unsent() > 0 && (bestPath || requests.unsent() >= stripeBytes)
		if p.body != nil {
			w.shareWithBody(p, mtu)
		}
	}
	if c.streams.HasFrames() && (bestPath || c.streams.HasBulk()) &&
		(p.isEmpty() || !p.resend && !p.lanes[wire.Control] && w.streamLead <= 0) {
		*p = packetPlan{streams: true}
	}
}

// shareWithBody settles a plan that has a body. Where the request lane alone
// would fill the packet, the two take turns.
func (w *chunkWriter) shareWithBody(p *packetPlan, mtu int) {
	if p.lanes[wire.Requests] && w.requests().unsent() >= unit.Bytes(mtu) {
		if w.laneLead <= 0 {
			p.body = nil
			return
		}
		p.lanes[wire.Requests] = false
	}
	switch {
	case !p.body.HasLost():
	case p.hasLane():
		p.body = nil
	default:
		p.resend = true
	}
}

// nextBody returns the body that has bytes to send now, or nil.
func (w *chunkWriter) nextBody() *outBody {
	b := w.bodies.next(false)
	if b != nil && b.isOrderedRead() && b.Next == 0 && !w.conn.target.freezeLastRead() {
		return w.bodies.next(true)
	}
	return b
}

// replan brings p up to date for a further packet, and reports whether there is anything for it.
func (w *chunkWriter) replan(p *packetPlan, mtu int, bestPath bool) bool {
	if !w.planStillValid(p) {
		w.plan(p, mtu, bestPath)
	}
	return !p.isEmpty()
}

// planStillValid reports whether p can fill another packet without a new look
// at the streams: it has only new bytes of one, and there are plenty more.
func (w *chunkWriter) planStillValid(p *packetPlan) bool {
	if p.lanes[wire.Control] || p.resend {
		return false
	}
	if p.lanes[wire.Requests] {
		return p.body == nil && w.requests().unsent() >= wire.MaxMTU
	}
	return p.body != nil && p.body.sentInTurn > 0
}

// isBulk reports whether p has nothing but part of a long run of new bytes.
func (w *chunkWriter) isBulk(p *packetPlan, mtu int) bool {
	if p.streams {
		return !w.conn.streams.HasUrgent()
	}
	return !p.resend && !p.lanes[wire.Control] && (!p.lanes[wire.Requests] || w.requests().unsent() >= unit.Bytes(mtu))
}

// appendChunks fills b to its capacity by the plan, notes in k what it took,
// and reports whether that was anything. Control goes first, since the peer waits on it.
func (w *chunkWriter) appendChunks(b []byte, p *packetPlan, k *sentRanges) (out []byte, hasData bool) {
	start := len(b)
	if p.lanes[wire.Control] {
		b = w.control().appendChunk(b, wire.Control, k)
	}
	if p.lanes[wire.Requests] && cap(b)-len(b) >= minChunkRoom {
		b = w.requests().appendChunk(b, wire.Requests, k)
	}
	if p.body != nil && cap(b)-len(b) >= minChunkRoom {
		b = w.appendBody(b, p.body, k)
	}
	w.laneLead.add(int(k.laneLen[wire.Requests]) - int(k.bodyLen))
	w.streamLead.add(start - len(b))
	return b, len(b) > start
}

// appendBody appends as much of a body as fits in out's capacity.
func (w *chunkWriter) appendBody(out []byte, b *outBody, k *sentRanges) []byte {
	lo, hi, resend := b.Pending(b.end)
	chunk := wire.AppendChunk(out, b.stream, resend, uint64(b.id), uint64(lo))
	n := int(min(unit.Offset(cap(chunk)-len(chunk)), hi-lo))
	if status := b.read(chunk[len(chunk):len(chunk)+n], lo); status != wire.OK {
		w.conn.target.endRead(b, status)
		return out
	}
	chunk = chunk[:len(chunk)+n]
	wire.FinishChunk(chunk, b.stream, 0, n)
	b.MarkSent(lo, lo+unit.Offset(n))
	k.body, k.serial, k.bodyAt, k.bodyLen = b, b.serial, lo, uint16(n)
	if !resend {
		w.bodies.advance(b, unit.Bytes(n))
	}
	return chunk
}

// onAcked takes the ranges of packets that have arrived.
func (w *chunkWriter) onAcked(s sentPackets) {
	c, k := w.conn, &s.Ranges
	if !k.streams.IsEmpty() {
		c.streams.OnAcked(&k.streams, s.From, s.Count)
		return
	}
	if n := k.laneLen[wire.Control]; n > 0 {
		c.target.onControlAcked(extent(s, k.laneAt[wire.Control], n))
	}
	if n := k.laneLen[wire.Requests]; n > 0 {
		c.initiator.onRequestsAcked(extent(s, k.laneAt[wire.Requests], n))
	}
	b := k.liveBody()
	if b == nil {
		return
	}
	before := b.Acked.Base
	b.MarkAcked(extent(s, k.bodyAt, k.bodyLen))
	c.watchdog.bodyBytesAcked += b.Acked.Base - before
	// A message's body stays until its Reply, because the receiver may start it over.
	if b.stream == wire.ReadBody && b.Acked.Base == b.end {
		c.target.endRead(b, wire.OK)
	}
}

// resend has the ranges of a packet that was lost, or is probed for, sent again.
func (w *chunkWriter) resend(s sentPackets) {
	k := &s.Ranges
	if !k.streams.IsEmpty() {
		w.conn.streams.Resend(&k.streams, s.From, s.Count)
		return
	}
	for i := range w.lanes {
		if n := k.laneLen[i]; n > 0 {
			w.lanes[i].MarkLost(extent(s, k.laneAt[i], n))
		}
	}
	if b := k.liveBody(); b != nil {
		b.MarkLost(extent(s, k.bodyAt, k.bodyLen))
		w.bodies.resends.Add(&b.inResends, b)
	}
}

// startBody queues a body of the given size, whose bytes the caller supplies.
func (w *chunkWriter) startBody(key bodyKey, size uint64, unordered bool) *outBody {
	b := w.conn.ch.outBodies.Get()
	b.bodyKey, b.end, b.unordered = key, unit.Offset(size), unordered
	w.bodies.add(b)
	return b
}

// dropBody stops a body, which may be nil, and keeps its memory for another.
func (w *chunkWriter) dropBody(b *outBody) {
	if b == nil {
		return
	}
	w.bodies.remove(b)
	for _, block := range b.frozen.Many {
		w.conn.ch.bytes.Put(block)
	}
	b.frozen.Reset()
	b.Reset()
	*b = outBody{Flow: b.Flow, frozen: b.frozen, serial: b.serial + 1}
	w.conn.ch.outBodies.Put(b)
}

func (w *chunkWriter) trim() {
	for i := range w.lanes {
		w.lanes[i].pieces.Trim()
	}
	w.bodies = bodySchedule{}
}
