package stream

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
)

// A lossLog remembers the connections that have ended with bytes undelivered.
type lossLog struct {
	mu    sync.Mutex
	first []error
	more  int
}

const maxLossesNamed = 8

func (l *lossLog) add(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.first) < maxLossesNamed {
		l.first = append(l.first, err)
	} else {
		l.more++
	}
}

// take returns the losses since it was last called.
func (l *lossLog) take() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	errs := l.first
	if l.more > 0 {
		errs = append(errs, fmt.Errorf("and %d more connections like those", l.more))
	}
	l.first = nil
	l.more = 0
	return errors.Join(errs...)
}

// Shutdown closes the listener and every connection, waits until the peers hold all that
// was written, and closes the transport. If ctx ends first, it closes at once. Its error
// names the connections whose bytes did not all arrive, those that were closed earlier too.
func (t *Transport) Shutdown(ctx context.Context) error {
	return shutdownError(t.shutdown(ctx), t.losses.take())
}

func shutdownError(errs ...error) error {
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("stream: shutdown: %w", err)
	}
	return nil
}

func (t *Transport) shutdown(ctx context.Context) error {
	t.refuseNew()
	t.eachConn(func(c *Conn) {
		if c.local == nil { // Its dial has not been answered.
			c.drop(wire.CloseDraining)
		} else {
			c.close()
		}
	})
	look := time.NewTicker(maxSilence / 20)
	defer look.Stop()
	for ctx.Err() == nil && t.isDelivering() {
		select {
		case <-t.unused:
		case <-look.C:
		case <-ctx.Done():
		}
	}
	return t.endpoint.Shutdown(ctx)
}

// isDelivering reports whether a connection is not done. It gives up on a silent
// peer that lacks nothing but the news that its connections have closed.
func (t *Transport) isDelivering() (delivering bool) {
	for s := range t.host.Sessions {
		switch {
		case s.Streams().Len() == 0:
		case s.Unanswered() >= maxSilence && !isOwedBytes(s):
			s.Abort()
		default:
			delivering = true
		}
	}
	return delivering
}

func isOwedBytes(s session.Session) bool {
	for stream := range s.Streams().All {
		if stream.Unacked() > 0 {
			return true
		}
	}
	return false
}
