package udpx

import (
	"fmt"
	"net/netip"
)

// An ICMPKind is what an ICMP error says, in either family.
type ICMPKind uint8

// The kinds.
const (
	PortClosed      ICMPKind = iota + 1 // nothing listens there, or a firewall pretends so
	Prohibited                          // a firewall or a route forbids it
	HostUnreachable                     // the last router got no answer from the host
	NetUnreachable                      // a router has no route
	TooBig                              // the datagram exceeds a link's MTU
	HopsExceeded                        // its hop limit ran out, as in a routing loop
)

// An ICMPError is what the network said of a datagram that it did not deliver.
// Nothing proves it, so take it as a hint.
type ICMPError struct {
	Kind ICMPKind
	From netip.Addr     // who said it
	To   netip.AddrPort // where the datagram was going
	Port uint16         // the spare port that it left from, as in Route; zero: the link's own
	MTU  int            // with TooBig: the largest IP packet that passes
}

func (e *ICMPError) Error() string {
	var said string
	switch e.Kind {
	case PortClosed:
		said = fmt.Sprintf("port %d is closed", e.To.Port())
	case Prohibited:
		said = fmt.Sprintf("traffic to %v is prohibited", e.To)
	case HostUnreachable:
		said = fmt.Sprintf("host %v is unreachable", e.To.Addr())
	case NetUnreachable:
		said = fmt.Sprintf("the network of %v is unreachable", e.To.Addr())
	case TooBig:
		said = fmt.Sprintf("the MTU on the way to %v is %d", e.To.Addr(), e.MTU)
	case HopsExceeded:
		said = fmt.Sprintf("the hop limit ran out on the way to %v", e.To.Addr())
	default:
		said = fmt.Sprintf("a datagram to %v was not delivered", e.To)
	}
	return fmt.Sprintf("%v says by ICMP that %s", e.From, said)
}

// icmp4Kind returns the kind for a type and code of RFC 792 and RFC 1812, or zero.
func icmp4Kind(icmpType, code uint8) ICMPKind {
	const unreachable, timeExceeded = 3, 11
	switch {
	case icmpType == timeExceeded && code == 0:
		return HopsExceeded
	case icmpType != unreachable:
		return 0
	}
	switch code {
	case 0, 6, 11:
		return NetUnreachable
	case 2, 3: // A host without UDP has no open port either.
		return PortClosed
	case 4:
		return TooBig
	case 9, 10, 13, 14, 15:
		return Prohibited
	}
	return HostUnreachable
}

// icmp6Kind returns the kind for a type and code of RFC 4443, or zero.
func icmp6Kind(icmpType, code uint8) ICMPKind {
	const unreachable, tooBig, timeExceeded = 1, 2, 3
	switch {
	case icmpType == tooBig:
		return TooBig
	case icmpType == timeExceeded && code == 0:
		return HopsExceeded
	case icmpType != unreachable:
		return 0
	}
	switch code {
	case 0:
		return NetUnreachable
	case 1, 5, 6:
		return Prohibited
	case 4:
		return PortClosed
	}
	return HostUnreachable
}
