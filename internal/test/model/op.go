package model

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/test/rxdtest"
	"github.com/udpfab/udpfab/rxd"
)

// An op is an operation and all that is known of it.
type op struct {
	rxd.Op
	node *node
	by   *process
	peer *node // nil on a receive from any
	buf  []byte
	size int

	posted, ended     int // stamps; ended is zero while it is pending
	postedAt, endedAt clock.Instant
	err               error
	canceled          bool
	threshold         uint64 // of the gate, if it is triggered
	untracked         bool   // sent by Endpoint.Inject, so only a failure shows

	message
	receive
	access
}

func (o *op) String() string {
	peer := "any"
	if o.peer != nil {
		peer = o.peer.String()
	}
	return fmt.Sprintf("%v's %v #%d (peer %s, %d bytes, flags %v, tag %d/%d)", o.node, o.Kind, o.ID, peer, o.size, o.Flags, o.Tag, o.Ignore)
}

func (o *op) succeeded() bool { return o.ended != 0 && o.err == nil }

// keepsOrder reports whether o has its place in the order of posting.
func (o *op) keepsOrder() bool { return o.threshold == 0 && o.Flags&rxd.Unordered == 0 }

func (o *op) direction() *direction { return &o.node.to[o.peer.index] }

func (o *op) notSent() bool { return errors.Is(o.err, rxd.ErrNotSent) }

func (w *world) newOp(n *node, kind rxd.Kind, peer *node) *op {
	o := &op{node: n, by: n.process, peer: peer}
	o.Kind, o.ID, o.Context = kind, uint64(w.stamp()), o
	if peer != nil {
		o.Peer = n.handles[peer.index]
	}
	return o
}

// A gate is a counter that operations count on and wait for.
type gate struct {
	cq.Counter
	successes, failures uint64 // that the model has seen
}

// value is Counter.Value without its poll.
func value(c *cq.Counter) uint64 { return (*progress.Counter)(c).Value() }

// vary adds the options that any operation but a receive may have.
func (w *world) vary(o *op) {
	if o.Kind != rxd.OpRead && o.size <= 8<<10 && w.chance(0.15) {
		o.Flags |= rxd.Inject
	}
	if w.chance(0.1) {
		o.Flags |= rxd.More
	}
	if w.chance(w.unordered) && (o.region == nil || o.forbidden || o.region.isDisjoint) {
		o.Flags |= rxd.Unordered
	}
	switch {
	case o.Kind <= rxd.OpAtomic && w.chance(0.1):
		o.Flags, o.Counter = o.Flags|rxd.Silent, new(cq.Counter)
	case w.chance(0.2):
		o.Counter = &o.by.gate.Counter
	}
}

// post offers o to its endpoint, and reports whether that accepted it.
func (w *world) post(o *op) bool {
	var err error
	switch p := o.by; {
	case o.untracked:
		err = p.ep.Inject(o.Peer, o.buf)
	case o.threshold > 0:
		_, err = p.ep.PostAfter(&p.gate.Counter, o.threshold, o.Op)
	default:
		_, err = p.ep.Post(o.Op)
	}
	return w.posted(o, err)
}

// postAll offers operations of one endpoint in one call.
func (w *world) postAll(ops []*op) {
	batch := make([]rxd.Op, len(ops))
	for i, o := range ops {
		batch[i] = o.Op
	}
	n, err := ops[0].by.ep.Post(batch...)
	for _, o := range ops[:n] {
		w.posted(o, nil)
	}
	if n < len(ops) && w.posted(ops[n], err) {
		w.failf("%v was refused without an error", ops[n])
	}
}

// posted takes an endpoint's answer to a post.
func (w *world) posted(o *op, err error) bool {
	w.logf("post %v, threshold %d: %v", o, o.threshold, err)
	w.checkDepth(o, err)
	if errors.Is(err, rxd.ErrAgain) || errors.Is(err, av.ErrUnknown) && o.toStranger() || errors.Is(err, net.ErrClosed) && o.by.leaving {
		w.counts["refused"]++
		return false
	}
	w.must(err)
	o.posted, o.postedAt = w.stamp(), w.now()
	w.ops, o.by.pending = append(w.ops, o), append(o.by.pending, o)
	w.byData[o.Data] = o
	if o.Flags&rxd.Inject != 0 {
		copy(o.buf, poison)
	}
	if o.Flags&rxd.Silent != 0 && !o.untracked {
		w.silent = append(w.silent, o)
	}
	switch {
	case o.Kind == rxd.OpRecv:
		o.by.receives = append(o.by.receives, o)
	case o.Kind == rxd.OpSend:
		o.peer.inbound = append(o.peer.inbound, o)
		if o.Flags&rxd.HasData == 0 {
			w.byLen[o.size] = append(w.byLen[o.size], o)
		}
	case o.region != nil:
		o.region.ops = append(o.region.ops, o)
	default:
		o.words.adds = append(o.words.adds, o)
	}
	return true
}

