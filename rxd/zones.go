package rxd

import "net/netip"

// A link-local address has two spellings, since its zone may be an interface's
// name or its index. Links report the name, so addresses are kept by that, and
// the vector holds whichever the application inserted.

// lacksZone reports whether ip is link-local and names no interface. Links report
// the zone, so such an address would never match the packets of its peer.
func lacksZone(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" }

// spelledByLink returns addr as the link reports it.
func (t *peerTable) spelledByLink(addr netip.AddrPort) netip.AddrPort {
	if zone := addr.Addr().Zone(); zone != "" && t.zones != nil {
		name, _ := t.zones.Spellings(zone)
		return withZone(addr, name)
	}
	return addr
}

// spelledByVector returns addr as the application inserted it, if it did.
func (t *peerTable) spelledByVector(addr netip.AddrPort) netip.AddrPort {
	if zone := addr.Addr().Zone(); zone != "" && t.zones != nil && t.vector.Inserted(addr) == 0 {
		_, index := t.zones.Spellings(zone)
		if other := withZone(addr, index); t.vector.Inserted(other) != 0 {
			return other
		}
	}
	return addr
}

// insertedHandle returns the lasting handle of addr in either spelling, or 0.
func (t *peerTable) insertedHandle(addr netip.AddrPort) uint64 {
	return t.vector.Inserted(t.spelledByVector(addr))
}

func withZone(addr netip.AddrPort, zone string) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().WithZone(zone), addr.Port())
}
