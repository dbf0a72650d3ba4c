package afxdp

import (
	"hash/maphash"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/netdev"
	"github.com/udpfab/udpfab/udpx"
)

const (
	// maxPaths bounds the cache, which starts afresh when it is full.
	maxPaths = 1 << 16

	// routeLife is how long a route is trusted. The kernel announces all
	// changes but one: a path MTU that it has learned or forgotten. That is
	// urgent only where the sender must fragment, since IPv6 routers do not.
	routeLife       = time.Minute
	urgentRouteLife = time.Second

	// Route lookups are limited to one per lookupInterval, in bursts of
	// lookupBurst, so that a flood of new peers cannot keep a link in netlink.
	// Datagrams go by the socket meanwhile.
	lookupInterval = 200 * time.Microsecond
	lookupBurst    = 256
)

type pathKey struct {
	peer  netip.AddrPort
	local netip.Addr
}

// A path says how to send along one route.
type path struct {
	key     pathKey
	version netdev.Version
	expires clock.Instant

	// maxPayload is the longest datagram that can go in a frame. It is zero
	// while the path has no route, next hop or NIC to send frames by.
	maxPayload int
	leg        int // the one that sends them

	socketRound uint64 // the last sendState.round in which it used the socket
	bulk        bulkMeter

	routed  bool // it leaves by the interface; the fields below are valid only then
	route   netdev.Route
	headers frame.Template
}

// A pathCache holds a link's paths and keeps them in step with the kernel.
type pathCache struct {
	watcher   *netdev.Watcher
	bound     binding
	common    frame.Flow   // what all paths share, which is all but the addresses
	maxPacket int          // the longest IP packet that the frame memory takes
	seed      maphash.Seed // spreads paths over a bond's NICs

	now   clock.Instant // when the link last read the clock
	spent clock.Instant // lookups have used their allowance up to here
	all   map[pathKey]*path
}

// find returns the current path for r, or nil if it cannot be had just now.
func (c *pathCache) find(r *udpx.Route) *path {
	key := pathKey{r.Peer, r.Local}
	p, version := c.all[key], c.watcher.Version()
	if p != nil && p.version == version && c.now < p.expires {
		return p
	}
	valid := p != nil && p.version.SameRoutes(version)
	switch {
	case valid && c.now < p.expires:
	case c.mayLookUp():
		if p == nil {
			if len(c.all) == maxPaths {
				clear(c.all)
			}
			p = &path{key: key}
			c.all[key] = p
		}
		c.lookUp(p)
	case !valid:
		return nil
	}
	p.version, p.maxPayload = version, 0
	if p.routed {
		c.address(p)
	}
	return p
}

// address lets a routed path send frames, if its next hop is known and a NIC is
// active. A path keeps to one of a bond's NICs, which keeps its frames in order.
func (c *pathCache) address(p *path) {
	state := c.watcher.State()
	mac, known := c.watcher.Neighbour(p.route.NextHop)
	if !known || len(state.Active) == 0 {
		return
	}
	p.headers.SetMACs(state.MAC, mac)
	p.leg = state.Active[maphash.Comparable(c.seed, p.key.peer)%uint64(len(state.Active))]
	p.maxPayload = min(p.route.MTU, c.maxPacket) - p.headers.PacketLen()
}

// mayLookUp takes one route lookup from the allowance, if any is left.
func (c *pathCache) mayLookUp() bool {
	c.now = clock.Now()
	c.spent = max(c.spent, c.now.Add(-lookupBurst*lookupInterval))
	if c.spent >= c.now {
		return false
	}
	c.spent = c.spent.Add(lookupInterval)
	return true
}

// lookUp routes p. Whatever is amiss with it is left for the socket to report.
func (c *pathCache) lookUp(p *path) {
	p.routed, p.expires = false, c.now.Add(routeLife)
	peer, local := p.key.peer, p.key.local
	dst := peer.Addr()
	if !dst.IsValid() || dst.Is4In6() || peer.Port() == 0 || !c.bound.reaches(dst) {
		return
	}
	if !local.IsValid() && !c.bound.wildcard() {
		local = c.bound.addr
	}
	if local.IsValid() && (local.Is4() != dst.Is4() || !c.bound.covers(local)) {
		return
	}
	p.route, p.routed = c.watcher.Route(local, dst)
	if !p.routed {
		return
	}
	flow := c.common
	flow.Src, flow.Dst = netip.AddrPortFrom(p.route.Source, c.bound.port), peer
	p.headers = frame.NewTemplate(flow)
	if dst.Is6() && !flow.DontFragment {
		p.expires = c.now.Add(urgentRouteLife)
	}
}
