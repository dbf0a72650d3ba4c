package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/udpfab/udpfab/internal/addrtab"
	"github.com/udpfab/udpfab/internal/hostnet"
)

// Sockets is the [Driver] for kernel UDP sockets. The zero value is what an
// endpoint uses by default.
//
// On Linux it moves batches with sendmmsg and recvmmsg, and trains with
// segmentation offload (GSO and GRO). Elsewhere it takes a portable path, with
// one system call per datagram and no ECN, Packet.Age, ICMP or contexts.
type Sockets struct {
	// NoGSO sends the datagrams of a train one by one, for a network device
	// that mishandles segmentation offload. NoGRO receives them one by one.
	NoGSO, NoGRO bool
	// Portable takes the portable path on Linux too.
	Portable bool
	// RecvBuffer and SendBuffer are the sizes to ask the kernel for, in
	// bytes. Zero means 4 MiB. LinkInfo says what was granted.
	RecvBuffer, SendBuffer int
	// Interface, if set, confines the socket to that network interface, and
	// sends multicast through it. It works on Linux and macOS.
	Interface string
	// DSCP is the Differentiated Services code point of every datagram sent,
	// from 0 to 63. It works on Linux and macOS.
	DSCP int
	// MulticastTTL is the hop limit of multicast datagrams, up to 255. Zero
	// means 1, with which they pass no router.
	MulticastTTL int
	// ReuseAddr lets sockets that all set it bind one port. Each gets the
	// datagrams of the groups that it has joined, and only one gets those sent
	// to the host. A port that the system chooses is never shared.
	ReuseAddr bool
}

// A socketConfig describes one of a link's sockets.
type socketConfig struct {
	Sockets
	LinkConfig
	host     *hostnet.Network // the link's
	stats    *LinkStats       // the link's, in which all of its sockets count
	freeBind bool             // the address need not exist yet, as on an interface that is new
}

const (
	defaultSocketBuffer = 4 << 20
	maxSocketBuffer     = 1 << 29 // Linux doubles it, in a 32-bit integer

	maxDSCP = 63
	maxTTL  = 255

	// maxDatagram is the largest UDP payload in IPv4. It bounds a train too.
	maxDatagram = 65535 - 20 - 8
	// safePayload fits the smallest MTU that IPv6 allows.
	safePayload = 1280 - 40 - 8
)

// Open implements [Driver].
func (s Sockets) Open(cfg LinkConfig) (Link, error) {
	if err := s.check(cfg); err != nil {
		return nil, err
	}
	s.RecvBuffer = cmp.Or(s.RecvBuffer, defaultSocketBuffer)
	s.SendBuffer = cmp.Or(s.SendBuffer, defaultSocketBuffer)
	cfg.Addr = addrtab.Canonical(cfg.Addr)
	// Asked for any port, Linux could choose one that another such socket has.
	s.ReuseAddr = s.ReuseAddr && cfg.Addr.Port() != 0
	l := &portLink{cfg: socketConfig{Sockets: s, LinkConfig: cfg, host: hostnet.Current(), stats: new(LinkStats)}}
	var err error
	l.socket, err = l.cfg.open()
	if err != nil {
		l.cfg.host.Close()
		return nil, err
	}
	if s.Interface != "" {
		l.follow()
	}
	return l, nil
}

func (s Sockets) check(cfg LinkConfig) error {
	switch {
	case s.RecvBuffer < 0 || s.RecvBuffer > maxSocketBuffer:
		return fmt.Errorf("Sockets.RecvBuffer is %d, outside 0 to %d", s.RecvBuffer, maxSocketBuffer)
	case s.SendBuffer < 0 || s.SendBuffer > maxSocketBuffer:
		return fmt.Errorf("Sockets.SendBuffer is %d, outside 0 to %d", s.SendBuffer, maxSocketBuffer)
	case s.DSCP < 0 || s.DSCP > maxDSCP:
		return fmt.Errorf("Sockets.DSCP is %d, outside 0 to %d", s.DSCP, maxDSCP)
	case s.MulticastTTL < 0 || s.MulticastTTL > maxTTL:
		return fmt.Errorf("Sockets.MulticastTTL is %d, outside 0 to %d", s.MulticastTTL, maxTTL)
	case s.ReuseAddr && cfg.Contexts > 1:
		return fmt.Errorf("Sockets.ReuseAddr is set, and %d contexts need their port to themselves", cfg.Contexts)
	}
	return checkContexts(cfg)
}

