package sim

import (
	"bytes"
	"time"

	"github.com/udpfab/udpfab/udpx"
)

// Linux sends a host a burst of ICMP errors, and then one a second.
const (
	icmpBurst    = 6
	icmpInterval = time.Second
	maxQuote     = 128
)

var _ udpx.ICMPWatcher = (*link)(nil)

// WatchICMP implements udpx.ICMPWatcher.
func (l *link) WatchICMP(report func(udpx.ICMPError, []byte)) { l.report = report }

// Complain sends the sender of d an ICMP error about it, which arrives after
// DefaultDelay. It fills in e.To and e.Port. Of links that share a port the first gets it,
// whichever sent d.
func (n *Network) Complain(d Datagram, e udpx.ICMPError) {
	quote := bytes.Clone(d.Data[:min(len(d.Data), maxQuote)])
	n.After(DefaultDelay, func() {
		back := packet{Datagram: Datagram{From: d.To, To: d.From}}
		if l := n.receiver(&back); l != nil && l.report != nil {
			e.To, e.Port = d.To, back.spare
			l.complaints = append(l.complaints, func() { l.report(e, quote) })
			l.wakeAt(n.now)
		}
	})
}

// answerClosedPort tells the sender of d that nothing took it, within the rate limit.
func (n *Network) answerClosedPort(d Datagram) {
	h := n.hosts.Get(d.To.Addr())
	if h == nil || !h.ICMP {
		return
	}
	now, sender := n.now, d.From.Addr()
	paidTo := max(h.icmpPaidTo[sender], now.Add(-icmpBurst*icmpInterval)).Add(icmpInterval)
	if paidTo <= now {
		h.icmpPaidTo[sender] = paidTo
		n.Complain(d, udpx.ICMPError{Kind: udpx.PortClosed, From: d.To.Addr()})
	}
}
