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

// A channelSet is the ways in which an endpoint can carry a session.
type channelSet struct {
	// wire takes the link's packets, and reaches every address. What it can
	// carry is what the endpoint accepts, whichever channel then carries it.
	wire   channel.Channel
	limits channel.Limits
	loop   *loop.Loop
	host   *hostnet.Network // nil if there will be nothing to ask it
}

func (c *channelSet) open(w Wire, cfg channel.Config, opts native.Options, simulated bool) (err error) {
	local := cfg.Link.Info().LocalAddr
	if !simulated && (local.Addr().Is6() || w != Native && local.Addr().IsUnspecified()) {
		// The poll may run on any thread, so the namespace is noted now.
		c.host = hostnet.Current()
	}
	if w == Native {
		c.wire = native.New(cfg, opts)
	} else {
		if local.Addr().IsUnspecified() && !simulated {
			cfg.Source = c.host.Source
		}
		c.wire, err = libfabric.New(cfg)
		if err != nil {
			return err
		}
	}
	c.limits = c.wire.Limits()
	c.loop = loop.New(cfg, channel.Address{AddrPort: local, Context: opts.Context})
	return nil
}

func (c *channelSet) close(now clock.Instant, err error) {
	if c.wire != nil {
		c.loop.Close(err)
		c.wire.Close(now, err)
	}
	if c.host != nil {
		c.host.Close()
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

func (l *link) init(udp *udpx.Endpoint, opened udpx.Link) {
	l.Endpoint, l.opened = udp, opened
	l.onFail = func(f udpx.Failure) { l.failures = append(l.failures, f) }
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
