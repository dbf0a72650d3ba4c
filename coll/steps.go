package coll

import (
	"fmt"

	"github.com/udpfab/udpfab/rxd"
)

const (
	maxInject = 8 << 10 // rxd's limit on Inject
	maxSends  = 32      // that wait for completion, in one group
	laneCount = 16
)

// A tag has the group's bits, and below them the number of the message among those
// from its sender to its receiver. So no message can take the place of one that was
// lost with a session.
const (
	sequenceMask = 1<<16 - 1
	shrinkBit    = 1 << 16
	tagMask      = shrinkBit | sequenceMask
)

// A lane runs one step of an algorithm after another. The steps of different lanes
// are under way together, so data moves while the rank combines what has arrived.
type lane struct {
	from     *member // guarded by node.mu, as are the next two
	pending  bool
	received int

	want    int    // bytes that the current step receives
	target  []byte // what to combine them with, or nil
	scratch buffer
}

func (l *lane) idle() bool { return !l.pending }

// step waits for a lane's last step, and starts to send out to one rank and to
// receive in from another. It leaves out either if it is empty.
func (g *Group) step(lane, to int, out []byte, from int, in []byte) {
	l := g.finishStep(lane)
	l.want = len(in)
	g.transfer(l, to, out, from, in)
}

// reduceStep is step, but combines what it receives with target.
func (g *Group) reduceStep(lane, to int, out []byte, from int, target []byte) {
	l := g.finishStep(lane)
	l.want, l.target = len(target), target
	g.transfer(l, to, out, from, l.scratch.sized(len(target)))
}

func (g *Group) finishStep(lane int) *lane {
	l := &g.lanes[lane%laneCount]
	if l.want > 0 && g.wait(l.idle) {
		if l.received != l.want {
			g.fail(l.from.fault(disagreed, fmt.Errorf("it sent %d bytes in place of %d", l.received, l.want)))
		} else if l.target != nil {
			g.call.combine(l.target, l.scratch.sized(l.want))
		}
	}
	l.want, l.target = 0, nil
	return l
}

func (g *Group) finishSteps() {
	for i := range g.lanes {
		g.finishStep(i)
	}
}

// transfer posts a receive on an idle lane, and a send. Ranks count round the group.
func (g *Group) transfer(l *lane, to int, out []byte, from int, in []byte) {
	if g.err != nil || len(out) > maxInject && !g.wait(func() bool { return g.sending < maxSends }) {
		return
	}
	ops := g.ops[:0]
	g.node.mu.Lock()
	if len(in) > 0 {
		m := &g.members[g.wrap(from)]
		l.from, l.pending = m, true
		ops = append(ops, g.op(rxd.OpRecv, m, uint64(m.received), in, l))
		m.received++
	}
	if len(out) > 0 {
		m := &g.members[g.wrap(to)]
		ops = append(ops, g.op(rxd.OpSend, m, uint64(m.sent), out, m))
		m.sent++
		if len(out) <= maxInject {
			ops[len(ops)-1].Flags |= rxd.Inject | rxd.Silent
		} else {
			g.sending++
		}
	}
	g.node.mu.Unlock()
	if _, err := g.node.ep.Post(ops...); err != nil {
		g.giveUp(err)
	}
	clear(ops)
}

func (g *Group) op(kind rxd.Kind, m *member, tag uint64, buf []byte, context any) rxd.Op {
	return rxd.Op{Kind: kind, Flags: rxd.Tagged, Peer: g.node.peers[m.jobRank], Tag: g.tag | tag, Buf: buf, ID: g.id, Context: context}
}

func (g *Group) wrap(rank int) int { return (rank%g.Size() + g.Size()) % g.Size() }
