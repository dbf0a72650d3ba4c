package shm

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/links"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// retryAfter is how long a peer on this host that had no shared memory is
	// left to the network, and how long the host's addresses are remembered.
	retryAfter = time.Second
	// attachWait is how long a queue is used before its reader has taken it on.
	// After that the network serves, until the reader does.
	attachWait = 100 * time.Millisecond
	// maxRoutes bounds the remembered choices of the network.
	maxRoutes = 1 << 14
)

var (
	errFull    = fmt.Errorf("the peer's shared queue is full: %w", unix.ENOBUFS)
	errTooMany = fmt.Errorf("the link has %d shared queues already", maxQueues)
)

// An outbound is a queue to one context of a peer, from one of our addresses.
type outbound struct {
	writer // its mem is nil once dropped
	fd     int
	dirty  bool // it is in sending.dirty

	offeredAt clock.Instant
}

func (out *outbound) isAttached() bool { return out.mem.header().attached.Load() != 0 }

// A choice is how a route is served: by a queue, or else by the network.
type choice struct {
	out   *outbound
	err   error         // why there is no queue
	until clock.Instant // when to choose again
}

// sending is the state of Reserve, Commit and Flush.
type sending struct {
	local      netip.AddrPort
	maxNetwork int
	byFD       map[int]*outbound
	routes     map[udpx.Route]choice
	hostAddrs  []netip.Prefix
	hostUntil  clock.Instant
	unpolled   bool // there has been a Flush since the last Recv

	// The last reservation.
	route   udpx.Route
	chosen  choice
	size    int
	refused bool

	dirty    []*outbound // written to since the last Flush
	refusals links.Refusals
}

func (l *link) Reserve(r *udpx.Route, size int) []byte {
	tx := &l.tx
	if l.closed || size < 1 || size > maxTrain {
		return nil
	}
	if tx.unpolled { // a caller that only sends must still notice a peer's going
		tx.unpolled = false
		l.control()
	}
	if *r != tx.route || l.now >= tx.chosen.until {
		tx.route, tx.chosen = *r, l.choose(*r)
	}
	tx.size, tx.refused = size, false
	why := errFull
	switch out := tx.chosen.out; {
	case out != nil:
		room, err := out.reserve(size)
		if room != nil {
			return room
		}
		if err != nil {
			why = err
			l.damaged++
			l.drop(out)
		}
	case l.only:
		why = tx.chosen.err
	case size > tx.maxNetwork:
		why = unix.EMSGSIZE
	default:
		return l.Link.Reserve(r, size)
	}
	tx.refused = true
	return tx.refusals.Reserve(*r, size, why)
}

func (l *link) Commit(t udpx.Train) {
	tx := &l.tx
	switch out := tx.chosen.out; {
	case tx.refused:
		tx.refusals.Commit(t)
	case out == nil:
		l.Link.Commit(t)
	default:
		out.commit(t.Len, tx.size, t.ECN)
		l.stats.TxPackets += frame.Datagrams(t.Len, tx.size)
		l.stats.TxBytes += uint64(t.Len)
		if !out.dirty {
			out.dirty, tx.dirty = true, append(tx.dirty, out)
		}
	}
}

func (l *link) Flush(failed func(udpx.Failure)) bool {
	tx := &l.tx
	tx.unpolled = true
	for _, out := range tx.dirty {
		out.dirty = false
		if out.mem != nil && out.mustRing() {
			l.wakeups++
			if !ring(out.fd) {
				l.drop(out)
			}
		}
	}
	tx.dirty = tx.dirty[:0]
	tx.refusals.Flush(failed)
	return !l.only && !l.closed && l.Link.Flush(failed)
}

func (l *link) MaxPayload(r udpx.Route) int {
	if l.closed || l.only {
		return maxTrain
	}
	l.control()
	if l.choose(r).out != nil {
		return maxTrain
	}
	return l.Link.MaxPayload(r)
}

