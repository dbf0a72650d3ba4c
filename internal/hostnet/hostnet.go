// Package hostnet asks about the network that a link was opened in.
//
// On Linux a network namespace belongs to a thread, and a link may be opened
// on one thread and used on others. Sockets and look-ups that it needs later
// must still be those of the first.
package hostnet

import (
	"net"
	"net/netip"
	"strconv"
	"time"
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

// Zones tells the two ways to write the zone of a link-local address. Its owner
// makes one call at a time.
type Zones struct {
	Network *Network

	interfaces []net.Interface
	listedAt   time.Time
}

// Spellings returns the name and the index of the interface that zone stands
// for. If there is none, both are zone.
func (z *Zones) Spellings(zone string) (name, index string) {
	if time.Since(z.listedAt) > time.Second { // Interfaces come and go.
		z.listedAt = time.Now()
		_ = z.Network.Do(func() error {
			list, err := net.Interfaces()
			if err == nil {
				z.interfaces = list
			}
			return err
		})
	}
	name, index = zone, zone
	number, _ := strconv.Atoi(zone)
	for _, ifi := range z.interfaces {
		switch {
		case ifi.Name == zone: // A name may be all digits, and then comes first.
			return zone, strconv.Itoa(ifi.Index)
		case ifi.Index == number:
			name = ifi.Name
		}
	}
	return name, index
}
