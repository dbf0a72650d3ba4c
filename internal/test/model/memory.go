package model

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A region is memory that one node alone uses. Its operations take effect in
// order, so a shadow copy predicts what each of them finds.
type region struct {
	*rxd.Region
	owner  *process
	rights rxd.Access
	fenced []byte // mem, with poison on both sides
	mem    []byte
	// isDisjoint means that it serves one operation, whose order cannot matter.
	isDisjoint bool
	final      []byte // mem when it was closed; nil until then
	counter    cq.Counter

	shadow []byte
	doubts []doubt // by byte
	ops    []*op
	next   int // the first of ops that is not yet in the shadow
}

// A doubt says why a byte of the shadow may be wrong.
type doubt uint8

const (
	sure      doubt = iota
	untilNext       // an operation that failed may have changed it
	forGood         // or may yet, since a later session from another port does not end its own
)

const fence = 64

// access is the part of an op that writes, reads and atomics use.
type access struct {
	region    *region
	words     *sharedWords
	spans     []rxd.Span
	forbidden bool
	result    []byte // what a read or fetch returned
	fetched   uint64 // the Data of its entry
	overtaken *op    // what completed at the target before this write had landed
	announced bool   // the target has had the entry of this write
}

// regionFor returns one of target's for an operation of n's, or nil.
func (w *world) regionFor(n, target *node, size int) *region {
	switch {
	case target.leaving: // It registers no more, and the region that it had is still a target.
	case w.chance(w.unordered):
		r := w.newRegion(target, size)
		r.isDisjoint = true
		return r
	case target.regions[n.index] == nil:
		target.regions[n.index] = w.newRegion(target, w.largest)
	}
	return target.regions[n.index]
}

func (w *world) newRegion(target *node, largest int) *region {
	const both = rxd.RemoteRead | rxd.RemoteWrite
	size := (largest + 4096) &^ 7
	r := &region{owner: target.process, fenced: poisoned(size + 2*fence), shadow: bytes.Clone(content(w.stamp(), size))}
	r.mem, r.doubts, r.rights = r.fenced[fence:][:size], make([]doubt, size), both
	if w.chance(0.1) {
		r.rights = pick(w, rxd.RemoteRead, rxd.RemoteWrite)
	}
	copy(r.mem, r.shadow)
	var err error
	r.Region, err = target.ep.Register(r.mem, r.rights)
	w.must(err)
	r.SetCounter(&r.counter, both)
	w.regions = append(w.regions, r)
	return r
}

func (w *world) replaceRegion(n *node) {
	if slot := &n.regions[w.other(n).index]; *slot != nil {
		w.closeRegion(*slot)
		*slot = nil
	}
}

func (w *world) closeRegion(r *region) {
	w.must(r.Close())
	r.final = bytes.Clone(r.mem)
	copy(r.mem, poison)
}

func (w *world) write(n *node)     { w.access(n, rxd.OpWrite, false) }
func (w *world) read(n *node)      { w.access(n, rxd.OpRead, false) }
func (w *world) atomic(n *node)    { w.access(n, rxd.OpAtomic, false) }
func (w *world) badAccess(n *node) { w.access(n, pick(w, rxd.OpWrite, rxd.OpRead, rxd.OpAtomic), true) }

// access posts a write, a read or any kind of atomic. A bad one has one span that is wrong.
func (w *world) access(n *node, kind rxd.Kind, bad bool) {
	size, unit := 0, 1
	if kind == rxd.OpAtomic {
		kind = pick(w, rxd.OpAtomic, rxd.OpFetch, rxd.OpCompare)
		size, unit = 8*pick(w, 1, 2, 1+w.rand.IntN(512), 512), 8
	} else {
		size = w.size()
	}
	o := w.newOp(n, kind, w.peerOf(n))
	o.region, o.size = w.regionFor(n, o.peer, size), size
	if o.region == nil {
		return
	}
	// Spans ascend from near the start, so that operations often overlap.
	at, spare := 0, len(o.region.mem)-size
	for _, units := range w.cut(size/unit, pick(w, 1, 1, 1, 2, 8)) {
		gap := min(spare, pick(w, 0, w.rand.IntN(64), w.rand.IntN(2000), spare)) / unit * unit
		o.spans = append(o.spans, rxd.Span{Key: o.region.Key(), Offset: uint64(at + gap), Len: units * unit})
		at, spare = at+gap+units*unit, spare-gap
	}
	w.rand.Shuffle(len(o.spans), func(i, j int) { o.spans[i], o.spans[j] = o.spans[j], o.spans[i] })
	needs := w.equip(o)
	o.forbidden = bad || needs&^o.region.rights != 0
	if bad && !w.spoil(o, &o.spans[w.rand.IntN(len(o.spans))]) {
		return
	}
	if len(o.spans) == 1 {
		o.Key, o.Offset = o.spans[0].Key, o.spans[0].Offset
	} else {
		o.Spans = o.spans
	}
	w.vary(o)
	w.post(o)
}

