package stream

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/rxd"
)

// process has the transports that Listen and Dial have opened.
var process = struct {
	mu      sync.Mutex
	all     map[*Transport]struct{}
	dialers map[hostnet.ID]*Transport
	losses  lossLog
}{all: make(map[*Transport]struct{}), dialers: make(map[hostnet.ID]*Transport)}

// A lease closes a transport of the process once it has had no use for a while.
type lease struct {
	idle   time.Duration
	timer  *time.Timer // The transport's lock guards it.
	closed chan struct{}
	// holdsPort says that the listener has closed, and the port could not be vacated.
	holdsPort atomic.Bool
}

const (
	// dialerIdle is how long a socket and its sessions are kept for the next Dial.
	dialerIdle = 30 * time.Second
	// goodbyeWait is how long closing a listener waits for its port to be free, where that
	// needs its sessions to end. That takes a round trip, and longer only if a peer has died.
	goodbyeWait = 100 * time.Millisecond
)

func newLeased(idle time.Duration) *Transport {
	return newTransport(&process.losses, &lease{idle: idle, closed: make(chan struct{})})
}

func (l *lease) onUnused(t *Transport) {
	if l.timer == nil {
		l.timer = time.AfterFunc(l.idle, t.closeIfUnused)
	} else {
		l.timer.Reset(l.idle)
	}
}

func (t *Transport) closeIfUnused() {
	t.mu.Lock()
	unused := t.users == 0 && !t.closing
	t.closing = t.closing || unused
	t.mu.Unlock()
	if unused {
		ctx, cancel := context.WithTimeout(context.Background(), maxSilence)
		defer cancel()
		_ = t.endLease(ctx) // Nothing is owed, so only a goodbye can fail.
	}
}

// endLease shuts a transport of the process down.
func (t *Transport) endLease(ctx context.Context) error {
	err := t.shutdown(ctx)
	process.mu.Lock()
	defer process.mu.Unlock()
	if _, listed := process.all[t]; listed {
		delete(process.all, t)
		maps.DeleteFunc(process.dialers, func(_ hostnet.ID, dialer *Transport) bool { return dialer == t })
		close(t.lease.closed)
	}
	if errors.Is(err, net.ErrClosed) { // Another call was first.
		return nil
	}
	return err
}

// Listen listens at the UDP address "host:port", with the default settings. Once the
// listener is closed, another can take the port while the connections go on.
// It logs to slog's default logger, as [Dial] does.
func Listen(addr string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), addr)
}

func listen(addr string) (*listener, error) {
	if host, port, err := net.SplitHostPort(addr); err == nil && host == "0.0.0.0" {
		addr = ":" + port // To package net it stands for both families.
	}
	l, err := openListener(addr)
	if !errors.Is(err, syscall.EADDRINUSE) {
		return l, err
	}
	// A system that cannot vacate a port leaves it with the transport of the last listener.
	for _, old := range listenedAt(addr) {
		if l, err := old.listen(); !errors.Is(err, net.ErrClosed) {
			return l, err
		}
		<-old.lease.closed
	}
	return openListener(addr)
}

func openListener(addr string) (*listener, error) {
	t := newLeased(0)
	l, _ := t.listen() // It comes first, so that no dial finds the port without it.
	if err := t.open(rxd.Config{Addr: addr, Logger: defaultLog}); err != nil {
		return nil, err
	}
	process.mu.Lock()
	defer process.mu.Unlock()
	process.all[t] = struct{}{}
	return l, nil
}

// listenedAt returns the transports that Listen has opened at addr, and that still hold the port.
func listenedAt(addr string) (found []*Transport) {
	want, err := net.ResolveUDPAddr("udp", addr)
	if err != nil {
		return nil
	}
	wildcard := want.IP == nil || want.IP.IsUnspecified()
	process.mu.Lock()
	defer process.mu.Unlock()
	for t := range process.all {
		has := net.UDPAddrFromAddrPort(t.endpoint.LocalAddr())
		if has.Port == want.Port && (has.IP.Equal(want.IP) || wildcard && has.IP.IsUnspecified()) && t.lease.holdsPort.Load() {
			found = append(found, t)
		}
	}
	return found
}

// releaseAndHoldPort follows the closing of a listener that Listen has opened, if its port could not be vacated.
func (t *Transport) releaseAndHoldPort() {
	t.lease.holdsPort.Store(true)
	t.release()
	t.mu.Lock()
	unused := t.users == 0
	t.mu.Unlock()
	if unused {
		select {
		case <-t.lease.closed:
		case <-time.After(goodbyeWait):
		}
	}
}

// Dial connects to a listener at "host:port", as [Transport.Dial] does. The connections that
// it makes from one network namespace share a transport with the default settings.
func Dial(ctx context.Context, addr string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, "tcp", addr)
}

// acquireDialer returns the transport for the calling thread's dials. The caller must release it.
func acquireDialer() (*Transport, error) {
	id := hostnet.CurrentID()
	process.mu.Lock()
	defer process.mu.Unlock()
	if t := process.dialers[id]; t != nil && t.acquire() {
		return t, nil
	}
	t := newLeased(dialerIdle)
	t.acquire()
	// It never listens, so nobody has a reason to open a session with it.
	if err := t.open(rxd.Config{Logger: defaultLog, Accept: func(netip.AddrPort) bool { return false }}); err != nil {
		return nil, err
	}
	process.all[t] = struct{}{}
	process.dialers[id] = t
	return t, nil
}

// Shutdown does [Transport.Shutdown] for all that [Listen] and [Dial] have opened. A
// program that closes its connections does not need it. Listen and Dial still work afterwards.
func Shutdown(ctx context.Context) error {
	process.mu.Lock()
	all := slices.Collect(maps.Keys(process.all))
	process.mu.Unlock()

	errs := make([]error, len(all))
	var wg sync.WaitGroup
	for i, t := range all {
		wg.Go(func() { errs[i] = t.endLease(ctx) })
	}
	wg.Wait()
	return shutdownError(append(errs, process.losses.take())...)
}
