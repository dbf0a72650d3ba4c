// Package mrail is a link over several network interfaces, or rails, that all
// use one port.
//
//	ep, err := rxd.Open(rxd.Config{Addr: ":9000", Driver: mrail.Driver{
//		Rails: []mrail.Rail{{Interface: "eth0"}, {Interface: "eth1"}},
//	}})
//
// The link only carries each datagram on the rail that its route names. Package
// rxd does the rest: it tells its peers of the rails, proves each path, stripes
// large messages and routes round a rail that dies.
//
// A rail that is full, down or broken refuses its own datagrams, and never
// holds up or fails those of another.
package mrail

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/udpx"
)

// MaxRails is how many rails a link may have.
const MaxRails = 8

// A Rail is one way into the network. It needs an Interface, an Addr or both.
type Rail struct {
	// Interface names the network interface. The default driver confines the
	// rail to it, which keeps two rails in one subnet apart.
	Interface string
	// Addr is the address to bind. If it is unset, the rail takes the first
	// that Interface has, and prefers IPv4.
	Addr netip.Addr
	// Driver opens the rail's link. Nil means udpx.Sockets.
	Driver udpx.Driver
}

// A Driver opens multi-rail links. One value may open any number of them,
// concurrently.
//
// The endpoint's address gives the port. It needs no host; if it has one, that
// must be a rail's. The endpoint's LocalAddr is that rail, or else the first.
type Driver struct {
	Rails []Rail
}

// portTries is how many of the first rail's free ports are tried on the others.
const portTries = 16

// Open implements udpx.Driver.
func (d Driver) Open(cfg udpx.LinkConfig) (udpx.Link, error) {
	l := &link{host: hostnet.Current()}
	err := l.plan(d.Rails, cfg.Addr.Addr().Unmap())
	if err == nil {
		err = l.open(cfg)
		for try := 1; try < portTries && cfg.Addr.Port() == 0 && errors.Is(err, syscall.EADDRINUSE); try++ {
			err = l.open(cfg)
		}
	}
	if err != nil {
		l.host.Close()
		return nil, fmt.Errorf("mrail: %w", err)
	}
	return l, nil
}

// plan settles each rail's address and driver.
func (l *link) plan(rails []Rail, bind netip.Addr) error {
	if len(rails) == 0 || len(rails) > MaxRails {
		return fmt.Errorf("Driver.Rails has %d rails, outside 1 to %d", len(rails), MaxRails)
	}
	for i, r := range rails {
		next, err := l.resolve(r)
		if err != nil {
			return fmt.Errorf("rail %d: %w", i, err)
		}
		if j := l.railAt(next.addr); j >= 0 {
			return fmt.Errorf("rails %d and %d have the same address, %v", j, i, next.addr)
		}
		next.onFailure = func(f udpx.Failure) { l.railFailed(i, f) }
		l.rails = append(l.rails, next)
	}
	if bind.IsValid() && !bind.IsUnspecified() {
		l.primary = l.railAt(bind)
		if l.primary < 0 {
			return fmt.Errorf("the endpoint's address %v is not that of a rail", bind)
		}
	}
	return nil
}

func (l *link) resolve(r Rail) (*rail, error) {
	out := &rail{addr: r.Addr.Unmap(), driver: r.Driver}
	if out.driver == nil {
		out.driver = udpx.Sockets{Interface: r.Interface}
	}
	switch {
	case r.Interface == "" && !out.addr.IsValid():
		return nil, errors.New("it has neither Interface nor Addr")
	case out.addr.IsUnspecified() || out.addr.IsMulticast():
		return nil, fmt.Errorf("%v is not the address of an interface", out.addr)
	}
	prefixes, err := l.host.Prefixes(r.Interface)
	if err != nil && r.Interface != "" {
		return nil, fmt.Errorf("interface %q: %w", r.Interface, err)
	}
	if !out.addr.IsValid() {
		out.addr = firstAddr(prefixes)
		if !out.addr.IsValid() {
			return nil, fmt.Errorf("interface %q has no address, or only link-local IPv6 ones", r.Interface)
		}
	}
	if i := slices.IndexFunc(prefixes, func(p netip.Prefix) bool { return p.Addr() == out.addr }); i >= 0 {
		out.subnet = prefixes[i]
	}
	return out, nil
}

// firstAddr passes over link-local IPv6, whose zone would mean nothing to a peer.
func firstAddr(prefixes []netip.Prefix) (first netip.Addr) {
	for _, p := range prefixes {
		if p.Addr().Is4() {
			return p.Addr()
		}
		if !first.IsValid() && !p.Addr().IsLinkLocalUnicast() {
			first = p.Addr()
		}
	}
	return first
}

// open opens every rail, or none.
func (l *link) open(cfg udpx.LinkConfig) (err error) {
	l.port = cfg.Addr.Port()
	for i, r := range l.rails {
		cfg.Addr = netip.AddrPortFrom(r.addr, l.port)
		r.Link, err = r.driver.Open(cfg)
		if err != nil {
			for _, opened := range l.rails[:i] {
				_ = opened.Close()
			}
			return fmt.Errorf("rail %d: %w", i, err)
		}
		l.port = r.Info().LocalAddr.Port()
	}
	return nil
}
