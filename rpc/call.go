package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A call is one of the node's own. It holds its peer, and a unit of that peer's
// window, from when it is admitted until it is retired.
type call struct {
	id        uint64
	peer      *peer
	index     int    // in peer.calls
	delivered bool   // the peer's endpoint has the request
	doubted   bool   // see sessionOpened
	endStatus status // why the caller gave up

	// The outcome, which is the caller's once it has received from done.
	reply []byte
	loan  loan
	err   error
	done  chan struct{}
}

var calls = sync.Pool{New: func() any { return &call{done: make(chan struct{}, 1)} }}

// Call runs a method at a peer, appends its reply to reply, which may be nil,
// and returns the result. After an error it returns reply at its old length.
// Either way, the node has no further use for request and reply.
//
// The call runs at most once. If the error matches ErrNotSent, it has not run
// and never will. If ctx ends first, Call returns at once with an error that
// matches ctx's, and the handler's context ends too.
func (n *Node) Call(ctx context.Context, to av.Addr, method string, request, reply []byte) ([]byte, error) {
	result, err := n.call(ctx, to, method, request, reply)
	if err != nil {
		return reply, fmt.Errorf("rpc: call %.255q: %w", method, err)
	}
	return result, nil
}

func (n *Node) call(ctx context.Context, to av.Addr, method string, request, reply []byte) ([]byte, error) {
	switch {
	case len(method) > maxMethod:
		return nil, notSent(longMethodError(method))
	case to == av.Any:
		return nil, notSent(errors.New("it needs a peer, and av.Any names none"))
	case ctx.Err() != nil:
		return nil, notSent(ctx.Err())
	}
	f := frame{kind: kindRequest, id: newID(), method: []byte(method)}
	region, err := n.setBody(&f, request)
	if err != nil {
		return nil, notSent(err)
	}
	if region != nil {
		defer region.Close()
	}
	p, err := n.admit(ctx, to)
	if err != nil {
		return nil, notSent(err)
	}
	if deadline, ok := ctx.Deadline(); ok {
		f.timeout = max(time.Until(deadline), 1)
	}

	c := calls.Get().(*call)
	defer c.free()
	c.id, c.peer, c.reply = f.id, p, reply
	posted := n.start(c, newMessage(roleRequest, &f))
	if !n.await(ctx, c, posted) {
		n.abandon(ctx, c)
	}
	if c.loan.size > 0 {
		return n.fetchReply(ctx, c)
	}
	return c.reply, c.err
}

func (c *call) free() {
	*c = call{done: c.done}
	calls.Put(c)
}

// setBody puts a body in f. If that is too long, it lends it through a region,
// which the caller must close.
func (n *Node) setBody(f *frame, body []byte) (*rxd.Region, error) {
	if len(body) <= maxInline {
		f.body = body
		return nil, nil
	}
	region, err := n.ep.Register(body, rxd.RemoteRead)
	if err != nil {
		return nil, err
	}
	f.loan = loan{key: region.Key(), size: uint64(len(body))}
	return region, nil
}

// admit waits for room in a peer's window. It returns the peer, held.
func (n *Node) admit(ctx context.Context, to av.Addr) (*peer, error) {
	n.mu.Lock()
	if n.draining {
		// The context is the caller's code, so it does not run under the lock.
		n.mu.Unlock()
		if ctx.Value(handlerKey{n}) == nil {
			return nil, net.ErrClosed
		}
		n.mu.Lock()
	}
	p := n.peerFor(to)
	n.hold(p)
	n.mu.Unlock()
	if p.window.TryAcquire(1) {
		return p, nil
	}

	n.reader.waiting.Add(1)
	n.reader.summon()
	err := p.window.Acquire(ctx, 1)
	n.reader.waiting.Add(-1)
	n.mu.Lock()
	defer n.mu.Unlock()
	if err == nil && p.lost != nil {
		p.window.Release(1)
		err = p.lost
	}
	if err != nil {
		n.release(p)
		return nil, err
	}
	return p, nil
}

// start sends c's request, and reports whether the endpoint has it by now.
func (n *Node) start(c *call, request *message) (posted bool) {
	p := c.peer
	n.reader.waiting.Add(1)
	n.mu.Lock()
	n.calls[c.id] = c
	c.index = len(p.calls)
	p.calls = append(p.calls, c)
	n.send(p, request)
	return n.unlockAndFlush()
}

// await waits for c's outcome, and reports whether that came before ctx ended.
//
// The caller may read the queue only if its request has been posted. Otherwise
// the post could be refused on another goroutine, which makes no entry.
func (n *Node) await(ctx context.Context, c *call, posted bool) bool {
	r := &n.reader
	if posted && r.take() {
		r.turns.Add(1)
		var err error
		for len(c.done) == 0 && err == nil && ctx.Err() == nil {
			_, err = n.read(ctx)
		}
		r.leave()
	} else {
		r.summon()
	}
	if ended := ctx.Done(); ended == nil || len(c.done) > 0 {
		<-c.done
	} else {
		select {
		case <-c.done:
		case <-ended:
			return false
		}
	}
	n.woken.Add(-1)
	return true
}

