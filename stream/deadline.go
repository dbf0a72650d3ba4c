package stream

import (
	"cmp"
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/session"
)

// A direction is the reading or the writing side of a connection: its one blocked
// call, and its deadline. Programs move deadlines all the time, so that takes no
// lock and touches no timer unless a call is blocked.
type direction struct {
	session.Seat
	conn     *Conn
	deadline atomic.Int64 // a clock.Instant; zero: none

	// The engine's lock guards these. The timer may be due before the deadline, but not after.
	timer   *time.Timer
	timerAt clock.Instant // zero: it is not set
}

func (d *direction) isOverdue() bool {
	at := clock.Instant(d.deadline.Load())
	return at != 0 && at <= clock.Now()
}

// wait is a Seat's Take and Sleep, and also ends at the deadline.
func (d *direction) wait(ctx context.Context) {
	d.Take()
	d.watchDeadline()
	d.Sleep(ctx, d.conn.engine)
}

// wake ends the wait, if there is one. A reader gets its buffer back.
func (d *direction) wake() {
	if c := d.conn; d == &c.reader && d.IsTaken() {
		c.got = c.stream.Unpost()
	}
	d.Wake()
}

// watchDeadline sees to it that a blocked call is woken in time.
func (d *direction) watchDeadline() {
	at := clock.Instant(d.deadline.Load())
	if at == 0 || !d.IsTaken() {
		return
	}
	switch wait := at.Sub(clock.Now()); {
	case wait <= 0:
		d.wake()
	case d.timer == nil:
		d.timer = time.AfterFunc(wait, d.onTimer)
		d.timerAt = at
	case d.timerAt == 0 || at < d.timerAt:
		d.timer.Reset(wait)
		d.timerAt = at
	}
}

func (d *direction) onTimer() {
	d.conn.engine.Lock()
	defer d.conn.engine.Unlock()
	d.timerAt = 0
	d.watchDeadline()
}

// farAway is as good as never, and keeps deadlines from overflowing.
const farAway = 100 * 365 * 24 * time.Hour

func (d *direction) setDeadline(t time.Time) error {
	c := d.conn
	if c.closed.Load() {
		return c.opError("set", net.ErrClosed)
	}
	var at clock.Instant
	if !t.IsZero() {
		at = clock.Now().Add(min(max(time.Until(t), -time.Second), farAway))
	}
	d.deadline.Store(int64(at))
	if at != 0 && d.IsTaken() {
		c.engine.Lock()
		d.watchDeadline()
		c.engine.Unlock()
	}
	return nil
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	return cmp.Or(c.reader.setDeadline(t), c.writer.setDeadline(t))
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.reader.setDeadline(t) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.writer.setDeadline(t) }
