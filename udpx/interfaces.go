package udpx

import (
	"encoding/binary"
	"net"
	"net/netip"
)

// interfaces lists the host's networks as they were when a portable link
// opened. It stands in for the routing table, which has no portable interface.
type interfaces []network

type network struct {
	prefix   netip.Prefix // with the host's own address
	mtu      int
	loopback bool
}

// listInterfaces returns what it can find out: a gap only costs precision.
func listInterfaces() (list interfaces) {
	all, _ := net.Interfaces()
	for _, ifi := range all {
		if ifi.Flags&net.FlagUp == 0 {
			continue
		}
		if ifi.MTU <= 0 { // Windows, for loopback
			ifi.MTU = 65535
		}
		addrs, _ := ifi.Addrs()
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil {
				list = append(list, network{p, ifi.MTU, ifi.Flags&net.FlagLoopback != 0})
			}
		}
	}
	return list
}

// maxPayload goes by the network that peer is on, or else by the narrowest.
func (list interfaces) maxPayload(peer netip.Addr) int {
	narrowest := 0
	for _, n := range list {
		if n.prefix.Contains(peer) {
			return payloadFor(peer, n.mtu)
		}
		if !n.loopback && (narrowest == 0 || n.mtu < narrowest) {
			narrowest = n.mtu
		}
	}
	if narrowest == 0 {
		return safePayload
	}
	return payloadFor(peer, narrowest)
}

func (list interfaces) isBroadcast(ip netip.Addr) bool {
	if !ip.Is4() {
		return false
	}
	bits := binary.BigEndian.Uint32(ip.AsSlice())
	for _, n := range list {
		if n.prefix.Contains(ip) && n.prefix.Bits() < 31 && ^bits<<n.prefix.Bits() == 0 {
			return true
		}
	}
	return ^bits == 0
}
