package addrtab

import (
	"context"
	"net"
	"net/netip"
	"slices"
)

// Resolve returns the addresses of "host:port", which are none only if the host is empty.
// The name is the host, unless that is an address. The network is the one whose services name the port.
func Resolve(ctx context.Context, network, hostport string) (name string, ips []netip.Addr, port uint16, err error) {
	host, service, err := net.SplitHostPort(hostport)
	if err != nil {
		return "", nil, 0, err
	}
	number, err := net.DefaultResolver.LookupPort(ctx, network, service)
	if err != nil || host == "" {
		return "", nil, uint16(number), err
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return "", []netip.Addr{ip}, uint16(number), nil
	}
	ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	return host, ips, uint16(number), err
}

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
