package hostnet

import (
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// MTUBeforeICMP returns the MTU that the route to peer has by its own setting or
// its interface's, if an ICMP error has lowered it for now. Otherwise it returns zero.
func (t *Neighbours) MTUBeforeICMP(peer, source netip.Addr, iface uint32) int {
	_, attributes := t.route(peer, source, iface, 0)
	now := readRouteMTU(attributes)
	if now.mtu == 0 || !now.expires {
		return 0
	}
	var req unix.Ifreq
	req.SetUint32(now.iface)
	if unix.IoctlIfreq(t.fd, unix.SIOCGIFNAME, &req) != nil || unix.IoctlIfreq(t.fd, unix.SIOCGIFMTU, &req) != nil {
		return 0
	}
	_, attributes = t.route(peer, source, iface, unix.RTM_F_FIB_MATCH)
	if own := readRouteMTU(attributes).mtu; own != 0 {
		return int(min(own, req.Uint32()))
	}
	return int(req.Uint32())
}

type routeMTU struct {
	mtu     uint32 // zero: the interface's
	iface   uint32
	expires bool
}

func readRouteMTU(attributes []syscall.NetlinkRouteAttr) (r routeMTU) {
	const expiresOffset = 8 // in struct rta_cacheinfo
	for _, a := range attributes {
		switch a.Attr.Type {
		case unix.RTA_OIF:
			r.iface = native.Uint32(a.Value)
		case unix.RTA_CACHEINFO:
			r.expires = native.Uint32(a.Value[expiresOffset:]) != 0
		case unix.RTA_METRICS:
			r.mtu = metric(a.Value, unix.RTAX_MTU)
		}
	}
	return r
}

// metric returns one of a route's nested metrics, or zero.
func metric(b []byte, kind uint16) uint32 {
	for len(b) >= unix.SizeofRtAttr+4 {
		if native.Uint16(b[2:]) == kind {
			return native.Uint32(b[unix.SizeofRtAttr:])
		}
		size := max(int(native.Uint16(b)), unix.SizeofRtAttr)
		b = b[min((size+3)&^3, len(b)):]
	}
	return 0
}
