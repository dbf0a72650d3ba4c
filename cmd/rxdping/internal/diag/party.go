package diag

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// maxBacklog is how long a stream's operations may queue. Its window shrinks to
// hold that, so a test on a slow path ends soon after its time is up.
const maxBacklog = time.Second

// slotCost is about what an operation in flight takes, here and in rxd.
const slotCost = 1 << 10

// A party is one end of a test. Client and server run the same code, and differ
// in whether they issue operations, answer them, or both. Its loop's goroutine
// owns it.
type party struct {
	Test
	Tally
	loop         *loop
	peer         av.Addr
	id           uint64 // of all its operations, for Cancel
	pattern      pattern
	region       *rxd.Region
	key, peerKey uint64 // of the regions

	idle     []*slot // for operations to issue
	inbound  []*slot // for the peer's messages
	aside    slot    // for operations of which only failure matters
	expected uint64  // receives posted for the peer's messages
	limit    int     // operations that a stream now keeps in flight; zero if it is stopped
	batch    []rxd.Op

	startedAt                   time.Time
	lastCompleted, lastReceived time.Time
	err                         error
	touched, closed             bool

	onComplete replyFunc // may be nil
	onTurn     func()    // after each turn of the loop that touched it
}

// A slot follows one operation at a time, as its Context.
type slot struct {
	party    *party
	role     role
	seq      uint64
	buf      []byte
	issuedAt time.Time
	then     handler // for a control message
}

type role uint8

const (
	roleAside   role = iota
	roleIssued       // the operation that completes one of ours
	roleInbound      // a receive for the peer's message
	roleEcho         // that message on its way back
)

// parts says whether one end of t issues operations, and whether it answers them.
func (t Test) parts(server bool) (issues, answers bool) {
	issues = t.Mode == Bidir || server == (t.Mode == Reverse)
	return issues, !issues || t.Mode == Bidir
}

// buffers returns how many of t.Size one end needs, for what it issues and for
// what it answers. Bytes that nobody looks at all land in one buffer.
func (t Test) buffers(server bool) (issuing, answering int) {
	landing := 1
	if t.Verify {
		landing = t.Window
	}
	issues, answers := t.parts(server)
	echoes := t.Mode == RoundTrip && t.Op.isMessage()
	if issues && (echoes || t.Op == Read || t.Op == Write && t.Verify) {
		issuing = landing
	}
	switch {
	case !answers || t.Op == Read:
	case echoes:
		answering = t.Window
	case t.Op.isMessage():
		answering = landing
	default:
		answering = 1
	}
	return issuing, answering
}

// memory returns the bytes that one end of t takes.
func (t Test) memory(server bool) int64 {
	issuing, answering := t.buffers(server)
	return int64(1+issuing+answering)*int64(t.Size) + patternShifts + maxRequest + 3*slotCost*int64(t.Window)
}

func (l *loop) newParty(t Test, peer av.Addr, server bool) (p *party, err error) {
	l.lastID++
	p = &party{Test: t, loop: l, peer: peer, id: l.lastID, pattern: newPattern(t.Size)}
	p.aside.party = p
	issues, answers := t.parts(server)
	issuing, answering := t.buffers(server)
	if issues {
		p.idle = p.newSlots(roleIssued, issuing)
	}
	switch {
	case !answers:
	case t.Op.isMessage():
		p.inbound = p.newSlots(roleInbound, answering)
	case t.Op == Read:
		p.region, err = l.ep.Register(p.pattern, rxd.RemoteRead)
	default:
		p.region, err = l.ep.Register(make([]byte, t.Size), rxd.RemoteRead|rxd.RemoteWrite)
	}
	if p.region != nil {
		p.key = p.region.Key()
	}
	return p, err
}

// newSlots returns a window of slots that share the given number of buffers.
func (p *party) newSlots(r role, buffers int) []*slot {
	slots, mem := make([]*slot, p.Window), make([]byte, buffers*p.Size)
	for i := range slots {
		slots[i] = &slot{party: p, role: r}
		if buffers > 0 {
			slots[i].buf = mem[i%buffers*p.Size:][:p.Size]
		}
	}
	return slots
}

// start posts the receives and sets a stream going.
func (p *party) start(peerKey uint64) {
	p.peerKey, p.startedAt = peerKey, time.Now()
	for _, s := range p.inbound {
		p.expect(s)
	}
	if p.Mode != RoundTrip && len(p.idle) > 0 {
		p.limit = min(2, p.Window)
	}
	p.flush(p.startedAt)
	p.loop.touch(p)
}

func (p *party) paced() bool { return p.BitRate > 0 && p.limit > 0 }

// untilDue returns how soon the BitRate allows the next operation, or Forever if
// something else holds it back.
func (p *party) untilDue() time.Duration {
	if !p.paced() || p.inFlight() >= p.limit || p.Count > 0 && p.Issued >= p.Count {
		return Forever
	}
	return p.TimeFor(p.Issued+1) - time.Since(p.startedAt)
}

func (p *party) stopIssuing() { p.limit = 0 }

func (p *party) inFlight() int { return int(p.Issued - p.Completed) }

// settled reports whether all is done, given how many operations the peer issued.
func (p *party) settled(peerIssued uint64) bool {
	return p.inFlight() == 0 && (p.inbound == nil || p.Received >= peerIssued)
}

// close hands back every buffer. Entries that are still to come are ignored.
func (p *party) close() {
	p.closed = true
	p.stopIssuing()
	p.loop.ep.Cancel(p.id)
	if p.region != nil {
		_ = p.region.Close() // it fails only if closed already
	}
}

