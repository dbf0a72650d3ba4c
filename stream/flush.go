package stream

import (
	"runtime"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// flushShared is flush for a writer. Readers that have just been woken are
// likely to write soon, so it lets them run first, and all share a packet.
func (k *trunk) flushShared() {
	o := &k.outbox
	if k.woken > 0 && o.queued < maxMessage/2 {
		if o.gathering {
			return
		}
		o.gathering = true
		k.mu.Unlock()
		runtime.Gosched()
		k.mu.Lock()
		o.gathering = false
	}
	k.flush()
}

// flush sends the messages that the limit allows. The caller holds the trunk's
// lock, which is released meanwhile.
func (k *trunk) flush() {
	// Others may add as fast as we post, so after a while the dispatcher takes over.
	const rounds = 2
	for round := 0; k.canPost(); round++ {
		if round == rounds {
			k.transport.later((*flushDue)(k))
			return
		}
		k.post()
	}
}

func (k *trunk) canPost() bool {
	o := &k.outbox
	if o.posting || o.queued == 0 || k.err != nil {
		return false
	}
	if o.inFlight >= o.limit {
		k.resizeLimit()
	}
	return o.inFlight < o.limit
}

// resizeLimit is called at the limit. If rxd has nothing waiting and the peer is
// taking our messages, the limit is what holds the path back.
func (k *trunk) resizeLimit() {
	o, now := &k.outbox, time.Now()
	if now.Before(o.nextResize) {
		return
	}
	stats, _ := k.transport.endpoint.PeerStats(k.peer)
	onPath, interval := 0, time.Millisecond
	for _, p := range stats.Paths {
		onPath += p.InFlight
		interval = max(interval, p.RTT/2)
	}
	if stats.Limit == rxd.LimitNone && o.arrived >= o.limit/2 {
		o.limit *= 2
		o.arrived = 0
	} else {
		o.limit -= o.limit / 8
	}
	o.limit = min(max(o.limit, 2*onPath, minInFlight), maxInFlight)
	o.nextResize = now.Add(interval)
}

// post hands at least one message to rxd. It releases the trunk's lock for the
// system call, so that others can add to the next message.
func (k *trunk) post() {
	o, t := &k.outbox, k.transport
	var injected bufferQueue
	for o.queued > 0 && (len(o.ops) == 0 || o.inFlight < o.limit) {
		b := o.messages.pop()
		o.queued -= len(b.bytes)
		op := k.sendOp(b)
		if op.Flags&rxd.Inject != 0 {
			injected.push(b)
		}
		o.ops = append(o.ops, op)
	}
	o.advanceLine()

	o.posting = true
	wasOpen := k.err == nil
	k.mu.Unlock()
	_, err := t.endpoint.Post(o.ops...)
	if err != nil {
		t.later(&sendRefused{k, err})
	}
	for injected.head != nil {
		injected.pop().free()
	}
	k.mu.Lock()
	o.posting = false

	clear(o.ops)
	o.ops = o.ops[:0]
	if wasOpen && k.err != nil {
		t.endpoint.Cancel(k.sendID()) // end may have come too early for these
	}
	k.noteProgress()
}

// sendOp accounts for a message and returns the operation that sends it. Most
// small ones ask for no completion, which would wake the dispatcher for nothing.
// The next that does ask stands for them too.
func (k *trunk) sendOp(b *buffer) rxd.Op {
	o := &k.outbox
	op := rxd.Op{Kind: rxd.OpSend, Flags: rxd.Tagged, Peer: k.peer, Tag: k.tag ^ 1, Buf: b.bytes, ID: k.sendID()}
	o.inFlight += len(b.bytes) + messageOverhead
	o.silent += len(b.bytes) + messageOverhead
	if len(b.bytes) > maxInjected || len(b.closes) > 0 || o.silent > maxSilent {
		b.trunk, b.cost, o.silent = k, o.silent, 0
		o.lent.push(b)
		op.Context = (*sendEnded)(b)
		return op
	}
	op.Flags |= rxd.Inject | rxd.Silent
	op.Context = (*sendFailed)(k)
	return op
}

// confirm notes that b has arrived. It counts once all before it have too.
func (k *trunk) confirm(b *buffer) {
	k.mu.Lock()
	defer k.mu.Unlock()
	o := &k.outbox
	b.arrived = true
	for o.lent.head != nil && o.lent.head.arrived {
		b := o.lent.pop()
		o.inFlight -= b.cost
		o.arrived = min(o.arrived+b.cost, o.limit)
		for _, id := range b.closes {
			delete(k.undelivered, id)
		}
		b.free()
	}
	k.noteProgress()
}
