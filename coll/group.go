package coll

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A Group is ranks that make calls together. It takes one call at a time, but Rank,
// Size and Close may be used during one.
type Group struct {
	node    *node
	id      uint64 // of its notices and its operations
	tag     uint64
	rank    int
	members []member
	wake    chan struct{}

	// These are guarded by node.mu.
	notices     []*notice
	heard, loss *notice
	sending     int // sends that use the caller's slices
	closing     bool

	// These belong to the call that holds calling.
	calling     sync.Mutex
	calls       uint64    // so far, with this one
	calledAt    time.Time // when the last began, or the group did
	ctx         context.Context
	call        call
	err         error // not nil once the group is broken
	retired     bool
	lanes       [laneCount]lane
	small, work buffer
	ops         [2]rxd.Op
}

// A member is a rank as one group sees it.
type member struct {
	group          *Group
	rank, jobRank  int
	sent, received uint16 // messages, modulo what a tag holds
	gone           bool   // it is lost, or has closed the group
}

// hash derives a number that every rank can work out for itself.
func hash(parts ...any) uint64 {
	sum := sha256.Sum256(fmt.Appendln(nil, parts...))
	return binary.LittleEndian.Uint64(sum[:])
}

// newGroup starts to collect the notices for a group whose members are not yet known.
func (n *node) newGroup(id uint64) *Group {
	g := &Group{node: n, id: id, wake: make(chan struct{}, 1), calledAt: n.clock.now()}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.groups[id] = g
	return g
}

// populate gives g its members. Ranks that differ on those get different tags.
func (g *Group) populate(jobRanks []int) {
	g.tag = hash(g.id, jobRanks) &^ tagMask
	g.rank = slices.Index(jobRanks, g.node.rank)
	for rank, jobRank := range jobRanks {
		g.members = append(g.members, member{group: g, rank: rank, jobRank: jobRank})
	}
}

// others yields every member but this rank.
func (g *Group) others(yield func(*member) bool) {
	for i := range g.members {
		if i != g.rank && !yield(&g.members[i]) {
			return
		}
	}
}

// Rank returns this process's number in the group, from 0 to Size-1.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks in the group.
func (g *Group) Size() int { return len(g.members) }

// Split returns a new group of the ranks that pass the same color. They are numbered in
// the order of their keys, and then of their ranks in g. A rank with a negative color
// joins none, and gets nil. Each group breaks, and is closed, on its own.
func (g *Group) Split(ctx context.Context, color, key int) (*Group, error) {
	g.begin(ctx, callOf[int64](split, 0, 0, 2))
	if g.err != nil {
		return nil, g.end()
	}
	child := g.node.newGroup(hash(g.id, g.calls, color))
	all := make([]int64, 2*g.Size())
	g.allGather(view[byte](all), view[byte]([]int64{int64(color), int64(key)}))
	var ranks []int
	for rank := range g.members {
		if all[2*rank] == int64(color) {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(all[2*a+1], all[2*b+1]) })
	for i, rank := range ranks {
		ranks[i] = g.members[rank].jobRank
	}
	if err := g.end(); err != nil {
		child.retire(g.members) // Other ranks may have finished, and would wait for us in it.
		return nil, err
	}
	if color < 0 {
		child.retire(nil)
		return nil, nil
	}
	child.populate(ranks)
	return child, nil
}

// Close leaves the group, and ends a call that is under way. Other ranks can finish the
// calls that this one has finished, and their later ones fail. Closing a process's last
// group delivers what it has sent, and closes its endpoint. It does nothing to a group that
// is nil or closed. The error is always nil.
func (g *Group) Close() error {
	if g == nil {
		return nil
	}
	g.node.mu.Lock()
	g.closing = true
	g.node.mu.Unlock()
	g.sweep() // Its entry wakes a call that is waiting.
	g.calling.Lock()
	defer g.calling.Unlock()
	if !g.retired {
		g.retire(g.members)
	}
	return nil
}

// retire forgets g, and tells the audience. The end of the last group closes the
// endpoint instead, which tells everyone.
func (g *Group) retire(audience []member) {
	n := g.node
	n.mu.Lock()
	delete(n.groups, g.id)
	last := len(n.groups) == 0
	n.mu.Unlock()
	limit := n.timeout
	if g.err != nil {
		limit = grace
		n.ep.Cancel(g.id)
	}
	g.retired, g.err = true, &RankError{Rank: g.rank, Err: errClosed}
	if last {
		n.close(limit)
		return
	}
	for _, m := range audience {
		if !m.gone && m.jobRank != n.rank {
			n.tellClosed(n.peers[m.jobRank], g.id, g.calls+1)
		}
	}
	g.sweep()
}

// sweep drops the messages of failed calls, which would otherwise wait for ever.
func (g *Group) sweep() {
	_, _ = g.node.ep.Post(rxd.Op{ // Only a closed endpoint refuses.
		Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Peek | rxd.Discard, Tag: g.tag, Ignore: tagMask, Context: g,
	})
}

// complete goes on sweeping until nothing is left.
func (g *Group) complete(e *cq.Entry) {
	if e.Err == nil {
		g.sweep()
	}
}
