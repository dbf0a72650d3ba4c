package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// A chunkReader turns the peer's chunks back into records, in order, and into
// bodies. It never stalls, because credit has made room for whatever the peer may send.
type chunkReader struct {
	conn       *conn
	lanes      [laneCount]recvLane
	earlyBytes unit.Bytes // what the lanes' early chunks cost
	bodies     expectedBodies
}

type recvLane struct {
	next    unit.Offset
	partial *partial                            // the record whose payload continues at next
	early   container.Heap[unit.Offset, []byte] // copies of the chunks that came ahead of a gap
}

// A partial is a record that spans chunks. A small payload is gathered and
// handed over whole. A large one goes to its place as it comes.
type partial struct {
	wire.Record
	id       unit.Offset
	got      uint64
	gathered []byte
	sink     channel.Sink // of a large message, unless that is skipped
}

const (
	// earlyOverhead is charged for each early chunk beside its bytes.
	earlyOverhead = 64
	// maxGathered is the largest payload of any record but a Message, a Write or a More.
	maxGathered = 2 * wire.MaxSmall
)

var (
	errMalformedRecord = errors.New("a malformed record")
	errWrongLane       = errors.New("a record in the wrong lane")
	errBeyondBody      = errors.New("bytes beyond the end of a body")
)

// insideRequest reports whether a record of the request lane has arrived only in part.
func (r *chunkReader) insideRequest() bool { return r.lanes[wire.Requests].partial != nil }

// hasRoom reports whether all of a packet's chunks can be taken. If not, the
// packet is dropped unacked, and they come again.
func (r *chunkReader) hasRoom(f *wire.Frames) bool {
	return (f.Has&wire.HasControl == 0 || r.laneHasRoom(&r.lanes[wire.Control], &f.Control)) &&
		(f.Has&wire.HasRequests == 0 || r.conn.target.takesRequests() && r.laneHasRoom(&r.lanes[wire.Requests], &f.Requests)) &&
		(f.Has&wire.HasBody == 0 || r.bodies.hasRoom(&f.Body))
}

// laneHasRoom gives every session its Share for early chunks, and more while the endpoint's budget lasts.
func (r *chunkReader) laneHasRoom(l *recvLane, k *wire.Chunk) bool {
	ch, n := r.conn.ch, unit.Bytes(k.Len)
	want := r.earlyBytes + n + earlyOverhead
	return unit.Offset(k.Offset) <= l.next || want <= channel.Share ||
		want <= 2*laneWindow && ch.earlyBytes+n <= unit.Bytes(ch.MaxUnexpected)
}

func (r *chunkReader) addEarlyBytes(n unit.Bytes) {
	r.earlyBytes += n
	r.conn.ch.earlyBytes += n
}

// receive takes a packet's chunks. An error says how the peer broke the protocol.
func (r *chunkReader) receive(f *wire.Frames) (err error) {
	if f.Has&wire.HasControl != 0 {
		err = r.receiveLane(&f.Control)
	}
	if f.Has&wire.HasRequests != 0 && err == nil {
		err = r.receiveLane(&f.Requests)
	}
	if f.Has&wire.HasBody != 0 && err == nil {
		err = r.receiveBody(&f.Body)
	}
	if f.Has&wire.HasStreams != 0 && err == nil {
		err = r.conn.receiveStreams(f)
	}
	return err
}

func (r *chunkReader) receiveBody(k *wire.Chunk) error {
	b := r.bodies.find(k)
	if b == nil {
		return nil
	}
	lo := unit.Offset(k.Offset)
	hi := lo + unit.Offset(k.Len)
	if hi > b.end {
		return errBeyondBody
	}
	b.put(k.Data, k.Offset)
	r.onBodyBytes(b, lo, hi)
	return nil
}

// onBodyBytes notes that a range of b is in its place, and ends b if that was the last.
func (r *chunkReader) onBodyBytes(b *inBody, lo, hi unit.Offset) {
	before := b.got.Base
	b.got.Add(lo, hi)
	r.conn.watchdog.bodyBytesTaken += b.got.Base - before
	if b.got.Base < b.end {
		return
	}
	if b.read != nil {
		r.conn.initiator.finish(b.read, nil)
	} else {
		r.conn.target.endBody(b, true)
	}
}

