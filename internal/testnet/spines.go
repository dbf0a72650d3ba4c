package testnet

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
	s := &Spines{A: NewHost(t), B: NewHost(t), seen: make(map[*NIC]uint64)}
	s.LeafA, s.LeafB = newLeaf(s.A, cfg, hostA), newLeaf(s.B, cfg, hostB)
	const spineSubnet = 3
	for rail := range cfg.Rails {
		a, b := s.LeafA.newNIC(cfg, rail, spineSubnet, hostA), s.LeafB.newNIC(cfg, rail, spineSubnet, hostB)
		join(a, b)
		s.senders = append(s.senders, a, b)
	}
	s.LeafA.routeOverSpines(s.B.NIC)
	s.LeafB.routeOverSpines(s.A.NIC)
	return s
}

func newLeaf(h *Host, cfg Config, number int) *Host {
	r := newRouter(h.t)
	for _, family := range []string{"ipv4", "ipv6"} {
		// The usual policy for ports would take the hash that a veth carries
		// over from the sender's socket. This one reads the packet.
		r.Sysctl("net."+family+".fib_multipath_hash_policy", "3")
		r.Sysctl("net."+family+".fib_multipath_hash_fields", "0x37")
	}
	r.connect(h, cfg, 0, number)
	return r.Host
}

// LimitEach gives each direction of each spine a rate in bits a second, behind
// a queue of so many bytes.
func (s *Spines) LimitEach(rate float64, queue int) {
	for _, n := range s.senders {
		n.limitRate(rate, queue)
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
