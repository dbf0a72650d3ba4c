package decode

import (
	"hash/maphash"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/decode/pcap"
	"github.com/udpfab/udpfab/internal/wire"
	"github.com/udpfab/udpfab/internal/wire/fiwire"
)

const (
	// A packet may wait this long in a queue between two interfaces.
	copyWindow = time.Second
	// A mirror port, or a bond under Linux cooked v1, shows a packet twice at
	// what looks like one point. Then only IP's id and the time can tell.
	mirrorWindow = 100 * time.Microsecond

	maxSightings = 1 << 15
	maxPoints    = 6
)

var seed = maphash.MakeSeed()

// sightings are the times that packets with one identity have been seen.
type sightings struct {
	last   time.Duration
	ipID   uint32            // of the latest sending
	sent   uint16            // the highest of the counts
	counts [maxPoints]uint16 // at each of the points
	points [maxPoints]pcap.Point
}

// An identity is what stays the same from hop to hop and under any useful snap
// length.
type identity struct {
	header       wire.Header
	len          int
	cookie, icmp bool
	src, dst     netip.AddrPort
}

func identify(p *Packet) identity {
	id := identity{len: p.Len, icmp: p.ICMP != nil, src: p.Src, dst: p.Dst}
	switch f := &p.Libfabric; {
	case p.Wire == Native && (!id.icmp || p.Native.Version != 0):
		// Session ids are random, so we need no addresses, which NAT may change.
		return identity{header: p.Native.Header, len: p.Len, cookie: p.Native.Cookie, icmp: id.icmp}
	case id.icmp: // the error quotes no more than the addresses
	case f.Type.Sequenced(): // a header that the snap length hid tells no more than this
		id.header = wire.Header{Session: uint64(f.Peer), Number: f.Seq}
	default:
		id.header = wire.Header{To: uint8(f.Type), Session: uint64(f.Peer) ^ f.RTSAddr, Number: f.Seq}
	}
	return id
}

// isCopy notes that p was seen, and tells a packet seen at a second point from one
// that was sent again with the same bytes, as libfabric's resends are. A packet was
// sent as many times as the point that saw it most often has seen it.
func (d *Decoder) isCopy(p *Packet) bool {
	key := maphash.Comparable(seed, identify(p))
	s, _ := d.seen.Get(key)
	age := (p.Elapsed - s.last).Abs()
	if age > copyWindow {
		s = sightings{}
	}
	i := 0
	for i < maxPoints-1 && s.counts[i] > 0 && s.points[i] != p.Place.Point {
		i++
	}
	// Each train's IP ids start at zero, so a quick resend may have the same one. But it follows an ack.
	unprompted := p.Wire == Native || d.fabricAckAt <= s.last
	if s.counts[i] == s.sent && s.sent > 0 && p.IPID != 0 && p.IPID == s.ipID && age <= mirrorWindow && unprompted {
		return true
	}
	if p.Wire == Libfabric && p.Libfabric.Type == fiwire.TypeAck {
		d.fabricAckAt = p.Elapsed
	}
	s.points[i], s.last = p.Place.Point, p.Elapsed
	s.counts[i]++
	known := s.counts[i] <= s.sent && s.counts[i] > 0
	if !known {
		s.sent, s.ipID = s.counts[i], p.IPID
	}
	d.seen.Put(key, s)
	return known
}
