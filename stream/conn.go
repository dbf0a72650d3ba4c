package stream

import (
	"io"
	"net"
	"os"
	"time"

	"github.com/udpfab/udpfab/av"
)

// A Conn is a connection. It is the net.Conn that Dial and Accept return, and
// behaves as a *net.TCPConn does.
type Conn struct {
	trunk *trunk
	id    uint32

	// The trunk's lock guards the rest.
	reader, writer waiter
	answer         chan error // of a dial, until the peer has answered it

	inbox     inbox
	window    window
	announced bool // the reader has been woken for data, and counts in trunk.woken

	credit      int  // bytes that the peer's window still allows
	toldBlocked bool // the peer knows that the credit has run out
	inLine      bool // the writer is in the outbox's line

	wrote                       bool
	closed, writeClosed         bool
	peerClosed, peerWriteClosed bool
	wroteToClosed               bool  // a Write has come after the peer's Close
	err                         error // why it failed
}

func newConn(k *trunk, id uint32) *Conn {
	c := &Conn{trunk: k, id: id, credit: firstWindow, window: window{size: firstWindow, allowed: firstWindow}}
	c.reader.cond.L, c.writer.cond.L = &k.mu, &k.mu
	return c
}

// Read implements net.Conn. Bytes that arrived before a failure are read before
// it is reported.
func (c *Conn) Read(p []byte) (int, error) {
	c.reader.turn.Lock()
	c.trunk.mu.Lock()
	n, err := c.read(p)
	c.trunk.mu.Unlock()
	c.reader.turn.Unlock()
	return n, c.opError("read", err)
}

func (c *Conn) read(p []byte) (int, error) {
	for {
		switch {
		case c.closed:
			return 0, net.ErrClosed
		case len(p) == 0:
			return 0, nil
		case c.reader.expired():
			return 0, os.ErrDeadlineExceeded
		case c.inbox.size > 0:
			n := c.inbox.take(p)
			c.window.consume(n)
			if c.updateWindow() {
				c.trunk.flush()
			}
			return n, nil
		case c.peerWriteClosed:
			return 0, io.EOF
		case c.err != nil:
			return 0, c.err
		}
		c.reader.sleep()
		if c.announced {
			c.announced = false
			c.trunk.woken--
		}
	}
}

// updateWindow follows a change in what waits to be read, and reports whether it
// has queued a frame.
func (c *Conn) updateWindow() bool {
	grown, empty := &c.trunk.transport.grown, c.inbox.size == 0
	if c.peerWriteClosed || c.err != nil {
		if empty {
			c.window.release(grown)
		}
		return false
	}
	if empty {
		c.window.growIfLimiting(grown)
	}
	if !c.window.worthAMessage() {
		return false
	}
	c.queue(frameWindow, c.window.renew())
	return true
}

func (c *Conn) queue(kind frameKind, value uint32) {
	c.trunk.outbox.add(frame{kind: kind, conn: c.id, value: value})
}

// Write implements net.Conn. It copies p, and blocks only while the peer's
// window or the path is full.
func (c *Conn) Write(p []byte) (int, error) {
	c.writer.turn.Lock()
	c.trunk.mu.Lock()
	n, err := c.write(p)
	c.trunk.outbox.leaveLine(c)
	c.trunk.mu.Unlock()
	c.writer.turn.Unlock()
	return n, c.opError("write", err)
}

func (c *Conn) write(p []byte) (n int, err error) {
	out := &c.trunk.outbox
	for {
		switch {
		case c.closed:
			return n, net.ErrClosed
		case c.writer.expired():
			return n, os.ErrDeadlineExceeded
		case c.writeClosed:
			return n, errWriteClosed
		case c.peerClosed:
			return c.writeToClosed(p, n)
		case c.err != nil:
			return n, c.err
		case len(p) == 0:
			return 0, nil
		case c.credit == 0 && !c.toldBlocked:
			c.toldBlocked = true
			c.queue(frameBlocked, 0)
			c.trunk.flush()
		case c.credit == 0:
			c.writer.sleep()
		case !out.admits(c, len(p)):
			out.joinLine(c)
			c.writer.sleep()
		default:
			n += c.send(p[n:])
			if n == len(p) {
				return n, nil
			}
		}
	}
}

// writeToClosed drops the first write that follows the peer's Close, as TCP
// does. Programs count on it: crypto/tls writes a last record when it closes.
func (c *Conn) writeToClosed(p []byte, written int) (int, error) {
	first := !c.wroteToClosed
	c.wroteToClosed = true
	if first && len(p)-written <= c.credit {
		return len(p), nil
	}
	return written, errPeerClosed
}

// send sends as much of p as there is room for, and returns how much.
func (c *Conn) send(p []byte) int {
	k := c.trunk
	if c.window.worthAFrame() && !c.peerWriteClosed {
		c.queue(frameWindow, c.window.renew())
	}
	n := k.outbox.addData(c.id, p[:min(len(p), c.credit)])
	c.credit -= n
	c.wrote = true
	k.outbox.leaveLine(c)
	k.flushShared()
	return n
}

// CloseWrite ends this side's writing. The peer reads what was written and then
// io.EOF, and can go on writing.
func (c *Conn) CloseWrite() error {
	k := c.trunk
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.writeClosed || c.peerClosed:
		return nil
	case c.err != nil:
		return c.opError("close", c.err)
	}
	c.writeClosed = true
	c.writer.wake()
	c.queue(frameCloseWrite, 0)
	k.flushShared()
	return nil
}

// Close implements net.Conn. It does not wait: what was written goes on being
// delivered for as long as the process and the transport last. See [Shutdown].
func (c *Conn) Close() error {
	k := c.trunk
	k.mu.Lock()
	defer k.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.close(frameClose)
	k.flushShared()
	return nil
}

// drop closes a connection that the program has never seen.
func (c *Conn) drop() {
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	c.close(frameDrop)
	c.trunk.flush()
}

// close queues the connection's last frame, unless the peer has sent its own.
func (c *Conn) close(last frameKind) {
	k := c.trunk
	c.closed = true
	c.inbox = inbox{}
	c.window.release(&k.transport.grown)
	c.reader.close()
	c.writer.close()
	c.answerDial(net.ErrClosed)
	if k.conns[c.id] == c {
		c.queue(last, 0)
		if c.wrote {
			k.undelivered[c.id] = struct{}{}
		}
		k.remove(c)
	}
}

// fail ends a connection whose trunk has ended, or that the peer has dropped.
func (c *Conn) fail(cause error) {
	c.err = connError(cause)
	c.answerDial(cause)
	c.updateWindow()
	c.reader.wake()
	c.writer.wake()
}

func (c *Conn) answerDial(err error) {
	if c.answer != nil {
		c.answer <- err
		c.answer = nil
		c.trunk.dials--
	}
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadlines(t, &c.reader, &c.writer) }

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.reader) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writer) }

func (c *Conn) setDeadlines(t time.Time, waiters ...*waiter) error {
	c.trunk.mu.Lock()
	defer c.trunk.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, w := range waiters {
		w.setDeadline(t)
	}
	return nil
}

// LocalAddr returns a *net.UDPAddr. Connections share their transport's port.
func (c *Conn) LocalAddr() net.Addr { return c.trunk.localAddr() }

// RemoteAddr returns a *net.UDPAddr, which is the same for all connections from
// one transport.
func (c *Conn) RemoteAddr() net.Addr { return c.trunk.remoteAddr }

// Peer returns the handle by which [Transport.Endpoint] knows the other side.
func (c *Conn) Peer() av.Addr { return c.trunk.peer }

func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // io.EOF is never wrapped
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
