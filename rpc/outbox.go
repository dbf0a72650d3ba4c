package rpc

import (
	"runtime"
	"sync"

	"github.com/udpfab/udpfab/rxd"
)

// A message is a frame on its way to a peer.
type message struct {
	role   role
	id     uint64 // of the call
	peer   *peer
	buf    *buffer
	served *servedCall // the call whose reply it lends, if it does
}

// A role says what has to happen once a message's send has ended.
type role uint8

const (
	roleRequest role = iota // its call learns whether it arrived
	roleEnd                 // its call leaves the peer's window
	roleQuery               // nothing
	roleReply               // it leaves the peer's backlog, and Shutdown stops waiting for it
	roleNotice              // it leaves the peer's backlog
)

var messages = sync.Pool{New: func() any { return new(message) }}

func newMessage(role role, f *frame) *message {
	m := messages.Get().(*message)
	m.role, m.id, m.buf = role, f.id, newBuffer(f.maxLen())
	m.buf.bytes = f.append(m.buf.bytes[:0])
	return m
}

func (m *message) free() {
	m.buf.free()
	*m = message{}
	messages.Put(m)
}

// send puts m in the outbox.
func (n *Node) send(p *peer, m *message) {
	m.peer = p
	p.users++
	op := rxd.Op{Kind: rxd.OpSend, Peer: p.handle, Buf: m.buf.bytes, Context: m}
	switch m.role {
	case roleRequest:
		op.ID = m.id
	case roleReply:
		n.hold(p)
		p.unacked++
	case roleNotice:
		p.unacked++
	}
	n.outbox.add(op)
}

// sendEnded undoes send, once the endpoint has no more use for m.
func (n *Node) sendEnded(m *message, err error) {
	p := m.peer
	p.users--
	switch m.role {
	case roleRequest:
		n.requestEnded(m.id, err)
	case roleEnd:
		p.window.Release(1)
	case roleReply:
		n.release(p)
		p.unacked--
		if err != nil && m.served != nil {
			n.drop(m.served, err)
		}
	case roleNotice:
		p.unacked--
	}
	m.free()
}

// An outbox gathers the operations of many goroutines, for one of them to post.
// Their messages then share packets and system calls, and the others never
// wait for the endpoint's lock.
type outbox struct {
	ops      []rxd.Op
	spare    []rxd.Op
	urgent   bool // ops has more than a few receives, which could wait for the next send
	flushing bool
}

func (o *outbox) add(op rxd.Op) {
	o.ops = append(o.ops, op)
	o.urgent = true
}

// addReceive adds a receive that replaces one of the many that are posted.
func (o *outbox) addReceive(r *receive) {
	o.ops = append(o.ops, rxd.Op{Kind: rxd.OpRecv, Buf: r[:], Context: r})
	o.urgent = o.urgent || len(o.ops) >= postedReceives/4
}

// unlockAndFlush releases n.mu and sees to it that the outbox gets posted. It
// reports whether it did the posting itself, and so has finished by now.
func (n *Node) unlockAndFlush() (posted bool) {
	o := &n.outbox
	if o.flushing || !o.urgent {
		n.mu.Unlock()
		return false
	}
	o.flushing = true
	if n.woken.Load() > 0 {
		// Let the goroutines that are about to send join this flush.
		n.mu.Unlock()
		runtime.Gosched()
		n.mu.Lock()
	}
	n.postOutbox()
	if o.urgent {
		n.postOutbox()
	}
	if o.urgent {
		// The others may never let up, and this goroutine has its own work.
		go n.flushUntilEmpty()
	} else {
		o.flushing = false
	}
	n.mu.Unlock()
	return true
}

func (n *Node) flushUntilEmpty() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for n.outbox.urgent {
		n.postOutbox()
	}
	n.outbox.flushing = false
}

// postOutbox posts what the outbox has now. It releases n.mu meanwhile.
func (n *Node) postOutbox() {
	o := &n.outbox
	ops := o.ops
	o.ops, o.urgent = o.spare, false
	for rest := ops; len(rest) > 0; {
		n.mu.Unlock()
		accepted, err := n.ep.Post(rest...)
		n.mu.Lock()
		if err == nil {
			break
		}
		n.postRefused(&rest[accepted], err)
		rest = rest[accepted+1:]
	}
	clear(ops)
	o.spare = ops[:0]
}

// postRefused ends an operation for an unknown peer or on a closed endpoint.
func (n *Node) postRefused(op *rxd.Op, err error) {
	switch owner := op.Context.(type) {
	case *message:
		n.sendEnded(owner, notSent(err))
	case *peer:
		n.watchEnded(owner, err)
	}
}