// setOptions applies the options that both paths share, to a socket not yet bound.
func (cfg socketConfig) setOptions(fd uintptr, v6 bool) error {
	setLinuxOptions(fd, cfg.freeBind)
	if cfg.DSCP != 0 {
		if err := setTrafficClass(fd, v6, trafficClass(cfg.DSCP, NotECT)); err != nil {
			return fmt.Errorf("Sockets.DSCP: %w", err)
		}
	}
	if cfg.MulticastTTL != 0 {
		if err := setMulticastTTL(fd, v6, cfg.MulticastTTL); err != nil {
			return fmt.Errorf("Sockets.MulticastTTL: %w", err)
		}
	}
	if cfg.ReuseAddr {
		if err := reuseAddr(fd); err != nil {
			return fmt.Errorf("Sockets.ReuseAddr: %w", err)
		}
	}
	return nil
}

// confine binds a socket to the named interface, if there is a name.
func confine(fd uintptr, v6 bool, name string) error {
	if name == "" {
		return nil
	}
	if err := bindToInterface(fd, v6, name); err != nil {
		return fmt.Errorf("bind to interface %q: %w", name, err)
	}
	return nil
}

// trafficClass returns the byte of an IP header that has both fields.
func trafficClass(dscp int, ecn ECN) int { return dscp<<2 | int(ecn) }

func checkContexts(cfg LinkConfig) error {
	switch {
	case cfg.Contexts < 0 || cfg.Contexts > 256:
		return fmt.Errorf("field Contexts is %d, outside 0 to 256", cfg.Contexts)
	case cfg.Context < 0 || cfg.Context >= max(cfg.Contexts, 1):
		return fmt.Errorf("field Context is %d, but Contexts is %d", cfg.Context, cfg.Contexts)
	case cfg.ContextOffset < 0 || cfg.ContextOffset >= maxDatagram:
		return fmt.Errorf("field ContextOffset is %d, outside any datagram", cfg.ContextOffset)
	case cfg.Context > 0 && cfg.Addr.Port() == 0:
		return fmt.Errorf("context %d needs the port that context 0 was given", cfg.Context)
	}
	return nil
}

// payloadFor returns the largest datagram to peer that fits an MTU.
func payloadFor(peer netip.Addr, mtu int) int {
	if peer.Is4() {
		return min(mtu-20-8, maxDatagram)
	}
	return min(mtu-40-8, maxDatagram)
}

// errIPv4Fragments is the error of a dontFragment that has covered only IPv6.
var errIPv4Fragments = errors.New("before macOS 15, a socket of both families cannot do that in IPv4")

// forbidFragments returns why it could not, which it also notes in info.
func forbidFragments(fd uintptr, v6 bool, info *LinkInfo) error {
	err := dontFragment(fd, v6)
	if err != nil {
		info.fallBack("datagrams are kept small, because they may be fragmented: forbid fragmentation: " + err.Error())
	}
	return err
}

// limitPayload reduces a route's largest payload to one that no router needs to cut, if
// forbidFragments has failed for peer's family. A large datagram then arrives even if it
// has been cut up, so a search for the MTU would settle on a size that is too large.
func limitPayload(mayFragment error, peer netip.Addr, payload int) int {
	if mayFragment == nil || peer.IsLoopback() || peer.Is6() && errors.Is(mayFragment, errIPv4Fragments) {
		return payload
	}
	return min(payload, safePayload)
}
