package stream

import (
	"context"
	"log/slog"
	"sync"

	"github.com/udpfab/udpfab/internal/observe"
)

// Describe implements observe.Describer.
func (ev *connEvents) Describe(d *observe.Stream) {
	d.Kind, d.Local, d.Remote = observe.KindConnection, ev.local.AddrPort(), ev.remote.AddrPort()
	if ev.local == nil {
		d.Local, d.Remote = ev.session.Addrs()
	}
	switch {
	case ev.closed.Load():
		d.State = observe.Closing
	case ev.local == nil:
		d.State = observe.Opening
	case ev.stream.Abandoned() || ev.stream.ReadErr() != nil:
		d.State = "peer-closed"
	default:
		d.State = "open"
	}
}

// defaultLog is the log of the transports that Listen and Dial open. It passes records to whatever
// is then slog's default logger. That happens on another goroutine, because endpoints log under
// their lock, and the program's handler may block or may itself write to a connection.
var defaultLog = slog.New(&logRelay{records: make(chan slog.Record, 256)})

type logRelay struct {
	records chan slog.Record
	turn    sync.Mutex // It keeps them in order.
}

func (*logRelay) Enabled(ctx context.Context, level slog.Level) bool {
	return slog.Default().Enabled(ctx, level)
}

// Handle drops a record if the handler is too far behind.
func (l *logRelay) Handle(ctx context.Context, r slog.Record) error {
	select {
	case l.records <- r.Clone():
		go func() {
			l.turn.Lock()
			defer l.turn.Unlock()
			_ = slog.Default().Handler().Handle(ctx, <-l.records) // A Logger ignores this error too.
		}()
	default:
	}
	return nil
}

func (*logRelay) WithAttrs(attrs []slog.Attr) slog.Handler {
	return slog.Default().Handler().WithAttrs(attrs)
}
func (*logRelay) WithGroup(name string) slog.Handler { return slog.Default().Handler().WithGroup(name) }
