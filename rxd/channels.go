package rxd

import (
	"net/netip"

	"github.com/udpfab/udpfab/internal/clock"
	"github.com/udpfab/udpfab/internal/hostnet"
	"github.com/udpfab/udpfab/rxd/internal/channel"
	"github.com/udpfab/udpfab/rxd/internal/libfabric"
	"github.com/udpfab/udpfab/rxd/internal/loop"
	"github.com/udpfab/udpfab/rxd/internal/native"
	"github.com/udpfab/udpfab/udpx"
)

func (e *Endpoint) openChannels(cfg channel.Config, opts native.Options) (err error) {
	e.loop = loop.New(cfg, channel.Address{AddrPort: e.local, Context: e.context})
	needsSource := e.cfg.Wire != Native && e.local.Addr().IsUnspecified()
	if !e.simulated && (e.local.Addr().Is6() || needsSource) {
		// The poll may run on any thread, so the namespace is noted now.
		e.peers.zones = &hostnet.Zones{Network: hostnet.Current()}
		if needsSource {
			cfg.Source = e.peers.zones.Network.Source
		}
	}
	if e.cfg.Wire == Native {
		e.wire = native.New(cfg, opts)
	} else {
		e.wire, err = libfabric.New(cfg)
	}
	return err
}

func (e *Endpoint) closeChannels(now clock.Instant, err error) {
	e.loop.Close(err)
	if e.wire != nil {
		e.wire.Close(now, err)
	}
	if e.peers.zones != nil {
		e.peers.zones.Network.Close()
	}
}

// A link is the datagram endpoint below, as a channel sees it.
type link struct {
	*udpx.Endpoint
	opened   udpx.Link // by the driver
	packets  [64]udpx.Packet
	unsent   bool // something is committed, and not yet flushed in full
	failures []udpx.Failure
	onFail   func(udpx.Failure)
}

// A keepingDriver remembers the link that it has opened, which udpx does not give out.
type keepingDriver struct {
	udpx.Driver
	opened udpx.Link
}

func (d *keepingDriver) Open(cfg udpx.LinkConfig) (_ udpx.Link, err error) {
	d.opened, err = d.Driver.Open(cfg)
	return d.opened, err
}

// Reserve returns nil only if a flush does not make room.
func (l *link) Reserve(r *udpx.Route, size int) []byte {
	b := l.Endpoint.Reserve(r, size)
	if b == nil {
		l.flush()
		b = l.Endpoint.Reserve(r, size)
	}
	l.unsent = l.unsent || b != nil
	return b
}

func (l *link) flush() { l.unsent = l.Flush(l.onFail) }

// hasFamilyOf reports whether the link can send to addresses of ip's family.
func (l *link) hasFamilyOf(ip netip.Addr) bool {
	local := l.LocalAddr().Addr()
	return local.Is4() == ip.Is4() || !local.Is4() && local.IsUnspecified() || len(l.Info().Rails) > 0
}
