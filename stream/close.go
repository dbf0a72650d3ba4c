package stream

import (
	"context"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/internal/wire"
)

// Programs also call Close to give up on a peer that answers nothing, and TCP does not hold them up then.
const (
	// maxSilence is how long Close waits for such a peer.
	maxSilence = 2 * time.Second
	// A program that has waited for an answer for gaveUpAfter, and has not had even an ack, has given up.
	gaveUpAfter = 100 * time.Millisecond
)

// An ending is what a connection needs in order to close.
type ending struct {
	linger   time.Duration    // what SetLinger was given; negative: the default
	alert    uint64           // the size of the last write, if that was a TLS alert
	wroteAt  clock.Instant    // the last write but for that
	aborted  bool             // the program has asked to drop what is left
	byClose  bool             // the program has called Close, which reports any loss
	closer   *progress.Waiter // of a Close that waits
	returned chan struct{}    // closed when that Close returns
	loss     error            // once the stream is done, or its session has ended
}

// noteWrite recognizes the record with which TLS ends a connection. Both sides send
// one, so the second often finds that the first has closed. It is no data of the
// program's, and tls.Conn.Close would otherwise fail where it does not on TCP.
func (e *ending) noteWrite(p []byte, now clock.Instant) {
	const alert, encrypted, headerLen, encryptedAlertLen = 21, 23, 5, 19
	e.alert = 0
	if len(p) > headerLen && p[1] == 3 && int(p[3])<<8|int(p[4]) == len(p)-headerLen &&
		(p[0] == alert || p[0] == encrypted && len(p) == headerLen+encryptedAlertLen) {
		e.alert = uint64(len(p))
	} else {
		e.wroteAt = now
	}
}

// SetLinger says how Close treats bytes that the peer does not hold yet. With zero it drops
// them and resets the connection. With more, it waits for them for up to so many seconds,
// even if the peer is silent. A negative value restores the default.
func (c *Conn) SetLinger(sec int) error {
	return c.set("set", func() { c.ending.linger = time.Duration(min(sec, 1<<30)) * time.Second })
}

// Close closes the connection, and blocked calls fail at once. It returns when the peer's
// process holds all that was written, so this one may then exit. Otherwise it returns an
// error that says how many bytes the peer lacks.
//
// It gives up once the peer has been silent for two seconds, or at once if the program has
// itself waited for that peer in vain, and after PeerTimeout in any case. Delivery then
// goes on for as long as the process does, and [Shutdown] waits for it.
// If bytes have arrived and are unread, the peer gets a reset in place of io.EOF.
func (c *Conn) Close() error {
	c.engine.Lock()
	defer c.engine.UnlockNow()
	if c.closed.Load() {
		c.awaitFirstClose()
		return c.opError("close", net.ErrClosed)
	}
	gaveUp := c.hasGivenUp()
	c.ending.byClose = true
	c.close()
	if c.stream.Unacked() > 0 && !gaveUp {
		c.ending.returned = make(chan struct{})
		defer close(c.ending.returned)
		return c.opError("close", c.awaitDelivery())
	}
	return c.opError("close", c.findLoss())
}

// awaitFirstClose holds a second Close until the first has returned, since its caller may be the one
// that exits, as after http.Server.Shutdown. It releases the lock meanwhile.
func (c *Conn) awaitFirstClose() {
	if returned := c.ending.returned; returned != nil {
		c.engine.Unlock()
		<-returned
		c.engine.Lock()
	}
}

// hasGivenUp reports whether Close comes because the peer has not answered what was last written.
func (c *Conn) hasGivenUp() bool {
	waited := c.reader.waiting.Load() || c.reader.isOverdue() || c.writer.isOverdue() && c.ending.alert == 0
	return waited && c.ending.linger < 0 && min(c.session.Unanswered(), clock.Now().Sub(c.ending.wroteAt)) >= gaveUpAfter
}

// close begins to end the connection.
func (c *Conn) close() {
	if c.ending.linger == 0 {
		c.drop(wire.CloseReset)
		return
	}
	c.endCalls()
	c.stream.Close()
}

// drop resets or refuses the connection, unless it has been closed.
func (c *Conn) drop(code wire.CloseCode) {
	if c.closed.Load() {
		return
	}
	if c.waitsIn != nil {
		c.waitsIn.forget(c)
	}
	c.endCalls()
	c.ending.aborted = true
	c.stream.Abort(code)
}

func (c *Conn) endCalls() {
	c.closed.Store(true)
	c.reader.end()
	c.writer.end()
}

// awaitDelivery waits for the stream to be done. It releases the lock meanwhile.
func (c *Conn) awaitDelivery() error {
	giveUpAt := time.Now().Add(c.transport.peerTimeout)
	if c.ending.linger > 0 {
		giveUpAt = time.Now().Add(c.ending.linger)
	}
	for c.stream != nil {
		wait := time.Until(giveUpAt)
		if c.ending.linger < 0 {
			wait = min(wait, c.patience()-c.session.Unanswered())
		}
		if wait <= 0 {
			return c.findLoss()
		}
		closer := new(progress.Waiter)
		c.ending.closer = closer
		c.engine.UnlockNow()
		ctx, cancel := context.WithTimeout(context.Background(), wait)
		_ = c.engine.Wait(ctx, closer) // The loop looks at the time.
		cancel()
		c.engine.Lock()
		c.wakeCloser()
	}
	return c.ending.loss
}

// patience returns how long Close waits for a peer that is silent.
func (c *Conn) patience() time.Duration {
	if c.stream.Undelivered() <= c.ending.alert {
		return gaveUpAfter
	}
	return maxSilence
}

func (c *Conn) wakeCloser() {
	if w := c.ending.closer; w != nil {
		c.ending.closer = nil
		w.Finish()
	}
}

// findLoss returns an error if the peer is not known to hold all that was written.
func (c *Conn) findLoss() error {
	missing := c.stream.Undelivered()
	if missing <= c.ending.alert || c.ending.aborted {
		return nil
	}
	var cause error
	switch _, peerClosed := c.stream.PeerClosed(); {
	case peerClosed:
		cause = errPeerClosed
	case c.stream.Err() != nil:
		cause = connError(c.stream.Err())
	default:
		cause = &failure{syscall.ETIMEDOUT, errStillOwed}
	}
	return &lossError{missing, cause}
}

// A lossError says that some of a connection's bytes may not have arrived.
type lossError struct {
	bytes uint64
	cause error
}

func (e *lossError) Error() string {
	return fmt.Sprintf("the peer has not confirmed the last %d bytes: %v", e.bytes, e.cause)
}

func (e *lossError) Unwrap() error { return e.cause }

// recordLoss follows the end of all delivery, and keeps any loss for Shutdown. Where both
// programs have called Close, the bytes that crossed were not wanted: many protocols end so.
func (c *Conn) recordLoss() {
	if c.ending.loss != nil {
		return
	}
	c.ending.loss = c.findLoss()
	_, peerClosed := c.stream.PeerClosed()
	if c.ending.loss != nil && (!peerClosed || !c.ending.byClose) {
		c.transport.losses.add(c.opError("close", c.ending.loss))
	}
}

// finish lets go of a stream that is done.
func (c *Conn) finish() {
	c.stream = nil
	labels.free(c.label)
	c.wakeCloser()
	c.transport.release()
}
