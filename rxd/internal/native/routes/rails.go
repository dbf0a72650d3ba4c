package routes

import (
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/udpx"
)

// PairRails returns the further routes of a session that has opened on first. It pairs
// each of our other rails with the nearest address that the peer has listed.
func PairRails(first udpx.Route, ours, theirs []netip.AddrPort) (further []udpx.Route) {
	theirs = slices.DeleteFunc(slices.Clone(theirs), func(a netip.AddrPort) bool {
		ip := a.Addr()
		isOurHost := ip.IsLoopback() && !first.Peer.Addr().IsLoopback()
		return a == first.Peer || ip.IsUnspecified() || ip.IsMulticast() || a.Port() == 0 || isOurHost
	})
	for rail, local := range ours {
		if rail == int(first.Rail) || len(theirs) == 0 || 1+len(further) == wire.MaxPaths {
			continue
		}
		peer := slices.MaxFunc(theirs, func(a, b netip.AddrPort) int {
			return sharedBits(local.Addr(), a.Addr()) - sharedBits(local.Addr(), b.Addr())
		})
		if peer.Addr().Is4() != local.Addr().Is4() {
			continue
		}
		theirs = slices.DeleteFunc(theirs, func(a netip.AddrPort) bool { return a == peer })
		further = append(further, udpx.Route{Peer: peer, Local: local.Addr(), Rail: uint8(rail), Context: first.Context})
	}
	return further
}

// sharedBits returns the length of two addresses' common prefix, or -1 if their families differ.
func sharedBits(a, b netip.Addr) int {
	n := a.BitLen()
	for n >= 0 && !netip.PrefixFrom(a, n).Contains(b) {
		n--
	}
	return n
}
