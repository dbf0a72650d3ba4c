package addrtab

import (
	"net"
	"net/netip"
	"slices"
)

// Choose picks one of a name's addresses, of which there must be some. It takes
// the first that this host has a route to, and IPv4 before IPv6, so that hosts
// with both families agree on what a name stands for.
func Choose(ips []netip.Addr) netip.Addr {
	var ranked []netip.Addr
	for _, ip := range ips {
		ranked = append(ranked, ip.Unmap())
	}
	slices.SortStableFunc(ranked, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	if len(ranked) == 1 {
		return ranked[0]
	}
	return ranked[max(0, slices.IndexFunc(ranked, hasRoute))]
}

// hasRoute connects a datagram socket, which sends nothing. With a route and no
// address to send from, IPv4 connects all the same, from the loopback address or none.
func hasRoute(ip netip.Addr) bool {
	const anyPort = 9
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, anyPort)))
	if err != nil {
		return false
	}
	defer conn.Close()
	source := conn.LocalAddr().(*net.UDPAddr).IP
	return !source.IsUnspecified() && (!source.IsLoopback() || ip.IsLoopback() || ip.IsUnspecified())
}
