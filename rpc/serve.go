package rpc

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A servedCall is a peer's call, from its request until the node has no more
// need of its memory. It is not pooled, since a handler may keep its context.
type servedCall struct {
	ctx     handlerContext
	request Request
	handler Handler
	id      uint64
	peer    *peer
	loan    loan    // where the request's body is, if it was lent
	buf     *buffer // holds request.Body

	running bool        // it counts against MaxHandlers
	dropped bool        // its caller wants no reply, or has gone
	region  *rxd.Region // lends the reply, until the caller has read it
}

// notify sends a frame that one of the peer's own called for.
func (n *Node) notify(p *peer, f *frame) {
	if p.unacked < n.limits.unacked {
		n.send(p, newMessage(roleNotice, f))
	}
}

func (n *Node) handleRequest(from av.Addr, f *frame, malformed error) {
	p := n.peerFor(from)
	if p.served[f.id] != nil {
		return // a refusal would say that the call in progress has not run
	}
	m := n.methods[string(f.method)]
	if refusal, text := n.refusal(p, f, m, malformed); refusal != statusOK {
		n.notify(p, &frame{kind: kindReply, id: f.id, status: refusal, body: []byte(text)})
		return
	}
	s := &servedCall{request: Request{Peer: from, Method: m.name, TLS: n.currentTLS(p)}, handler: m.handler, id: f.id, peer: p, loan: f.loan}
	s.ctx.node = n
	if f.timeout > 0 {
		s.ctx.deadline = time.Now().Add(f.timeout)
	}
	// A lent request counts as running only once it has been read, so that
	// slow uploads cannot use up the handlers of other peers.
	if !f.lent() {
		copy(s.allocateBody(len(f.body)), f.body)
		s.running = true
		n.running++
	}
	p.served[s.id] = s
	n.hold(p)

	n.woken.Add(1)
	select {
	case n.workers <- s:
	default:
		go n.work(s, n.workers)
	}
}

const textMaxHandlers = "it is running its MaxHandlers"

// refusal returns why a request cannot be served, or statusOK.
func (n *Node) refusal(p *peer, f *frame, m method, malformed error) (status, string) {
	switch {
	case malformed != nil:
		return statusUnreadable, malformed.Error()
	case n.draining:
		return statusShutdown, ""
	case m.handler == nil:
		return statusUnknownMethod, ""
	case f.bodySize() > uint64(n.limits.request):
		return statusTooLarge, fmt.Sprintf("the request has %d bytes, and MaxRequest is %d", f.bodySize(), n.limits.request)
	case len(p.served) >= n.limits.callsPerPeer:
		return statusBusy, "this caller has reached its MaxCallsPerPeer"
	case p.unacked >= n.limits.callsPerPeer+unackedSlack:
		return statusBusy, "this caller has not taken its earlier replies"
	case n.running >= n.limits.handlers:
		return statusBusy, textMaxHandlers
	}
	return statusOK, ""
}

// unackedSlack allows for replies that have arrived and whose acks have not.
const unackedSlack = 1024

func (s *servedCall) allocateBody(size int) []byte {
	s.buf = newBuffer(size)
	// The rest of the buffer has bytes of other calls.
	s.request.Body = s.buf.bytes[:size:size]
	return s.request.Body
}

func (n *Node) handleEnd(from av.Addr, f *frame) {
	p := n.peers[from]
	if p == nil || p.served[f.id] == nil {
		return
	}
	cause := context.Canceled
	if f.status == statusExpired {
		cause = context.DeadlineExceeded
	}
	n.drop(p.served[f.id], cause)
}

func (n *Node) handleQuery(from av.Addr, f *frame) {
	if p := n.peerFor(from); p.served[f.id] == nil {
		n.notify(p, &frame{kind: kindReply, id: f.id, status: statusUnknownCall})
	}
}

// drop gives up a call whose caller wants no more of it, or has gone.
func (n *Node) drop(s *servedCall, cause error) {
	if s.dropped {
		return
	}
	s.dropped = true
	s.ctx.end(cause)
	if s.region != nil {
		n.forget(s)
	}
}

