package capture

import (
	"cmp"
	"maps"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/udpx"
)

// maxLearned bounds a link's table of local addresses.
const maxLearned = 4096

// A tapLink passes every call on, and records what goes by.
type tapLink struct {
	udpx.Link
	tap    *Tap
	source *source
	bound  netip.AddrPort
	rails  []netip.AddrPort

	// learned has the address at which each peer last reached a link that is
	// bound to a wildcard.
	learned map[netip.Addr]netip.Addr

	// The last reservation.
	route udpx.Route
	room  []byte
	size  int
}

func wrapLink(t *Tap, inner udpx.Link) udpx.Link {
	info := inner.Info()
	l := &tapLink{
		Link: inner, tap: t, source: &source{info.Name + " " + info.LocalAddr.String()},
		bound: info.LocalAddr, rails: info.Rails, learned: make(map[netip.Addr]netip.Addr),
	}
	if m, ok := inner.(udpx.Multicaster); ok {
		return struct {
			*tapLink
			udpx.Multicaster
		}{l, m}
	}
	return l
}

// Unwrap implements udpx.Wrapper.
func (l *tapLink) Unwrap() udpx.Link { return l.Link }

func (l *tapLink) Recv(pkts []udpx.Packet) (int, error) {
	n, err := l.Link.Recv(pkts)
	if n == 0 {
		return n, err
	}
	// The time is that of the poll. Taking off the packet's Age would give the
	// time of arrival, but would put the file out of order.
	now := time.Now()
	for i := range pkts[:n] {
		p := &pkts[i]
		l.learn(&p.Route)
		l.tap.record(train{link: l.source, time: now, src: p.Route.Peer, dst: l.local(&p.Route), segment: p.Segment, ecn: p.ECN}, p.Data)
	}
	return n, err
}

func (l *tapLink) Reserve(r *udpx.Route, size int) []byte {
	l.route, l.size = *r, size
	l.room = l.Link.Reserve(r, size)
	return l.room
}

func (l *tapLink) Commit(t udpx.Train) {
	l.tap.record(train{link: l.source, time: time.Now(), src: l.local(&l.route), dst: l.route.Peer, segment: l.size, ecn: t.ECN}, l.room[:t.Len])
	l.Link.Commit(t)
}

func (l *tapLink) Stats() udpx.LinkStats {
	s := l.Link.Stats()
	extra := map[string]uint64{"tap_dropped": l.tap.Stats().Dropped}
	maps.Copy(extra, s.Extra)
	s.Extra = extra
	return s
}

func specified(a netip.Addr) bool { return a.IsValid() && !a.IsUnspecified() }

func (l *tapLink) learn(r *udpx.Route) {
	if specified(l.bound.Addr()) || !specified(r.Local) || r.Local.IsMulticast() {
		return
	}
	if len(l.learned) == maxLearned {
		clear(l.learned)
	}
	l.learned[r.Peer.Addr()] = r.Local
}

// local returns our end of r. Where the system chooses the address, that is
// the unspecified one until the peer has answered.
func (l *tapLink) local(r *udpx.Route) netip.AddrPort {
	bound, peer := l.bound, r.Peer.Addr()
	if int(r.Rail) < len(l.rails) {
		bound = l.rails[r.Rail]
	}
	ip := r.Local
	if !specified(ip) {
		ip = bound.Addr()
	}
	if !specified(ip) {
		ip = l.learned[peer]
	}
	if !specified(ip) || ip.Is4() != peer.Is4() {
		ip = netip.IPv6Unspecified()
		if peer.Is4() {
			ip = netip.IPv4Unspecified()
		}
	}
	return netip.AddrPortFrom(ip, cmp.Or(r.Port, bound.Port()))
}
