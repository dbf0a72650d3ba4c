package udpx

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// payloadLife is how long an answer is kept, for when many peers of one host open together.
const payloadLife = 20 * time.Millisecond

func (l *socketLink) MaxPayload(r Route) int {
	host := r.Peer.Addr()
	payload, known := l.payloads.Get(host)
	if !known {
		payload = l.routePayload(r.Peer)
		l.payloads.Put(host, payload, payloadLife)
	}
	return limitPayload(l.mayFragment, host, payload)
}

// withConnected runs f on a socket of its own that is connected to peer.
func (l *socketLink) withConnected(peer netip.AddrPort, f func(fd int) error) error {
	return l.cfg.host.Do(func() error {
		fd, err := newSocket(l.v6, l.cfg.Interface)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		_ = l.callWith(unix.SYS_BIND, fd, netip.AddrPortFrom(l.info.LocalAddr.Addr(), 0)) // Routes may depend on the source.
		if err := l.callWith(unix.SYS_CONNECT, fd, peer); err != nil {
			return err
		}
		return f(fd)
	})
}

// routePayload asks for a route's MTU, which the kernel tells only to a connected socket.
func (l *socketLink) routePayload(peer netip.AddrPort) int {
	level, option := unix.SOL_IP, unix.IP_MTU
	if l.v6 {
		level, option = unix.SOL_IPV6, unix.IPV6_MTU
	}
	var mtu int
	err := l.withConnected(peer, func(fd int) (err error) {
		mtu, err = unix.GetsockoptInt(fd, level, option)
		return err
	})
	if err != nil {
		return safePayload
	}
	// The answer may be what ICMP has claimed in the last ten minutes. A socket
	// that forbids fragments is not held to that, and its user probes for itself.
	if l.cfg.DontFragment && l.mayFragment == nil {
		defer l.neighbours.Close() // Every link asks this, but seldom, so it keeps no routing socket for it.
		iface, _ := l.zones.index(cmp.Or(peer.Addr().Zone(), l.cfg.Interface))
		mtu = max(mtu, l.neighbours.MTUBeforeICMP(peer.Addr(), l.info.LocalAddr.Addr(), iface))
	}
	return payloadFor(peer.Addr(), mtu)
}
