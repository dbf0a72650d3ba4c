package coll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math/big"
	"slices"

	"github.com/udpfab/udpfab/rxd"
)

// Shrink closes g, and returns a new group of the ranks that call it, in their old
// order. It waits until every rank has called Shrink, closed g, or been lost. It breaks
// g first if nothing has. Every rank of the new group has agreed to that very group, but
// one may die at any time, and then the first call fails.
func (g *Group) Shrink(ctx context.Context) (*Group, error) {
	for {
		child, unanimous, err := g.shrinkOnce(ctx)
		if err != nil || unanimous {
			return child, err
		}
		g = child
	}
}

// shrinkOnce returns a group in which those who have not agreed to it are marked as gone.
func (g *Group) shrinkOnce(ctx context.Context) (child *Group, unanimous bool, err error) {
	g.begin(ctx, callOf[byte](barrier, 0, 0, 0))
	defer g.calling.Unlock()
	g.giveUp(errors.New("it called Shrink"))
	if g.retired {
		return nil, false, g.err
	}
	n := g.node
	child = n.newGroup(hash(g.id, "shrink"))
	var agreed map[int]bool
	survivors, err := g.agreeOnSurvivors(ctx)
	if err == nil {
		agreed, err = g.confirm(ctx, survivors)
	}
	if err != nil {
		child.retire(g.members)
		g.retire(g.members)
		return nil, false, fmt.Errorf("coll: shrink: %w", err)
	}
	var ranks []int
	for _, m := range g.members {
		if survivors.Bit(m.rank) == 1 {
			ranks = append(ranks, m.jobRank)
		}
		if !agreed[m.jobRank] {
			// If it lives and counts on us, it must not wait for ever.
			n.tellClosed(n.peers[m.jobRank], g.id, 0)
		}
	}
	child.populate(ranks)
	for m := range child.others {
		m.gone = !agreed[m.jobRank]
	}
	g.retire(nil)
	return child, len(agreed) == len(ranks), nil
}

// agreeOnSurvivors returns a set of ranks, which is the same on all that stay alive.
//
// Each rank reports to those below it, hears from all that are not gone, and then sends
// a set to those above. That is the set of the highest rank below it that sent one, or
// else the ranks that have reported. Whatever the lowest survivor sends thus reaches all
// above it, and is all that they can pass on.
func (g *Group) agreeOnSurvivors(ctx context.Context) (*big.Int, error) {
	for i := range g.rank {
		g.sendSet(&g.members[i], nil)
	}
	heard, err := g.receiveSets(ctx, g.others)
	if err != nil {
		return nil, err
	}
	set := new(big.Int).SetBit(new(big.Int), g.rank, 1)
	for rank, theirs := range heard {
		if theirs != nil {
			set.SetBit(set, rank, 1)
		}
	}
	for _, theirs := range heard[:g.rank] {
		set = cmp.Or(theirs, set)
	}
	for i := g.rank + 1; i < g.Size(); i++ {
		g.sendSet(&g.members[i], set.Bytes())
	}
	if set.Bit(g.rank) == 0 {
		return nil, fmt.Errorf("the others have gone on without rank %d: %w", g.rank, rxd.ErrUnreachable)
	}
	return set, nil
}

// confirm exchanges the set with the ranks in it, and returns those that have the same, by
// job rank. A rank that was paused can have read reports whose senders have long gone on without it.
func (g *Group) confirm(ctx context.Context, set *big.Int) (map[int]bool, error) {
	var asked []*member
	for m := range g.others {
		if set.Bit(m.rank) == 1 && !m.gone {
			g.sendSet(m, set.Bytes())
			asked = append(asked, m)
		}
	}
	heard, err := g.receiveSets(ctx, slices.Values(asked))
	agreed := map[int]bool{g.node.rank: true}
	for rank, theirs := range heard {
		if theirs != nil && theirs.Cmp(set) == 0 {
			agreed[g.members[rank].jobRank] = true
		}
	}
	return agreed, err
}

// receiveSets returns the next set of each of the members, by rank. Those that have gone have nil.
func (g *Group) receiveSets(ctx context.Context, from iter.Seq[*member]) ([]*big.Int, error) {
	receives, sets := make([]*outcome, g.Size()), make([]*big.Int, g.Size())
	for m := range from {
		receives[m.rank] = g.node.post(g.op(rxd.OpRecv, m, shrinkBit, make([]byte, g.Size()/8+1), nil))
		g.ask(m)
	}
	for m := range from {
		o, closing := receives[m.rank], false
		err := g.node.await(ctx, g.wake, func() bool {
			g.readNotices()
			closing = g.closing
			if o.ended && o.Err == nil {
				sets[m.rank] = new(big.Int).SetBytes(o.Buf)
			}
			return o.ended || m.gone || closing
		})
		if closing {
			err = errClosed
		}
		if err != nil {
			return nil, fmt.Errorf("waiting for rank %d: %w", m.rank, err)
		}
	}
	return sets, nil
}

// sendSet sends what must outlast g, unless m has gone.
func (g *Group) sendSet(m *member, set []byte) {
	op := g.op(rxd.OpSend, m, shrinkBit, set, nil)
	op.ID = essential
	if m.gone {
		op.ID = expendable
	}
	g.node.post(op)
}