// toStranger reports whether o's handle names a single session.
func (o *op) toStranger() bool { return o.peer != nil && o.peer.nat && o.peer != o.node }

// checkDepth checks that a post is refused when its depth is used up, and only then.
func (w *world) checkDepth(o *op, err error) {
	recv, depth := o.Kind == rxd.OpRecv, o.node.cfg.TxDepth
	if recv {
		depth = o.node.cfg.RxDepth
	}
	if len(o.by.pending) < depth && err == nil {
		return
	}
	least, most := 0, 0
	for _, other := range o.by.pending {
		if (other.Kind == rxd.OpRecv) == recv {
			most++
			if recv || other.Peer == o.Peer && other.Flags&rxd.Silent == 0 {
				least++
			}
		}
	}
	if err == nil && least >= depth || errors.Is(err, rxd.ErrAgain) && most < depth {
		w.failf("guarantee 4: %v got %v with %d to %d of a depth of %d in use", o, err, least, most, depth)
	}
}

// entry takes one entry from n's queues.
func (w *world) entry(n *node, e *cq.Entry) {
	o, _ := e.Context.(*op)
	w.logf("%v: entry #%d, flags %v, %d bytes, data %d, from %v: %v", n, e.ID, e.Flags, e.Len, e.Data, e.From, e.Err)
	switch {
	case e.Flags&rxd.Remote != 0:
		w.remoteEntry(n, e)
		return
	case o == nil:
		alike := w.byLen[e.Len]
		if len(alike) != 1 || !alike[0].untracked {
			w.failf("guarantee 1: %v has an entry for no operation: %+v", n, *e)
		}
		o = alike[0]
	case e.ID != o.ID:
		w.failf("guarantee 1: %v ended with the ID %d", o, e.ID)
	}
	switch {
	case o.ended != 0 || o.by != n.process:
		w.failf("guarantee 1: %v ended twice, with %v and with %v", o, o.err, e.Err)
	case o.Kind == rxd.OpRecv:
		w.receiveEntry(o, e)
	case o.Flags&rxd.Silent != 0 && e.Err == nil:
		w.failf("%v is silent and made an entry", o)
	case e.Len != o.size || e.Peer != o.Peer:
		w.failf("%v ended with the length %d and the peer %d", o, e.Len, e.Peer)
	default:
		o.fetched = e.Data
		w.end(o, e.Err)
	}
}

func (w *world) observeSilent() {
	w.silent = slices.DeleteFunc(w.silent, func(o *op) bool {
		if o.ended == 0 && value(o.Counter) > 0 {
			w.end(o, nil)
		}
		return o.ended != 0
	})
}

// end is where the model sees each operation end.
func (w *world) end(o *op, err error) {
	p := o.by
	o.ended, o.endedAt, o.err = w.stamp(), w.now(), err
	p.pending = slices.DeleteFunc(p.pending, func(other *op) bool { return other == o })
	if o.Counter == &p.gate.Counter {
		if err == nil {
			p.gate.successes++
		} else {
			p.gate.failures++
		}
	}
	if err == nil {
		w.counts[o.Kind.String()+" ok"]++
		w.checkStarted(o)
	} else {
		w.checkError(o)
	}
	sessionFailed := errors.Is(err, rxd.ErrUnreachable) || errors.Is(err, rxd.ErrPeerRestarted)
	if o.Kind != rxd.OpRecv && !o.untracked && (err == nil || sessionFailed) {
		if d := o.direction(); d.provedAt == 0 && o.postedAt > d.calmAt {
			d.provedAt = o.ended
		}
	}
	switch {
	case o.Kind == rxd.OpSend:
		w.sendEnded(o)
	case o.region != nil:
		w.accessEnded(o)
	}
	copy(o.buf, poison)
}

// checkStarted is for an operation that has had an effect.
func (w *world) checkStarted(o *op) {
	if at := value(&o.by.gate.Counter); at < o.threshold {
		w.failf("%v started with its counter at %d, short of %d", o, at, o.threshold)
	}
}

