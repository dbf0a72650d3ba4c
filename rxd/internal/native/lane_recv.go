package native

import (
	"errors"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// A recvLane turns chunks back into records, in order. It never stalls:
// credit has made room for whatever the peer may send.
type recvLane struct {
	next    uint64
	partial *partial // the record whose payload continues at next
	early   earlyChunks
}

// A partial is a record that spans chunks. A small payload is gathered and
// handed over whole. A large one goes to its place as it comes.
type partial struct {
	wire.Record
	id, got  uint64
	gathered []byte
	sink     channel.Sink // of a large message
}

const (
	// laneWindow is how far a sender runs ahead of the first unacked byte of
	// its request lane, and so how much a receiver may have to hold.
	laneWindow = 16 << 20
	// earlyOverhead is charged for each held chunk beside its bytes.
	earlyOverhead = 64
)

// canHold reports whether the chunk can be taken. One that cannot is dropped
// unacked, and comes again.
func (c *conn) canHold(l *recvLane, k *wire.Chunk) bool {
	if k.Offset <= l.next {
		return true
	}
	want := c.held + k.Len + earlyOverhead
	return want <= channel.Share || want <= 2*laneWindow && c.ch.held+k.Len <= c.ch.MaxUnexpected
}

func (c *conn) charge(held int) {
	c.held += held
	c.ch.held += held
}

// receiveLane takes a chunk of a lane.
func (c *conn) receiveLane(l *recvLane, k *wire.Chunk) error {
	if k.Offset > l.next {
		data := c.ch.bytes.Get(k.Len)
		copy(data, k.Data)
		l.early.push(earlyChunk{k.Offset, data})
		c.charge(k.Len + earlyOverhead)
		return nil
	}
	err := c.consume(l, k.Stream, k.Offset, k.Data)
	for err == nil && len(l.early) > 0 && l.early[0].offset <= l.next {
		e := l.early.pop()
		c.charge(-len(e.data) - earlyOverhead)
		err = c.consume(l, k.Stream, e.offset, e.data)
		c.ch.bytes.Put(e.data)
	}
	return err
}

var errWrongLane = errors.New("a record in the wrong lane")

// consume reads the records in b, which starts at or before l.next.
func (c *conn) consume(l *recvLane, stream wire.Stream, offset uint64, b []byte) error {
	if l.next-offset >= uint64(len(b)) {
		return nil
	}
	b = b[l.next-offset:]
	rec, shortcut := &c.ch.record, stream == wire.Requests
	for len(b) > 0 {
		if l.partial != nil {
			n := min(uint64(len(b)), l.partial.Payload-l.partial.got)
			l.next += n
			if err := c.continueRecord(l, b[:n]); err != nil {
				return err
			}
			b = b[n:]
			continue
		}
		if shortcut {
			n := c.takePlain(b)
			if b, l.next, shortcut = b[n:], l.next+uint64(n), false; len(b) == 0 {
				break
			}
		}
		n, err := rec.Parse(b)
		if err != nil {
			return errors.New("a malformed record")
		}
		if rec.Kind.Lane() != stream {
			return errWrongLane
		}
		id := l.next
		b, l.next = b[n:], l.next+uint64(n)
		if rec.Payload <= uint64(len(b)) {
			payload := b[:rec.Payload]
			b, l.next = b[rec.Payload:], l.next+rec.Payload
			err = c.handleRecord(rec, id, payload)
		} else {
			err = c.beginRecord(l, rec, id)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *conn) beginRecord(l *recvLane, rec *wire.Record, id uint64) (err error) {
	p := c.ch.partials.Get()
	spans := append(p.Spans[:0], rec.Spans...)
	*p = partial{Record: *rec, id: id}
	p.Spans, l.partial = spans, p
	switch {
	case rec.Payload <= 2*wire.MaxSmall: // every kind but the three below
		p.gathered = c.ch.bytes.Get(int(rec.Payload))
	case rec.Kind == wire.Message:
		var t channel.Ticket
		if t, err = c.admitMessage(rec, id); err == nil {
			p.sink = c.handler.BeginEager(&rec.Op, t)
		}
	default:
		err = c.openWrite(rec, id)
	}
	return err
}

func (c *conn) continueRecord(l *recvLane, b []byte) (err error) {
	p := l.partial
	switch {
	case p.gathered != nil:
		copy(p.gathered[p.got:], b)
	case p.sink != nil:
		p.sink.Put(b, p.got)
	default:
		c.putWrite(b)
	}
	if p.got += uint64(len(b)); p.got < p.Payload {
		return nil
	}
	l.partial = nil
	if p.gathered != nil {
		err = c.handleRecord(&p.Record, p.id, p.gathered)
		c.ch.bytes.Put(p.gathered)
	} else if p.sink != nil {
		p.sink.Finish(true)
	}
	p.gathered, p.sink = nil, nil
	c.ch.partials.Put(p)
	return err
}

// abandon drops what the lane holds.
func (l *recvLane) abandon() {
	p := l.partial
	l.partial, l.early = nil, nil
	if p != nil && p.sink != nil {
		p.sink.Finish(false)
	}
}

type earlyChunk struct {
	offset uint64
	data   []byte
}

// earlyChunks is a heap by offset. Package container/heap would allocate on
// every push.
type earlyChunks []earlyChunk

func (h *earlyChunks) push(e earlyChunk) {
	s := append(*h, e)
	for i := len(s) - 1; i > 0 && s[(i-1)/2].offset > s[i].offset; i = (i - 1) / 2 {
		s[i], s[(i-1)/2] = s[(i-1)/2], s[i]
	}
	*h = s
}

func (h *earlyChunks) pop() earlyChunk {
	s := *h
	first, last := s[0], len(s)-1
	s[0], s[last] = s[last], earlyChunk{}
	s = s[:last]
	for i, child := 0, 1; child < len(s); i, child = child, 2*child+1 {
		if child+1 < len(s) && s[child+1].offset < s[child].offset {
			child++
		}
		if s[i].offset <= s[child].offset {
			break
		}
		s[i], s[child] = s[child], s[i]
	}
	*h = s
	return first
}
