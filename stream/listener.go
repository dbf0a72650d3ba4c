package stream

import (
	"errors"
	"net"
	"sync"
	"syscall"

	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/rxd"
)

const (
	// backlog bounds the connections that wait for Accept. Each can hold
	// firstWindow bytes.
	backlog = 512
	// helloReceives is how many new trunks one batch can take.
	helloReceives = 64
)

// A listener is a transport's queue of connections that peers have dialled.
type listener struct {
	transport *Transport
	owner     bool // the transport is to close after it

	mu     sync.Mutex
	queue  chan *Conn
	closed bool
}

// Listen makes the transport accept connections at its endpoint's address. It
// has one listener at a time. Closing that leaves the transport, and the
// connections that were accepted, open.
func (t *Transport) Listen() (net.Listener, error) { return t.listen(false) }

func (t *Transport) listen(owner bool) (net.Listener, error) {
	l := &listener{transport: t, owner: owner, queue: make(chan *Conn, backlog)}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing {
		return nil, l.opError("listen", net.ErrClosed)
	}
	if old := t.listener.Load(); old != nil && !old.isClosed() {
		return nil, l.opError("listen", &failure{syscall.EADDRINUSE, errors.New("the transport has a listener")})
	}
	t.listener.Store(l)
	return l, nil
}

func (l *listener) isClosed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.closed
}

// offer queues a new connection of k for Accept, or says why not. The listener
// may be nil.
func (l *listener) offer(k *trunk, id uint32) (*Conn, refusal) {
	if l == nil {
		return nil, refusedNoListener
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.closed:
		return nil, refusedNoListener
	case len(k.conns) >= maxConns:
		return nil, refusedConns
	case len(l.queue) == cap(l.queue):
		return nil, refusedBacklog
	}
	c := newConn(k, id)
	l.queue <- c
	return c, 0
}

func (l *listener) Accept() (net.Conn, error) {
	c, ok := <-l.queue
	if !ok {
		return nil, l.opError("accept", net.ErrClosed)
	}
	return c, nil
}

func (l *listener) Close() error {
	if !l.close() {
		return l.opError("close", net.ErrClosed)
	}
	if l.owner {
		l.retire()
	}
	return nil
}

// close resets the connections that were not accepted, and reports whether the
// listener was open.
func (l *listener) close() bool {
	l.mu.Lock()
	wasOpen := !l.closed
	if wasOpen {
		l.closed = true
		close(l.queue)
	}
	l.mu.Unlock()
	for c := range l.queue {
		c.drop()
	}
	return wasOpen
}

func (l *listener) Addr() net.Addr { return net.UDPAddrFromAddrPort(l.transport.endpoint.LocalAddr()) }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}

// helloReceive has no buffer, so a sender cannot hold it with a slow message.
func (t *Transport) helloReceive() rxd.Op {
	return rxd.Op{Kind: rxd.OpRecv, Flags: rxd.Tagged, Tag: helloTag, Context: (*helloReceived)(t)}
}

type helloReceived Transport

func (ev *helloReceived) handle(e *cq.Entry) {
	t := (*Transport)(ev)
	t.dispatcher.ops = append(t.dispatcher.ops, t.helloReceive())
	if e.Err != nil {
		return
	}
	tag := e.Data & idMask &^ 1
	if e.Data>>idBits != version {
		t.reset(e.Peer, tag^1, resetVersion)
		return
	}

	var k *trunk
	t.mu.Lock()
	if t.trunks[tag] == nil && t.accepted[e.Peer] < maxTrunks {
		k = t.addTrunk(e.Peer, e.From, tag)
	}
	t.mu.Unlock()
	if k == nil {
		t.reset(e.Peer, tag^1, resetTrunks)
	} else if _, err := t.endpoint.Post(k.firstOps()...); err != nil {
		k.lose(err)
	}
}
