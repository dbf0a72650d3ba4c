package stream

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/container"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
)

// A Conn is a connection. It is a net.Conn, and all its methods are safe for
// concurrent use.
type Conn struct {
	transport *Transport
	session   session.Session
	engine    session.Engine

	// These are set before the program gets the connection.
	local, remote *net.TCPAddr
	tls           *tls.ConnectionState
	label         label // on the side that accepts

	closed         atomic.Bool // It changes under the engine's lock.
	reader, writer direction
	calledAt       clock.Instant // of the last Write; the writer's turn guards it
	inListener     container.Node[Conn]

	// The engine's lock guards the rest.
	stream      *mux.Stream // nil once it is done
	waitsIn     *listener   // that has yet to answer the dial, or nil
	deferred    bool        // a connEvents.Run is due
	got         int         // by the Read that has just been woken
	readClosed  bool
	writeClosed bool
	mayDelay    bool
	ending      ending
}

const (
	// firstWindow is how many bytes a connection takes at first, before any is read.
	firstWindow = 256 << 10
	// Two programs may both write before they read, as far as Linux's send buffers go. So
	// a connection takes up to crossedWindow while its own Write is blocked.
	crossedWindow = 4 << 20
	// A client that has written nothing for checkAfter checks on its server first, for up to checkWait.
	checkAfter = time.Second
	checkWait  = 100 * time.Millisecond
	// train is about what one send call takes.
	train = 60 << 10
)

func newConn(t *Transport, s session.Session) *Conn {
	c := &Conn{transport: t, session: s, engine: s.Engine()}
	c.reader.conn = c
	c.writer.conn = c
	c.inListener.Owner = c
	c.ending.linger = -1
	return c
}

// Read implements net.Conn. Bytes that arrived before a failure are read before it is reported.
func (c *Conn) Read(p []byte) (int, error) {
	c.reader.turn.Lock()
	defer c.reader.turn.Unlock()
	for {
		c.engine.Lock()
		n, err := c.tryRead(p)
		if n > 0 || err != nil || len(p) == 0 {
			c.engine.Unlock()
			return n, c.opError("read", err)
		}
		c.stream.Post(p)
		_ = c.reader.wait(context.Background()) // That context never ends.
		if c.got > 0 {
			return c.got, nil
		}
	}
}

func (c *Conn) tryRead(p []byte) (int, error) {
	switch {
	case c.closed.Load():
		return 0, net.ErrClosed
	case len(p) == 0:
		return 0, nil
	case c.reader.isOverdue():
		return 0, os.ErrDeadlineExceeded
	}
	if n := c.stream.Read(p); n > 0 {
		return n, nil
	}
	if c.readClosed {
		return 0, io.EOF
	}
	return 0, connError(c.stream.ReadErr())
}

// Write implements net.Conn. After an error, it counts the bytes that it has queued.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writer.turn.Lock()
	defer c.writer.turn.Unlock()
	now := clock.Now()
	if c.label.number == 0 && now.Sub(c.calledAt) > checkAfter {
		c.checkServer()
	}
	c.calledAt = now
	for {
		c.engine.Lock()
		room, err := c.room()
		if err != nil {
			c.engine.Unlock()
			return n, c.opError("write", err)
		}
		if room == 0 && len(p) > 0 {
			c.stream.Widen(crossedWindow)
			_ = c.writer.wait(context.Background()) // That context never ends.
			continue
		}
		// A long write lets go of the lock now and then.
		part := p[n:][:min(len(p)-n, room, firstWindow)]
		c.stream.Write(part)
		c.ending.noteWrite(part, now)
		n += len(part)
		c.unlockAfterWrite()
		if n == len(p) {
			return n, nil
		}
	}
}

// checkServer asks a server that has been quiet whether it is still there. A kernel would have
// reset the connection when its process died. A program that learns of that before it has written
// anything can safely try again, as net/http does.
func (c *Conn) checkServer() {
	c.engine.Lock()
	if c.closed.Load() || c.isAbandoned() || !c.session.IsQuiet() {
		c.engine.Unlock()
		return
	}
	c.stream.Ping()
	ctx, cancel := context.WithTimeout(context.Background(), checkWait)
	defer cancel()
	_ = c.writer.wait(ctx) // A server that is only slow gets the bytes all the same.
}

