package sim

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/progress"
	"github.com/udpfab/udpfab/udpx"
)

// A Host is a simulated machine: the udpx.Driver and progress.Simulation of any
// number of endpoints. It has no loopback address; it reaches itself by its own.
//
// A link bound to every address of a host that has just one reports that as its
// LocalAddr, so that peers can be given it.
type Host struct {
	// MTU is that of the host's interfaces; default 1500. A larger packet
	// fails with EMSGSIZE if its link has DontFragment.
	MTU int
	// RecvBuffer is how many bytes may wait in each link; default 4 MiB.
	RecvBuffer int
	// NoOffload makes links lend room for one datagram at a time and receive
	// them singly. Otherwise trains leave and arrive in one piece.
	NoOffload bool
	// NoECN makes links blind to the ECN bits that arrive, as portable sockets are.
	NoECN bool
	// Rails makes a link that is bound to every address present each as a
	// rail. Set it before opening.
	Rails bool
	// SendError, if set, is asked about each train, and fails it by returning
	// an error such as syscall.EPERM.
	SendError func(r udpx.Route, datagrams int) error
	// NoSparePorts makes OpenPort fail, as when the process has no descriptor left.
	NoSparePorts bool
	// SlowSparePorts is only reported, in LinkInfo.
	SlowSparePorts bool
	// BehindNAT gives each port another public number, and lets in only the
	// datagrams of an address and port that it has sent to.
	BehindNAT bool
	// ICMP makes the host answer datagrams for a closed port, as often as Linux does.
	ICMP bool
	// NoExpress turns off the express path of the endpoints that are opened afterwards.
	NoExpress bool

	net         *Network
	addrs       []netip.Addr
	lastPort    uint16
	links       []*link           // in the order of opening
	*attachment                   // nil outside a fabric
	public      map[uint16]uint16 // the NAT's mapping, by private port
	private     map[uint16]uint16 // and by public port
	stalled     clock.Instant     // until when nothing can be sent
	paused      bool

	spares     map[uint16]*link
	flows      map[flow]bool
	icmpPaidTo map[netip.Addr]clock.Instant // by receiver; an error may go if that is an interval ago
}

var (
	_ udpx.Driver         = (*Host)(nil)
	_ progress.Simulation = (*Host)(nil)
)

// NewHost adds a host with the given addresses, or else with the next free one
// from 10.0.0.1 on. It panics if another host has one of them.
func (n *Network) NewHost(addrs ...netip.Addr) *Host {
	h := &Host{
		net: n, addrs: slices.Clone(addrs), public: map[uint16]uint16{}, private: map[uint16]uint16{},
		spares: map[uint16]*link{}, flows: map[flow]bool{}, icmpPaidTo: map[netip.Addr]clock.Instant{},
	}
	for len(h.addrs) == 0 {
		n.lastAddr = n.lastAddr.Next()
		if n.hosts.Get(n.lastAddr) == nil {
			h.addrs = []netip.Addr{n.lastAddr}
		}
	}
	for _, a := range h.addrs {
		if n.hosts.Get(a) != nil {
			panic(fmt.Sprint("sim: two hosts have the address ", a))
		}
		n.hosts.Set(a, h)
	}
	return h
}

// Remove frees the addresses of a host whose links are closed.
func (h *Host) Remove() {
	for _, a := range h.addrs {
		h.net.hosts.Delete(a)
	}
}

// Addr returns the host's first address.
func (h *Host) Addr() netip.Addr { return h.addrs[0] }

// Pause stops polling the host's endpoints, as if their process were stopped.
// Datagrams gather in their receive buffers. A call that the test makes on such
// an endpoint still runs.
func (h *Host) Pause() { h.paused = true }

// Resume ends a pause.
func (h *Host) Resume() {
	h.paused = false
	for _, l := range h.links {
		if l.overdue {
			l.overdue = false
			l.wake()
		}
	}
}

// Stall leaves the host's links without room to send for d: Flush reports its
// trains as pending.
func (h *Host) Stall(d time.Duration) { h.stalled = h.net.now.Add(d) }

// Rebind gives a port a new public number, as a NAT does that has forgotten a
// flow, and returns it. What is sent to its earlier number is dropped.
func (h *Host) Rebind(port uint16) uint16 {
	fresh := h.freePort()
	h.RebindTo(port, fresh)
	return fresh
}

