// Package hostnet asks about the network that a link was opened in.
//
// On Linux a network namespace belongs to a thread, and a link may be opened
// on one thread and used on others. Sockets and look-ups that it needs later
// must still be those of the first.
package hostnet

import (
	"net"
	"net/netip"
)

// An ID tells network namespaces apart, for as long as a socket keeps each alive.
type ID uint64

// Source returns the address that the system would send from to reach peer, or
// the zero Addr if there is no route. It sends nothing.
func (n *Network) Source(peer netip.AddrPort) (source netip.Addr) {
	_ = n.Do(func() error {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(peer))
		if err != nil {
			return err
		}
		source = conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
		return conn.Close()
	})
	return source
}

// Prefixes returns the host's addresses with their prefix lengths: those of
// one interface, or of all if the name is empty.
func (n *Network) Prefixes(iface string) (prefixes []netip.Prefix, err error) {
	var addrs []net.Addr
	err = n.Do(func() (err error) {
		if iface == "" {
			addrs, err = net.InterfaceAddrs()
			return err
		}
		ifi, err := net.InterfaceByName(iface)
		if err == nil {
			addrs, err = ifi.Addrs()
		}
		return err
	})
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes, err
}
