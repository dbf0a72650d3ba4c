package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/addrtab"
)

// An Endpoint sends and receives datagrams. It is safe for concurrent use,
// unless it was opened with Config.Burst. A posted buffer is the endpoint's
// until its entry arrives.
type Endpoint struct {
	link   Link
	av     *av.Vector
	local  netip.AddrPort
	txCQ   *cq.Queue
	rxCQ   *cq.Queue
	posts  *posts      // nil on a burst endpoint
	mu     sync.Locker // the engine of posts, if any; the burst calls do not take it
	closed bool
}

// Stats counts an endpoint's work since it opened. On a burst endpoint only
// Link is kept.
type Stats struct {
	Sent       uint64 // datagrams that the link took, injected ones included
	SendErrors uint64 // datagrams that it refused
	Received   uint64 // datagrams given to receives
	Truncated  uint64 // those of them that did not fit
	Link       LinkStats
}

// Open binds an endpoint.
func Open(cfg Config) (*Endpoint, error) {
	link, err := cfg.openLink()
	if err != nil {
		return nil, fmt.Errorf("udpx: open: %w", err)
	}
	e := &Endpoint{link: link, av: cmp.Or(cfg.AV, av.New()), local: link.Info().LocalAddr, mu: new(sync.Mutex)}
	if cfg.Burst == nil {
		if err := e.startPosts(cfg); err != nil {
			_ = link.Close()
			return nil, fmt.Errorf("udpx: open: %w", err)
		}
	}
	return e, nil
}

// AV returns the endpoint's address vector.
func (e *Endpoint) AV() *av.Vector { return e.av }

// TxCQ returns the queue of send completions, or nil on a burst endpoint.
func (e *Endpoint) TxCQ() *cq.Queue { return e.txCQ }

// RxCQ returns the queue of receive completions, or nil on a burst endpoint.
func (e *Endpoint) RxCQ() *cq.Queue { return e.rxCQ }

// LocalAddr returns the bound address.
func (e *Endpoint) LocalAddr() netip.AddrPort { return e.local }

// Info describes the link as it is now: its limits, and any fallback.
func (e *Endpoint) Info() LinkInfo {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.link.Info()
}

// Stats returns the endpoint's counters. It works after Close too.
func (e *Endpoint) Stats() (s Stats) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.posts != nil {
		s = e.posts.stats
	}
	s.Link = e.link.Stats()
	return s
}

// MaxPayload returns the largest datagram that leaves along r unfragmented, as
// far as this host knows, or 0 after Close.
func (e *Endpoint) MaxPayload(r Route) int {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return 0
	}
	return e.link.MaxPayload(r)
}

// JoinGroup makes the endpoint receive what is sent to its port of a multicast
// group. An empty interface name lets the system choose. Sending to a group
// needs no membership: insert its address like any other.
func (e *Endpoint) JoinGroup(group netip.Addr, iface string) error {
	return e.membership("join", Multicaster.JoinGroup, group, iface)
}

// LeaveGroup undoes JoinGroup.
func (e *Endpoint) LeaveGroup(group netip.Addr, iface string) error {
	return e.membership("leave", Multicaster.LeaveGroup, group, iface)
}

func (e *Endpoint) membership(verb string, call func(Multicaster, netip.Addr, string) error, group netip.Addr, iface string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := net.ErrClosed
	if m, ok := As[Multicaster](e.link); !ok {
		err = fmt.Errorf("link %s has no multicast: %w", e.link.Info().Name, errors.ErrUnsupported)
	} else if !e.closed {
		err = call(m, group.Unmap(), iface)
	}
	if err != nil {
		return fmt.Errorf("udpx: %s group %v: %w", verb, group, err)
	}
	return nil
}

// Close frees the address. Operations that are still pending complete with
// net.ErrClosed. Closing again returns that error too.
func (e *Endpoint) Close() error {
	e.mu.Lock()
	if e.closed {
		e.mu.Unlock()
		return net.ErrClosed
	}
	e.closed = true
	if e.posts != nil {
		e.posts.stop()
		defer e.posts.join() // after the unlock
	}
	defer e.mu.Unlock()
	return e.link.Close()
}

// Errors to test for with errors.Is. A closed endpoint gives net.ErrClosed.
var (
	// ErrAgain means that there is no room now. Read completions and retry.
	ErrAgain = errors.New("no room for the operation now")
	// ErrTruncated means that a message was longer than its receive's buffer.
	ErrTruncated = errors.New("message truncated")
	// ErrTooLarge means that a message exceeds a limit.
	ErrTooLarge = errors.New("message too large")
)

const (
	defaultDepth = 1024
	maxDepth     = 1 << 20
)

// A Config describes an endpoint. The zero value works.
type Config struct {
	// Addr is the "host:port" to bind. Without a host it means every address
	// of both families, as does "[::]"; "0.0.0.0" is IPv4 only. Port 0, or an
	// empty Addr, means any port.
	Addr string
	// AV holds the peers. If it is nil the endpoint makes its own.
	AV *av.Vector
	// TxCQ and RxCQ get the entries of sends and of receives. The endpoint
	// makes one that is nil, and one for both if both are.
	TxCQ, RxCQ *cq.Queue
	// TxDepth and RxDepth limit the sends and the receives that have been
	// posted and whose entries are not yet read. Zero means 1024.
	TxDepth, RxDepth int
	// Spin is how long a waiter polls before it sleeps. Zero means up to
	// 200 µs while that pays, and a negative value not at all.
	Spin time.Duration
	// Driver opens the link. Nil means [Sockets].
	Driver Driver
	// Burst, if set, opens the endpoint for the burst calls instead of posts.
	// It then has no queues, depths or Spin.
	Burst *BurstConfig
}

// A BurstConfig has the link options of a burst endpoint. [LinkConfig] says
// what they mean.
type BurstConfig struct {
	DontFragment                     bool
	Contexts, Context, ContextOffset int
}

// openLink checks c and opens the link that it asks for.
func (c *Config) openLink() (Link, error) {
	switch {
	case c.TxDepth < 0 || c.TxDepth > maxDepth:
		return nil, fmt.Errorf("Config.TxDepth is %d, outside 0 to %d", c.TxDepth, maxDepth)
	case c.RxDepth < 0 || c.RxDepth > maxDepth:
		return nil, fmt.Errorf("Config.RxDepth is %d, outside 0 to %d", c.RxDepth, maxDepth)
	case c.Burst != nil && (c.TxCQ != nil || c.RxCQ != nil || c.TxDepth != 0 || c.RxDepth != 0 || c.Spin != 0):
		return nil, errors.New("Config.Burst excludes TxCQ, RxCQ, TxDepth, RxDepth and Spin")
	}
	addr, err := net.ResolveUDPAddr("udp", c.Addr)
	if err != nil {
		return nil, fmt.Errorf("Config.Addr %q: %w", c.Addr, err)
	}
	lc := LinkConfig{Addr: addrtab.Canonical(addr.AddrPort())}
	if b := c.Burst; b != nil {
		lc.DontFragment, lc.Contexts, lc.Context, lc.ContextOffset = b.DontFragment, b.Contexts, b.Context, b.ContextOffset
	}
	if err := checkContexts(lc); err != nil {
		return nil, err
	}
	if c.Driver == nil {
		return Sockets{}.Open(lc)
	}
	return c.Driver.Open(lc)
}
