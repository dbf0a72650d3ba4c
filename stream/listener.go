package stream

import (
	"container/list"
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"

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
	life      context.Context // Its cause is what Accept then fails with.
	end       context.CancelCauseFunc
	queue     chan *Conn // It is added to only under the lock.
	fromTCP   chan net.Conn

	// The transport's lock guards the rest.
	tcp        net.Listener // with ListenConfig.AlsoTCP, or nil
	unanswered list.List    // of *Conn
	closed     bool
	period     context.Context // It ends with life, at the deadline, or when another is set.
	endPeriod  context.CancelFunc
}

// Listen makes the transport accept connections at its endpoint's address. It
// has one listener at a time. Closing that leaves the transport, and the connections
// that were accepted, open. Another process can then take the port.
func (t *Transport) Listen() (net.Listener, error) {
	l, err := t.listen()
	if err == nil {
		if err = t.host.Occupy(); err != nil {
			_ = l.Close() // The first error says more.
		}
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: t.addr(), Err: err}
	}
	return l, nil
}

func (t *Transport) listen() (*listener, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closing:
		return nil, net.ErrClosed
	case t.listener != nil && !t.listener.closed:
		return nil, &failure{syscall.EADDRINUSE, errors.New("the transport has a listener")}
	}
	l := &listener{transport: t, queue: make(chan *Conn, backlog), fromTCP: make(chan net.Conn)}
	l.life, l.end = context.WithCancelCause(t.life)
	l.period, l.endPeriod = context.WithCancel(l.life)
	t.listener = l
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

// admit is acquire for a peer's dial. It returns the listener, or else why there is none.
func (t *Transport) admit() (*listener, wire.CloseCode) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.listener == nil:
		return nil, wire.CloseNoListener
	case t.listener.closed:
		return nil, wire.CloseDraining
	}
	t.users++
	return t.listener, wire.CloseClean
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
	c.stopWaiting = nil
	mu := &l.transport.mu
	mu.Lock()
	defer mu.Unlock()
	switch {
	case c.closed.Load() || c.stream.Abandoned():
		c.drop(wire.CloseReset)
	case l.closed:
		c.drop(wire.CloseDraining)
	case len(l.queue) < backlog:
		c.answer()
		l.queue <- c
	case l.unanswered.Len() < maxUnanswered:
		place := l.unanswered.PushBack(c)
		c.stopWaiting = func() {
			mu.Lock()
			defer mu.Unlock()
			l.unanswered.Remove(place)
		}
	default:
		c.drop(wire.CloseFull)
	}
}

// answer tells the peer that its dial has succeeded.
func (c *Conn) answer() {
	local, remote := c.session.Addrs()
	c.label = labels.take(remote.Addr())
	c.onAnswered(observe.Server, net.TCPAddrFromAddrPort(local), labelledAddr(remote.Addr(), c.label.number))
	c.stream.SetLabel(c.label.number)
	c.stream.SetWindow(firstWindow)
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
	l.transport.mu.Lock()
	defer l.transport.mu.Unlock()
	if l.unanswered.Len() == 0 || len(l.queue) == backlog {
		return nil
	}
	return l.unanswered.Remove(l.unanswered.Front()).(*Conn)
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		l.transport.mu.Lock()
		period := l.period
		l.transport.mu.Unlock()
		switch {
		case l.life.Err() != nil:
			return nil, l.opError("accept", context.Cause(l.life))
		case errors.Is(period.Err(), context.DeadlineExceeded):
			return nil, l.opError("accept", os.ErrDeadlineExceeded)
		}
		select {
		case c, isOpen := <-l.queue:
			if isOpen {
				l.answerWaiting()
				return c, nil
			}
		case c := <-l.fromTCP:
			return c, nil
		case <-period.Done():
		}
	}
}

// SetDeadline is that of *net.TCPListener.
func (l *listener) SetDeadline(t time.Time) error {
	l.transport.mu.Lock()
	defer l.transport.mu.Unlock()
	if l.closed {
		return l.opError("set", net.ErrClosed)
	}
	if t.IsZero() {
		t = time.Now().Add(farAway)
	}
	l.endPeriod()
	l.period, l.endPeriod = context.WithDeadline(l.life, t)
	return nil
}

// Close resets the connections that were not accepted.
func (l *listener) Close() error {
	t := l.transport
	t.mu.Lock()
	wasClosed, isClosing := l.closed, t.closing
	l.closed = true
	t.mu.Unlock()
	if wasClosed {
		return l.opError("close", net.ErrClosed)
	}
	l.end(net.ErrClosed)
	if l.tcp != nil {
		_ = l.tcp.Close() // It is open, since nobody else closes it.
	}
	close(l.queue)
	for c := range l.queue {
		discard(c)
	}
	l.answerWaiting()
	holdsPort := !isClosing && t.host.Vacate() != nil && t.lease != nil
	t.holdsPort.Store(holdsPort)
	if isLast := t.release(); isLast && holdsPort && !session.Pause(t.life, goodbyeWait, nil) {
		_ = t.endpoint.Close() // It has stopped, and this waits for its socket to close.
	}
	return nil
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
