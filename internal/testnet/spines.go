package testnet

import (
	"cmp"
	"net/netip"
)

// Spines is two hosts with several equal routes between them. Each host has a
// leaf router, and the leaves choose among the veths that join them by a hash of
// addresses and ports. As a Path it stands for those veths, each being one rail.
type Spines struct {
	A, B         *Host
	LeafA, LeafB *Host
	Path

	seen map[*NIC]uint64 // by Busiest
}

// NewSpines makes such a network with cfg.Rails spines, or skips the test if it
// cannot have namespaces. It needs Linux 5.14. Path.From takes a leaf.
func NewSpines(t TB, cfg Config) *Spines {
	t.Helper()
	cfg.MTU, cfg.Queues = cmp.Or(cfg.MTU, 1500), cmp.Or(cfg.Queues, 1)
	s := &Spines{A: NewHost(t), B: NewHost(t), seen: make(map[*NIC]uint64)}
	s.LeafA, s.LeafB = newLeaf(s.A, cfg, 1, hostA), newLeaf(s.B, cfg, 2, hostB)
	const spineSubnet = 3
	for rail := range cfg.Rails {
		a, b := s.LeafA.newNIC(cfg, rail, spineSubnet, hostA), s.LeafB.newNIC(cfg, rail, spineSubnet, hostB)
		join(a, b)
		s.senders = append(s.senders, a, b)
	}
	s.LeafA.must("route over the spines", func() error { return routeOver(s.LeafA.NICs[1:], s.B.NIC) })
	s.LeafB.must("route over the spines", func() error { return routeOver(s.LeafB.NICs[1:], s.A.NIC) })
	return s
}

func newLeaf(h *Host, cfg Config, subnet, number int) *Host {
	r := &router{Host: NewHost(h.t)}
	r.setForwarding(true)
	for _, family := range []string{"ipv4", "ipv6"} {
		// The usual policy for ports would take the hash that a veth carries
		// over from the sender's socket. This one reads the packet.
		r.Sysctl("net."+family+".fib_multipath_hash_policy", "3")
		r.Sysctl("net."+family+".fib_multipath_hash_fields", "0x37")
	}
	nic := h.newNIC(cfg, 0, subnet, number)
	nic.router = r
	join(nic, r.newNIC(cfg, 0, subnet, gateway))
	return r.Host
}

// LimitEach gives each direction of each spine a rate in bits a second, behind
// a queue of so many bytes.
func (s *Spines) LimitEach(rate float64, queue int) {
	for _, n := range s.senders {
		n.host.must("limit the rate", func() error { return n.limitRate(rate, queue) })
	}
}

// Busiest returns the spine on which a leaf has sent most since the last call.
func (s *Spines) Busiest(leaf *Host) (rail int) {
	var most uint64
	for _, n := range leaf.NICs[1:] {
		total := n.sentBytes()
		if sent := total - s.seen[n]; sent > most {
			rail, most = n.rail, sent
		}
		s.seen[n] = total
	}
	return rail
}

// Masquerade makes A's leaf a NAT: A's flows leave with the leaf's address and a
// port of its choosing.
func (s *Spines) Masquerade() *Fault { return &Fault{[]*table{masquerade(s.LeafA)}} }

// Router returns the middle of the first rail. It needs Config.Middle.
func (p *Pair) Router() *Host { return p.A.router.Host }

// Reject makes the host answer packets for an address with an ICMP error: that
// they are prohibited, or else that there is no route.
func (h *Host) Reject(addr netip.Addr, prohibited bool) {
	h.t.Helper()
	h.must("add a route that rejects", func() error { return addRejectingRoute(addr, prohibited) })
}
