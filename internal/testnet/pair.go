package testnet

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netns"
)

// A Config describes a pair of hosts. The zero value is one veth with the
// kernel's default offloads.
type Config struct {
	MTU    int // default 1500
	Queues int // receive and transmit queues of each interface; default 1
	Rails  int // veths between the hosts, each with its own subnets; default 1

	// PerPacket turns segmentation offloads and GRO off. Otherwise a train of
	// up to 64 KB crosses a veth as one packet, and a fault takes all of it.
	PerPacket bool
	// NoTxChecksum has the kernel finish checksums, which a veth otherwise
	// leaves undone. An AF_XDP receiver sees the difference.
	NoTxChecksum bool
	// StaticNeighbours fills the neighbour tables, so that nothing waits for
	// ARP or neighbour discovery.
	StaticNeighbours bool
	// Middle puts a router, in a namespace of its own, on each rail. Faults
	// then happen there, where AF_XDP traffic meets them too, and
	// [Path.Shape] works. Multicast does not cross it.
	Middle bool
}

// A Pair is two hosts and the rails between them. As a Path it stands for every
// rail in both directions.
type Pair struct {
	A, B *Host
	Path
}

// A Host is a network namespace. It embeds its interface on the first rail.
type Host struct {
	*NIC
	NICs []*NIC // by rail

	t     TB
	ns    netns.NsHandle
	relay *relay // in a router, what forwards in place of the kernel; or nil
}

// A NIC is one end of a veth.
type NIC struct {
	Name       string // "eth0" on the first rail, and so on
	Index      int
	MAC        net.HardwareAddr
	IPv4, IPv6 netip.Addr // in a /24 and a /64

	host   *Host
	peer   *NIC // the veth's other end
	cfg    Config
	rail   int
	subnet int
	added  int   // extra addresses so far
	router *Host // the rail's middle, whose NICs face A and B in that order; or nil
}

// The last byte of each address. Extra addresses count up from firstExtra.
const (
	hostA      = 1
	hostB      = 2
	firstExtra = 10
	gateway    = 254
)

// NewPair makes two hosts that can reach each other and nothing else, or skips
// the test if it cannot have namespaces.
func NewPair(t TB, cfg Config) *Pair {
	t.Helper()
	p := &Pair{A: NewHost(t), B: NewHost(t)}
	for rail := range cmp.Or(cfg.Rails, 1) {
		var a, b *NIC
		if cfg.Middle {
			r := newRouter(t)
			a, b = p.A.connect(r, cfg, rail, hostA), p.B.connect(r, cfg, rail, hostB)
		} else {
			a, b = p.A.newNIC(cfg, rail, 0, hostA), p.B.newNIC(cfg, rail, 0, hostB)
			join(a, b)
		}
		p.senders = append(p.senders, a, b)
	}
	return p
}

// Router returns the middle of the first rail. It needs Config.Middle.
func (p *Pair) Router() *Host { return p.A.router }

// NewHost makes a host with only a loopback interface, and so a nil NIC, or
// skips the test if it cannot have namespaces.
func NewHost(t TB) *Host {
	t.Helper()
	NeedNamespaces(t)
	ns, err := newNamespace()
	check(t, "make a namespace", err)
	t.Cleanup(func() { ns.Close() })
	h := &Host{t: t, ns: ns}
	for _, scope := range []string{"all", "default"} {
		h.Sysctl("net.ipv4.conf."+scope+".rp_filter", "0")
		h.Sysctl("net.ipv6.conf."+scope+".accept_dad", "0")
		h.Sysctl("net.ipv6.conf."+scope+".router_solicitations", "0")
	}
	return h
}

// Do runs f in the host, on the calling goroutine. Goroutines that f starts are
// not in the host, and neither is a name lookup or a dial that starts any.
func (h *Host) Do(f func()) {
	h.t.Helper()
	h.must("enter a namespace", func() error { f(); return nil })
}

func (h *Host) must(doing string, f func() error) {
	h.t.Helper()
	check(h.t, doing, enter(h.ns, f))
}

// Sysctl changes a setting of this host, such as "net.ipv4.ip_no_pmtu_disc".
func (h *Host) Sysctl(name, value string) {
	h.t.Helper()
	h.must("set "+name, func() error {
		// Anything outside net would change the whole machine.
		rest, ok := strings.CutPrefix(name, "net.")
		if !ok {
			return fmt.Errorf("not a setting of a network namespace")
		}
		return os.WriteFile("/proc/sys/net/"+strings.ReplaceAll(rest, ".", "/"), []byte(value), 0)
	})
}

func newRouter(t TB) *Host {
	r := NewHost(t)
	r.setForwarding("1")
	return r
}

// connect gives h an interface to a router, in a subnet that has h's number.
func (h *Host) connect(router *Host, cfg Config, rail, number int) *NIC {
	n := h.newNIC(cfg, rail, number, number)
	n.router = router
	join(n, router.newNIC(cfg, rail, number, gateway))
	return n
}

func (h *Host) setForwarding(value string) {
	h.Sysctl("net.ipv4.ip_forward", value)
	h.Sysctl("net.ipv6.conf.all.forwarding", value)
}

func (h *Host) newNIC(cfg Config, rail, subnet, number int) *NIC {
	cfg.MTU, cfg.Queues = cmp.Or(cfg.MTU, 1500), cmp.Or(cfg.Queues, 1)
	n := &NIC{
		Name: fmt.Sprint("eth", len(h.NICs)),
		MAC:  net.HardwareAddr{2, 0, 0, byte(rail), byte(subnet), byte(number)},
		host: h, cfg: cfg, rail: rail, subnet: subnet,
	}
	n.IPv4, n.IPv6 = n.addrs(number)
	h.NICs = append(h.NICs, n)
	h.NIC = h.NICs[0]
	return n
}

// addrs returns 10.RAIL.SUBNET.NUMBER and fd00:RAIL:SUBNET::NUMBER.
func (n *NIC) addrs(number int) (v4, v6 netip.Addr) {
	rail, subnet, last := byte(n.rail), byte(n.subnet), byte(number)
	return netip.AddrFrom4([4]byte{10, rail, subnet, last}),
		netip.AddrFrom16([16]byte{0: 0xfd, 3: rail, 5: subnet, 15: last})
}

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
	h.connect(r, cfg, 0, number)
	return r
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
