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
// Nothing proves it, so take it as a hint. It is about one flow, which To and Port
// name: a firewall may reject a spare port while the link's own gets through.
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
