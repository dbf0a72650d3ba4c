package flow

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/decode"
	"github.com/udpfab/udpfab/internal/decode/pcap"
)

// A bounce sums up the ICMP errors that report one problem with a side's packets.
type bounce struct {
	pcap.ICMP                // the first of them, or else the one with the least MTU
	about     netip.AddrPort // where its packet was going, which on a rail is not the side's To
	run
}

// bounced notes an ICMP error about one of the side's packets.
func (s *side) bounced(p *decode.Packet) {
	e := p.ICMP
	// A last ack or Goodbye often finds that its peer has exited, which is no fault.
	// Nor is it one if a late answer finds that the peer has left a spare port.
	spare := p.Dst.Addr() == s.To.Addr.Addr() && p.Dst != s.To.Addr && p.Dst.Port() != s.peer.port
	if e.Problem == pcap.PortUnreachable && (s.wait.count == 0 || spare) {
		return
	}
	i := slices.IndexFunc(s.bounces, func(b bounce) bool { return b.Problem == e.Problem })
	if i < 0 {
		i = len(s.bounces)
		s.bounces = append(s.bounces, bounce{ICMP: *e, about: p.Dst})
	}
	b := &s.bounces[i]
	b.add(p.Elapsed)
	if e.MTU < b.MTU {
		b.ICMP = *e
	}
}

// bouncedDuring reports whether an ICMP error explains why nothing came back
// between two times. One about size does not, since smaller packets still pass.
func (s *side) bouncedDuring(from, to time.Duration) bool {
	return slices.ContainsFunc(s.bounces, func(b bounce) bool { return b.Problem != pcap.TooBig && b.first <= to && b.latest >= from })
}

// icmp passes on what the network said.
func (s *side) icmp() {
	for _, b := range s.bounces {
		times := "at " + clock(b.first)
		if b.count > 1 {
			times = fmt.Sprintf("%d times from %s", b.count, clock(b.first))
		}
		subject := fmt.Sprint("packets to ", b.about)
		if b.Tunnel != "" {
			subject = fmt.Sprintf("the %s tunnel that carries %s", b.Tunnel, subject)
		}
		switch {
		case b.Problem == pcap.TooBig && b.MTU > 0:
			s.find(MTU, b.first, 0, "%v reported an MTU of %d bytes, headers included, for %s (ICMP, %s)", b.From, b.MTU, subject, times)
		case b.Problem == pcap.TooBig:
			s.find(MTU, b.first, 0, "%v reported %q for %s, and gave no MTU (ICMP, %s)", b.From, b.Problem, subject, times)
		case b.Problem == pcap.PortUnreachable && b.Tunnel == "" && b.about.Addr() == b.From:
			s.find(PortClosed, b.first, 0, "%v reported that its port %d is closed (ICMP, %s): nothing listens there, or the host's firewall rejects the port",
				b.From, b.about.Port(), times)
		default:
			meaning := cmp.Or(meanings[b.Problem], fmt.Sprintf("the error has type %d and code %d", b.Type, b.Code))
			if b.Problem == pcap.PortUnreachable && b.Tunnel != "" {
				meaning = "the tunnel's far end is not set up, or a firewall rejects it"
			}
			s.find(Unreachable, b.first, 0, "%v reported %q for %s (ICMP, %s): %s", b.From, b.Problem, subject, times, meaning)
		}
	}
}

// meanings say what usually causes an error.
var meanings = map[pcap.Problem]string{
	pcap.PortUnreachable:    "a firewall there rejects them, or it forwards the port and nothing listens behind it",
	pcap.HostUnreachable:    "the host is down, or there is no route to it",
	pcap.NetworkUnreachable: "it has no route to that network",
	pcap.Prohibited:         "a firewall or a route there rejects them",
	pcap.HopsExceeded:       "look for a routing loop",
}
