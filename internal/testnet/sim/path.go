package sim

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/udpx"
)

// DefaultDelay is the one-way delay of a path whose Faults name none.
const DefaultDelay = 10 * time.Microsecond

// Faults say what one direction of a path does to datagrams. The zero value is a
// clean, short path. Sizes and rates count IP and UDP headers. What a host sends
// to itself meets no faults.
type Faults struct {
	Loss, Duplicate, Reorder float64 // probabilities for each datagram

	Delay        time.Duration // one way; default DefaultDelay
	Jitter       time.Duration // up to this much more, keeping the order
	ReorderDelay time.Duration // a reordered datagram is up to this late; default 100 µs

	MTU        int  // larger packets vanish; zero: no limit
	DropTrains bool // trains vanish while single datagrams pass

	Limit  Limit       // a bottleneck that each direction has to itself
	Shared *Bottleneck // then one that it shares with all that name it
}

// A Limit describes a bottleneck.
type Limit struct {
	Rate      float64 // bits a second; zero: no limit
	Queue     int     // bytes that may wait; default 128 KiB
	Burst     int     // bytes that pass at once after a lull, as through a token bucket
	MarkAbove int     // with more bytes waiting, mark ECN-capable packets; zero: never
	Police    bool    // delay nothing, and drop what exceeds Rate by a burst of Queue
}

// A Bottleneck is a queue that several paths may share.
type Bottleneck struct {
	Limit
	drained clock.Instant
}

// admit returns when a datagram that reaches b now has left it, if it is not dropped.
func (n *Network) admit(b *Bottleneck, d *Datagram) (left clock.Instant, ok bool) {
	if b == nil || b.Rate == 0 {
		return n.now, true
	}
	size := wireSize(d.To.Addr(), len(d.Data))
	start := max(n.now.Add(-b.timeFor(b.Burst)), b.drained)
	waiting := int(start.Sub(n.now).Seconds() * b.Rate / 8)
	if waiting > 0 && waiting+size > cmp.Or(b.Queue, 128<<10) {
		n.Stats.Congested++
		return 0, false
	}
	if b.MarkAbove > 0 && waiting > b.MarkAbove && (d.ECN == udpx.ECT0 || d.ECN == udpx.ECT1) {
		d.ECN = udpx.CE
		n.Stats.Marked++
	}
	b.drained = start.Add(b.timeFor(size))
	if b.Police {
		return n.now, true
	}
	return max(n.now, b.drained), true
}

func (l *Limit) timeFor(bytes int) time.Duration { return time.Duration(float64(bytes) * 8e9 / l.Rate) }

type direction struct{ from, to netip.Addr }

// A path is the state of one direction. Those that need none have none.
type path struct {
	faults  *Faults // nil: the network's
	own     Bottleneck
	arrival clock.Instant // of the last datagram that kept its order
}

func (n *Network) path(d direction) *path {
	p := n.paths[d]
	if p == nil {
		p = new(path)
		n.paths[d] = p
	}
	return p
}

// Path returns the faults of one direction, for the caller to change. They start
// as a copy of the network's, and no longer follow those.
func (n *Network) Path(from, to netip.Addr) *Faults {
	p := n.path(direction{from, to})
	if p.faults == nil {
		p.faults = new(n.Faults)
	}
	return p.faults
}

// Partition drops all that a and b send each other from now until Heal.
func (n *Network) Partition(a, b *Host) {
	n.partitions[[2]*Host{a, b}], n.partitions[[2]*Host{b, a}] = true, true
}

// Heal ends a partition.
func (n *Network) Heal(a, b *Host) {
	delete(n.partitions, [2]*Host{a, b})
	delete(n.partitions, [2]*Host{b, a})
}

// Inject delivers a copy of d after d.Delay, past the hook and every fault of
// the path. From may be any address.
func (n *Network) Inject(d Datagram) {
	n.Stats.Sent++
	n.schedule(&copyOf(d, train{}).event, n.now.Add(d.Delay))
}

// send carries a copy of d from src towards its destination.
func (n *Network) send(src *Host, d Datagram, t train) {
	n.Stats.Sent++
	n.seen = d
	if n.Hook != nil && !n.Hook(&n.seen) {
		return
	}
	d = n.seen
	dst := n.hosts.Get(d.To.Addr())
	ahead := src.journeyTo(dst, &d)
	launch := func(at clock.Instant) {
		p := copyOf(d, t)
		p.ahead = ahead
		n.schedule(&p.event, at.Add(d.Delay))
	}
	if dst == src {
		launch(n.now.Add(tick))
		return
	}

	way := direction{d.From.Addr(), d.To.Addr()}
	f, p := &n.Faults, n.paths[way]
	if p != nil && p.faults != nil {
		f = p.faults
	}
	tooBig := f.MTU > 0 && wireSize(way.to, len(d.Data)) > f.MTU
	if tooBig || n.partitions[[2]*Host{src, dst}] || f.DropTrains && t.id != 0 || n.chance(f.Loss) {
		return
	}
	var own *Bottleneck
	if f.Limit.Rate > 0 || f.Jitter > 0 {
		p = n.path(way)
		own, p.own.Limit = &p.own, f.Limit
	}
	// Both bottlenecks see the packet now, so that a shared one sees packets in
	// order. The slower decides.
	var at clock.Instant
	for _, b := range [...]*Bottleneck{own, f.Shared} {
		left, ok := n.admit(b, &d)
		if !ok {
			return
		}
		at = max(at, left)
	}
	at = at.Add(f.Delay)
	if f.Delay == 0 && ahead.isOver() {
		at = at.Add(DefaultDelay)
	}
	if f.Jitter > 0 {
		at = max(at.Add(n.upTo(f.Jitter)), p.arrival)
		p.arrival = at
	}
	copies := 1
	if n.chance(f.Duplicate) {
		copies++
	}
	for range copies {
		var late time.Duration
		if n.chance(f.Reorder) {
			late = n.upTo(cmp.Or(f.ReorderDelay, 100*time.Microsecond))
		}
		launch(at.Add(late))
	}
}

func (n *Network) chance(p float64) bool { return p > 0 && n.dice.Float64() < p }

func (n *Network) upTo(d time.Duration) time.Duration {
	return 1 + time.Duration(n.dice.Int64N(int64(d)))
}

// fire is the packet's arrival, at a switch or at its destination.
func (p *packet) fire(n *Network) (visible bool) {
	if !p.ahead.isOver() {
		n.crossCable(p)
		return false
	}
	switch l := n.receiver(p); {
	case l == nil:
		n.answerClosedPort(p.Datagram)
	case !l.accept(p):
		n.Stats.Overflowed++
	default:
		return l.step == nil
	}
	p.free()
	return true
}