// add puts an operation in the batch, for the caller to finish.
func (p *party) add(kind rxd.Kind, s *slot, buf []byte) *rxd.Op {
	// An Op is large, so the batch's old ones are reused without being cleared.
	// Within one test, any field that is ever set is set every time.
	n := len(p.batch)
	p.batch = slices.Grow(p.batch, 1)[:n+1]
	op := &p.batch[n]
	op.Kind, op.Peer, op.Buf, op.ID, op.Context = kind, p.peer, buf, p.id, s
	switch {
	case p.Op == Tagged:
		op.Flags, op.Tag = rxd.Tagged, tagData
	case p.Op != Send:
		op.Key = p.peerKey
	}
	return op
}

// expect receives the peer's next message into s. Messages match in order, so
// that tells which one it will be.
func (p *party) expect(s *slot) {
	s.role, s.seq = roleInbound, p.expected
	p.expected++
	p.add(rxd.OpRecv, s, s.buf)
}

// issue adds the next operation to the batch. There must be an idle slot.
func (p *party) issue(now time.Time) {
	s := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	s.seq, s.issuedAt = p.Issued, now
	p.Issued++
	switch payload := p.pattern.payload(s.seq); {
	case p.Op.isMessage() && p.Mode == RoundTrip:
		p.add(rxd.OpSend, &p.aside, payload)
		p.add(rxd.OpRecv, s, s.buf)
	case p.Op.isMessage():
		p.add(rxd.OpSend, s, payload)
	case p.Op == Write && p.Verify: // the read follows its write in order, so all can share one region
		p.add(rxd.OpWrite, &p.aside, payload)
		p.add(rxd.OpRead, s, s.buf)
	case p.Op == Write:
		p.add(rxd.OpWrite, s, payload)
	case p.Op == Read:
		p.add(rxd.OpRead, s, s.buf).Offset = patternOffset(s.seq)
	default:
		op := p.add(rxd.OpFetch, s, nil)
		op.AtomicOp, op.Datatype, op.Operand = rxd.AtomicSum, rxd.Uint64, 1
	}
}

// flush fills a stream's window and posts the batch.
func (p *party) flush(now time.Time) {
	allowed := p.allowed(now.Sub(p.startedAt))
	for p.inFlight() < p.limit && p.Issued < allowed {
		p.issue(now)
	}
	if len(p.batch) > 0 && p.err == nil {
		_, p.err = p.loop.ep.Post(p.batch...)
	}
	p.batch = p.batch[:0]
}

func (p *party) complete(s *slot, e *cq.Entry, now time.Time) {
	switch {
	case p.err != nil:
	case e.Err != nil:
		p.err = blame(e.Err)
	case s.then != nil:
		s.then(e)
	case s.role == roleIssued:
		intact := p.intact(s, e)
		p.Completed++
		p.idle, p.lastCompleted = append(p.idle, s), now
		p.adjustLimit(now.Sub(s.issuedAt))
		if p.onComplete != nil {
			p.onComplete(s.seq, intact)
		}
	case s.role == roleInbound:
		p.Received++
		p.lastReceived = now
		if p.Mode == RoundTrip { // the client checks the echo
			s.role = roleEcho
			p.add(rxd.OpSend, s, e.Buf)
			return
		}
		p.intact(s, e)
		p.expect(s)
	case s.role == roleEcho:
		p.expect(s)
	}
}

// intact checks what an operation brought, and counts it if it is wrong.
func (p *party) intact(s *slot, e *cq.Entry) bool {
	ok := e.Flags&rxd.Recv == 0 || e.Len == p.Size
	switch {
	case !ok || !p.Verify:
	case p.Op == Atomic:
		ok = e.Data == s.seq
	case len(s.buf) > 0:
		ok = p.pattern.matches(s.seq, s.buf)
	}
	if !ok {
		p.Corrupt++
	}
	return ok
}

// adjustLimit keeps the time that an operation takes under maxBacklog.
func (p *party) adjustLimit(took time.Duration) {
	switch {
	case p.limit == 0:
	case took < maxBacklog:
		p.limit = min(p.limit+1, p.Window)
	case p.limit > 2:
		p.limit--
	}
}

// control posts a control message's send or receive, on behalf of the party.
func (p *party) control(kind rxd.Kind, tag uint64, buf []byte, then handler) {
	op := control(kind, tag, p.peer, buf)
	op.ID, op.Context = p.id, &slot{party: p, then: then}
	_, err := p.loop.ep.Post(op)
	p.err = cmp.Or(p.err, err)
}

// Both are prime, so that neither a stale buffer nor a misplaced packet is
// likely to hold the right bytes by chance.
const (
	patternShifts = 4093
	patternPeriod = 65521
)

// A pattern is the payload of every operation of one size. Each is a window
// on the same random bytes, one byte further on than the last, so a sender
// fills no buffer and a receiver can still tell them apart.
type pattern []byte

func newPattern(size int) pattern {
	p := make(pattern, size+patternShifts)
	n, _ := rand.NewChaCha8([32]byte{}).Read(p[:min(len(p), patternPeriod)])
	for n < len(p) {
		n += copy(p[n:], p[:n])
	}
	return p
}

func patternOffset(seq uint64) uint64 { return seq % patternShifts }

func (p pattern) payload(seq uint64) []byte { return p[patternOffset(seq):][:len(p)-patternShifts] }

// matches reports whether b is a payload, or the start of one.
func (p pattern) matches(seq uint64, b []byte) bool { return bytes.HasPrefix(p.payload(seq), b) }
