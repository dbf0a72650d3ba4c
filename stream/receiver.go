package stream

import (
	"errors"
	"slices"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

const (
	// maxDepth is the most receives that a trunk keeps posted. They hold what
	// rxd lets one peer have waiting in the socket.
	maxDepth = 16
	// maxPosted bounds the buffers in the receives of all trunks.
	maxPosted = 1024
	// maxEarly bounds the messages that have overtaken another. An honest peer
	// has fewer, as they take the place of receives.
	maxEarly = 2 * maxDepth
)

// A receiver keeps receives posted for a trunk, and puts its messages in order.
//
// A quiet trunk has one receive, for which rxd allocates when a message comes. A
// busy one has pooled buffers, and twice as many whenever they run out.
type receiver struct {
	posted, depth int
	next          uint32 // the number of the message that is due
	early         []message

	quietTicks int    // how many times tidy has run since the last message
	touched    bool   // it is in the dispatcher's list
	lost       error  // why the session failed
	lostAt     uint32 // next, when rxd was last asked for what is left
	ended      bool
}

// A message is one that has been received. Its buffer is nil if rxd allocated it.
type message struct {
	number uint32
	frames []byte
	buffer *buffer
}

func (m message) free() {
	if m.buffer != nil {
		m.buffer.free()
	}
}

// appendReceives appends the receives that the trunk lacks. They take any peer,
// since one that names a peer cannot have the messages of a session that has ended.
func (k *trunk) appendReceives(ops []rxd.Op) []rxd.Op {
	r, d := &k.receiver, &k.transport.dispatcher
	if r.ended {
		return ops
	}
	op := rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: k.tag, ID: k.receiveID()}
	for r.posted+len(r.early) < r.depth && d.postedBuffers < maxPosted {
		b := newBuffer(maxMessage)
		b.trunk = k
		pooled := op
		pooled.Buf, pooled.Context = b.bytes[:maxMessage], (*bufferFilled)(b)
		ops = append(ops, pooled)
		r.posted++
		d.postedBuffers++
	}
	if r.posted == 0 {
		op.Flags |= rxd.Alloc
		op.Context = (*messageAllocated)(k)
		ops = append(ops, op)
		r.posted++
	}
	return ops
}

// received takes the entry of a receive, and its buffer if it had one.
func (k *trunk) received(e *cq.Entry, b *buffer) {
	r, m := &k.receiver, message{buffer: b}
	r.posted--
	if r.ended || errors.Is(e.Err, rxd.ErrCanceled) {
		m.free()
		return
	}
	r.quietTicks = 0
	if r.posted == 0 {
		r.depth = min(max(2*r.depth, 2), maxDepth)
	}

	var err error
	switch {
	case e.Len > maxMessage:
		err = violation("a message beyond the largest")
	case e.Err != nil:
		err = e.Err
	case e.Len == 0:
		err = resetReason(e.Data)
	default:
		m.number, m.frames, err = parseMessageHeader(e.Buf)
	}
	if err == nil {
		err = k.deliverInOrder(m)
	} else {
		m.free()
	}
	if err == nil {
		return
	}
	k.end(err)
	if _, broke := errors.AsType[violation](err); broke {
		k.transport.reset(k.peer, k.tag^1, resetViolation)
	}
}

// deliverInOrder delivers m when its turn has come. A message that was short of
// credit travels by rendezvous, and later ones may overtake it.
func (k *trunk) deliverInOrder(m message) error {
	r := &k.receiver
	if m.number != r.next {
		r.early = append(r.early, m)
		if len(r.early) > maxEarly {
			return violation("a message is missing")
		}
		return nil
	}
	for {
		r.next++
		if err := k.deliver(m); err != nil {
			return err
		}
		i := slices.IndexFunc(r.early, func(m message) bool { return m.number == r.next })
		if i < 0 {
			return nil
		}
		m = r.early[i]
		r.early = slices.Delete(r.early, i, i+1)
	}
}

// deliver applies the frames of m, and frees it.
func (k *trunk) deliver(m message) (err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.answered {
		k.notePeerTLS()
	}
	k.answered = true
	adopted := false
	for rest := m.frames; len(rest) > 0 && err == nil; {
		var f frame
		f, rest, err = parseFrame(rest)
		if err == nil {
			adopted, err = k.apply(f, m.buffer)
		}
	}
	if !adopted {
		m.free()
	}
	if err == nil && k.outbox.queued > maxUnsent {
		return violation("it asks for answers and takes none")
	}
	return err
}

// lose ends a trunk whose session has failed, once the messages that rxd still
// holds for it have been delivered. The peer saw those succeed, and may have
// exited on the strength of that.
func (k *trunk) lose(cause error) {
	r := &k.receiver
	if r.ended || r.lost != nil {
		return
	}
	r.lost = cause
	k.askForRest()
}

// askForRest peeks for a message that no receive has taken. The answer comes
// after the entries of all those that one has.
func (k *trunk) askForRest() {
	r, d := &k.receiver, &k.transport.dispatcher
	r.lostAt = r.next
	d.ops = append(k.appendReceives(d.ops), rxd.Op{
		Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Peek, Tag: k.tag, Context: (*restPeeked)(k),
	})
}

func (k *trunk) restPeeked(found bool) {
	if r := &k.receiver; found && r.next != r.lostAt && !r.ended {
		k.askForRest()
	} else {
		k.end(r.lost)
	}
}

// shedBuffers takes the buffers back from a trunk that has gone quiet.
func (k *trunk) shedBuffers() {
	if r := &k.receiver; r.depth > 0 {
		r.depth = 0
		k.transport.cancel(k.receiveID())
	}
}

func (k *trunk) stopReceiving() {
	k.receiver.ended, k.receiver.early = true, nil
	k.transport.cancel(k.receiveID())
	k.transport.cancel(k.watchID())
}