func (r *chunkReader) receiveLane(k *wire.Chunk) error {
	l, pool := &r.lanes[k.Stream], &r.conn.ch.bytes
	if unit.Offset(k.Offset) > l.next {
		data := pool.Get(k.Len)
		copy(data, k.Data)
		l.early.Push(unit.Offset(k.Offset), data)
		r.addEarlyBytes(unit.Bytes(k.Len + earlyOverhead))
		return nil
	}
	err := r.readRecords(k.Stream, unit.Offset(k.Offset), k.Data)
	for err == nil && l.early.Len() > 0 {
		offset, data := l.early.Min()
		if offset > l.next {
			break
		}
		l.early.Pop()
		r.addEarlyBytes(-unit.Bytes(len(data) + earlyOverhead))
		err = r.readRecords(k.Stream, offset, data)
		pool.Put(data)
	}
	return err
}

// readRecords reads the bytes b of a lane, which start at or before its next offset.
func (r *chunkReader) readRecords(stream wire.Stream, offset unit.Offset, b []byte) error {
	l := &r.lanes[stream]
	if l.next-offset >= unit.Offset(len(b)) {
		return nil
	}
	b = b[l.next-offset:]
	if l.partial != nil {
		n := min(uint64(len(b)), l.partial.Payload-l.partial.got)
		if err := r.continueRecord(l, b[:n]); err != nil {
			return err
		}
		b = b[n:]
	}
	if stream == wire.Requests && len(b) > 0 {
		n := r.conn.target.deliverRuns(b)
		b, l.next = b[n:], l.next+unit.Offset(n)
	}
	for rec := &r.conn.ch.record; len(b) > 0; {
		n, err := rec.Parse(b)
		if err != nil {
			return errMalformedRecord
		}
		if rec.Kind.Lane() != stream {
			return errWrongLane
		}
		id := l.next
		b, l.next = b[n:], l.next+unit.Offset(n)
		if rec.Payload > uint64(len(b)) {
			return r.beginRecord(l, rec, id, b)
		}
		payload := b[:rec.Payload]
		b, l.next = b[rec.Payload:], l.next+unit.Offset(rec.Payload)
		if err := r.dispatch(rec, id, payload); err != nil {
			return err
		}
	}
	return nil
}

// dispatch hands a whole record to the part of the session that it is for.
func (r *chunkReader) dispatch(rec *wire.Record, id unit.Offset, payload []byte) error {
	c := r.conn
	switch rec.Kind {
	case wire.Message:
		return c.target.handleMessage(rec, id, payload)
	case wire.Announce:
		return c.target.handleAnnounce(rec, id)
	case wire.Write, wire.More:
		return c.target.handleWriteRecord(rec, id, payload)
	case wire.Read, wire.Atomic, wire.Fetch, wire.Compare:
		return c.target.handleReadOrAtomic(rec, id, payload)
	case wire.Abort:
		c.target.handleAbort(unit.Offset(rec.ID))
	case wire.Reply:
		return c.initiator.handleReply(rec, payload)
	case wire.Grant:
		return c.initiator.handleGrant(rec, id)
	case wire.Credit:
		c.sendCredit.raise(unit.Bytes(rec.Len), rec.Flags&wire.Tight != 0)
	case wire.Vouch:
		c.handleVouch(rec.ID)
	case wire.Blocked:
		c.recvCredit.onBlocked(&c.ch.credit)
	}
	return nil
}

// beginRecord starts a record of whose payload only b has arrived.
func (r *chunkReader) beginRecord(l *recvLane, rec *wire.Record, id unit.Offset, b []byte) (err error) {
	c := r.conn
	p := c.ch.partials.Get()
	spans := append(p.Spans[:0], rec.Spans...)
	*p = partial{Record: *rec, id: id}
	p.Spans, l.partial = spans, p
	switch {
	case rec.Payload <= maxGathered:
		p.gathered = c.ch.bytes.Get(int(rec.Payload))
	case rec.Kind == wire.Message:
		p.sink, err = c.target.beginMessage(rec, id)
	default:
		err = c.target.beginWriteRecord(rec, id)
	}
	if err != nil || len(b) == 0 {
		return err
	}
	return r.continueRecord(l, b)
}