// forget frees a call whose handler has returned.
func (n *Node) forget(s *servedCall) {
	if s.region != nil {
		_ = s.region.Close() // it is open, so this cannot fail
	}
	s.buf.free()
	delete(s.peer.served, s.id)
	n.release(s.peer)
}

// work serves s, and then further calls until it is dismissed. A worker that is
// used again has a stack that is large enough already.
func (n *Node) work(s *servedCall, more <-chan *servedCall) {
	for ; s != nil; s = <-more {
		n.woken.Add(-1)
		n.serve(s)
	}
}

func (n *Node) dismissIdleWorkers() {
	for {
		select {
		case n.workers <- nil:
		default:
			return
		}
	}
}

func (n *Node) dismissAllWorkers() {
	n.mu.Lock()
	defer n.mu.Unlock()
	close(n.workers)
	n.workers = nil
}

// serve runs a call's handler and answers, whichever way the handler ends.
func (n *Node) serve(s *servedCall) {
	if s.loan.size > 0 {
		if refusal, text := n.fetchRequest(s); refusal != statusOK {
			n.answer(s, refusal, []byte(text))
			return
		}
	}
	if s.ctx.Err() != nil {
		n.answer(s, statusExpired, nil)
		return
	}
	var outcome status
	var body []byte
	returned := false
	defer func() {
		if !returned {
			outcome, body = statusPanicked, n.reportPanic(s, recover())
		}
		n.answer(s, outcome, body)
	}()
	outcome, body = s.runHandler()
	returned = true
}

func (s *servedCall) runHandler() (status, []byte) {
	reply, err := s.handler(&s.ctx, &s.request)
	switch {
	case err == nil:
		return statusOK, reply
	case errors.Is(err, context.DeadlineExceeded) && s.ctx.Err() != nil:
		// This reply races the caller's own timer, so it gives the same error.
		return statusExpired, nil
	}
	return statusFailed, []byte(err.Error())
}

// reportPanic logs a handler's panic and returns the text for its caller.
func (n *Node) reportPanic(s *servedCall, value any) []byte {
	if value == nil {
		value = "runtime.Goexit"
	}
	n.logger.Error("rpc: handler panicked", "method", s.request.Method, "panic", value, "stack", string(debug.Stack()))
	return fmt.Append(nil, value)
}

// fetchRequest reads a lent request, and returns statusOK if it may now run.
func (n *Node) fetchRequest(s *servedCall) (status, string) {
	p, share := s.peer, int64(min(s.loan.size, fetchWindow))
	err := p.fetching.Acquire(&s.ctx, share)
	if err == nil {
		_, err = n.ep.Do(&s.ctx, rxd.Op{Kind: rxd.OpRead, Flags: rxd.Unordered, Peer: p.handle, Key: s.loan.key, Buf: s.allocateBody(int(s.loan.size))})
		p.fetching.Release(share)
	}
	switch {
	case s.ctx.Err() != nil:
		return statusExpired, ""
	case err != nil:
		return statusUnreadable, err.Error()
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.running >= n.limits.handlers {
		return statusBusy, textMaxHandlers
	}
	s.running = true
	n.running++
	return statusOK, ""
}

// answer sends the reply to a call, unless that has been dropped.
func (n *Node) answer(s *servedCall, outcome status, body []byte) {
	s.ctx.end(context.Canceled)
	if outcome != statusOK {
		body = body[:min(len(body), maxText)]
	}
	f := frame{kind: kindReply, id: s.id, status: outcome}
	region, err := n.setBody(&f, body)
	m := newMessage(roleReply, &f)

	n.mu.Lock()
	if s.running {
		n.running--
	}
	s.region = region
	switch {
	case s.dropped || err != nil: // only a closed endpoint refuses a region
		m.free()
		n.forget(s)
	case region != nil:
		m.served = s
		n.send(s.peer, m)
	default:
		n.send(s.peer, m)
		n.forget(s)
	}
	n.unlockAndFlush()
}
