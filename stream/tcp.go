package stream

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A ListenConfig has the options of [Listen]. Like it, it does not encrypt, so that
// nothing can fall back to something weaker.
type ListenConfig struct {
	// AlsoTCP has the listener accept TCP connections on the same port number too, for
	// clients that have not moved yet or whose UDP is blocked. Those are *net.TCPConn.
	AlsoTCP bool
}

// Listen is the package's Listen. Once it has returned, ctx has no effect on the listener.
func (lc *ListenConfig) Listen(ctx context.Context, addr string) (net.Listener, error) {
	const portDraws = 16
	host, port, _ := net.SplitHostPort(addr) // A bad address fails below.
	for draw := 1; ; draw++ {
		l, err := listen(addr)
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Err: err}
		}
		if !lc.AlsoTCP {
			return l, nil
		}
		err = l.addTCP(ctx, host)
		if err == nil {
			return l, nil
		}
		l.close()
		// The port that the system chose may be free for UDP only.
		if anyPort := port == "" || port == "0"; !anyPort || !errors.Is(err, syscall.EADDRINUSE) || draw == portDraws {
			return nil, err
		}
	}
}

func (l *listener) addTCP(ctx context.Context, host string) error {
	own := l.transport.endpoint.LocalAddr()
	if !own.Addr().IsUnspecified() {
		host = own.Addr().String()
	}
	tcp, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(own.Port()))))
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed { // Shutdown has been called.
		return errors.Join(net.ErrClosed, tcp.Close())
	}
	l.tcp = tcp
	go l.acceptTCP()
	return nil
}

// acceptTCP moves TCP connections into the queue while that has room.
func (l *listener) acceptTCP() {
	const pauseAfterError = 10 * time.Millisecond // as when the process is out of descriptors
	for {
		c, err := l.tcp.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(pauseAfterError)
		case !l.enqueueTCP(c):
			discard(c)
		}
	}
}

func (l *listener) enqueueTCP(c net.Conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.queue.Len() > backlog && !l.closed { // It has a place of its own, which other dials cannot take.
		l.drained.Wait()
	}
	if !l.closed {
		*l.queue.Push() = c
		l.ready.Signal()
	}
	return !l.closed
}

// A Dialer has the options of [Dial]. Like it, it does not encrypt, so that nothing can
// fall back to something weaker.
type Dialer struct {
	// FallbackTCP, if not zero, has a dial also try TCP after so long, or as soon as it is
	// refused. Where TCP has won, the dials of the next minute try that first.
	FallbackTCP time.Duration
}

var families = map[string]string{"tcp": "ip", "tcp4": "ip4", "tcp6": "ip6"}

// DialContext is the package's Dial, with the signature of net.Dialer's. The network
// is "tcp", "tcp4" or "tcp6".
func (d *Dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	family, known := families[network]
	if !known {
		return nil, &net.OpError{Op: "dial", Net: network, Err: net.UnknownNetworkError(network)}
	}
	t, err := acquireDialer()
	if err == nil {
		defer t.release()
	}
	overUDP := func(ctx context.Context) (net.Conn, error) {
		if err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Err: err}
		}
		return t.dial(ctx, family, addr)
	}
	if d.FallbackTCP == 0 {
		return overUDP(ctx)
	}

	here := hostnet.Current()
	defer here.Close()
	attempts := []attempt{overUDP, func(ctx context.Context) (c net.Conn, err error) {
		err = here.Do(func() (err error) {
			c, err = new(net.Dialer).DialContext(ctx, network, addr)
			return err
		})
		return c, err
	}}
	tcpFirst := tcpWinners.has(addr)
	if tcpFirst {
		slices.Reverse(attempts)
	}
	c, raceErr := race(ctx, d.FallbackTCP, attempts)
	if _, byTCP := c.(*net.TCPConn); byTCP != tcpFirst {
		tcpWinners.set(addr, byTCP)
	}
	return c, raceErr
}

var tcpWinners = winnerTable{until: make(map[string]time.Time)}

// A winnerTable remembers the addresses where TCP has lately won.
type winnerTable struct {
	mu      sync.Mutex
	until   map[string]time.Time
	sweptAt time.Time
}

const winnerMemory = time.Minute

func (w *winnerTable) has(addr string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Now().Before(w.until[addr])
}

func (w *winnerTable) set(addr string, won bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	if now.Sub(w.sweptAt) > winnerMemory {
		w.sweptAt = now
		maps.DeleteFunc(w.until, func(_ string, until time.Time) bool { return now.After(until) })
	}
	delete(w.until, addr)
	if won {
		w.until[addr] = now.Add(winnerMemory)
	}
}