// equip gives o its buffers, and returns the rights that it needs. An atomic adds to
// an array of uint64, or swaps in those that are greater.
func (w *world) equip(o *op) rxd.Access {
	if o.Kind == rxd.OpRead {
		w.lend(o, poisoned(o.size))
		return rxd.RemoteRead
	}
	w.lend(o, bytes.Clone(o.content()))
	if o.Kind == rxd.OpWrite {
		if w.chance(0.3) {
			o.Flags, o.Data = rxd.HasData, o.ID
		}
		return rxd.RemoteWrite
	}
	o.Datatype, o.AtomicOp = rxd.Uint64, rxd.AtomicSum
	switch o.Kind {
	case rxd.OpAtomic:
		return rxd.RemoteWrite
	case rxd.OpCompare:
		o.AtomicOp, o.CompareBuf = rxd.AtomicSwapGt, o.content()
	}
	o.Result = poisoned(o.size)
	return rxd.RemoteRead | rxd.RemoteWrite
}

// spoil makes one of o's spans wrong, and reports whether the way that it chose applies to o.
func (w *world) spoil(o *op, s *rxd.Span) bool {
	switch w.rand.IntN(4) {
	case 0:
		s.Key ^= 1 << w.rand.IntN(64)
	case 1:
		s.Offset = uint64(len(o.region.mem)-s.Len) + pick[uint64](w, 1, 8)
	case 2:
		s.Offset = math.MaxUint64 - 7
	default:
		s.Offset |= 4
		return o.Kind >= rxd.OpAtomic && s.Len > 0
	}
	return true
}

func (w *world) accessEnded(o *op) {
	switch {
	case o.err != nil:
	case o.forbidden:
		w.failf("guarantee 8: %v succeeded on %v with the rights %d", o, o.spans, o.region.rights)
	case o.Kind == rxd.OpRead:
		o.result = bytes.Clone(o.buf)
	default:
		o.result = bytes.Clone(o.Result)
	}
	copy(o.Result, poison)
	for r := o.region; r.next < len(r.ops) && r.ops[r.next].ended != 0; r.next++ {
		w.apply(r.ops[r.next])
	}
}

// apply does to the shadow what o did to the region.
func (w *world) apply(o *op) {
	r := o.region
	if o.forbidden || o.notSent() || o.err != nil && o.Kind == rxd.OpRead {
		return
	}
	data, result := o.content(), o.result
	for _, s := range o.spans {
		at := int(s.Offset)
		if len(result) > 0 {
			if i := r.differs(at, result[:s.Len]); i >= 0 {
				w.failf("guarantee 3: %v found %#x at offset %d, and in order it is %#x", o, result[i-at], i, r.shadow[i])
			}
			result = result[s.Len:]
		}
		switch {
		case o.err != nil && o.node.nat:
			r.doubt(at, s.Len, forGood)
		case o.err != nil:
			r.doubt(at, s.Len, untilNext)
		case o.Kind == rxd.OpWrite:
			copy(r.shadow[at:], data[:s.Len])
			r.doubt(at, s.Len, sure)
		case o.Kind != rxd.OpRead:
			r.combine(o.AtomicOp, at, data[:s.Len])
		}
		data = data[s.Len:]
	}
}

func (r *region) combine(fn rxd.AtomicOp, at int, operands []byte) {
	le := binary.LittleEndian
	for ; len(operands) > 0; at, operands = at+8, operands[8:] {
		old, operand := le.Uint64(r.shadow[at:]), le.Uint64(operands)
		if fn == rxd.AtomicSum {
			le.PutUint64(r.shadow[at:], old+operand)
		} else {
			le.PutUint64(r.shadow[at:], max(old, operand))
		}
		r.doubt(at, 8, slices.Max(r.doubts[at:at+8]))
	}
}

func (r *region) doubt(at, n int, d doubt) {
	for i, old := range r.doubts[at:][:n] {
		if old != forGood {
			r.doubts[at+i] = d
		}
	}
}

// differs returns the first offset at which b, found at the given one, is wrong; or -1.
func (r *region) differs(at int, b []byte) int {
	for i, c := range b {
		if c != r.shadow[at+i] && r.doubts[at+i] == sure {
			return at + i
		}
	}
	return -1
}

