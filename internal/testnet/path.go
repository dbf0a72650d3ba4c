package testnet

import (
	"cmp"
	"slices"
	"time"
)

// A Path is a set of rails and directions, for faults to apply to.
type Path struct {
	senders []*NIC
}

// Loopback gives the host's loopback interface the MTU and the offloads of cfg, and
// returns it as a path.
func (h *Host) Loopback(cfg Config) Path {
	h.t.Helper()
	lo := &NIC{Name: "lo", host: h, cfg: cfg}
	lo.peer = lo
	lo.configure()
	lo.SetMTU(cmp.Or(cfg.MTU, 1500))
	return Path{[]*NIC{lo}}
}

// From narrows the path to what h sends.
func (p Path) From(h *Host) Path { return p.without(func(n *NIC) bool { return n.host != h }) }

// Rail narrows the path to one rail, counted from zero.
func (p Path) Rail(i int) Path { return p.without(func(n *NIC) bool { return n.rail != i }) }

func (p Path) without(drop func(*NIC) bool) Path {
	rest := slices.DeleteFunc(slices.Clone(p.senders), drop)
	if len(rest) == 0 {
		p.senders[0].host.t.Fatalf("testnet: the path has no such host or rail")
	}
	return Path{rest}
}

// Loss drops each packet with the given probability.
func (p Path) Loss(probability float64) *Fault { return p.drop(probability, 0) }

// Partition drops every packet.
func (p Path) Partition() *Fault { return p.drop(1, 0) }

// DropAbove silently drops IP packets of more than size bytes. Without
// Config.PerPacket a train counts as one packet, so a size of the MTU makes
// trains vanish while single datagrams pass.
func (p Path) DropAbove(size int) *Fault { return p.drop(1, size) }

// A Shape is what the middle does to one direction of a rail.
type Shape struct {
	Rate  float64 // bits a second, Ethernet headers included; zero: no limit
	Queue int     // bytes that may wait for Rate; default 128 KiB

	// These put a relay in the router's place, which runs in this process.
	// It treats a train as one packet, and before Linux 6.2 loses UDP trains;
	// Config.PerPacket avoids both.
	Delay        time.Duration // one way
	Reorder      float64       // the share of packets held back
	ReorderDelay time.Duration // for how long; default 200 µs
	Duplicate    float64       // the share of packets sent twice
}

// Shape gives each direction and rail of the path its own bottleneck and delay,
// in place of any earlier Shape. It needs Config.Middle.
func (p Path) Shape(s Shape) {
	for _, n := range p.senders {
		t, r := n.host.t, n.router
		t.Helper()
		if r == nil {
			t.Fatalf("testnet: Shape needs Config.Middle")
			return
		}
		side := slices.Index(r.NICs, n.peer)
		r.NICs[1-side].limitRate(s.Rate, s.Queue)
		if r.relay == nil && (s.Delay > 0 || s.Reorder > 0 || s.Duplicate > 0) {
			r.setForwarding("0")
			r.relay = startRelay(r)
		}
		if r.relay != nil {
			r.relay.setShape(side, s)
		}
	}
}
