package stream

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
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
	closing        sync.WaitGroup // the first Close

	// The engine's lock guards the rest.
	stream      *mux.Stream // nil once it is done
	stopWaiting func()      // takes a dial out of those that wait for the listener; may be nil
	got         int         // by the Read that has just been woken
	readClosed  bool
	writeClosed bool
	mayDelay    bool

	wroteAt clock.Instant // of the last write that was no alert
	alert   uint64        // the size of the last write, if that was TLS's closing alert
	linger  time.Duration // what SetLinger was given; negative: the default
	byClose bool          // the program has called Close, which reports any loss
	closer  session.Seat
	loss    error // once the stream is done, or its session has ended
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
	c := &Conn{transport: t, session: s, engine: s.Engine(), linger: -1}
	c.reader.conn = c
	c.writer.conn = c
	return c
}

// onAnswered completes a connection whose dial has been answered.
func (c *Conn) onAnswered(side observe.Side, local, remote *net.TCPAddr) {
	c.local = local
	c.remote = remote
	c.tls = c.session.TLS()
	c.engine.Counts().Connections[side]++
}

// Read implements net.Conn. Bytes that arrived before a failure are read before it is reported.
func (c *Conn) Read(p []byte) (int, error) {
	c.reader.Turn.Lock()
	defer c.reader.Turn.Unlock()
	for {
		c.engine.Lock()
		n, err := c.tryRead(p)
		if n > 0 || err != nil || len(p) == 0 {
			c.engine.Unlock()
			return n, c.opError("read", err)
		}
		c.stream.Post(p)
		c.reader.wait(context.Background())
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
	c.writer.Turn.Lock()
	defer c.writer.Turn.Unlock()
	now := clock.Now()
	for {
		c.engine.Lock()
		if n == 0 && c.label.number == 0 && now.Sub(c.wroteAt) > checkAfter {
			c.checkServer()
		}
		room, err := c.room()
		if err != nil {
			c.engine.Unlock()
			return n, c.opError("write", err)
		}
		if room == 0 && len(p) > 0 {
			c.stream.Widen(crossedWindow)
			c.writer.wait(context.Background())
			continue
		}
		// A long write lets go of the lock now and then.
		part := p[n:][:min(len(p)-n, room, firstWindow)]
		c.stream.Write(part)
		c.noteWrite(part, now)
		n += len(part)
		c.unlockAfterWrite()
		if n == len(p) {
			return n, nil
		}
	}
}

// checkServer asks a server that has been quiet whether it is still there. A kernel would have
// reset the connection when its process died. A program that learns of that before it has written
// anything can safely try again, as net/http does. A server that is only slow gets the bytes all the same.
func (c *Conn) checkServer() {
	if room, _ := c.room(); room == 0 || c.stream.Abandoned() || !c.session.IsQuiet() {
		return
	}
	c.stream.Ping()
	ctx, cancel := context.WithTimeout(context.Background(), checkWait)
	defer cancel()
	c.writer.wait(ctx)
	c.engine.Lock()
	c.writer.Wake()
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

// connEvents is a Conn as its stream sees it.
type connEvents Conn

// Changed implements mux.Owner. It wakes the calls that can go on.
func (ev *connEvents) Changed() {
	c := (*Conn)(ev)
	if c.stream.Done() || c.stream.Err() != nil {
		c.recordLoss()
	}
	if c.stream.Posted() > 0 || c.stream.ReadErr() != nil {
		c.reader.wake()
	}
	switch {
	case c.stream.Done():
		c.stream = nil
		labels.free(c.label)
		c.closer.Wake()
		c.transport.release()
	case c.stopWaiting != nil && c.stream.Abandoned():
		c.drop(wire.CloseReset)
	case !c.writer.IsTaken():
	case c.stream.Room() > 0 || c.stream.Abandoned():
		c.writer.wake()
	default:
		c.stream.Widen(crossedWindow)
	}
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

// PeerTLS describes the handshake in which the other side of c proved its
// certificate, for as long as you keep c. It reports false if c is not from this
// package, if the transport has no Config.TLS, or if it has dialled itself.
func PeerTLS(c net.Conn) (tls.ConnectionState, bool) {
	if conn, ok := c.(*Conn); ok && conn.tls != nil {
		return *conn.tls, true
	}
	return tls.ConnectionState{}, false
}

// PeerTLS is the package's PeerTLS.
func (c *Conn) PeerTLS() (tls.ConnectionState, bool) { return PeerTLS(c) }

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
