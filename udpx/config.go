package udpx

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/udpfab/udpfab/av"
	"github.com/udpfab/udpfab/cq"
	"github.com/udpfab/udpfab/internal/addrtab"
)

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

// linkConfig checks c and returns what it asks of the link.
func (c *Config) linkConfig() (lc LinkConfig, err error) {
	switch {
	case c.TxDepth < 0 || c.TxDepth > maxDepth:
		return lc, fmt.Errorf("Config.TxDepth is %d, outside 0 to %d", c.TxDepth, maxDepth)
	case c.RxDepth < 0 || c.RxDepth > maxDepth:
		return lc, fmt.Errorf("Config.RxDepth is %d, outside 0 to %d", c.RxDepth, maxDepth)
	case c.Burst != nil && (c.TxCQ != nil || c.RxCQ != nil || c.TxDepth != 0 || c.RxDepth != 0 || c.Spin != 0):
		return lc, errors.New("Config.Burst excludes TxCQ, RxCQ, TxDepth, RxDepth and Spin")
	}
	addr, err := net.ResolveUDPAddr("udp", c.Addr)
	if err != nil {
		return lc, fmt.Errorf("Config.Addr %q: %w", c.Addr, err)
	}
	lc.Addr = addrtab.Canonical(addr.AddrPort())
	if b := c.Burst; b != nil {
		lc.DontFragment, lc.Contexts, lc.Context, lc.ContextOffset = b.DontFragment, b.Contexts, b.Context, b.ContextOffset
	}
	return lc, checkContexts(lc)
}
