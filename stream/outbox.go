package stream

import (
	"slices"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

const (
	// maxQueued is how many bytes writers may queue in an outbox. A write of up
	// to smallWrite passes those that wait, and has smallRoom more.
	maxQueued  = 256 << 10
	smallWrite = 4 << 10
	smallRoom  = 64 << 10
	// maxUnsent bounds an outbox, with the frames that cannot wait for room.
	// It holds several for each of maxConns, so only a peer that asks for
	// answers and takes none can reach it.
	maxUnsent = 8 << 20

	// The bounds of outbox.limit.
	minInFlight = 512 << 10
	maxInFlight = 2 * maxWindow

	// messageOverhead is what rxd charges its credit for a message.
	messageOverhead = 256
	// maxSilent is how much may be sent before a completion is asked for.
	maxSilent = 64 << 10
	// maxInjected is the largest message that is copied to rxd, and not lent.
	maxInjected = 4 << 10
)

// An outbox gathers the frames of a trunk's connections into messages, and hands
// them to rxd. The trunk's lock guards it.
//
// A session has one order, so whatever rxd holds delays every later write. The
// outbox gives it only enough to keep the path full, and writers take turns.
type outbox struct {
	messages bufferQueue
	queued   int     // their bytes
	number   uint32  // of the next message
	line     []*Conn // writers that wait for room, in order

	lent       bufferQueue // the messages that have asked for a completion, in order
	inFlight   int         // the cost of the messages that are not known to have arrived
	silent     int         // the part of it that no completion has been asked for
	limit      int         // on inFlight
	arrived    int         // since the limit last grew, counted up to it
	nextResize time.Time

	gathering bool // a writer has yielded to others, and will flush afterwards
	posting   bool // a goroutine is in post, and will send what is added meanwhile
	ops       []rxd.Op
}

// empty reports whether all has been sent, and every close has arrived.
func (o *outbox) empty() bool { return o.queued == 0 && o.lent.head == nil && !o.posting }

// lastMessage returns a message that has room for size more bytes.
func (o *outbox) lastMessage(size int) *buffer {
	b := o.messages.tail
	if b == nil || b.room() < size {
		b = newBuffer(maxMessage)
		b.bytes = appendMessageHeader(b.bytes, o.number)
		o.number++
		o.queued += messageHeaderLen
		o.messages.push(b)
	}
	return b
}

func (o *outbox) add(f frame) {
	size := frameHeaderLen + len(f.data)
	b := o.lastMessage(size)
	b.bytes = f.appendTo(b.bytes)
	if f.kind == frameClose || f.kind == frameDrop {
		b.closes = append(b.closes, f.conn)
	}
	o.queued += size
}

// addData adds the start of p, and returns how much of it.
func (o *outbox) addData(conn uint32, p []byte) (n int) {
	for n == 0 || n < len(p) && o.queued < maxQueued {
		size := min(len(p)-n, o.lastMessage(frameHeaderLen+1).room()-frameHeaderLen)
		o.add(frame{kind: frameData, conn: conn, value: uint32(size), data: p[n : n+size]})
		n += size
	}
	return n
}

// admits reports whether c may add data now, for a Write of the given size.
func (o *outbox) admits(c *Conn, size int) bool {
	if size <= smallWrite && o.queued < maxQueued+smallRoom {
		return true
	}
	return o.queued < maxQueued && (len(o.line) == 0 || o.line[0] == c)
}

func (o *outbox) joinLine(c *Conn) {
	if !c.inLine {
		c.inLine = true
		o.line = append(o.line, c)
	}
}

func (o *outbox) leaveLine(c *Conn) {
	if !c.inLine {
		return
	}
	c.inLine = false
	i := slices.Index(o.line, c)
	o.line = slices.Delete(o.line, i, i+1)
	o.advanceLine()
}

// advanceLine wakes the writer whose turn it is, if there is room.
func (o *outbox) advanceLine() {
	if len(o.line) > 0 && o.queued < maxQueued {
		o.line[0].writer.wake()
	}
}

// discard drops what has not been posted.
func (o *outbox) discard() {
	for o.messages.head != nil {
		o.messages.pop().free()
	}
	o.queued = 0
}
