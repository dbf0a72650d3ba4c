package stream

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/rxd"
)

// A dial that finds the accept queue full tries again, as TCP's does, after a
// pause that doubles between these.
const (
	minRedialPause = time.Millisecond
	maxRedialPause = 250 * time.Millisecond
)

// errRedial says that a trunk had ended before the dial could use it. The peer
// may have restarted since, so a new trunk is worth trying.
var errRedial = errors.New("the trunk has ended")

// Dial connects to a listener at "host:port". An empty or wildcard host is this
// one. It gives up when ctx ends, or after the endpoint's PeerTimeout. Once it
// has returned, ctx has no effect on the connection.
func (t *Transport) Dial(ctx context.Context, addr string) (net.Conn, error) {
	opErr := &net.OpError{Op: "dial", Net: network}
	peer, to, err := t.resolve(ctx, addr)
	if err != nil {
		opErr.Err = err
		return nil, opErr
	}
	c, err := t.dial(ctx, peer, to)
	if err == nil {
		err = t.checkName(c, addr, to.Addr())
	}
	if err != nil {
		opErr.Addr, opErr.Err = net.UDPAddrFromAddrPort(to), err
		return nil, opErr
	}
	return c, nil
}

func (t *Transport) resolve(ctx context.Context, addr string) (av.Addr, netip.AddrPort, error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return av.Any, netip.AddrPort{}, err
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
		if local := t.endpoint.LocalAddr().Addr(); local.Is6() && !local.IsUnspecified() {
			host = "::1"
		}
	}
	peer, err := t.endpoint.AV().Resolve(ctx, net.JoinHostPort(host, port))
	if err != nil && ctx.Err() != nil {
		err = contextError(ctx)
	}
	to, _ := t.endpoint.AV().Lookup(peer)
	return peer, to, err
}

func (t *Transport) dial(ctx context.Context, peer av.Addr, to netip.AddrPort) (*Conn, error) {
	limited, cancel := context.WithTimeout(ctx, t.peerTimeout)
	defer cancel()
	var last error // why the last attempt failed
	for pause := minRedialPause; !hasEnded(limited); {
		k, err := t.trunkTo(peer, to)
		if err != nil {
			return nil, err
		}
		c, err := k.dial(limited)
		switch {
		case err == nil:
			return c, nil
		case errors.Is(err, net.ErrClosed):
			return nil, net.ErrClosed
		case errors.Is(err, errRedial) || hasEnded(limited):
		case errors.Is(err, refusedBacklog):
			last = err
			sleep(limited, pause)
			pause = min(2*pause, maxRedialPause)
		case errors.Is(err, rxd.ErrUnreachable) && last == nil:
			// The opening may be an earlier dial's, whose time has run out. If
			// the peer has refused the session, it will do so again.
			last = err
		default:
			return nil, &failure{syscall.ECONNREFUSED, err}
		}
	}
	switch {
	case hasEnded(ctx):
		return nil, contextError(ctx)
	case last != nil:
		return nil, &failure{syscall.ETIMEDOUT, last}
	}
	return nil, &failure{syscall.ETIMEDOUT, errNoAnswer}
}

// hasEnded asks the clock too. The endpoint's timer may fire before the context's,
// and its silence would then pass for a refusal.
func hasEnded(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// trunkTo returns the trunk for dials to a peer, and opens it if need be.
func (t *Transport) trunkTo(peer av.Addr, addr netip.AddrPort) (*trunk, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing {
		return nil, net.ErrClosed
	}
	if k := t.dialled[peer]; k != nil {
		return k, nil
	}
	var random [8]byte
	_, _ = rand.Read(random[:]) // it never fails
	k := t.addTrunk(peer, addr, binary.LittleEndian.Uint64(random[:])&idMask|1)
	if _, err := t.endpoint.Post(k.firstOps()...); err != nil {
		t.stopDialling(k)
		t.later((*abandoned)(k))
		return nil, err
	}
	return k, nil
}

// dial opens a connection on the trunk and waits for the peer's answer.
func (k *trunk) dial(ctx context.Context) (*Conn, error) {
	answer := make(chan error, 1)
	c, used, err := k.open(answer)
	if err != nil {
		return nil, err
	}
	probe := time.AfterFunc(probeDelay(used), k.probe)
	defer probe.Stop()
	select {
	case err = <-answer:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil {
		return c, nil
	}

	k.mu.Lock()
	if used && c.err != nil {
		err = errRedial
	}
	c.close(frameClose)
	unwanted := !k.answered && len(k.conns) == 0 && k.err == nil
	if unwanted {
		k.err = errRedial
	}
	k.flush()
	k.mu.Unlock()
	if unwanted {
		k.abandon()
	}
	return nil, err
}

// abandon ends a trunk whose dials have all given up before any answer. A peer
// that starts later would otherwise accept them, and Shutdown would wait for that.
func (k *trunk) abandon() {
	t := k.transport
	t.mu.Lock()
	t.stopDialling(k)
	t.mu.Unlock()
	t.endpoint.Cancel(k.sendID())
	t.later((*abandoned)(k))
	t.drain.notify()
}

// open starts a dial. It also reports whether the peer has used the trunk before.
func (k *trunk) open(answer chan error) (c *Conn, used bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.err != nil && !k.answered:
		return nil, false, k.err
	case k.err != nil:
		return nil, false, errRedial
	case k.closing:
		return nil, false, net.ErrClosed
	case len(k.conns) >= maxConns:
		return nil, false, refusedConns
	}
	k.lastID++
	for k.conns[k.lastID] != nil {
		k.lastID++
	}
	c, used = newConn(k, k.lastID), k.answered
	c.answer = answer
	k.conns[c.id] = c
	k.dials++
	c.queue(frameOpen, 0)
	k.flushShared()
	return c, used, nil
}
