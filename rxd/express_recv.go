package rxd

import (
	"slices"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/match"
)

// An expressReceive is a posted receive into one buffer, with no mask.
//
// It is younger than every receive with a request that could take the same
// message, because starting one of those first promotes the express ones.
type expressReceive struct {
	buf     []byte
	id, tag uint64
	context any
	named   *session // a session with the peer that it names, or nil for any
	handle  av.Addr
	bound   bool // the handle was a stranger's
}

// maxExpressReceives bounds a ring, and so the work of promoting it, which one message may cause.
// The next receive takes the general path, which empties the ring. That never happens by default.
const maxExpressReceives = defaultDepth

func (x *expressReceive) takes(from *peer, tag uint64) bool {
	return x.tag == tag && (x.named == nil || x.named.peer == from)
}

// expressRing returns the express receives that are tagged, or those that are not.
func (in *inbound) expressRing(tagged bool) *container.Ring[expressReceive] {
	if tagged {
		return &in.expressTagged
	}
	return &in.expressUntagged
}

// isExpressReceive reports whether op is a well-formed receive that needs no request.
func isExpressReceive(op *Op) bool { return op.Kind == OpRecv && op.Counter == nil && op.simple() }

// postExpressReceives accepts as many of the first operations as are express
// receives like the first, and have no message waiting for them.
func (e *Endpoint) postExpressReceives(ops []Op) (n int) {
	in, handle, tagged := &e.inbound, ops[0].Peer, ops[0].Flags&Tagged != 0
	backlog := in.matcher.HasMessages(tagged)
	if backlog && (len(ops) == 1 || ops[1].Kind != OpRecv) {
		return 0 // A lone receive would search the backlog here, and on a hit search it again.
	}
	var named *session
	var source *match.Source[receive, message]
	if handle != av.Any {
		named = e.peers.carrierNamed(handle)
		if named == nil {
			return 0
		}
		source = &named.peer.source
	}
	ring := in.expressRing(tagged)
	limit := min(len(ops), e.rxRoom(), maxExpressReceives-ring.Len())
	ring.Grow(limit)
	for ; n < limit; n++ {
		op := &ops[n]
		if op.Peer != handle || (op.Flags&Tagged != 0) != tagged || !isExpressReceive(op) ||
			backlog && in.matcher.MessageFor(source, patternOf(op)) != nil {
			break
		}
		x := ring.PushGrown()
		x.buf, x.id, x.tag = op.Buf, op.ID, op.Tag
		if op.Context != nil {
			x.context = op.Context
		}
		if named != nil {
			x.named, x.handle, x.bound = named, handle, named.stranger
		}
	}
	e.completions.receives += n
	if named != nil && n > 0 {
		named.peer.namedExpress += n
		named.watch(true)
	}
	return n
}

// DeliverRun implements channel.Handler.
func (s *session) DeliverRun(run *channel.Run) int {
	v := envelope{size: uint64(run.Size), flags: Recv}
	if run.Tagged {
		v.flags |= Tagged
	}
	return s.deliverExpress(&v, run)
}

// deliverExpress gives the first messages of a run to the oldest express receives
// for as long as those take them whole, and returns how many it gave. Apart from
// its tag, each message has the envelope v.
func (s *session) deliverExpress(v *envelope, run *channel.Run) (n int) {
	ring := s.e.inbound.expressRing(run.Tagged)
	if ring.Len() == 0 {
		return 0
	}
	for end := s.countUnwanted(run, min(run.N, ring.Len())); n < end; {
		recvs, fit := ring.Front(), 0
		for fit < min(len(recvs), end-n) && len(recvs[fit].buf) >= run.Size && recvs[fit].takes(s.peer, run.Tag(n+fit)) {
			fit++
		}
		if fit == 0 {
			break
		}
		done := s.completeReceives(recvs[:fit], v, run, n)
		ring.PopFront(done)
		n += done
	}
	for i := 0; i < n && !s.e.inbound.holds.sessions.Empty(); i++ {
		newest := s.e.inbound.nextSeq()
		s.noteTaker(taker{pattern: match.Pattern{Label: match.Label{Tag: run.Tag(i), Tagged: run.Tagged}}, receive: newest, message: newest})
	}
	return n
}

// countUnwanted counts the first messages of a run, up to limit, that no receive
// with a request would take. Such a receive is older than the express ones.
func (s *session) countUnwanted(run *channel.Run, limit int) int {
	matcher := &s.e.inbound.matcher
	if !matcher.HasReceives() {
		return limit
	}
	for i := range limit {
		tag := run.Tag(i)
		isNewTag := i == 0 || tag != run.Tag(i-1)
		if isNewTag && matcher.ReceiveFor(&s.peer.source, match.Label{Tag: tag, Tagged: run.Tagged}) != nil {
			return i
		}
	}
	return limit
}

// promoteReceive gives the oldest express receive of a ring a request.
func (e *Endpoint) promoteReceive(tagged bool) {
	ring := e.inbound.expressRing(tagged)
	x := ring.At(0)
	r := e.newReceive(x.id)
	r.flags, r.handle, r.context = 0, x.handle, x.context
	if tagged {
		r.flags = Tagged
	}
	r.match.Pattern = match.Pattern{Label: match.Label{Tag: x.tag, Tagged: tagged}}
	r.buffers.One, r.used, r.seq = x.buf, 0, e.inbound.nextSeq()
	if x.named != nil {
		r.destination = x.named.holdDestination(x.bound)
		x.named.peer.namedExpress--
	}
	r.post()
	ring.Pop()
}

func (e *Endpoint) promoteReceives(tagged bool) {
	for e.inbound.expressRing(tagged).Len() > 0 {
		e.promoteReceive(tagged)
	}
}

func (e *Endpoint) promoteAllReceives() {
	e.promoteReceives(false)
	e.promoteReceives(true)
}

// receivesNaming returns the posted receives that name p, oldest first. Each has a request by then.
func (e *Endpoint) receivesNaming(p *peer) []*receive {
	if p.namedExpress > 0 {
		e.promoteAllReceives()
	}
	return slices.Collect(p.named.All)
}
