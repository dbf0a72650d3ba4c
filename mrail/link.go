package mrail

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/internal/links"
	"github.com/udpfab/udpfab/internal/observe"
	"github.com/udpfab/udpfab/udpx"
)

// A rail is one of the links underneath.
type rail struct {
	udpx.Link
	driver udpx.Driver
	addr   netip.Addr
	subnet netip.Prefix

	onFailure func(udpx.Failure) // link.railFailed, bound once
	broken    error              // why its Recv failed; it is not used again
	fullSince clock.Instant      // since when its Flush has left trains; zero: it has not
}

// A link is the rails together.
type link struct {
	rails   []*rail
	primary int // whose address is LocalAddr
	port    uint16
	host    *hostnet.Network
	turn    int // the rail that Recv asks first
	closed  bool

	openings hostnet.Cache[netip.Addr, int]  // the rail for the routes to a host that name none
	route    udpx.Route                      // of the last reservation, as the rail's link sees it
	reserved interface{ Commit(udpx.Train) } // a rail, or refusals
	refusals links.Refusals
}

func (l *link) railAt(addr netip.Addr) int {
	return slices.IndexFunc(l.rails, func(r *rail) bool { return r.addr == addr })
}

func (l *link) Recv(pkts []udpx.Packet) (n int, err error) {
	alive := false
	l.turn = (l.turn + 1) % len(l.rails)
	for k := range l.rails {
		i := (l.turn + k) % len(l.rails)
		r := l.rails[i]
		if r.broken == nil && r.fullSince != 0 {
			r.flush() // Flush may have stopped asking the caller back for it
		}
		if r.broken == nil && n < len(pkts) {
			var got int
			got, r.broken = r.Recv(pkts[n:])
			for end := n + got; n < end; n++ {
				pkts[n].Route.Rail, pkts[n].Route.Local = uint8(i), r.addr
			}
		}
		alive = alive || r.broken == nil
	}
	if !alive {
		return 0, fmt.Errorf("mrail: every rail is broken; the first: %w", l.rails[0].broken)
	}
	return n, nil
}

func (l *link) Arm(w *udpx.Waker) bool {
	return slices.ContainsFunc(l.rails, func(r *rail) bool { return r.broken == nil && r.Arm(w) })
}

// WatchICMP implements udpx.ICMPWatcher, for the rails that can.
func (l *link) WatchICMP(report func(udpx.ICMPError, []byte)) {
	for _, r := range l.rails {
		if w, ok := udpx.As[udpx.ICMPWatcher](r.Link); ok {
			w.WatchICMP(report)
		}
	}
}

func (l *link) MaxPayload(route udpx.Route) int {
	return l.rails[min(l.pick(&route), len(l.rails)-1)].MaxPayload(udpx.Route{Peer: route.Peer, Context: route.Context})
}

// Info gives the limits of the weakest rail, since any traffic may take it.
func (l *link) Info() udpx.LinkInfo {
	all := l.rails[l.primary].Info()
	all.Name, all.Rails = "mrail", nil
	var fallbacks []string
	for i, r := range l.rails {
		info := r.Info()
		all.Rails = append(all.Rails, netip.AddrPortFrom(r.addr, l.port))
		all.MaxDatagram = min(all.MaxDatagram, info.MaxDatagram)
		all.RecvBuffer = min(all.RecvBuffer, info.RecvBuffer)
		all.GSO, all.GRO = all.GSO && info.GSO, all.GRO && info.GRO
		all.ECN = all.ECN && info.ECN
		if r.broken != nil && !l.closed {
			fallbacks = append(fallbacks, fmt.Sprintf("rail %d is broken: %v", i, r.broken))
		} else if info.Fallback != "" {
			fallbacks = append(fallbacks, fmt.Sprintf("rail %d: %s", i, info.Fallback))
		}
	}
	all.Fallback = strings.Join(fallbacks, "; ")
	return all
}

func (l *link) Stats() udpx.LinkStats {
	sum := udpx.LinkStats{TxErrors: l.refusals.Datagrams, Extra: make(map[string]uint64)}
	for i, r := range l.rails {
		s := r.Stats()
		observe.Add(&sum, s)
		sum.Extra[fmt.Sprintf("rail%d_rx_bytes", i)] = s.RxBytes
		sum.Extra[fmt.Sprintf("rail%d_tx_bytes", i)] = s.TxBytes
	}
	return sum
}

func (l *link) Close() (err error) {
	if l.closed {
		return nil
	}
	l.closed = true
	for _, r := range l.rails {
		err, r.broken = errors.Join(err, r.Close()), net.ErrClosed
	}
	l.host.Close()
	return err
}

const (
	// stuckAfter is how long a rail may stay full before Flush stops reporting
	// it, so that a caller who waits for Flush to finish can go on with the rest.
	stuckAfter = 20 * time.Millisecond
	// openingLife is how long the choice of a rail for a host is kept.
	openingLife = time.Second
)

var (
	errFull   = fmt.Errorf("the rail is full: %w", syscall.ENOBUFS)
	errNoRail = errors.New("the link has no such rail")
)

// pick returns the index of the rail that route means. Rail 0 is also what a
// route has that names no rail, so there the local address decides.
func (l *link) pick(route *udpx.Route) int {
	if route.Rail != 0 {
		return int(route.Rail)
	}
	if route.Local.IsValid() {
		return max(l.railAt(route.Local), 0)
	}
	rail, known := l.openings.Get(route.Peer.Addr())
	if !known {
		rail = l.reaching(route.Peer)
		l.openings.Put(route.Peer.Addr(), rail, openingLife)
	}
	return rail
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
	l.openings.Forget(f.Route.Peer.Addr())
}
