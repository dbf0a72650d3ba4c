package udpx

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
)

// gsoRefusals are the hosts whose route takes datagrams and refuses trains, as
// one through IPsec does. Trains to them are split, and all others stay whole.
//
// To forget one costs only a refused system call, so all are forgotten together.
type gsoRefusals struct {
	hosts   map[netip.Addr]struct{}
	expires clock.Instant
	first   string // describes the earliest
}

const (
	// gsoRetryTime is how long a route that has changed may go without GSO.
	gsoRetryTime   = 10 * time.Second
	maxGSORefusals = 4096
)

func (r *gsoRefusals) add(host netip.Addr, why error) {
	if r.isEmpty() || len(r.hosts) == maxGSORefusals {
		r.hosts, r.expires = make(map[netip.Addr]struct{}), clock.Now().Add(gsoRetryTime)
		r.first = fmt.Sprintf("no GSO to %v, whose route refused a train but took its datagrams: %v", host, why)
	}
	r.hosts[host] = struct{}{}
}

func (r *gsoRefusals) isEmpty() bool { return r.hosts == nil || clock.Now() >= r.expires }

func (r *gsoRefusals) has(host netip.Addr) bool {
	_, refused := r.hosts[host]
	return refused && !r.isEmpty()
}

// describe returns a note for LinkInfo.Fallback, or nothing.
func (r *gsoRefusals) describe() string {
	switch {
	case r.isEmpty():
		return ""
	case len(r.hosts) == 1:
		return r.first
	}
	return fmt.Sprintf("%s (%d hosts in all)", r.first, len(r.hosts))
}
