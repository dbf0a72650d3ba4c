package stream

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/rxd"
)

// process has the transports that Listen and Dial have opened.
var process struct {
	all     sync.Map // for each *Transport, the hostnet.ID of its network namespace
	losses  lossLog
	dialing sync.Mutex // It keeps two dials from each opening a transport.
}

const (
	// dialerIdle is how long a socket and its sessions are kept for the next Dial.
	dialerIdle = 30 * time.Second
	// goodbyeWait is how long closing a listener waits for its port to be free, where that
	// needs its sessions to end. That takes a round trip, and longer only if a peer has died.
	goodbyeWait = 100 * time.Millisecond
)

// leasedHere returns the transports of the process in the calling thread's namespace.
func leasedHere() (found []*Transport) {
	here := hostnet.CurrentID()
	for t, namespace := range process.all.Range {
		if namespace == here {
			found = append(found, t.(*Transport))
		}
	}
	return found
}

// openLeased opens t, which has its first user, as a transport of the process. It closes once it has had none for t.idle.
func (t *Transport) openLeased(cfg rxd.Config) error {
	cfg.Logger = defaultLog
	t.losses = &process.losses
	t.lease = time.AfterFunc(t.idle, t.closeIfUnused)
	if err := t.open(cfg); err != nil {
		return err
	}
	process.all.Store(t, hostnet.CurrentID())
	context.AfterFunc(t.life, func() { process.all.Delete(t) })
	return nil
}

func (t *Transport) closeIfUnused() {
	t.mu.Lock()
	unused := t.users == 0 && !t.closing
	t.closing = t.closing || unused
	t.mu.Unlock()
	if unused {
		ctx, cancel := context.WithTimeout(context.Background(), longPatience)
		defer cancel()
		_ = t.endpoint.Shutdown(ctx) // Nothing is owed, so only a goodbye can fail.
	}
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
	// A system that cannot vacate a port leaves it with the transport of the last listener.
	for _, old := range leasedHere() {
		if old.holdsPort.Load() && old.isAt(addr) {
			if l, err := old.listen(); !errors.Is(err, net.ErrClosed) {
				return l, err
			}
			_ = old.endpoint.Close() // It had only goodbyes left to say.
		}
	}
	t := newTransport()
	l, _ := t.listen() // It comes first, so that no dial finds the port without it.
	return l, t.openLeased(rxd.Config{Addr: addr})
}

func (t *Transport) isAt(addr string) bool {
	has := net.UDPAddrFromAddrPort(t.endpoint.LocalAddr())
	want, err := net.ResolveUDPAddr("udp", addr)
	return err == nil && has.Port == want.Port && (has.IP.Equal(want.IP) || has.IP.IsUnspecified() && (want.IP == nil || want.IP.IsUnspecified()))
}

// Dial connects to a listener at "host:port", as [Transport.Dial] does. The connections that
// it makes from one network namespace share a transport with the default settings.
func Dial(ctx context.Context, addr string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, "tcp", addr)
}

// acquireDialer returns the transport for the calling thread's dials. The caller must release it.
func acquireDialer() (*Transport, error) {
	process.dialing.Lock()
	defer process.dialing.Unlock()
	for _, t := range leasedHere() {
		if t.idle == dialerIdle && t.acquire() {
			return t, nil
		}
	}
	t := newTransport()
	t.idle = dialerIdle
	t.acquire()
	// It never listens, so nobody has a reason to open a session with it.
	return t, t.openLeased(rxd.Config{Accept: func(netip.AddrPort) bool { return false }})
}

// Shutdown does [Transport.Shutdown] for all that [Listen] and [Dial] have opened. A
// program that closes its connections does not need it. Listen and Dial still work afterwards.
func Shutdown(ctx context.Context) error {
	var failures lossLog
	var wg sync.WaitGroup
	for t := range process.all.Range {
		wg.Go(func() {
			if err := t.(*Transport).shutdown(ctx); err != nil && !errors.Is(err, net.ErrClosed) { // With that, another call was first.
				failures.add(err)
			}
		})
	}
	wg.Wait()
	return shutdownError(failures.take(), process.losses.take())
}
