package stream

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// process has the transports that Listen and Dial have opened.
var process = struct {
	mu     sync.Mutex
	dialer *Transport
	all    map[*Transport]struct{}
}{all: make(map[*Transport]struct{})}

// goodbyeWait is how long closing a listener waits for its port to be free. That
// takes a round trip, and longer only if a peer has died.
const goodbyeWait = 100 * time.Millisecond

// Listen listens at the UDP address "host:port", with the default settings. The
// port stays in use until the listener and all its connections have closed, but
// this process can listen there again at once.
func Listen(addr string) (net.Listener, error) {
	t, err := Open(rxd.Config{Addr: addr})
	if errors.Is(err, syscall.EADDRINUSE) {
		if old := listenedAt(addr); old != nil {
			ln, listenErr := old.listen(true)
			if !errors.Is(listenErr, net.ErrClosed) {
				return ln, listenErr
			}
			<-old.done
		}
		t, err = Open(rxd.Config{Addr: addr})
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	process.mu.Lock()
	defer process.mu.Unlock()
	register(t)
	return t.listen(true)
}

// register keeps t for Shutdown. The caller holds process.mu.
func register(t *Transport) {
	maps.DeleteFunc(process.all, func(t *Transport, _ struct{}) bool { return t.isDone() })
	process.all[t] = struct{}{}
}

func (t *Transport) isDone() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

// listenedAt returns the transport that Listen has opened at addr, or nil.
func listenedAt(addr string) *Transport {
	want, err := net.ResolveUDPAddr("udp", addr)
	if err != nil {
		return nil
	}
	wildcard := want.IP == nil || want.IP.IsUnspecified()
	process.mu.Lock()
	defer process.mu.Unlock()
	for t := range process.all {
		has := net.UDPAddrFromAddrPort(t.endpoint.LocalAddr())
		same := has.Port == want.Port && (has.IP.Equal(want.IP) || wildcard && has.IP.IsUnspecified())
		if same && t != process.dialer && !t.isDone() {
			return t
		}
	}
	return nil
}

// retire closes a transport whose listener has closed, once it has drained,
// unless it has a new listener by then.
func (l *listener) retire() {
	t := l.transport
	drained := t.drained()
	go func() {
		if t.awaitDrained(context.Background()) == nil && t.closeIfUnused(l) {
			ctx, cancel := context.WithTimeout(context.Background(), t.peerTimeout)
			defer cancel()
			_ = t.Shutdown(ctx) // nobody is left to tell
		}
	}()
	if drained {
		select {
		case <-t.done:
		case <-time.After(goodbyeWait):
		}
	}
}

// closeIfUnused refuses new listeners, and reports that it has, unless another
// has come after l. The transport then retires when that one closes.
func (t *Transport) closeIfUnused(l *listener) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing || t.listener.Load() != l {
		return false
	}
	t.closing = true
	return true
}

// Dial connects to a listener at "host:port", as [Transport.Dial] does. All the
// connections that it makes share one transport with the default settings, which
// the first call opens and which lasts until [Shutdown].
func Dial(ctx context.Context, addr string) (net.Conn, error) {
	t, err := dialer()
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	return t.Dial(ctx, addr)
}

func dialer() (*Transport, error) {
	process.mu.Lock()
	defer process.mu.Unlock()
	if process.dialer == nil || process.dialer.isDone() {
		// It never listens, so nobody has a reason to open a session with it.
		t, err := Open(rxd.Config{Accept: func(netip.AddrPort) bool { return false }})
		if err != nil {
			return nil, err
		}
		register(t)
		process.dialer = t
	}
	return process.dialer, nil
}

// Shutdown does [Transport.Shutdown] for all that [Listen] and [Dial] have
// opened. Call it before the process exits: otherwise the last bytes written may
// be lost, and peers take a while to notice. Listen and Dial still work afterwards.
func Shutdown(ctx context.Context) error {
	process.mu.Lock()
	all := slices.Collect(maps.Keys(process.all))
	process.dialer = nil
	process.mu.Unlock()

	errs := make([]error, len(all))
	var wg sync.WaitGroup
	for i, t := range all {
		wg.Go(func() {
			// One that has retired meanwhile had nothing left to deliver.
			if err := t.Shutdown(ctx); !errors.Is(err, net.ErrClosed) {
				errs[i] = err
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}