// RebindTo is Rebind with a chosen public number, which no other port may have.
func (h *Host) RebindTo(port, public uint16) {
	delete(h.private, h.public[port])
	h.public[port], h.private[public] = public, port
}

// freePort returns zero if there is none.
func (h *Host) freePort() uint16 {
	const first = 1 << 15
	for range first {
		h.lastPort = max(h.lastPort+1, first)
		bound := slices.ContainsFunc(h.links, func(l *link) bool { return l.port == h.lastPort })
		if !bound && h.private[h.lastPort] == 0 && h.spares[h.lastPort] == nil {
			return h.lastPort
		}
	}
	return 0
}

// Open implements udpx.Driver. A port is free again as soon as its link closes,
// and datagrams still in flight then reach its next owner.
func (h *Host) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	l := &link{host: h, cfg: cfg, port: cfg.Addr.Port()}
	l.action = l
	if ip := cfg.Addr.Addr().Unmap(); ip.IsValid() && !ip.IsUnspecified() {
		if !slices.Contains(h.addrs, ip) {
			return nil, fmt.Errorf("sim: bind %v: %w", cfg.Addr, syscall.EADDRNOTAVAIL)
		}
		l.bound = ip
	}
	if l.port == 0 {
		l.port = h.freePort()
	}
	if l.port == 0 || h.spares[l.port] != nil || slices.ContainsFunc(h.links, l.conflictsWith) {
		return nil, fmt.Errorf("sim: bind %v: %w", cfg.Addr, syscall.EADDRINUSE)
	}
	h.links = append(h.links, l)
	return l, nil
}

func (l *link) conflictsWith(o *link) bool {
	overlap := l.port == o.port && (!l.bound.IsValid() || o.listensOn(l.bound))
	return overlap && (min(l.cfg.Contexts, o.cfg.Contexts) <= 1 || l.cfg.Context == o.cfg.Context)
}

// receiver returns the link that an arriving packet belongs to, or nil.
func (n *Network) receiver(p *packet) *link {
	h := n.hosts.Get(p.To.Addr())
	if h == nil {
		return nil
	}
	port, reachable := h.privatePort(p.To.Port(), p.From)
	if !reachable {
		return nil
	}
	if l := h.spares[port]; l != nil && l.listensOn(p.To.Addr()) {
		p.spare = port
		return l
	}
	var rest *link
	for _, l := range h.links {
		switch {
		case l.port != port || !l.listensOn(p.To.Addr()):
		case l.cfg.Context == 0:
			rest = l
		case l.cfg.Context == int(p.train.head[l.cfg.ContextOffset]):
			return l
		}
	}
	return rest
}

func (h *Host) recvBuffer() int { return cmp.Or(h.RecvBuffer, defaultRecvBuffer) }

// ExpressOff is what rxd.Open looks for in a driver.
func (h *Host) ExpressOff() bool { return h.NoExpress }

// Now implements progress.Simulation.
func (h *Host) Now() clock.Instant { return h.net.now }

// Seed implements progress.Simulation. Each call gives another seed.
func (h *Host) Seed() (seed [32]byte) {
	for i := 0; i < len(seed); i += 8 {
		binary.LittleEndian.PutUint64(seed[i:], h.net.seeds.Uint64())
	}
	return seed
}

// Attach implements progress.Simulation.
func (h *Host) Attach(step func() clock.Instant) (wake func()) {
	l := h.links[len(h.links)-1]
	l.step = step
	l.wake()
	return l.wake
}

// SparePorts returns how many spare ports the host's links have open.
func (h *Host) SparePorts() int { return len(h.spares) }

// A flow is what a NAT remembers: a private port, and whom it has sent to.
type flow struct {
	port uint16
	peer netip.AddrPort
}

// publicPort returns what the network sees of a port that sends to a peer.
func (h *Host) publicPort(port uint16, peer netip.AddrPort) uint16 {
	if h.BehindNAT {
		h.flows[flow{port, peer}] = true
		if h.public[port] == 0 {
			h.Rebind(port)
		}
	}
	return cmp.Or(h.public[port], port)
}

// privatePort undoes publicPort, and reports whether the peer can reach the port.
func (h *Host) privatePort(public uint16, peer netip.AddrPort) (uint16, bool) {
	port, translated := h.private[public]
	if !translated {
		return public, !h.BehindNAT && h.public[public] == 0
	}
	return port, !h.BehindNAT || h.flows[flow{port, peer}]
}
