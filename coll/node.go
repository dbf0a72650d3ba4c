package coll

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/rxd"
)

// A node is one process's endpoint, which all its groups share. It has no goroutine:
// one of the calls that are waiting reads the queue for them all.
type node struct {
	ep      *rxd.Endpoint
	clock   clock
	timeout time.Duration // the endpoint's PeerTimeout
	peers   []av.Addr     // by rank in the job
	rank    int           // in the job

	mu        sync.Mutex
	groups    map[uint64]*Group
	lobby     *lobby // nil but on rank 0
	reading   bool
	followers []chan struct{} // of the calls that wait while another reads
	entries   [32]cq.Entry
}

// A clock is how time passes for a node. The tests have a simulated one.
type clock struct {
	wait        func(context.Context, *rxd.Endpoint, []cq.Entry) (int, error)
	withTimeout func(context.Context, time.Duration) (context.Context, context.CancelFunc)
	now         func() time.Time
}

var realClock = clock{
	wait: func(ctx context.Context, ep *rxd.Endpoint, dst []cq.Entry) (int, error) {
		return ep.RxCQ().Wait(ctx, dst)
	},
	withTimeout: context.WithTimeout,
	now:         time.Now,
}

// A completer is the Context of an operation, and is given its entry under node.mu.
type completer interface{ complete(*cq.Entry) }

// An outcome is a completer that keeps the entry.
type outcome struct {
	cq.Entry
	ended bool
}

func (o *outcome) complete(e *cq.Entry) { o.Entry, o.ended = *e, true }

func (o *outcome) hasEnded() bool { return o.ended }

// await returns once done, which runs under n.mu, holds. The channel wake has room
// for one value, and is the caller's own.
func (n *node) await(ctx context.Context, wake chan struct{}, done func() bool) (err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for !done() {
		switch {
		case err != nil:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case n.reading:
			n.follow(ctx, wake)
		default:
			err = n.read(ctx)
		}
	}
	return nil
}

func (n *node) follow(ctx context.Context, wake chan struct{}) {
	n.followers = append(n.followers, wake)
	n.mu.Unlock()
	select {
	case <-wake:
	case <-ctx.Done():
	}
	n.mu.Lock()
}

// read waits for entries, hands them out, and wakes the followers.
func (n *node) read(ctx context.Context) error {
	n.reading = true
	n.mu.Unlock()
	count, err := n.clock.wait(ctx, n.ep, n.entries[:])
	n.mu.Lock()
	// A rank that leaves says why before it goes. Reading on after a failure finds
	// that notice, so that the rank is not blamed for another's fault.
	for unusual := false; count > 0; count = n.ep.RxCQ().Read(n.entries[:]) {
		for i := range n.entries[:count] {
			e := &n.entries[i]
			unusual = unusual || e.Err != nil
			if c, ok := e.Context.(completer); ok {
				c.complete(e)
			}
			*e = cq.Entry{}
		}
		if !unusual {
			break
		}
	}
	n.reading = false
	for _, wake := range n.followers {
		container.Signal(wake)
	}
	n.followers = n.followers[:0]
	return err
}

// post starts an operation. If it is refused, its outcome has the error.
func (n *node) post(op rxd.Op) *outcome {
	o := new(outcome)
	op.Context = o
	if _, err := n.ep.Post(op); err != nil {
		o.complete(&cq.Entry{Err: err})
	}
	return o
}

// A control is an untagged message, in JSON. It has one of its fields.
type control struct {
	Hello  *hello  `json:",omitempty"`
	Notice *notice `json:",omitempty"`
}

// The IDs of the operations that belong to no group.
const (
	expendable = iota // Closing the endpoint cancels these.
	essential         // It waits for these.
	watching          // These end when all ranks have joined.
)

func (n *node) tell(to av.Addr, id uint64, c control) *outcome {
	return n.post(rxd.Op{Kind: rxd.OpSend, Peer: to, Buf: encode(c), ID: id})
}

func encode(message any) []byte {
	b, _ := json.Marshal(message) // Our messages have no field that can fail.
	return b
}

// listen posts the receive for the next control.
func (n *node) listen() {
	_, _ = n.ep.Post(rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Alloc, Context: n}) // Only a closed endpoint refuses.
}

// complete handles a control. It drops one that it cannot read.
func (n *node) complete(e *cq.Entry) {
	if errors.Is(e.Err, rxd.ErrCanceled) {
		return
	}
	n.listen()
	var c control
	switch {
	case e.Err != nil || json.Unmarshal(e.Buf, &c) != nil:
	case c.Hello != nil && n.lobby != nil:
		n.lobby.handleHello(e.Peer, e.From, *c.Hello)
	case c.Notice != nil:
		n.handleNotice(e.Peer, c.Notice)
	}
}

// grace is how long a rank that is about to return an error waits for others to hear of it.
const grace = 250 * time.Millisecond

// linger waits a little for operations to end.
func (n *node) linger(outcomes ...*outcome) {
	ctx, cancel := n.clock.withTimeout(context.Background(), grace)
	defer cancel()
	for _, o := range outcomes {
		_ = n.await(ctx, make(chan struct{}, 1), o.hasEnded) // They go on in the background.
	}
}

// close delivers what has been sent, if it can within the limit, and closes the endpoint.
func (n *node) close(limit time.Duration) {
	n.ep.Cancel(expendable)
	ctx, cancel := n.clock.withTimeout(context.Background(), limit)
	defer cancel()
	_ = n.ep.Shutdown(ctx) // A rank that misses a message reports that itself.
}
