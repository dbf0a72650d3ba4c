package stream

import (
	"context"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/wire"
)

// How long Close waits for a peer that is silent.
const (
	longPatience = 2 * time.Second
	// Programs also call Close to give up on a peer that answers nothing, and TCP does not hold them up then.
	shortPatience = 100 * time.Millisecond
)

// noteWrite recognizes the record with which TLS ends a connection. Both sides send
// one, so the second often finds that the first has closed. It is no data of the
// program's, and tls.Conn.Close would otherwise fail where it does not on TCP.
func (c *Conn) noteWrite(p []byte, now clock.Instant) {
	const alert, encrypted, headerLen, encryptedAlertLen = 21, 23, 5, 19
	c.alert = 0
	if len(p) > headerLen && p[1] == 3 && int(p[3])<<8|int(p[4]) == len(p)-headerLen &&
		(p[0] == alert || p[0] == encrypted && len(p) == headerLen+encryptedAlertLen) {
		c.alert = uint64(len(p))
	} else {
		c.wroteAt = now
	}
}

// SetLinger says how Close treats bytes that the peer does not hold yet. With zero it drops
// them and resets the connection. With more, it waits for them for up to so many seconds,
// even if the peer is silent. A negative value restores the default.
func (c *Conn) SetLinger(sec int) error {
	return c.set("set", func() { c.linger = time.Duration(min(sec, 1<<30)) * time.Second })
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
	if c.closed.Load() {
		c.engine.Unlock()
		c.closing.Wait() // This caller may be the one that exits, as after http.Server.Shutdown.
		return c.opError("close", net.ErrClosed)
	}
	c.closing.Add(1)
	defer c.closing.Done()
	defer c.engine.UnlockNow()
	c.byClose = true
	patience, limit := c.patience()
	c.close()
	return c.opError("close", c.awaitDelivery(patience, limit))
}

// close begins to end the connection.
func (c *Conn) close() {
	switch {
	case c.closed.Load():
	case c.local == nil: // Its dial has not been answered.
		c.drop(wire.CloseDraining)
	case c.linger == 0:
		c.drop(wire.CloseReset)
	default:
		c.endCalls()
		c.stream.Close()
	}
}

// patience returns for how long Close lets the peer be silent, and for how long it waits in all.
// The first is short unless the program counts on the peer for some bytes. It does not if the peer holds
// them all, or if the program has waited in vain for an answer to the last of them.
func (c *Conn) patience() (silence, limit time.Duration) {
	waited := c.reader.IsTaken() || c.reader.isOverdue() || c.writer.isOverdue() && c.alert == 0
	inVain := min(c.session.Unanswered(), clock.Now().Sub(c.wroteAt)) >= shortPatience
	switch {
	case c.linger > 0:
		return math.MaxInt64, c.linger
	case !c.isOwing() || waited && inVain:
		return shortPatience, c.transport.peerTimeout
	}
	return longPatience, c.transport.peerTimeout
}

// isOwing reports whether the peer is not known to hold all of the program's bytes.
func (c *Conn) isOwing() bool { return c.stream.Undelivered() > c.alert }

// awaitDelivery waits for the stream to be done, unless it has no bytes left. It releases the lock meanwhile.
func (c *Conn) awaitDelivery(patience, limit time.Duration) error {
	if c.stream.Unacked() == 0 {
		return c.findLoss()
	}
	for began := time.Now(); c.stream != nil; {
		wait := min(patience-c.session.Unanswered(), limit-time.Since(began))
		if wait <= 0 {
			return c.findLoss()
		}
		ctx, cancel := context.WithTimeout(context.Background(), wait)
		c.closer.Wait(ctx, c.engine)
		cancel()
	}
	return c.loss
}

// drop resets or refuses the connection, unless it has been closed. What was written is then no loss.
func (c *Conn) drop(code wire.CloseCode) {
	if c.closed.Load() {
		return
	}
	if c.stopWaiting != nil {
		c.stopWaiting()
	}
	c.linger = 0
	c.endCalls()
	c.stream.Abort(code)
}

func (c *Conn) endCalls() {
	c.closed.Store(true)
	for _, d := range []*direction{&c.reader, &c.writer} {
		d.wake()
		if d.timer != nil {
			d.timer.Stop()
		}
	}
}

// findLoss returns an error if the peer is not known to hold all that was written.
func (c *Conn) findLoss() error {
	if !c.isOwing() || c.linger == 0 && c.closed.Load() {
		return nil
	}
	var cause error = errStillOwed
	if _, peerClosed := c.stream.PeerClosed(); peerClosed {
		cause = errPeerClosed
	} else if err := c.stream.Err(); err != nil {
		cause = connError(err)
	}
	return fmt.Errorf("the peer has not confirmed the last %d bytes: %w", c.stream.Undelivered(), cause)
}

// recordLoss follows the end of all delivery, and keeps any loss for Shutdown. Where both
// programs have called Close, the bytes that crossed were not wanted: many protocols end so.
func (c *Conn) recordLoss() {
	if c.loss != nil {
		return
	}
	c.loss = c.findLoss()
	_, peerClosed := c.stream.PeerClosed()
	if c.loss != nil && (!peerClosed || !c.byClose) {
		c.transport.losses.add(c.opError("close", c.loss))
	}
}
