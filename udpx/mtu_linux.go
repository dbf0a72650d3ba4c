package udpx

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// payloadLife is how long an answer is kept, for when many peers of one host open together.
const payloadLife = 20 * time.Millisecond

// openProbe makes the socket that asks for a route's MTU, which the kernel tells only to a
// connected one. It sends nothing. It is made with the link, so that it is in the same
// network namespace whichever thread asks.
func (l *socketLink) openProbe() (err error) {
	l.probe, err = newSocket(l.v6, l.cfg.Interface)
	if err != nil {
		return err
	}
	if l.wildcard {
		return nil
	}
	// Routes may depend on the source. Without one the answer is still close.
	_ = unix.SetsockoptInt(l.probe, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
	_ = l.callWith(unix.SYS_BIND, l.probe, netip.AddrPortFrom(l.info.LocalAddr.Addr(), 0))
	return nil
}

func (l *socketLink) MaxPayload(r Route) int {
	host := r.Peer.Addr()
	payload, known := l.payloads.Get(host)
	if !known {
		payload = l.routePayload(r.Peer)
		l.payloads.Put(host, payload, payloadLife)
	}
	return limitPayload(l.mayFragment, host, payload)
}

func (l *socketLink) routePayload(peer netip.AddrPort) int {
	defer disconnect(l.probe)
	if l.callWith(unix.SYS_CONNECT, l.probe, peer) != nil {
		return safePayload
	}
	level, option := unix.SOL_IP, unix.IP_MTU
	if l.v6 {
		level, option = unix.SOL_IPV6, unix.IPV6_MTU
	}
	mtu, err := unix.GetsockoptInt(l.probe, level, option)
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
