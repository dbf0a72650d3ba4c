package netdev

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Route is a way out through the interface.
type Route struct {
	Source, NextHop netip.Addr
	MTU             int
}

// Route asks the kernel how it would send from src, which may be unset, to dst.
// It reports false unless that is plain unicast through the interface, from one
// of its addresses, with no IPsec policy. It makes system calls and allocates.
func (w *Watcher) Route(src, dst netip.Addr) (Route, bool) {
	state := w.State()
	if !state.Up || w.UnderIPsec() {
		return Route{}, false
	}
	opts := netlink.RouteGetOptions{SrcAddr: src.AsSlice()}
	if dst.Is6() && dst.IsLinkLocalUnicast() {
		if zone := dst.Zone(); zone != state.Name && zone != fmt.Sprint(w.index) {
			return Route{}, false
		}
		opts.OifIndex = w.index
	}
	found, err := w.lookups.RouteGetWithOptions(dst.AsSlice(), &opts)
	if err != nil || len(found) != 1 {
		return Route{}, false
	}
	k := found[0]
	r := Route{Source: src, NextHop: dst.WithZone(""), MTU: state.MTU}
	if !src.IsValid() {
		r.Source = addrOf(k.Src)
	}
	if via, ok := k.Via.(*netlink.Via); ok {
		r.NextHop = addrOf(via.Addr)
	} else if k.Gw != nil {
		r.NextHop = addrOf(k.Gw)
	}
	if k.MTU > 0 {
		r.MTU = min(r.MTU, k.MTU)
	}
	return r, k.Type == unix.RTN_UNICAST && k.LinkIndex == w.index && k.Encap == nil && slices.Contains(state.Addrs, r.Source.WithZone(""))
}

// A neighbour mirrors an entry of the kernel's table that has an Ethernet address.
type neighbour struct {
	mac   [6]byte
	stale bool // the entry is stale, and the kernel has not been asked to confirm it
}

// Neighbour returns the Ethernet address of a next hop, if the kernel knows it.
// The kernel finds out when it next sends there itself.
func (w *Watcher) Neighbour(hop netip.Addr) (mac [6]byte, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, ok := w.neighbours[hop]
	if n.stale {
		w.neighbours[hop] = neighbour{mac: n.mac}
		w.running.Go(func() { w.confirm(hop) })
	}
	return n.mac, ok
}

// confirm tells the kernel, which cannot see our traffic, that a stale entry is
// in use. It then probes the neighbour, as it would for a socket.
func (w *Watcher) confirm(hop netip.Addr) {
	err := w.tables.NeighSet(&netlink.Neigh{LinkIndex: w.index, IP: hop.AsSlice(), Flags: netlink.NTF_USE})
	if err != nil {
		// The process may have dropped its privileges. Without the entry its
		// datagrams go through the kernel, which has the same effect.
		w.setNeighbour(&netlink.Neigh{IP: hop.AsSlice()}, false)
	}
}

// setNeighbour mirrors an entry that the kernel has made, changed or removed.
func (w *Watcher) setNeighbour(k *netlink.Neigh, present bool) {
	const usable = unix.NUD_PERMANENT | unix.NUD_NOARP | unix.NUD_REACHABLE | unix.NUD_STALE | unix.NUD_DELAY | unix.NUD_PROBE
	w.mu.Lock()
	defer w.mu.Unlock()
	if present && k.State&usable != 0 && len(k.HardwareAddr) == 6 {
		w.neighbours[addrOf(k.IP)] = neighbour{mac: [6]byte(k.HardwareAddr), stale: k.State == unix.NUD_STALE}
	} else {
		delete(w.neighbours, addrOf(k.IP))
	}
	// If the lower half overflows, the only harm is a needless route lookup.
	w.version.Add(1)
}
