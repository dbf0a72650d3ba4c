package stream

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"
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
	lease       *lease        // nil unless Listen or Dial has opened it
	unused      chan struct{} // It gets a token whenever users falls to zero.

	mu          sync.Mutex // It is taken under an engine's lock, and never the other way round.
	listener    *listener
	hasListened bool
	users       int // the listener, and the connections that are not done
	closing     bool
}

// defaultPeerTimeout lets a connection outlast a pause or an outage, as TCP's does.
const defaultPeerTimeout = 2 * time.Minute

// Open returns a transport on a new endpoint. The default of cfg.PeerTimeout is two minutes.
func Open(cfg rxd.Config) (*Transport, error) {
	t := newTransport(new(lossLog), nil)
	if err := t.open(cfg); err != nil {
		return nil, fmt.Errorf("stream: %w", err)
	}
	return t, nil
}

func newTransport(losses *lossLog, l *lease) *Transport {
	return &Transport{losses: losses, lease: l, unused: make(chan struct{}, 1)}
}

func (t *Transport) open(cfg rxd.Config) (err error) {
	if cfg.Wire != rxd.Native {
		return fmt.Errorf("open: Config.Wire is %v, and streams need the native wire", cfg.Wire)
	}
	// Both windows start shut, so a dial holds no bytes until it has been answered.
	layer := &session.Layer{
		Driver: cfg.Driver, Service: wire.Connections, Rules: mux.Rules{AwaitsEnds: true},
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

// acquire counts a new connection, unless the transport is closing.
func (t *Transport) acquire() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closing {
		t.users++
	}
	return !t.closing
}

// admit is acquire for a peer's dial. It returns the listener, or else why there is none.
func (t *Transport) admit() (*listener, wire.CloseCode) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.listener != nil:
		t.users++
		return t.listener, wire.CloseClean
	case t.hasListened:
		return nil, wire.CloseDraining
	}
	return nil, wire.CloseNoListener
}

// release undoes acquire or admit.
func (t *Transport) release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.users--
	if t.users > 0 {
		return
	}
	select {
	case t.unused <- struct{}{}:
	default:
	}
	if t.lease != nil && !t.closing {
		t.lease.onUnused(t)
	}
}

// stopListening follows the closing of the listener.
func (t *Transport) stopListening() {
	t.mu.Lock()
	t.listener = nil
	closing := t.closing
	t.mu.Unlock()
	vacated := !closing && t.host.Vacate() == nil
	if t.lease != nil && !closing && !vacated {
		t.releaseAndHoldPort()
	} else {
		t.release()
	}
}

// refuseNew ends dialling and accepting.
func (t *Transport) refuseNew() {
	t.mu.Lock()
	t.closing = true
	l := t.listener
	t.mu.Unlock()
	if l != nil {
		l.close()
	}
}

// eachConn calls f for each connection that is still open, under its engine's lock.
func (t *Transport) eachConn(f func(*Conn)) {
	for s := range t.host.Sessions {
		var open []*Conn
		for stream := range s.Streams().All {
			if c, ok := stream.Owner().(*connEvents); ok && !c.closed.Load() {
				open = append(open, (*Conn)(c))
			}
		}
		for _, c := range open {
			f(c)
		}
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
