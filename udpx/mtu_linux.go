package udpx

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/clock"
)

// An mtuProbe asks the kernel for a route's MTU, which it tells only to a
// connected socket. The socket sends nothing. It is made with the link, so
// that it is in the same network namespace whichever thread asks.
type mtuProbe struct {
	fd int

	// The last answer, for when many peers of one host open together.
	peer    netip.Addr
	payload int
	expires clock.Instant
}

const mtuCacheTime = 20 * time.Millisecond

func (l *socketLink) openProbe() (err error) {
	l.mtu.fd, err = newSocket(l.v6, l.cfg.Interface)
	if err != nil {
		return err
	}
	if l.wildcard {
		return nil
	}
	// Routes may depend on the source. Without one the answer is still close.
	_ = unix.SetsockoptInt(l.mtu.fd, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
	_ = l.callWith(unix.SYS_BIND, l.mtu.fd, netip.AddrPortFrom(l.info.LocalAddr.Addr(), 0))
	return nil
}

func (l *socketLink) MaxPayload(r Route) int {
	p, now := &l.mtu, clock.Now()
	if p.peer != r.Peer.Addr() || now >= p.expires {
		p.peer, p.payload, p.expires = r.Peer.Addr(), l.routePayload(r.Peer), now.Add(mtuCacheTime)
	}
	return l.fragments.limit(p.peer, p.payload)
}

func (l *socketLink) routePayload(peer netip.AddrPort) int {
	defer disconnect(l.mtu.fd)
	if l.callWith(unix.SYS_CONNECT, l.mtu.fd, peer) != nil {
		return safePayload
	}
	level, option := unix.SOL_IP, unix.IP_MTU
	if l.v6 {
		level, option = unix.SOL_IPV6, unix.IPV6_MTU
	}
	mtu, err := unix.GetsockoptInt(l.mtu.fd, level, option)
	if err != nil {
		return safePayload
	}
	// The answer may be what ICMP has claimed in the last ten minutes. A socket
	// that forbids fragments is not held to that, and its user probes for itself.
	if l.cfg.DontFragment && l.fragments == (fragmentRisk{}) {
		defer l.neighbours.Close() // Every link asks this, but seldom, so it keeps no routing socket for it.
		iface, _ := l.zones.index(cmp.Or(peer.Addr().Zone(), l.cfg.Interface))
		mtu = max(mtu, l.neighbours.MTUBeforeICMP(peer.Addr(), l.info.LocalAddr.Addr(), iface))
	}
	return payloadFor(peer.Addr(), mtu)
}
