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

// A complaint is an ICMP error that waits for its link's next Recv.
type complaint struct {
	err   udpx.ICMPError
	quote []byte
}

var _ udpx.ICMPWatcher = (*link)(nil)

// WatchICMP implements udpx.ICMPWatcher.
func (l *link) WatchICMP(report func(udpx.ICMPError, []byte)) { l.report = report }

func (l *link) reportComplaints() {
	for _, c := range l.complaints {
		l.report(c.err, c.quote)
	}
	l.complaints = nil
}

// Complain sends the sender of d an ICMP error about it, which arrives after
// DefaultDelay. It fills in e.To and e.Port. Of links that share a port the first gets it,
// whichever sent d.
func (n *Network) Complain(d Datagram, e udpx.ICMPError) {
	e.To = d.To
	c := complaint{e, bytes.Clone(d.Data[:min(len(d.Data), maxQuote)])}
	n.After(DefaultDelay, func() {
		h := n.hosts.Get(d.From.Addr())
		if h == nil {
			return
		}
		back := packet{Datagram: Datagram{From: d.To, To: d.From}}
		if l := h.receiver(&back); l != nil && l.report != nil {
			c.err.Port = back.spare
			l.complaints = append(l.complaints, c)
			l.wakeAt(n.now)
		}
	})
}

// answerClosedPort tells the sender of d that nothing took it, within the rate limit.
func (h *Host) answerClosedPort(d Datagram) {
	if !h.ICMP {
		return
	}
	now, sender := h.net.now, d.From.Addr()
	paidTo := max(h.icmpPaidTo[sender], now.Add(-icmpBurst*icmpInterval)).Add(icmpInterval)
	if paidTo <= now {
		h.icmpPaidTo[sender] = paidTo
		h.net.Complain(d, udpx.ICMPError{Kind: udpx.PortClosed, From: d.To.Addr()})
	}
}
