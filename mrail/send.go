package mrail

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// stuckAfter is how long a rail may stay full before Flush stops reporting
	// it, so that a caller who waits for Flush to finish can go on with the rest.
	stuckAfter = 20 * time.Millisecond
	// openingLife is how long the choice of a rail for a host is kept.
	openingLife = time.Second
	maxOpenings = 1 << 14
)

var (
	errFull   = fmt.Errorf("the rail is full: %w", syscall.ENOBUFS)
	errNoRail = errors.New("the link has no such rail")
)

// An opening is the rail for routes to one host that name none.
type opening struct {
	rail  int
	until clock.Instant
}

// pick returns the index of the rail that route means. Rail 0 is also what a
// route has that names no rail, so there the local address decides.
func (l *link) pick(route *udpx.Route) int {
	if route.Rail != 0 {
		return int(route.Rail)
	}
	if route.Local.IsValid() {
		return max(l.railAt(route.Local), 0)
	}
	now := clock.Now()
	o := l.openings[route.Peer.Addr()]
	if now >= o.until {
		if len(l.openings) >= maxOpenings {
			clear(l.openings)
		}
		o = opening{l.reaching(route.Peer), now.Add(openingLife)}
		l.openings[route.Peer.Addr()] = o
	}
	return o.rail
}

// reaching returns the rail that the system routes peer by. Failing that, it
// takes one on the peer's subnet, and then one of its family.
func (l *link) reaching(peer netip.AddrPort) int {
	source := l.host.Source(peer)
	for _, suits := range []func(*rail) bool{
		func(r *rail) bool { return r.addr == source },
		func(r *rail) bool { return r.subnet.Contains(peer.Addr()) },
		func(r *rail) bool { return r.addr.Is4() == peer.Addr().Is4() },
	} {
		if i := slices.IndexFunc(l.rails, func(r *rail) bool { return r.broken == nil && suits(r) }); i >= 0 {
			return i
		}
	}
	return 0
}

func (l *link) Reserve(route *udpx.Route, size int) []byte {
	if l.closed {
		return nil
	}
	i := l.pick(route)
	l.route = *route
	if i >= len(l.rails) {
		return l.refuse(i, size, errNoRail)
	}
	r := l.rails[i]
	if r.broken != nil {
		return l.refuse(i, size, r.broken)
	}
	l.route.Rail, l.reserved = 0, r.Link
	room := r.Reserve(&l.route, size)
	if room == nil {
		r.flush()
		room = r.Reserve(&l.route, size)
	}
	// Nil makes the caller wait, which is right only if no rail has room.
	if room == nil && l.roomBesides(r) {
		return l.refuse(i, size, errFull)
	}
	return room
}

func (l *link) refuse(rail, size int, why error) []byte {
	l.route.Rail, l.reserved = uint8(rail), &l.refusals
	return l.refusals.Reserve(l.route, size, fmt.Errorf("rail %d: %w", rail, why))
}

func (l *link) roomBesides(full *rail) bool {
	return slices.ContainsFunc(l.rails, func(r *rail) bool { return r != full && r.broken == nil && r.fullSince == 0 })
}

func (l *link) Commit(t udpx.Train) { l.reserved.Commit(t) }

func (l *link) Flush(failed func(udpx.Failure)) (pending bool) {
	for _, r := range l.rails {
		if r.broken == nil && r.flush() && (clock.Now().Sub(r.fullSince) < stuckAfter || !l.roomBesides(r)) {
			pending = true
		}
	}
	l.refusals.Flush(failed)
	return pending
}

// flush reports whether the rail is still full.
func (r *rail) flush() bool {
	if !r.Flush(r.onFailure) {
		r.fullSince = 0
	} else if r.fullSince == 0 {
		r.fullSince = clock.Now()
	}
	return r.fullSince != 0
}

func (l *link) railFailed(rail int, f udpx.Failure) {
	f.Route.Rail = uint8(rail)
	l.refusals.Failures = append(l.refusals.Failures, f)
	delete(l.openings, f.Route.Peer.Addr())
}
