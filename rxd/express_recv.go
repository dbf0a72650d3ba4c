package rxd

import (
	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd/internal/channel"
)

// An expressRecv is a posted receive for an untagged message from any peer.
type expressRecv struct {
	buf     []byte
	id, seq uint64
	context any
}

func (e *Endpoint) postExpressRecvs(ops []Op) (n int) {
	x := &e.matcher
	if x.waiting.untagged.head != nil {
		return 0
	}
	// A few at a time, so that they are still in the cache when they are copied.
	for limit := min(len(ops), e.rxRoom()); n < limit; {
		end := n
		for ; end < min(limit, n+64); end++ {
			if op := &ops[end]; op.Kind != OpRecv || op.Peer != av.Any || op.Counter != nil || !op.plain() {
				limit = end
				break
			}
		}
		for n < end {
			recvs := x.express.PushSome(end - n)
			for i := range recvs {
				r, op := &recvs[i], &ops[n]
				n++
				r.buf, r.id, r.seq = op.Buf, op.ID, x.seq+uint64(n)
				if op.Context != nil {
					r.context = op.Context
				}
			}
		}
	}
	x.seq += uint64(n)
	e.rx.running += n
	return n
}

// expressFirst returns some of the express receives, from the oldest, that are
// older than any other untagged receive from any peer.
func (x *matcher) expressFirst(most int) []expressRecv {
	recvs := x.express.Front()
	recvs = recvs[:min(most, len(recvs))]
	for other := x.posted.untagged.head; other != nil && len(recvs) > 0 && other.seq < recvs[len(recvs)-1].seq; {
		recvs = recvs[:len(recvs)-1]
	}
	return recvs
}

// DeliverRun implements channel.Handler.
func (s *session) DeliverRun(run *channel.Run) (n int) {
	x, d := &s.e.matcher, &s.e.rx
	if s.peer.posted.untagged.head != nil {
		return 0
	}
	handle, from := s.currentHandle(), s.peer.addr.AddrPort
	for n < run.N {
		recvs, fit := x.expressFirst(run.N-n), 0
		for fit < len(recvs) && len(recvs[fit].buf) >= run.Size {
			fit++
		}
		if fit == 0 {
			break
		}
		entries := d.batch.AddSome(&d.tally, fit)
		for i := range entries {
			entry, r := &entries[i], &recvs[i]
			entry.ID, entry.Flags, entry.Len, entry.Buf = r.id, Recv, run.Size, r.buf[:run.Size]
			entry.Peer, entry.From = handle, from
			if r.context != nil {
				entry.Context = r.context
			}
			copy(r.buf, run.At(n+i))
		}
		x.express.PopFront(len(entries))
		n += len(entries)
	}
	d.running -= n
	d.entries += uint64(n)
	return n
}

// promote gives the oldest express receive a request, in its place in the order.
func (e *Endpoint) promote() {
	x := e.matcher.express.At(0)
	r := e.requests.get(x.id)
	r.kind, r.state, r.flags, r.handle, r.context, r.seq = OpRecv, posted, 0, av.Any, x.context, x.seq
	r.Tag, r.ignore, r.used, r.Dst.One = 0, 0, 0, x.buf
	e.matcher.post(r)
	e.matcher.express.Pop()
}

// promoteThrough promotes express receives until none with the ID is left.
func (e *Endpoint) promoteThrough(id uint64) {
	ring, n := &e.matcher.express, 0
	for i := range ring.Len() {
		if ring.At(i).id == id {
			n = i + 1
		}
	}
	for range n {
		e.promote()
	}
}
