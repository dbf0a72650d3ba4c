package stream

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/session"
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
	_, port, _ := net.SplitHostPort(addr) // A bad address fails below.
	for draw := 1; ; draw++ {
		l, err := listen(addr)
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Err: err}
		}
		if !lc.AlsoTCP {
			return l, nil
		}
		err = l.addTCP(ctx)
		if err == nil {
			return l, nil
		}
		_ = l.Close() // The first error says more.
		// The port that the system chose may be free for UDP only.
		if anyPort := port == "" || port == "0"; !anyPort || !errors.Is(err, syscall.EADDRINUSE) || draw == portDraws {
			return nil, err
		}
	}
}

func (l *listener) addTCP(ctx context.Context) error {
	tcp, err := new(net.ListenConfig).Listen(ctx, "tcp", l.Addr().String())
	if err != nil {
		return err
	}
	l.transport.mu.Lock()
	defer l.transport.mu.Unlock()
	if l.closed { // Shutdown has been called.
		return errors.Join(net.ErrClosed, tcp.Close())
	}
	l.tcp = tcp
	go l.acceptTCP()
	return nil
}

// acceptTCP hands TCP connections to Accept. The kernel keeps their backlog.
func (l *listener) acceptTCP() {
	const pauseAfterError = 10 * time.Millisecond // as when the process is out of descriptors
	for l.life.Err() == nil {
		c, err := l.tcp.Accept()
		if err != nil {
			session.Pause(l.life, pauseAfterError, nil)
			continue
		}
		select {
		case l.fromTCP <- c:
		case <-l.life.Done():
			discard(c)
		}
	}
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
	_, tcpFirst := tcpWinners.Load(addr)
	if tcpFirst {
		slices.Reverse(attempts)
	}
	c, raceErr := race(ctx, d.FallbackTCP, attempts)
	if _, byTCP := c.(*net.TCPConn); !byTCP {
		tcpWinners.Delete(addr)
	} else if _, known := tcpWinners.LoadOrStore(addr, true); !known {
		time.AfterFunc(winnerMemory, func() { tcpWinners.Delete(addr) })
	}
	return c, raceErr
}

// tcpWinners has the addresses where TCP has won, for winnerMemory.
var tcpWinners sync.Map

const winnerMemory = time.Minute
