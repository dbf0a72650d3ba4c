package stream

import (
	"runtime"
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

	inFlight   int // the cost of the messages that are not known to have arrived
	silent     int // the part of it that no completion has been asked for
	limit      int // on inFlight
	arrived    int // since the limit last grew, counted up to it
	nextResize time.Time

	gathering bool // a writer has yielded to others, and will flush afterwards
	posting   bool // a goroutine is in post, and will send what is added meanwhile
	ops       []rxd.Op
}

// empty reports whether all has been sent, and every close has arrived.
func (o *outbox) empty() bool { return o.queued == 0 && o.inFlight == o.silent && !o.posting }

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
	b.hasData = b.hasData || f.kind == frameData
	b.hasClose = b.hasClose || f.kind == frameClose || f.kind == frameDrop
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

// discard drops what has not been posted, and reports whether that had data.
func (o *outbox) discard() (hadData bool) {
	for o.messages.head != nil {
		b := o.messages.pop()
		hadData = hadData || b.hasData
		b.free()
	}
	o.queued = 0
	return hadData
}

// flushShared is flush for a writer. Readers that have just been woken are
// likely to write soon, so it lets them run first, and all share a packet.
func (k *trunk) flushShared() {
	o := &k.outbox
	if k.woken > 0 && o.queued < maxMessage/2 {
		if o.gathering {
			return
		}
		o.gathering = true
		k.mu.Unlock()
		runtime.Gosched()
		k.mu.Lock()
		o.gathering = false
	}
	k.flush()
}

// flush sends the messages that the limit allows. The caller holds the trunk's
// lock, which is released meanwhile.
func (k *trunk) flush() {
	// Others may add as fast as we post, so after a while the dispatcher takes over.
	const rounds = 2
	for round := 0; k.canPost(); round++ {
		if round == rounds {
			k.transport.later((*flushDue)(k))
			return
		}
		k.post()
	}
}

func (k *trunk) canPost() bool {
	o := &k.outbox
	if o.posting || o.queued == 0 || k.err != nil {
		return false
	}
	if o.inFlight >= o.limit {
		k.resizeLimit()
	}
	return o.inFlight < o.limit
}

// resizeLimit is called at the limit. If rxd has nothing waiting and the peer is
// taking our messages, the limit is what holds the path back.
func (k *trunk) resizeLimit() {
	o, now := &k.outbox, time.Now()
	if now.Before(o.nextResize) {
		return
	}
	stats, _ := k.transport.endpoint.PeerStats(k.peer)
	onPath, interval := 0, time.Millisecond
	for _, p := range stats.Paths {
		onPath += p.InFlight
		interval = max(interval, p.RTT/2)
	}
	if stats.Limit == rxd.LimitNone && o.arrived >= o.limit/2 {
		o.limit *= 2
		o.arrived = 0
	} else {
		o.limit -= o.limit / 8
	}
	o.limit = min(max(o.limit, 2*onPath, minInFlight), maxInFlight)
	o.nextResize = now.Add(interval)
}

// post hands at least one message to rxd. It releases the trunk's lock for the
// system call, so that others can add to the next message.
func (k *trunk) post() {
	o, t := &k.outbox, k.transport
	var injected bufferQueue
	for o.queued > 0 && (len(o.ops) == 0 || o.inFlight < o.limit) {
		b := o.messages.pop()
		o.queued -= len(b.bytes)
		op := k.sendOp(b)
		if op.Flags&rxd.Inject != 0 {
			injected.push(b)
		}
		o.ops = append(o.ops, op)
	}
	o.advanceLine()

	o.posting = true
	wasOpen := k.err == nil
	k.mu.Unlock()
	n, err := t.endpoint.Post(o.ops...)
	for _, op := range o.ops[n:] {
		t.later(&sendRefused{op.Context.(event), err})
	}
	for injected.head != nil {
		injected.pop().free()
	}
	k.mu.Lock()
	o.posting = false

	clear(o.ops)
	o.ops = o.ops[:0]
	if wasOpen && k.err != nil {
		t.endpoint.Cancel(k.sendID()) // end may have come too early for these
	}
	k.noteProgress()
}

// sendOp accounts for a message and returns the operation that sends it. Most
// small ones ask for no completion, which would wake the dispatcher for nothing.
// The next that does ask stands for them too.
func (k *trunk) sendOp(b *buffer) rxd.Op {
	o := &k.outbox
	op := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: k.peer, Tag: k.tag ^ 1, Buf: b.bytes, ID: k.sendID()}
	o.inFlight += len(b.bytes) + messageOverhead
	o.silent += len(b.bytes) + messageOverhead
	if len(b.bytes) > maxInjected || b.hasClose || o.silent > maxSilent {
		b.trunk, b.cost, o.silent = k, o.silent, 0
		op.Context = (*sendEnded)(b)
		return op
	}
	op.Flags |= rxd.Inject | rxd.Silent
	op.Context = (*controlFailed)(k)
	if b.hasData {
		op.Context = (*dataFailed)(k)
	}
	return op
}

// sent accounts for a message that has arrived or failed.
func (k *trunk) sent(cost int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	o := &k.outbox
	o.inFlight -= cost
	o.arrived = min(o.arrived+cost, o.limit)
	k.noteProgress()
}