// putPayload takes the next bytes of a lane, which belong to its partial record.
func (r *chunkReader) putPayload(l *recvLane, b []byte) {
	p := l.partial
	l.next += unit.Offset(len(b))
	switch {
	case p.gathered != nil:
		copy(p.gathered[p.got:], b)
	case p.sink != nil:
		p.sink.Put(b, p.got)
	case p.Kind != wire.Message:
		r.conn.target.putWrite(&p.Op, b)
	}
	p.got += uint64(len(b))
}

func (r *chunkReader) continueRecord(l *recvLane, b []byte) (err error) {
	c, p := r.conn, l.partial
	r.putPayload(l, b)
	if p.got < p.Payload {
		return nil
	}
	l.partial = nil
	if p.gathered != nil {
		err = r.dispatch(&p.Record, p.id, p.gathered)
		c.ch.bytes.Put(p.gathered)
	} else if p.sink != nil {
		c.target.endMessage(p)
	}
	p.gathered, p.sink = nil, nil
	c.ch.partials.Put(p)
	return err
}

// abandon drops what the lanes hold, and fails a message that has arrived in part.
func (r *chunkReader) abandon() {
	r.addEarlyBytes(-r.earlyBytes)
	for i := range r.lanes {
		p := r.lanes[i].partial
		r.lanes[i] = recvLane{}
		if p != nil && p.sink != nil {
			p.sink.Finish(false)
		}
	}
}

func (r *chunkReader) trim() {
	r.bodies = expectedBodies{}
	if r.earlyBytes == 0 {
		for i := range r.lanes {
			r.lanes[i].early = container.Heap[unit.Offset, []byte]{}
		}
	}
}

// An inBody is an announced message, a large unordered write or the answer to a
// large read. Its chunks go straight to their place, in any order.
type inBody struct {
	bodyKey
	end unit.Offset // zero while it is not expected
	got container.Coverage[unit.Offset]

	announceID unit.Offset  // of a message or write
	sink       channel.Sink // likewise
	isWrite    bool
	read       *channel.Op
}

func (b *inBody) isExpected() bool { return b.end > 0 }

func (b *inBody) put(data []byte, offset uint64) {
	if b.read == nil {
		b.sink.Put(data, offset)
	} else {
		b.read.Dst.Put(data, offset)
	}
}

// expectedBodies are the bodies that the peer has been asked for.
type expectedBodies struct {
	byKey  map[bodyKey]*inBody
	latest *inBody // the last that find returned, since chunks come in runs
}

// maxBodyGaps bounds what a peer can make us remember about one body.
const maxBodyGaps = 4096

func (e *expectedBodies) any() bool { return len(e.byKey) > 0 }

// add makes b take the chunks that carry key, starting from nothing.
func (e *expectedBodies) add(b *inBody, key bodyKey, size uint64) {
	if e.byKey == nil {
		e.byKey = make(map[bodyKey]*inBody)
	}
	b.bodyKey, b.end = key, unit.Offset(size)
	b.got.Reset()
	e.byKey[key] = b
}

// remove has b's chunks ignored from now on.
func (e *expectedBodies) remove(b *inBody) {
	if b.isExpected() {
		delete(e.byKey, b.bodyKey)
		b.end, e.latest = 0, nil
	}
}

// recycle has b's chunks ignored, and returns it to the pool.
func (r *chunkReader) recycle(b *inBody) {
	r.bodies.remove(b)
	b.sink, b.read, b.isWrite = nil, nil, false
	r.conn.ch.inBodies.Put(b)
}

// find returns the body that a chunk belongs to, or nil if that has ended.
func (e *expectedBodies) find(k *wire.Chunk) *inBody {
	if key := (bodyKey{k.Stream, unit.Offset(k.ID)}); e.latest == nil || e.latest.bodyKey != key {
		e.latest = e.byKey[key]
	}
	return e.latest
}

func (e *expectedBodies) hasRoom(k *wire.Chunk) bool {
	b := e.find(k)
	return b == nil || len(b.got.Above) < maxBodyGaps || unit.Offset(k.Offset) <= b.got.Base
}