// remoteEntry takes the entry of a write with data.
func (w *world) remoteEntry(n *node, e *cq.Entry) {
	o := w.byData[e.Data]
	switch {
	case o == nil || o.Kind != rxd.OpWrite || o.region.owner != n.process || o.size != e.Len || o.forbidden || e.Err != nil:
		w.failf("guarantee 2: %v has an entry for no write: %+v", n, *e)
	case o.announced:
		w.failf("guarantee 2: %v made two entries", o)
	}
	o.announced = true
	w.checkSender(n, o, e)
	w.checkWriteBefore(n, o)
}

// checkWriteBefore looks, as later completes at n, for the bytes of its sender's
// last write. That is too soon to tell whether the write will succeed.
func (w *world) checkWriteBefore(n *node, later *op) {
	r := n.regions[later.node.index]
	if r == nil || r.final != nil || !later.keepsOrder() {
		return
	}
	for _, o := range slices.Backward(r.ops) {
		if o.Kind == rxd.OpRead || o.forbidden {
			continue
		}
		if o.Kind == rxd.OpWrite && o.by == later.by && o.posted <= later.posted {
			data := o.content()
			for _, s := range o.spans {
				if !bytes.Equal(r.mem[s.Offset:][:s.Len], data[:s.Len]) {
					o.overtaken = later
				}
				data = data[s.Len:]
			}
		}
		return
	}
}

// checkRegion runs once r is closed and its operations have ended.
func (w *world) checkRegion(r *region) {
	if !isPoison(r.fenced) {
		w.failf("guarantee 8: a region was written outside its bounds or after Close")
	}
	if i := r.differs(0, r.final); i >= 0 {
		w.failf("guarantee 2: a region has %#x at offset %d, and its operations make that %#x", r.final[i], i, r.shadow[i])
	}
	var least, most uint64
	for _, o := range r.ops {
		switch {
		case o.forbidden || o.notSent():
			continue
		case o.err != nil:
		case o.overtaken != nil:
			w.failf("guarantee 3: %v completed before %v had landed", o.overtaken, o)
		case o.Flags&rxd.HasData != 0 && !o.announced:
			w.failf("guarantee 2: %v succeeded and made no entry", o)
		case o.Kind != rxd.OpRead || o.size <= 4096:
			least++ // the target may never learn that a longer read arrived
		}
		if !errors.Is(o.err, rxd.ErrAccess) {
			most++
		}
	}
	if n := value(&r.counter); n < least || n > most {
		w.failf("a region counted %d operations, and had %d to %d", n, least, most)
	}
}

// sharedWords are counters that every node adds to. Each operation adds 1 to two
// bits of its own, so a value shows which have been applied, and how often.
type sharedWords struct {
	owner *process
	key   uint64
	mem   []byte
	adds  []*op
}

const addsPerWord = 32

func (w *world) sharedAdd(n *node) { w.postAdd(n, 0) }

func (w *world) postAdd(n *node, threshold uint64) {
	o := w.newOp(n, rxd.OpFetch, w.peerOf(n))
	target := o.peer
	if target.leaving {
		return
	}
	if target.shared == nil {
		mem := make([]byte, 1024)
		r, err := target.ep.Register(mem, rxd.RemoteRead|rxd.RemoteWrite)
		w.must(err)
		target.shared = &sharedWords{owner: target.process, key: r.Key(), mem: mem}
	}
	s := target.shared
	i := uint64(len(s.adds))
	o.words, o.threshold, o.size = s, threshold, 8
	o.Datatype, o.AtomicOp = rxd.Uint64, rxd.AtomicSum
	o.Key, o.Offset, o.Operand = s.key, i/addsPerWord*8, 1<<(i%addsPerWord*2)
	w.vary(o)
	w.post(o)
}

// checkShared checks that each addition was applied once at most, and that those
// which succeeded have one order that agrees with time.
func (w *world) checkShared(s *sharedWords) {
	for i, o := range s.adds {
		times := binary.LittleEndian.Uint64(s.mem[o.Offset:]) / o.Operand & 3
		if times > 1 || times == 0 && o.err == nil || times == 1 && o.notSent() || o.fetched&(3*o.Operand) != 0 {
			w.failf("guarantee 2: %v was applied %d times, and ended with %v", o, times, o.err)
		}
		for _, a := range s.adds[i-i%addsPerWord : i] {
			if a.err != nil || o.err != nil {
				continue
			}
			first, second := a, o
			if o.fetched&a.Operand == 0 {
				first, second = o, a
			}
			inOrder := a.ended < o.posted || a.by == o.by && a.keepsOrder() && o.keepsOrder()
			if (first.fetched|first.Operand)&^second.fetched != 0 || inOrder && first != a {
				w.failf("guarantee 3: %v fetched %#x and %v fetched %#x", a, a.fetched, o, o.fetched)
			}
		}
	}
}
