package diag

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/udpfab/udpfab/rxd"
)

// This file has the limits that keep one client from taking the whole server.

// The defaults of a server's limits.
const (
	DefaultMemory  = 1 << 30
	DefaultMaxTime = time.Hour
)

const (
	maxClients = 1024
	// maxClientsOfHost has room for two runs of the most flows.
	maxClientsOfHost = maxClients / 4
	// drainTime lets a stream of the longest duration finish what is in flight.
	drainTime = 2 * maxBacklog
)

// sessionCounts has the number of open sessions of each host.
type sessionCounts struct {
	mu   sync.Mutex
	open map[netip.Addr]int
}

func (c *sessionCounts) hasRoom(from netip.AddrPort) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open[from.Addr()] < maxClientsOfHost
}

func (c *sessionCounts) count(e rxd.PeerEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	host := e.Addr.Addr()
	switch {
	case e.Err == nil:
		c.open[host]++
	case c.open[host] > 1:
		c.open[host]--
	default:
		delete(c.open, host)
	}
}

// admit refuses a test that is too long or too large. The tests of one host may
// take half of the memory that other hosts leave, so some is left for the next.
func (s *Server) admit(test Test, host netip.Addr) error {
	var own, others int64
	for _, t := range s.tests {
		if t.client.Addr() == host {
			own += t.memory(true)
		} else {
			others += t.memory(true)
		}
	}
	need, left := test.memory(true), (s.cfg.Memory-others)/2-own
	switch mib := func(n int64) float64 { return float64(max(n, 0)) / (1 << 20) }; {
	case test.Duration > s.cfg.MaxTime:
		return fmt.Errorf("it would run for %v, and the server allows %v (its --max-time)", test.Duration, s.cfg.MaxTime)
	case need > s.cfg.Memory/2:
		return fmt.Errorf("it needs %.1f MiB, and the server allows a host %.1f (half its --max-memory)", mib(need), mib(s.cfg.Memory/2))
	case need > left:
		return fmt.Errorf("it needs %.1f MiB, and other tests have left this host %.1f: try later", mib(need), mib(left))
	}
	return nil
}

func (s *Server) endOverdue() {
	for _, t := range s.tests {
		if time.Since(t.startedAt) > s.cfg.MaxTime+drainTime {
			s.finish(t, fmt.Errorf("it has run for %v, which is all that the server allows (its --max-time)", s.cfg.MaxTime))
		}
	}
}
