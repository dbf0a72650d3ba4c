package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/mux"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/internal/session"
	"github.com/udpfab/udpfab/internal/wire"
)

const (
	// nextAddressWait is how long one address of a name is tried alone. Package net
	// waits as long before it tries the other family.
	nextAddressWait = 300 * time.Millisecond
	// A dial that has to start over pauses first, for twice as long each time.
	minRedialPause = 100 * time.Microsecond
	maxRedialPause = 250 * time.Millisecond
)

// Dial connects to a listener at "host:port". An empty or wildcard host is this one.
// If the host has several addresses, it tries them all. It gives up when ctx ends, or
// after the endpoint's PeerTimeout. Once it has returned, ctx has no effect on the connection.
func (t *Transport) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return t.dial(ctx, "ip", addr)
}

// dial is Dial for the addresses of a family: "ip", "ip4" or "ip6".
func (t *Transport) dial(ctx context.Context, family, addr string) (net.Conn, error) {
	name, addrs, err := t.resolve(ctx, family, addr)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	var attempts []attempt
	for _, to := range addrs {
		attempts = append(attempts, func(ctx context.Context) (net.Conn, error) {
			c, err := t.dialAddress(ctx, to, name)
			if err != nil {
				return nil, &net.OpError{Op: "dial", Net: network, Addr: net.TCPAddrFromAddrPort(to), Err: err}
			}
			return c, nil
		})
	}
	c, err := race(ctx, nextAddressWait, attempts)
	if err != nil && !errors.Is(err, context.Canceled) {
		session.Count(t.host, func(c *observe.Counts) { c.FailedDials++ })
	}
	return c, err
}

// resolve returns the addresses of "host:port", and the host if that is a name.
func (t *Transport) resolve(ctx context.Context, family, addr string) (name string, addrs []netip.AddrPort, err error) {
	name, ips, port, err := addrtab.Resolve(ctx, "tcp", addr)
	if err != nil {
		return "", nil, err
	}
	if port == 0 {
		return "", nil, &net.AddrError{Err: "port 0 names no listener", Addr: addr}
	}
	host, _, _ := net.SplitHostPort(addr)
	own := t.endpoint.LocalAddr().Addr()
	if host == "" || name == "" && ips[0].IsUnspecified() {
		ips = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
		if family == "ip6" || own.Is6() && !own.IsUnspecified() {
			ips[0] = netip.IPv6Loopback()
		}
	}
	anyFamily := own.Is6() && own.IsUnspecified() || len(ips) == 1
	for _, ip := range ips {
		to := addrtab.Canonical(netip.AddrPortFrom(ip, port))
		is4 := to.Addr().Is4()
		if (family == "ip" || is4 == (family == "ip4")) && (anyFamily || is4 == own.Is4()) {
			addrs = append(addrs, to)
		}
	}
	if len(addrs) == 0 {
		return "", nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return name, addrs, nil
}

// An attempt is one way to connect.
type attempt func(context.Context) (net.Conn, error)

// race returns the first connection that an attempt makes, or else the error of the first
// attempt. Each starts once the one before has failed, or has had so long.
func race(ctx context.Context, wait time.Duration, attempts []attempt) (net.Conn, error) {
	if len(attempts) == 1 {
		return attempts[0](ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	failed, others := make(chan struct{}), make(chan net.Conn)
	go func() {
		var other net.Conn
		if session.Pause(ctx, wait, failed) {
			other, _ = race(ctx, wait, attempts[1:])
		}
		if other != nil {
			cancel()
		}
		others <- other
	}()
	first, err := attempts[0](ctx)
	if err == nil {
		cancel()
	}
	close(failed)
	other := <-others
	if other == nil {
		return first, err
	}
	if err == nil {
		discard(first)
	}
	return other, nil
}

// dialAddress connects to one address. Nothing is written before a dial is answered, so
// it can start over whenever a new session may do better than the one that it was given.
func (t *Transport) dialAddress(ctx context.Context, to netip.AddrPort, name string) (*Conn, error) {
	giveUpAt := time.Now().Add(t.peerTimeout)
	limited, cancel := context.WithDeadline(ctx, giveUpAt)
	defer cancel()
	setbacks := 0 // that a new session should have cured
	for pause := minRedialPause; limited.Err() == nil && time.Until(giveUpAt) > 0; pause = min(2*pause, maxRedialPause) {
		c, stale, err := t.dialOnce(limited, to, name)
		switch {
		case err == nil:
			return c, nil
		case limited.Err() != nil, errors.Is(err, mux.Reset(wire.CloseRetired)):
		case isTimeout(err): // The opening was an earlier dial's, whose time has run out.
		case (stale || errors.Is(err, mux.Reset(wire.CloseDraining))) && setbacks < 2:
			setbacks++
		default:
			return nil, dialError(err)
		}
		session.Pause(limited, pause, nil)
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil, errDialExpired
	}
	return nil, cmp.Or[error](ctx.Err(), errNoAnswer)
}

// dialOnce opens a stream and waits for its answer. It reports whether a failure was that of a stale session.
func (t *Transport) dialOnce(ctx context.Context, to netip.AddrPort, name string) (c *Conn, stale bool, err error) {
	s, err := t.host.Dial(ctx, to, name)
	if err != nil {
		return nil, false, err
	}
	defer s.Engine().Unlock()
	switch {
	case !isValid(s):
		s.Retire(wire.CloseRetired)
		return nil, false, mux.Reset(wire.CloseRetired)
	case !t.acquire():
		return nil, false, net.ErrClosed
	}
	c = newConn(t, s)
	c.stream = s.Streams().Open((*connEvents)(c))
	c.stream.SetWindow(firstWindow)
	if err := c.awaitAnswer(ctx); err != nil {
		c.drop(wire.CloseReset)
		return nil, s.Stale(), err
	}
	local, _ := s.Addrs()
	c.onAnswered(observe.Client, labelledAddr(local.Addr(), c.stream.PeerLabel), net.TCPAddrFromAddrPort(to))
	return c, false, nil
}

// isValid reports whether a session's certificates still serve for a new connection.
// It releases the lock meanwhile.
func isValid(s session.Session) bool {
	if s.TLS() == nil {
		return true
	}
	s.Engine().Unlock()
	valid := s.Reverify()
	s.Engine().Lock()
	return valid && s.Streams().Err() == nil
}

// awaitAnswer releases the lock until the peer has accepted the connection, or the dial has failed.
func (c *Conn) awaitAnswer(ctx context.Context) error {
	for !c.closed.Load() {
		code, refused := c.stream.PeerClosed()
		switch {
		case c.stream.PeerLabel != 0:
			return nil
		case refused:
			if code == wire.CloseRetired || code == wire.CloseDraining {
				c.session.Retire(code)
			}
			return mux.Reset(code)
		case c.stream.Err() != nil || ctx.Err() != nil:
			return cmp.Or(c.stream.Err(), ctx.Err())
		}
		c.writer.Wait(ctx, c.engine)
	}
	return net.ErrClosed
}
