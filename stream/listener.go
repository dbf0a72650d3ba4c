package stream

import (
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// backlog bounds the connections that wait for Accept. Each can hold firstWindow bytes.
	backlog = 512
	// maxUnanswered bounds the dials that wait for room in the backlog. They hold no bytes.
	maxUnanswered = mux.MaxStreams
)

// A listener is a transport's queue of connections that peers have dialled.
type listener struct {
	transport *Transport
	tcp       net.Listener // with ListenConfig.AlsoTCP, or nil

	mu         sync.Mutex // It is taken under an engine's lock, and never the other way round.
	ready      sync.Cond  // Accept waits on it.
	drained    sync.Cond  // acceptTCP waits on it.
	queue      container.Ring[net.Conn]
	unanswered container.List[Conn]
	waiting    int // how many those are
	closed     bool
	deadline   time.Time
	timer      *time.Timer
}

// Listen makes the transport accept connections at its endpoint's address. It
// has one listener at a time. Closing that leaves the transport, and the connections
// that were accepted, open. Another process can then take the port.
func (t *Transport) Listen() (net.Listener, error) {
	l, err := t.listen()
	if err == nil {
		if err = t.host.Occupy(); err != nil {
			l.close()
		}
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: t.addr(), Err: err}
	}
	return l, nil
}

func (t *Transport) listen() (*listener, error) {
	l := &listener{transport: t}
	l.ready.L = &l.mu
	l.drained.L = &l.mu
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closing:
		return nil, net.ErrClosed
	case t.listener != nil:
		return nil, &failure{syscall.EADDRINUSE, errors.New("the transport has a listener")}
	}
	t.listener = l
	t.hasListened = true
	t.users++
	return l, nil
}

// An acceptor takes the dials of one session.
type acceptor struct {
	transport *Transport
	session   session.Session
	used      bool // The handshake vouches only for the first connection.
}

// Accept implements mux.Acceptor.
func (a *acceptor) Accept(s *mux.Stream) mux.Owner {
	l, refusal := a.transport.admit()
	if l == nil {
		s.Abort(refusal)
		return nil
	}
	c := newConn(a.transport, a.session)
	c.stream = s
	if a.used && a.session.TLS() != nil {
		c.offerIfValid(l)
	} else {
		l.offer(c)
	}
	a.used = true
	return (*connEvents)(c)
}

// offerIfValid has the peer dial again in a new session if the certificates of this one no longer serve.
func (c *Conn) offerIfValid(l *listener) {
	var valid bool
	c.engine.Offload(func() { valid = c.session.Reverify() }, func() {
		if valid {
			l.offer(c)
		} else {
			c.drop(wire.CloseRetired)
		}
	})
}

// offer answers a dial if the backlog has room, and otherwise keeps it waiting, as TCP does.
func (l *listener) offer(c *Conn) {
	if c.closed.Load() {
		return
	}
	refusal := wire.CloseReset
	if !c.isAbandoned() {
		refusal = l.enqueue(c)
	}
	if refusal != wire.CloseClean {
		c.drop(refusal)
	}
}

func (l *listener) enqueue(c *Conn) (refusal wire.CloseCode) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c.waitsIn = nil
	switch {
	case l.closed:
		return wire.CloseDraining
	case l.queue.Len() < backlog:
		c.answer()
		*l.queue.Push() = c
		l.ready.Signal()
	case l.waiting < maxUnanswered:
		c.waitsIn = l
		l.unanswered.Insert(&c.inListener, 0)
		l.waiting++
	default:
		return wire.CloseFull
	}
	return wire.CloseClean
}

// answer tells the peer that its dial has succeeded.
func (c *Conn) answer() {
	local, remote := c.session.Addrs()
	c.label = labels.take(remote.Addr())
	c.local = net.TCPAddrFromAddrPort(local)
	c.remote = labelledAddr(remote.Addr(), c.label.number)
	c.tls = c.session.TLS()
	c.engine.Counts().Connections[observe.Server]++
	c.stream.SetLabel(c.label.number)
	c.stream.SetWindow(firstWindow)
}

// forget takes out a dial that no longer waits for an answer.
func (l *listener) forget(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c.waitsIn = nil
	if c.inListener.Listed() {
		l.unanswered.Remove(&c.inListener)
		l.waiting--
	}
}

// answerWaiting offers the waiting dials again, for as long as they get an answer.
func (l *listener) answerWaiting() {
	for c := l.nextToAnswer(); c != nil; c = l.nextToAnswer() {
		c.engine.Lock()
		l.offer(c)
		c.engine.Unlock()
	}
}

func (l *listener) nextToAnswer() *Conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.unanswered.First()
	if c == nil || l.queue.Len() >= backlog {
		return nil
	}
	l.unanswered.Remove(&c.inListener)
	l.waiting--
	return c
}

func (l *listener) Accept() (net.Conn, error) {
	c, err := l.next()
	if err != nil {
		return nil, l.opError("accept", err)
	}
	l.answerWaiting()
	return c, nil
}

func (l *listener) next() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		switch {
		case l.closed:
			return nil, net.ErrClosed
		case !l.deadline.IsZero() && time.Until(l.deadline) <= 0:
			return nil, os.ErrDeadlineExceeded
		case l.queue.Len() > 0:
			c := *l.queue.At(0)
			l.queue.Pop()
			l.drained.Signal()
			return c, nil
		}
		l.ready.Wait()
	}
}

// SetDeadline is that of *net.TCPListener.
func (l *listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return l.opError("set", net.ErrClosed)
	}
	l.deadline = t
	if l.timer != nil {
		l.timer.Stop()
	}
	l.timer = time.AfterFunc(time.Until(t), func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.ready.Broadcast()
	})
	return nil
}

func (l *listener) Close() error {
	if !l.close() {
		return l.opError("close", net.ErrClosed)
	}
	return nil
}

// close resets the connections that were not accepted, and reports whether the listener was open.
func (l *listener) close() bool {
	l.mu.Lock()
	wasOpen, queue := !l.closed, l.queue
	l.closed = true
	l.queue.Reset()
	l.ready.Broadcast()
	l.drained.Broadcast()
	l.mu.Unlock()
	if !wasOpen {
		return false
	}
	if l.tcp != nil {
		_ = l.tcp.Close() // It is open, since nobody else closes it.
	}
	for i := range queue.Len() {
		discard(*queue.At(i))
	}
	l.answerWaiting()
	l.transport.stopListening()
	return true
}

// discard resets a connection of either kind that the program will never get.
func discard(c net.Conn) {
	if lingerer, ok := c.(interface{ SetLinger(int) error }); ok {
		_ = lingerer.SetLinger(0) // It fails only if the connection is closed.
	}
	_ = c.Close()
}

func (l *listener) Addr() net.Addr { return l.transport.addr() }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}