// abandon gives c an outcome after ctx has ended, unless it gets one meanwhile.
func (n *Node) abandon(ctx context.Context, c *call) {
	cause := ctx.Err()
	n.mu.Lock()
	c.endStatus = endStatus(cause)
	maybeUnsent := n.calls[c.id] == c && !c.delivered
	n.mu.Unlock()

	// If the send can be cancelled, its entry tells whether the request had left.
	if !maybeUnsent || n.ep.Cancel(c.id) == 0 {
		n.mu.Lock()
		if n.calls[c.id] == c {
			n.finishEarly(c, rxd.ErrCanceled)
		}
		n.unlockAndFlush()
	}
	n.await(context.Background(), c, true)
	switch {
	case !errors.Is(c.err, rxd.ErrCanceled):
	case errors.Is(c.err, ErrNotSent):
		c.err = notSent(cause)
	default:
		c.err = cause
	}
}

// endStatus tells the server which error its handler's context should have.
func endStatus(cause error) status {
	if errors.Is(cause, context.DeadlineExceeded) {
		return statusExpired
	}
	return statusOK
}

// fetchReply reads a reply that the server has lent, and retires c.
func (n *Node) fetchReply(ctx context.Context, c *call) ([]byte, error) {
	had, size := len(c.reply), int(c.loan.size)
	reply := slices.Grow(c.reply, size)[:had+size]
	_, err := n.ep.Do(ctx, rxd.Op{Kind: rxd.OpRead, Flags: rxd.Unordered, Peer: c.peer.handle, Key: c.loan.key, Buf: reply[had:]})
	n.mu.Lock()
	n.retireWithEnd(c)
	n.unlockAndFlush()
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	return nil, mayHaveRun{fmt.Errorf("reading the reply: %w", err)}
}

// requestEnded takes note of how the send of a call's request went.
func (n *Node) requestEnded(id uint64, err error) {
	c := n.calls[id]
	switch {
	case c == nil:
	case errors.Is(err, ErrNotSent):
		n.finish(c, err)
	case errors.Is(err, rxd.ErrCanceled):
		n.finishEarly(c, err)
	case err != nil:
		n.finish(c, mayHaveRun{err})
	case c.peer.lost != nil:
		// It went out on a later session, whose end nothing would report.
		n.finish(c, mayHaveRun{c.peer.lost})
	default:
		c.delivered = true
		n.queryIfDoubted(c)
	}
}

// handleReply finds the call by its id alone. A server with several addresses
// may answer from another one, and no one else can know the id.
func (n *Node) handleReply(from av.Addr, f *frame, malformed error) {
	c := n.calls[f.id]
	switch {
	case c == nil:
		if f.lent() {
			// An end that we sent before may have overtaken the request.
			n.notify(n.peerFor(from), &frame{kind: kindEnd, id: f.id})
		}
	case malformed != nil:
		n.finishEarly(c, fmt.Errorf("the reply cannot be read: %w", malformed))
	case f.status != statusOK:
		n.finish(c, statusError(f.status, f.body))
	case f.bodySize() > uint64(n.limits.reply):
		n.finishEarly(c, fmt.Errorf("%w: the reply has %d bytes, and MaxReply is %d", ErrTooLarge, f.bodySize(), n.limits.reply))
	case f.lent():
		c.loan = f.loan
		n.wake(c, nil)
	default:
		c.reply = append(c.reply, f.body...)
		n.finish(c, nil)
	}
}

// finish ends a call that its server does not hold.
func (n *Node) finish(c *call, err error) {
	c.peer.window.Release(1)
	n.release(c.peer)
	n.wake(c, err)
}

// finishEarly ends a call that its server may still hold.
func (n *Node) finishEarly(c *call, err error) {
	n.retireWithEnd(c)
	n.wake(c, err)
}

// retireWithEnd tells the server to let go of c. The call stays in the window
// until that has arrived, so that callers who keep giving up on a stuck server
// cannot queue messages for it without bound.
func (n *Node) retireWithEnd(c *call) {
	if c.peer.lost == nil {
		n.send(c.peer, newMessage(roleEnd, &frame{kind: kindEnd, id: c.id, status: c.endStatus}))
	} else {
		c.peer.window.Release(1)
	}
	n.release(c.peer)
}

// wake hands c back to its caller, who may reuse it at once.
func (n *Node) wake(c *call, err error) {
	p := c.peer
	last := len(p.calls) - 1
	p.calls[c.index] = p.calls[last]
	p.calls[c.index].index = c.index
	p.calls[last] = nil
	p.calls = p.calls[:last]
	delete(n.calls, c.id)

	c.err = err
	n.reader.waiting.Add(-1)
	n.woken.Add(1)
	c.done <- struct{}{}
}
