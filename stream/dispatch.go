package stream

import (
	"context"
	"net"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

// The dispatcher is the goroutine that reads a transport's completion queue. It
// never waits for a peer or for the program. This is the state that only it uses.
type dispatcher struct {
	entries       [64]cq.Entry
	ops           []rxd.Op // to be posted at the end of the batch
	touched       []*trunk // to be refilled and flushed then
	postedBuffers int
	resets        map[av.Addr]int // on their way to each peer
}

// An event is the Context of an operation, and handles its entry. Each kind is a
// conversion of a pointer that exists anyway, so that none is allocated.
type event interface{ handle(e *cq.Entry) }

func (t *Transport) dispatch() {
	defer t.finish()
	d := &t.dispatcher
	for {
		n, err := t.endpoint.RxCQ().Wait(context.Background(), d.entries[:])
		if err != nil {
			return
		}
		t.handleBatch(d.entries[:n])
	}
}

func (t *Transport) handleBatch(entries []cq.Entry) {
	d := &t.dispatcher
	for i := range entries {
		// Other entries come from the use of Endpoint, by the program or a peer.
		if ev, ok := entries[i].Context.(event); ok {
			ev.handle(&entries[i])
		}
	}
	clear(entries)
	for _, k := range d.touched {
		d.ops = k.appendReceives(d.ops)
	}
	t.postOps()
	for _, k := range d.touched {
		k.receiver.touched = false
		k.mu.Lock()
		k.flush()
		k.mu.Unlock()
	}
	clear(d.touched)
	d.touched = d.touched[:0]
}

// postOps posts the dispatcher's receives. Only a closed endpoint refuses them,
// and then the dispatcher is about to end every trunk.
func (t *Transport) postOps() {
	d := &t.dispatcher
	if len(d.ops) > 0 {
		_, _ = t.endpoint.Post(d.ops...)
		clear(d.ops)
		d.ops = d.ops[:0]
	}
}

// cancel is the dispatcher's Cancel, which covers what it has yet to post.
func (t *Transport) cancel(id uint64) {
	t.postOps()
	t.endpoint.Cancel(id)
}

// touch has k's receives refilled and its outbox flushed after this batch.
func (k *trunk) touch() {
	if !k.receiver.touched {
		k.receiver.touched = true
		d := &k.transport.dispatcher
		d.touched = append(d.touched, k)
	}
}

// later has the dispatcher handle an event, unless the endpoint is closing. A
// Peek completes at once, so its entry is a way to reach whoever waits on the queue.
func (t *Transport) later(ev event) {
	_, _ = t.endpoint.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged | rxd.Peek, Tag: helloTag, Context: ev})
}

// finish ends all that is left once the endpoint has closed.
func (t *Transport) finish() {
	t.refuseNew()
	for _, k := range t.allTrunks() {
		k.end(net.ErrClosed)
	}
	t.mu.Lock()
	t.tidyTimer.Stop()
	t.mu.Unlock()
	t.host.close()
	close(t.done)
}

type (
	bufferFilled     buffer // a receive into it has ended
	messageAllocated trunk  // its receive without a buffer has ended
	watchEnded       trunk
	restPeeked       trunk
	abandoned        trunk
	flushDue         trunk

	sendEnded  buffer // a message that asked for a completion
	sendFailed trunk  // one that did not

	// sendRefused says that Post did not take a message.
	sendRefused struct {
		trunk *trunk
		err   error
	}
)

func (ev *bufferFilled) handle(e *cq.Entry) {
	b, k := (*buffer)(ev), ev.trunk
	b.bytes, b.trunk = b.bytes[:len(e.Buf)], nil
	k.transport.dispatcher.postedBuffers--
	k.touch()
	k.received(e, b)
}

func (ev *messageAllocated) handle(e *cq.Entry) {
	k := (*trunk)(ev)
	k.touch()
	k.received(e, nil)
}

func (ev *watchEnded) handle(e *cq.Entry) {
	cause := e.Err
	if cause == nil {
		cause = violation("a message with a reserved tag")
	}
	(*trunk)(ev).lose(cause)
}

func (ev *restPeeked) handle(e *cq.Entry) { (*trunk)(ev).restPeeked(e.Err == nil) }

func (ev *abandoned) handle(*cq.Entry) { (*trunk)(ev).end(errRedial) }

func (ev *flushDue) handle(*cq.Entry) { (*trunk)(ev).touch() }

func (ev *sendEnded) handle(e *cq.Entry) {
	k := ev.trunk
	if e.Err != nil {
		k.lose(e.Err)
		return
	}
	k.confirm((*buffer)(ev))
	k.touch()
}

func (ev *sendFailed) handle(e *cq.Entry) { (*trunk)(ev).lose(e.Err) }
func (ev *sendRefused) handle(*cq.Entry)  { ev.trunk.lose(ev.err) }