// checkError checks that something gave o the right to fail as it did.
func (w *world) checkError(o *op) {
	is := func(target error) bool {
		if !errors.Is(o.err, target) {
			return false
		}
		w.counts["error: "+target.Error()]++
		return true
	}
	is(rxd.ErrNotSent)
	allowed := false
	switch {
	case o.failedBehindFence():
		w.counts["error: behind a fence"]++
		allowed = w.mayFailBehindFence(o)
	case is(rxd.ErrCanceled):
		allowed = o.canceled
	case is(net.ErrClosed):
		toItself := o.Kind == rxd.OpSend && o.peer == o.node // Shutdown refuses one that waits for a receive.
		allowed = o.by.leaving && (!o.by.drained || o.Kind == rxd.OpRecv || o.threshold > 0 || toItself)
	case is(rxd.ErrUnreachable), is(rxd.ErrPeerRestarted):
		allowed = o.peer != nil && o.peer != o.node && w.mayFail(o)
		if allowed && strings.Contains(o.err.Error(), "it answers pings") {
			allowed = o.direction().hindered // A peer that shuts down or restarts gives no cause for a stall.
		}
		if allowed && !strings.Contains(o.err.Error(), o.peer.addrs[0].String()) {
			w.failf("guarantee 5: the error of %v does not name the peer: %v", o, o.err)
		}
	case is(rxd.ErrAccess):
		allowed = o.mayBeRefused()
	case is(rxd.ErrTooLarge):
		allowed = o.Kind == rxd.OpRecv && o.took != nil || o.Kind == rxd.OpSend && o.size > o.peer.cfg.MaxMessage
	case is(rxd.ErrTruncated):
		allowed = o.took != nil || o.Kind == rxd.OpSend // checkTruncation knows its receive
	case is(rxd.ErrNoMessage):
		allowed = o.Flags&(rxd.Peek|rxd.Claim) != 0
	}
	if !allowed {
		w.failf("guarantee 5: %v failed without cause: %v", o, o.err)
	}
}

// cancel cancels one of n's operations, mostly a recent one.
func (w *world) cancel(n *node) {
	if len(n.pending) > 0 {
		w.cancelOp(pick(w, pick(w, n.pending...), n.pending[len(n.pending)-1]))
	}
}

func (w *world) cancelOp(o *op) {
	if o.untracked || o.ended != 0 {
		return
	}
	o.canceled = true
	count := o.by.ep.Cancel(o.ID)
	w.logf("cancel %v: %d", o, count)
	w.drain(o.node)
	w.observeSilent()
	if o.ended == 0 || count > 1 || (count == 1) != errors.Is(o.err, rxd.ErrCanceled) {
		w.failf("guarantee 7: Cancel of %v returned %d; ended: %v, with %v", o, count, o.ended != 0, o.err)
	}
}

// cancelAll cancels those of n's operations that which accepts.
func (w *world) cancelAll(n *node, which func(*op) bool) {
	for _, o := range slices.Clone(n.pending) {
		if which(o) {
			w.cancelOp(o)
		}
	}
}

// trigger posts an operation that waits for n's gate, or moves the gate on.
func (w *world) trigger(n *node) {
	if w.chance(0.3) {
		w.openGate(n, 1)
		return
	}
	threshold := value(&n.gate.Counter) + 1 + w.rand.Uint64N(3)
	if w.chance(0.3) {
		w.postAdd(n, threshold)
		return
	}
	m := w.newMessage(n, w.peerOf(n), w.size())
	m.threshold = threshold
	w.post(m)
}

func (w *world) openGate(n *node, by uint64) {
	n.gate.successes += by
	n.gate.Add(by)
}

const maxSize = 1 << 20

var (
	noise = sync.OnceValue(func() []byte { return rxdtest.Pattern(0, 2*maxSize) })
	// poison fills each buffer that the endpoint has no right to. A late read
	// of it then shows at the peer, and a late write at the end of the run.
	poison = bytes.Repeat([]byte{0xee}, maxSize)
)

// content returns n random bytes that depend on id. They must not be changed.
func content(id, n int) []byte { return noise()[id*4099%maxSize:][:n:n] }

func poisoned(n int) []byte { return bytes.Clone(poison[:n]) }

func isPoison(b []byte) bool { return bytes.Equal(b, poison[:len(b)]) }

// edges are the sizes near which the protocol changes its ways.
var edges = []int{0, 1150, 1430, 4096, 8192, 10_000, 64 << 10, 100_000, 256 << 10}

// size returns a length for an operation.
func (w *world) size() int {
	n := w.rand.IntN(200)
	switch w.rand.IntN(8) {
	case 0, 1:
		n = w.rand.IntN(5000)
	case 2:
		n = max(0, pick(w, edges...)+pick(w, 0, 1, w.rand.IntN(80)-40))
	case 3:
		n = w.rand.IntN(w.largest)
	}
	if n > min(w.largest, w.bytesLeft) {
		return n % 300
	}
	w.bytesLeft -= n
	return n
}

// cut splits n into the given number of lengths, some of which may be zero.
func (w *world) cut(n, parts int) []int {
	lengths := make([]int, parts)
	for i := range parts - 1 {
		lengths[i] = w.rand.IntN(n + 1)
		n -= lengths[i]
	}
	lengths[parts-1] = n
	return lengths
}

// lend gives buf to o, at times in several pieces.
func (w *world) lend(o *op, buf []byte) {
	o.buf = buf
	if o.Flags&rxd.MultiRecv != 0 || w.chance(0.8) {
		o.Buf = buf
		return
	}
	for _, n := range w.cut(len(buf), 2+w.rand.IntN(3)) {
		o.Bufs, buf = append(o.Bufs, buf[:n:n]), buf[n:]
	}
}
