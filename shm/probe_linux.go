package shm

import (
	"crypto/rand"
	"net"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/udpx"
)

// A writer finds a link by its address alone, but the kernel may translate that
// address to another endpoint's, as it does for a Kubernetes service. So before
// a link reads a queue, it sends a datagram to the address that the writer used,
// and sees whether that comes back. If not, the writer turns to the network.

// A probe is the random payload of such a datagram.
type probe [48]byte

// abandonAfter is how long a probe is awaited for a writer that has gone.
const abandonAfter = time.Second

// sendProbe leaves in's queue unread until the probe has arrived.
func (l *link) sendProbe(in *inbound) error {
	var p probe
	_, _ = rand.Read(p[:]) // It never fails.
	if l.contextOffset < len(p) {
		p[l.contextOffset] = byte(l.context)
	}
	to := net.UDPAddrFromAddrPort(netip.AddrPortFrom(in.route.Local, l.tx.local.Port()))
	err := l.host.Do(func() error {
		socket, err := net.DialUDP("udp", nil, to)
		if err != nil {
			return err
		}
		defer socket.Close()
		_, err = socket.Write(p[:])
		return err
	})
	if err != nil {
		return err
	}
	in.probedAt, l.rx.probed[p] = l.now, in
	l.rx.networkDue = 0
	return nil
}

// takeProbe reports whether p is a probe, and then acts on it.
func (l *link) takeProbe(p udpx.Packet) bool {
	if len(p.Data) != len(probe{}) || l.rx.probed[probe(p.Data)] == nil {
		return false
	}
	l.attach(l.rx.probed[probe(p.Data)])
	delete(l.rx.probed, probe(p.Data))
	l.probesTaken++
	return true
}

// abandonProbes frees the queues that were not meant for us, once their writers have gone.
func (l *link) abandonProbes() {
	for p, in := range l.rx.probed {
		if in.ended && l.now.Sub(in.probedAt) > abandonAfter {
			delete(l.rx.probed, p)
			l.remove(in)
		}
	}
}