// room returns how many bytes Write can queue. It queues only what the peer's window
// takes, so that their delivery never waits for the peer's program.
func (c *Conn) room() (int, error) {
	switch {
	case c.closed.Load():
		return 0, net.ErrClosed
	case c.writer.isOverdue():
		return 0, os.ErrDeadlineExceeded
	case c.writeClosed:
		return 0, errWriteClosed
	}
	code, peerClosed := c.stream.PeerClosed()
	switch {
	case code != wire.CloseClean:
		return 0, connError(mux.Reset(code))
	case peerClosed && c.stream.Undelivered() > 0:
		return 0, errPeerClosed
	case peerClosed:
		return firstWindow, nil // TCP learns only from the first write that it is not wanted.
	case c.stream.Err() != nil:
		return 0, connError(c.stream.Err())
	}
	return c.stream.Room(), nil
}

// unlockAfterWrite sends what fills a train at once. Less may wait to share its packets.
func (c *Conn) unlockAfterWrite() {
	switch {
	case c.stream.Unsent() >= train:
		c.engine.UnlockNow()
	case c.mayDelay:
		c.engine.UnlockLater()
	default:
		c.engine.Unlock()
	}
}

// connEvents is a Conn as its stream and its engine see it.
type connEvents Conn

// Changed implements mux.Owner.
func (ev *connEvents) Changed() {
	c := (*Conn)(ev)
	if c.stream.Done() || c.stream.Err() != nil {
		c.recordLoss()
	}
	switch {
	case c.stream.Done():
		c.finish()
	case c.waitsIn != nil && c.isAbandoned():
		c.drop(wire.CloseReset)
	case !c.deferred && (c.reader.waiting.Load() || c.writer.waiting.Load()):
		c.deferred = true
		c.engine.Defer(ev)
	}
}

// Run implements session.Task. It wakes the calls that can go on.
func (ev *connEvents) Run() {
	c := (*Conn)(ev)
	c.deferred = false
	if c.stream == nil {
		return
	}
	if c.stream.Posted() > 0 || c.stream.ReadErr() != nil {
		c.reader.wake()
	}
	switch {
	case !c.writer.waiting.Load():
	case c.stream.Room() > 0 || c.isAbandoned():
		c.writer.wake()
	default:
		c.stream.Widen(crossedWindow)
	}
}

// isAbandoned reports whether the peer takes no more bytes.
func (c *Conn) isAbandoned() bool {
	_, closed := c.stream.PeerClosed()
	return closed || c.stream.Err() != nil
}

// set makes a change under the lock, unless the connection is closed.
func (c *Conn) set(op string, change func()) error {
	c.engine.Lock()
	defer c.engine.UnlockNow()
	if c.closed.Load() {
		return c.opError(op, net.ErrClosed)
	}
	change()
	return nil
}

// CloseWrite ends the writing side. The peer reads what was written, and then io.EOF.
func (c *Conn) CloseWrite() error {
	return c.set("close", func() {
		c.writeClosed = true
		c.stream.CloseWrite()
		c.writer.wake()
	})
}

// CloseRead ends the reading side, as TCP's does on Linux: Read returns io.EOF where it would wait.
func (c *Conn) CloseRead() error {
	return c.set("close", func() {
		c.readClosed = true
		c.reader.wake()
	})
}

// SetNoDelay says whether a small write is sent at once, which is the default. If not, it may
// wait for up to about a millisecond, to share its packet with others.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.set("set", func() { c.mayDelay = !noDelay })
}

// SetReadBuffer sets the connection's window, within 4 KiB and 32 MiB. It does not take
// back room that the peer has been given.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.set("set", func() { c.stream.SetWindow(uint64(min(max(bytes, 4<<10), mux.MaxWindow))) })
}

// LocalAddr returns a *net.TCPAddr. On the side that accepted, it is the address that was dialled.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns a *net.TCPAddr. On the side that accepted, each connection has its
// own. Its port is a number that the two sides have agreed on, and not a socket's.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Peer returns the other side's handle at the transport's endpoint. It names the
// connection's session, and ends with that.
func (c *Conn) Peer() av.Addr {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.session.Peer()
}

// opError wraps any error but nil and io.EOF.
func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // Only io.EOF itself goes unwrapped.
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// connError returns what a connection reports for an error of its stream.
func connError(err error) error {
	switch {
	case err == nil || err == io.EOF: //nolint:errorlint // A stream does not wrap it.
		return err
	case errors.Is(err, net.ErrClosed):
		return net.ErrClosed
	}
	return &failure{syscall.ECONNRESET, err}
}
