package native

import (
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/rxd/internal/native/unit"
)

// On a slow path packets arrive too far apart for the peer to wait for the next,
// and an ack for each can fill a thin return link. Only the sender knows how
// many it can send without one, so it says so: its packets go in groups, of
// which the first has a Defer frame.

// nextDefer returns the frame for the next packet, if that should begin a group.
func (p *path) nextDefer() (d wire.Defer, ok bool) {
	if p.sent.Next() < p.groupEnd || p.conn.peerFeatures&wire.FeatureDefer == 0 {
		return d, false
	}
	packets, wait := p.cc.AckGroup(p.conditions())
	return wire.Defer{Packets: packets, Wait: wait}, packets > 1
}

// appendDefer begins a group of packets if it is time to.
func (p *path) appendDefer(b []byte) []byte {
	d, ok := p.nextDefer()
	if !ok {
		return b
	}
	p.groupEnd = p.sent.Next() + unit.PacketNumber(d.Packets)
	return d.Append(b)
}

// beforeDefer returns how many of the next packets, up to limit, need no Defer frame.
func (p *path) beforeDefer(limit int) int {
	if next := p.sent.Next(); next < p.groupEnd {
		return min(limit, int(p.groupEnd-next))
	}
	if _, ok := p.nextDefer(); ok {
		return 0
	}
	return limit
}
