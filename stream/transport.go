package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd"
)

// A Transport owns one endpoint, which both dials and accepts. All its methods
// are safe for concurrent use.
type Transport struct {
	endpoint    *rxd.Endpoint
	host        session.Host
	peerTimeout time.Duration
	losses      *lossLog
	life        context.Context // It ends when the endpoint has closed or its link has failed.
	end         context.CancelCauseFunc

	// These are for a transport that Listen or Dial has opened.
	lease     *time.Timer
	idle      time.Duration
	holdsPort atomic.Bool // the listener has closed, and the port could not be vacated

	mu       sync.Mutex // It is taken under an engine's lock, and never the other way round.
	listener *listener  // the latest, which may have closed
	users    int        // the listener, and the connections that are not done
	closing  bool
}

// defaultPeerTimeout lets a connection outlast a pause or an outage, as TCP's does.
const defaultPeerTimeout = 2 * time.Minute

// Open returns a transport on a new endpoint. The default of cfg.PeerTimeout is two minutes.
func Open(cfg rxd.Config) (*Transport, error) {
	t := newTransport()
	if err := t.open(cfg); err != nil {
		return nil, fmt.Errorf("stream: %w", err)
	}
	return t, nil
}

func newTransport() *Transport {
	t := &Transport{losses: new(lossLog)}
	t.life, t.end = context.WithCancelCause(context.Background())
	return t
}

func (t *Transport) open(cfg rxd.Config) (err error) {
	if cfg.Wire != rxd.Native {
		return fmt.Errorf("open: Config.Wire is %v, and streams need the native wire", cfg.Wire)
	}
	// Both windows start shut, so a dial holds no bytes until it has been answered.
	layer := &session.Layer{
		Driver: cfg.Driver, Service: wire.Connections, Rules: mux.Rules{AwaitsEnds: true, NotifiesLate: true}, Stopped: t.end,
		Attach: func(s session.Session) mux.Acceptor { return &acceptor{transport: t, session: s} },
	}
	cfg.Driver = layer
	cfg.PeerTimeout = cmp.Or(cfg.PeerTimeout, defaultPeerTimeout)
	t.peerTimeout = cfg.PeerTimeout
	t.endpoint, err = rxd.Open(cfg)
	t.host = layer.Host
	return err
}

// Endpoint returns the transport's endpoint, for its address, its statistics and
// any operation of package rxd.
func (t *Transport) Endpoint() *rxd.Endpoint { return t.endpoint }

func (t *Transport) addr() net.Addr { return net.TCPAddrFromAddrPort(t.endpoint.LocalAddr()) }

// acquire counts a new user, unless the transport is closing.
func (t *Transport) acquire() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing || t.life.Err() != nil {
		return false
	}
	t.users++
	return true
}

// release takes a user away, and reports whether that was the last.
func (t *Transport) release() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.users--
	if t.users == 0 && t.lease != nil && !t.closing {
		t.lease.Reset(t.idle)
	}
	return t.users == 0
}

// refuseNew ends dialling and accepting.
func (t *Transport) refuseNew() {
	t.mu.Lock()
	t.closing = true
	l := t.listener
	t.mu.Unlock()
	if l != nil {
		_ = l.Close() // It may have been closed.
	}
}

// Close closes the transport at once. Its listener and connections fail with
// net.ErrClosed, their peers see a reset, and bytes on their way may be lost.
func (t *Transport) Close() error {
	t.refuseNew()
	err := t.endpoint.Close()
	if errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("stream: close: %w", err)
	}
	return err
}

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
		for _, stream := range slices.Collect(s.Streams().All) {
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
