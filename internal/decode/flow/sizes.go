package flow

import (
	"fmt"
	"slices"
	"time"

	"github.com/udpfab/udpfab/internal/wire"
)

const (
	maxSizes = 32
	// Fewer losses than this say nothing about size.
	minOversize = 3
	// This many rounds of loss show that even the base size does not fit.
	minRounds = 4
)

// sizes looks for a size above which nothing arrives. It is told the fate of
// packets in the order that they were sent.
type sizes struct {
	largest int        // that ever arrived
	lost    []lostSize // nothing as large has arrived since
}

// A lostSize is the losses of packets of one size.
type lostSize struct {
	size          int
	at            time.Duration // when the first was sent
	packets, data uint64        // data leaves out probes
	carried       int           // the largest that has arrived since
	// rounds counts the times that a smaller packet arrived after one of these
	// was lost. An outage, which loses packets of every size, makes only one.
	rounds  int
	pending bool // one was lost, and nothing has arrived since
}

func (z *sizes) arrived(size int) {
	z.largest = max(z.largest, size)
	z.lost = slices.DeleteFunc(z.lost, func(l lostSize) bool { return l.size <= size })
	for i := range z.lost {
		l := &z.lost[i]
		l.carried = max(l.carried, size)
		if l.pending {
			l.rounds++
			l.pending = false
		}
	}
}

func (z *sizes) vanished(p *sent) {
	i := slices.IndexFunc(z.lost, func(l lostSize) bool { return l.size == int(p.size) })
	if i < 0 {
		i = len(z.lost)
		if i == maxSizes {
			return
		}
		z.lost = append(z.lost, lostSize{size: int(p.size), at: p.at})
	}
	l := &z.lost[i]
	l.packets++
	l.pending = true
	if !p.probe {
		l.data++
	}
}

// limit sums up the packets that seem to have been lost for their size, and
// gives the least of those sizes. It reports whether the path has such a limit.
func (z *sizes) limit() (sum lostSize, ok bool) {
	// Few paths drop packets of the base size, so that takes stronger evidence.
	least := wire.BaseMTU + 1
	for _, l := range z.lost {
		senderWentLower := l.carried >= wire.MinMTU && l.packets >= 2*minRounds
		if l.size >= wire.MinMTU && (l.rounds >= minRounds && l.packets >= 2*minRounds || senderWentLower && l.size == wire.BaseMTU && z.largest < l.size) {
			least = min(least, l.size)
		}
	}
	for _, l := range z.lost {
		if l.size < least {
			continue
		}
		if sum.packets == 0 {
			sum.size, sum.at = l.size, l.at
		}
		sum.size, sum.carried = min(sum.size, l.size), max(sum.carried, l.carried)
		sum.packets, sum.data = sum.packets+l.packets, sum.data+l.data
	}
	if z.largest < sum.size {
		sum.carried = z.largest
		return sum, sum.packets >= minOversize && sum.carried > 0
	}
	// Such packets used to arrive, and a burst of loss at the end of a transfer
	// looks the same unless the sender went on with smaller ones.
	wentOn := sum.carried >= wire.BaseMTU || sum.size <= wire.BaseMTU
	return sum, sum.packets >= minOversize && wentOn && sum.carried < sum.size
}

// mtu finds a limit on size, and returns how many lost packets that explains.
func (s *side) mtu() uint64 {
	headers := 48
	if s.From.Addr.Addr().Is4() {
		headers = 28
	}
	if p := s.stuck(); p != nil && s.fabric.repeats >= minEvents {
		s.find(MTU, p.at, 0, "packets of %d bytes (%d with IP and UDP headers) never arrive at %v, though smaller ones do: the path's MTU is too small for this wire, which cannot adapt",
			p.size, int(p.size)+headers, s.To)
		return 0
	}
	l, ok := s.sizes.limit()
	if !ok {
		return 0
	}
	if l.size <= wire.BaseMTU && l.carried < wire.MinMTU {
		s.find(MTU, l.at, 0, "from %s on, no packet of %d bytes or more (%d with IP and UDP headers) arrives at %v: %d were lost, and the largest that arrived had %d bytes. rxd needs a path that carries packets of %d bytes, so raise the MTU",
			clock(l.at), l.size, l.size+headers, s.To, l.packets, l.carried, wire.MinMTU)
		return l.data
	}
	effect := "they were only probes, and the sender keeps to smaller packets"
	if l.data > 0 {
		effect = fmt.Sprintf("%d of them had data, from %s on", l.data, clock(l.at))
	}
	s.find(MTU, l.at, 0, "packets of %d bytes or more (%d with IP and UDP headers) never arrive at %v, and those of %d do: %d were lost; %s",
		l.size, l.size+headers, s.To, l.carried, l.packets, effect)
	return l.data
}