// choose returns how r is served now. A peer that has no descriptor to spare, or
// that the address does not lead to, leaves its queue unread.
func (l *link) choose(r udpx.Route) choice {
	c := l.lookUp(r)
	if c.out == nil || l.only || c.out.isAttached() {
		return c
	}
	c.until = c.out.offeredAt.Add(attachWait)
	if l.now >= c.until {
		return choice{err: ErrNoPeer, until: l.now.Add(controlEvery)}
	}
	return c
}

// lookUp returns r's queue or why it has none, and connects if r is new.
func (l *link) lookUp(r udpx.Route) choice {
	tx := &l.tx
	r.Rail, r.Port = 0, 0
	c := tx.routes[r]
	if l.now < c.until {
		return c
	}
	l.now = clock.Now()
	c = choice{err: ErrNoPeer, until: clock.Never}
	if l.onThisHost(r.Peer.Addr()) {
		c.out, c.err = l.queueFor(r)
		if c.err != nil {
			c.until = l.now.Add(retryAfter)
		}
	}
	if c.out == nil && l.only {
		c.until = 0 // there is no other way, so look again each time
		return c
	}
	if len(tx.routes) >= maxRoutes {
		maps.DeleteFunc(tx.routes, func(_ udpx.Route, c choice) bool { return c.out == nil })
	}
	tx.routes[r] = c
	return c
}

func (l *link) onThisHost(ip netip.Addr) bool {
	tx := &l.tx
	if ip.IsLoopback() {
		return true
	}
	if l.now >= tx.hostUntil {
		tx.hostAddrs, _ = l.host.Prefixes("") // without them the network serves
		tx.hostUntil = l.now.Add(retryAfter)
	}
	ip = ip.WithZone("")
	return slices.ContainsFunc(tx.hostAddrs, func(p netip.Prefix) bool { return p.Addr() == ip })
}

// queueFor returns the queue for r. Its datagrams bear the source address that
// they would on the network, so a peer knows us by one address either way.
func (l *link) queueFor(r udpx.Route) (*outbound, error) {
	tx := &l.tx
	if bound := tx.local.Addr(); !bound.IsUnspecified() {
		r.Local = bound
	} else if !r.Local.IsValid() {
		r.Local = l.host.Source(r.Peer)
	}
	if !r.Local.IsValid() || r.Local.Is4() != r.Peer.Addr().Is4() || tx.local.Addr().Is4() && !r.Local.Is4() {
		return nil, ErrNoPeer
	}
	if out := tx.routes[r].out; out != nil {
		return out, nil
	}
	if len(tx.byFD) >= maxQueues {
		return nil, errTooMany
	}
	out := &outbound{offeredAt: l.now}
	err := l.host.Do(func() (err error) {
		out.fd, err = connect(r.Peer, int(r.Context))
		return err
	})
	if err != nil {
		return nil, err
	}
	var mem memory
	err = l.sockets.Add(out.fd, 0)
	if err == nil {
		mem, err = offer(out.fd, udpx.Route{Peer: netip.AddrPortFrom(r.Local, tx.local.Port()), Local: r.Peer.Addr()})
	}
	if err != nil {
		l.hangUp(out.fd)
		return nil, err
	}
	out.writer = newWriter(mem)
	tx.byFD[out.fd], tx.routes[r] = out, choice{out: out, until: clock.Never}
	return out, nil
}

// drop closes a queue. The next send connects again, unless the peer never
// took this queue on and so would only lose the next.
func (l *link) drop(out *outbound) {
	tx := &l.tx
	spurned := !out.isAttached() && !l.only
	for r, c := range tx.routes {
		if c.out == out && spurned {
			tx.routes[r] = choice{err: ErrNoPeer, until: l.now.Add(retryAfter)}
		} else if c.out == out {
			delete(tx.routes, r)
		}
	}
	tx.chosen = choice{}
	delete(tx.byFD, out.fd)
	l.hangUp(out.fd)
	_ = unix.Munmap(out.mem)
	out.mem = nil
}

// reconsider forgets that peer had no shared memory, now that it has shown some.
func (l *link) reconsider(peer netip.AddrPort) {
	maps.DeleteFunc(l.tx.routes, func(r udpx.Route, c choice) bool { return c.out == nil && r.Peer == peer })
	l.tx.chosen = choice{}
}
