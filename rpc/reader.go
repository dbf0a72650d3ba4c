package rpc

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// A reader decides which goroutine waits on the endpoint's queue, and so polls
// the network. One does at a time.
//
// Normally that is the node's dispatcher. But on a node without handlers the
// dispatcher stands by while calls come one at a time, and each caller reads its
// own reply, which saves a hand-off between goroutines.
type reader struct {
	taken   atomic.Bool   // a goroutine has the right to read, and owns entries
	always  atomic.Bool   // the dispatcher must not stand by
	waiting atomic.Int32  // callers that need someone to read
	turns   atomic.Uint32 // times that a caller has read
	summons chan struct{} // calls the dispatcher back from standing by
	exited  chan struct{} // closed when the dispatcher has read the last entry

	entries [256]cq.Entry
}

// A receive is the buffer for one frame. The extra byte shows a longer message
// to the parser as too long.
type receive [maxFrame + 1]byte

// postedReceives is enough for the bursts of a few dozen callers. A frame that
// finds none waits in the endpoint, at the cost of a copy.
const postedReceives = 128

// discardTagged is the owner of a receive that drops any tagged message. Calls
// use none, and one that stayed in the endpoint would outlast its session.
type discardTagged struct{}

func (n *Node) discardNextTagged() {
	n.outbox.add(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Discard, Ignore: ^uint64(0), Context: discardTagged{}})
}

func (n *Node) startReading() {
	n.reader.summons = make(chan struct{}, 1)
	n.reader.exited = make(chan struct{})
	n.mu.Lock()
	receives := make([]receive, postedReceives)
	for i := range receives {
		n.outbox.addReceive(&receives[i])
	}
	n.discardNextTagged()
	n.unlockAndFlush()
	go n.dispatch()
}

func (r *reader) take() bool { return r.taken.CompareAndSwap(false, true) }

func (r *reader) needed() bool { return r.always.Load() || r.waiting.Load() > 0 }

// leave gives up the right to read, and has the dispatcher take over if need be.
func (r *reader) leave() {
	r.taken.Store(false)
	if r.needed() {
		r.summon()
	}
}

// summon makes sure that someone reads. If another goroutine is reading now, it
// will find out that it is still needed when it leaves.
func (r *reader) summon() {
	if r.taken.Load() {
		return
	}
	select {
	case r.summons <- struct{}{}:
	default:
	}
}

// keepReading makes the dispatcher read from now on.
func (r *reader) keepReading() {
	r.always.Store(true)
	r.summon()
}

// standbyTick is how often the dispatcher checks that callers still read. No
// caller waits for it: it delays only refusals and the freeing of buffers.
const standbyTick = 50 * time.Millisecond

// standBy returns when the dispatcher is summoned, or callers have stopped reading.
func (r *reader) standBy(tick *time.Timer) {
	defer tick.Stop()
	for {
		turns := r.turns.Load()
		tick.Reset(standbyTick)
		select {
		case <-r.summons:
			return
		case <-tick.C:
			if r.turns.Load() == turns {
				return
			}
		}
	}
}

// dispatch reads whenever no caller does, until the endpoint has closed.
func (n *Node) dispatch() {
	r := &n.reader
	defer close(r.exited)
	defer n.dismissAllWorkers()
	tick := time.NewTimer(standbyTick)
	for ; ; r.standBy(tick) {
		if !r.take() {
			continue
		}
		for stay := true; stay; {
			replies, err := n.read(context.Background())
			if err != nil {
				return
			}
			stay = replies == 0 || r.needed()
		}
		r.leave()
	}
}

// read waits for entries, acts on them, and returns how many were replies.
func (n *Node) read(ctx context.Context) (replies int, err error) {
	count, err := n.ep.RxCQ().Wait(ctx, n.reader.entries[:])
	if err != nil {
		return 0, err
	}
	entries := n.reader.entries[:count]
	n.mu.Lock()
	for i := range entries {
		switch entry := &entries[i]; owner := entry.Context.(type) {
		case *receive:
			if n.handleFrame(entry) == kindReply {
				replies++
			}
			n.outbox.addReceive(owner)
		case *message:
			n.sendEnded(owner, entry.Err)
		case *peer:
			n.watchEnded(owner, entry.Err)
		case discardTagged:
			n.discardNextTagged()
		}
	}
	n.unlockAndFlush()
	clear(entries)
	return replies, nil
}

// handleFrame acts on the message of a receive's entry, and returns its kind.
// It ignores one that has no kind that it knows, as the entry of a failure does.
func (n *Node) handleFrame(entry *cq.Entry) kind {
	var f frame
	malformed := f.parse(entry.Buf)
	switch {
	case f.kind == kindRequest:
		n.handleRequest(entry.Peer, &f, malformed)
	case f.kind == kindReply:
		n.handleReply(entry.Peer, &f, malformed)
	case malformed != nil:
	case f.kind == kindEnd:
		n.handleEnd(entry.Peer, &f)
	case f.kind == kindQuery:
		n.handleQuery(entry.Peer, &f)
	}
	return f.kind
}
