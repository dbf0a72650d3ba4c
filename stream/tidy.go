package stream

import (
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

const (
	// tidyInterval is how often a transport that has sessions is tidied.
	tidyInterval = time.Second
	// A trunk gives up its buffers after this many intervals without a message,
	// and ends after that many if it has no connections.
	shedTicks = 2
	endTicks  = 3
	// maxResets bounds the resets on their way to one peer.
	maxResets = 4
)

// tidySoon starts the timer, unless it is running. The caller holds t.mu.
func (t *Transport) tidySoon() {
	if !t.tidyPending && !t.closing {
		t.tidyPending = true
		t.tidyTimer.Reset(tidyInterval)
	}
}

type tidyDue Transport

func (ev *tidyDue) handle(*cq.Entry) {
	t := (*Transport)(ev)
	t.mu.Lock()
	t.tidyPending = false
	if len(t.trunks) > 0 || t.endpoint.Stats().Peers > 0 {
		t.tidySoon()
	}
	t.mu.Unlock()

	for _, k := range t.allTrunks() {
		k.receiver.quietTicks++
		if k.receiver.quietTicks >= shedTicks {
			k.shedBuffers()
		}
		if k.receiver.quietTicks >= endTicks {
			k.endIfUnused()
		}
	}
	t.peekForStray(rxd.Tagged)
	t.peekForStray(0)
}

// peekForStray looks at the oldest message that waits, tagged or untagged. One
// that belongs to no trunk is discarded, or it would hold its sender's credit,
// and its place among the peers, for ever. A standing receive for strays would
// take the messages of trunks too.
func (t *Transport) peekForStray(tagged rxd.Flags) {
	op := rxd.Op{Kind: rxd.OpRecv, Flags: tagged | rxd.Peek, Context: (*strayPeeked)(t)}
	if tagged != 0 {
		op.Ignore = ^uint64(0)
	}
	t.dispatcher.ops = append(t.dispatcher.ops, op)
}

type strayPeeked Transport

func (ev *strayPeeked) handle(e *cq.Entry) {
	t, tagged := (*Transport)(ev), e.Flags&rxd.Tagged
	t.mu.Lock()
	expected := tagged != 0 && (e.Tag == helloTag || t.trunks[e.Tag] != nil)
	t.mu.Unlock()
	if e.Err != nil || expected {
		return
	}
	d := &t.dispatcher
	d.ops = append(d.ops, rxd.Op{Kind: rxd.OpRecv, Flags: tagged | rxd.Peek | rxd.Discard, Tag: e.Tag})
	t.peekForStray(tagged)
	if tagged != 0 && e.Len > 0 {
		t.reset(e.Peer, e.Tag^1, resetUnknown)
	}
}

// reset tells a peer that the trunk on which it receives under tag is no more.
func (t *Transport) reset(peer av.Addr, tag uint64, why resetReason) {
	resets := t.dispatcher.resets
	if resets[peer] == maxResets {
		return
	}
	// If the session has gone, the peer learns of that instead.
	if _, open := t.endpoint.PeerStats(peer); !open {
		return
	}
	n, _ := t.endpoint.Post(rxd.Op{
		Kind: rxd.OpSend, Flags: rxd.Tagged | rxd.HasData, Peer: peer, Tag: tag, Data: uint64(why), Context: (*resetEnded)(t),
	})
	if n == 1 {
		resets[peer]++
	}
}

type resetEnded Transport

func (ev *resetEnded) handle(e *cq.Entry) {
	resets := ev.dispatcher.resets
	resets[e.Peer]--
	if resets[e.Peer] == 0 {
		delete(resets, e.Peer)
	}
}
