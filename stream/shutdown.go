package stream

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/udpfab/udpfab/internal/session"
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
	for s := range t.host.Sessions {
		for stream := range s.Streams().All {
			if c, ok := stream.Owner.(*connEvents); ok {
				(*Conn)(c).close()
			}
		}
	}
	session.Await(ctx, t.hasDelivered)
	return t.endpoint.Shutdown(ctx)
}

// hasDelivered reports whether every connection is done. It gives up on a silent
// peer that lacks nothing but the news that its connections have closed.
func (t *Transport) hasDelivered() bool {
	for s := range t.host.Sessions {
		for stream := range s.Streams().All {
			if stream.Unacked() > 0 || s.Unanswered() < longPatience {
				return false
			}
		}
		if s.Streams().Len() > 0 {
			s.Abort()
		}
	}
	return true
}
