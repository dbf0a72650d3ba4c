package afxdp

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"github.com/udpfab/udpfab/afxdp/internal/xsk"
	"github.com/udpfab/udpfab/internal/frame"
	"github.com/udpfab/udpfab/internal/netdev"
	"github.com/udpfab/udpfab/udpx"
)

// The registry lists what this process has open. Its lock is held while any
// link opens or closes.
var registry struct {
	sync.Mutex
	devices []*device
	nics    []*nic
}

// A device is what the links on one interface share: the interface's state and
// routes, and the NICs that carry its frames.
type device struct {
	iface   netdev.Interface
	nics    []*nic // in the order of iface.NICs
	watcher *netdev.Watcher

	// Changing links takes both the registry's lock and mu, in that order. The
	// watcher takes only mu, which also guards what is steered to each link.
	mu    sync.Mutex
	links []*link
}

// open returns an AF_XDP link that owns sock, or else leaves sock open.
func (d Driver) open(cfg udpx.LinkConfig, sock udpx.Link) (udpx.Link, error) {
	registry.Lock()
	defer registry.Unlock()
	bound := binding{addr: cfg.Addr.Addr().Unmap().WithZone(""), port: sock.Info().LocalAddr.Port()}
	bound.context = xsk.Context{Number: cfg.Context, Count: cfg.Contexts, Offset: cfg.ContextOffset}
	r, err := d.newRequest(bound)
	if err != nil {
		return nil, err
	}
	var dev *device
	why, err := r.choose(func(zeroCopy bool) (err error) {
		dev, err = r.openDevice(zeroCopy)
		if err != nil {
			closeIdleNICs()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	l := newLink(dev, sock, r.bound, frame.Flow{Tag: dev.iface.Tag, DSCP: uint8(d.Sockets.DSCP), DontFragment: cfg.DontFragment})
	if why != nil {
		l.fallback = d.noZeroCopy(why)
	}
	if err := dev.add(l); err != nil {
		dev.remove(l)
		return nil, err
	}
	return l, nil
}

// openDevice opens whichever of the interface and its NICs are not yet open.
func (r *request) openDevice(zeroCopy bool) (*device, error) {
	layouts, err := r.plan(zeroCopy)
	if err != nil {
		return nil, err
	}
	var nics []*nic
	for i, info := range r.iface.NICs {
		n := findNIC(info)
		if n == nil {
			n, err = openNIC(info, layouts[i])
		}
		if err != nil {
			return nil, r.blame(info, err)
		}
		if r.iface.Tag != (frame.Tag{}) || len(r.iface.VLANs) > 0 {
			n.hasVLANs.Store(true)
		}
		nics = append(nics, n)
	}
	for _, dev := range registry.devices {
		// A device that has failed is skipped: its index may have been reused.
		if dev.iface.Index == r.iface.Index && slices.Equal(dev.nics, nics) && dev.watcher.State().Err == nil {
			return dev, nil
		}
	}
	dev := &device{iface: r.iface, nics: nics}
	dev.watcher, err = netdev.Watch(r.iface, dev.changed)
	if err != nil {
		return nil, err
	}
	registry.devices = append(registry.devices, dev)
	return dev, nil
}

// findFirstContext reports whether an interface has a link that is context 0 on
// a UDP port. The caller holds the registry's lock.
func findFirstContext(iface *netdev.Interface, port uint16) bool {
	first := func(l *link) bool { return l.bound.port == port && l.bound.context.Number == 0 }
	return slices.ContainsFunc(registry.devices, func(dev *device) bool {
		return dev.iface.Index == iface.Index && dev.nics[0] == findNIC(iface.NICs[0]) && slices.ContainsFunc(dev.links, first)
	})
}

// add gives l a port on each NIC and steers its datagrams there. The caller
// holds the registry's lock.
func (dev *device) add(l *link) error {
	for _, n := range dev.nics {
		port, err := n.pool.Take()
		if err != nil {
			return err
		}
		l.legs = append(l.legs, leg{nic: n, port: port})
	}
	dev.mu.Lock()
	defer dev.mu.Unlock()
	dev.links = append(dev.links, l)
	return dev.steer(l)
}

// remove undoes add, or as much of it as succeeded, and closes what no link
// needs any more. The caller holds the registry's lock.
func (dev *device) remove(l *link) {
	dev.mu.Lock()
	dev.links = slices.DeleteFunc(dev.links, func(other *link) bool { return other == l })
	dev.mu.Unlock()
	for _, g := range l.legs {
		g.port.Release()
	}
	if len(dev.links) == 0 {
		registry.devices = slices.DeleteFunc(registry.devices, func(other *device) bool { return other == dev })
		dev.watcher.Close()
	}
	closeIdleNICs()
}

// steer brings the programs in line with the interface's state. A bond's spare
// member gets nothing steered, because the kernel drops what arrives there.
func (dev *device) steer(l *link) (failure error) {
	state := dev.watcher.State()
	var all []xsk.Destination
	if !dev.watcher.UnderIPsec() {
		all = dev.destinations(l.bound, state.Addrs)
	}
	for i := range l.legs {
		var wanted []xsk.Destination
		if slices.Contains(state.Active, i) {
			wanted = all
		}
		failure = cmp.Or(failure, l.legs[i].port.Steer(wanted, l.bound.context))
	}
	return failure
}

// destinations lists what the program takes for a binding. It names each
// address, since matching the port alone would steal what the host forwards.
func (dev *device) destinations(b binding, addrs []netip.Addr) (all []xsk.Destination) {
	tagged := dev.iface.Tag != frame.Tag{}
	for _, a := range addrs {
		if !b.covers(a) {
			continue
		}
		to := netip.AddrPortFrom(a, b.port)
		if tagged {
			all = append(all, xsk.Destination{Addr: to, VLAN: dev.iface.Tag.ID})
		}
		// Most NICs strip the tag before XDP runs, so a VLAN's frames are also
		// taken without one. The VLANs of a NIC usually share their link-local
		// address, though, and then only the kernel can tell whose a frame is.
		if !a.IsLinkLocalUnicast() || !tagged && len(dev.iface.VLANs) == 0 {
			all = append(all, xsk.Destination{Addr: to})
		}
	}
	return all
}

// changed follows a change of the interface's state.
func (dev *device) changed() {
	dev.mu.Lock()
	defer dev.mu.Unlock()
	for _, l := range dev.links {
		_ = dev.steer(l) // what is not steered arrives by the kernel socket
		l.wake()
	}
}

// A binding says which datagrams are a link's.
type binding struct {
	addr    netip.Addr // as asked for, without a zone: unset, a wildcard, or one address
	port    uint16
	context xsk.Context
}

func (b binding) wildcard() bool { return !b.addr.IsValid() || b.addr.IsUnspecified() }

// reaches reports whether the socket speaks a's family. An IPv6 wildcard speaks
// both.
func (b binding) reaches(a netip.Addr) bool {
	return b.addr.Is4() == a.Is4() || b.wildcard() && !b.addr.Is4()
}

// covers reports whether the socket receives on the local address a.
func (b binding) covers(a netip.Addr) bool {
	return b.reaches(a) && (b.wildcard() || b.addr == a.WithZone(""))
}

// hasAddress reports whether peers are likely to use one of addrs to reach the
// link. Every interface has a link-local address, so that counts only by name.
func (b binding) hasAddress(addrs []netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(a netip.Addr) bool {
		return b.covers(a) && (!b.wildcard() || !a.IsLinkLocalUnicast())
	})
}
