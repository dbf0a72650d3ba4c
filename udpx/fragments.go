package udpx

import (
	"errors"
	"net/netip"
)

// A fragmentRisk says in which families a link could not forbid fragmentation.
// A large datagram arrives there even if a router has cut it up, so a search for
// the MTU would settle on a size that is too large.
type fragmentRisk struct{ ipv4, ipv6 bool }

// errIPv4Fragments is the error of a dontFragment that has covered only IPv6.
var errIPv4Fragments = errors.New("before macOS 15, a socket of both families cannot do that in IPv4")

func forbidFragments(fd uintptr, v6 bool, info *LinkInfo) fragmentRisk {
	err := dontFragment(fd, v6)
	if err == nil {
		return fragmentRisk{}
	}
	info.fallBack("datagrams are kept small, because they may be fragmented: forbid fragmentation: " + err.Error())
	return fragmentRisk{ipv4: true, ipv6: !errors.Is(err, errIPv4Fragments)}
}

// limit reduces a route's largest payload to one that no router needs to cut.
func (r fragmentRisk) limit(peer netip.Addr, payload int) int {
	atRisk := r.ipv6
	if peer.Is4() {
		atRisk = r.ipv4
	}
	if atRisk && !peer.IsLoopback() {
		return min(payload, safePayload)
	}
	return payload
}
