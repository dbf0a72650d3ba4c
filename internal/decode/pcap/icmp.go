package pcap

import (
	"cmp"
	"net/netip"
)

// A Problem is what an ICMP error reports, in the same words for IPv4 and IPv6.
type Problem string

// The problems.
const (
	PortUnreachable    Problem = "port unreachable"
	HostUnreachable    Problem = "host unreachable"
	NetworkUnreachable Problem = "network unreachable"
	Prohibited         Problem = "administratively prohibited"
	TooBig             Problem = "packet too big"
	HopsExceeded       Problem = "time to live exceeded"
	Undeliverable      Problem = "undeliverable" // for any other reason
)

// An ICMP is an error that a host or router sent about a datagram.
type ICMP struct {
	From, To   netip.Addr
	Problem    Problem
	Type, Code uint8
	MTU        int // with TooBig, if the sender gave it
	// Tunnel names the tunnel whose own packet the error is about. It is empty
	// if the error is about the datagram itself.
	Tunnel string
}

const anyCode = -1

// The types of ICMP message that are errors, each with its problems by code. The
// numbers are those of RFC 792 and RFC 1812 for IPv4, and of RFC 4443 for IPv6.
var (
	problems4 = map[uint8]map[int]Problem{
		3: {
			0: NetworkUnreachable, 6: NetworkUnreachable, 11: NetworkUnreachable,
			1: HostUnreachable, 7: HostUnreachable, 12: HostUnreachable,
			9: Prohibited, 10: Prohibited, 13: Prohibited,
			3: PortUnreachable, 4: TooBig,
		},
		11: {0: HopsExceeded},
		12: {}, // a bad parameter
	}
	problems6 = map[uint8]map[int]Problem{
		1: {0: NetworkUnreachable, 1: Prohibited, 3: HostUnreachable, 4: PortUnreachable, 5: Prohibited, 6: Prohibited},
		2: {anyCode: TooBig},
		3: {0: HopsExceeded},
		4: {}, // a bad parameter
	}
)

// icmp consumes the header of an ICMP error, which the packet at fault follows.
func (w *walk) icmp() step {
	b, problems := w.take(8), problems6
	if w.d.Src.Addr().Is4() {
		problems = problems4
	}
	byCode, isError := problems[b[0]]
	if !isError || w.d.ICMP != nil {
		return w.skip(OtherICMP)
	}
	e := &ICMP{From: w.d.Src.Addr(), To: w.d.Dst.Addr(), Type: b[0], Code: b[1], Problem: cmp.Or(byCode[int(b[1])], byCode[anyCode], Undeliverable)}
	if e.Problem == TooBig {
		e.MTU = int(be.Uint16(b[6:]))
	}
	w.d.ICMP = e
	return (*walk).ip
}
