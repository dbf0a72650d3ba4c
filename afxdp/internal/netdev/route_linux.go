package netdev

import (
	"fmt"
	"net/netip"
	"syscall"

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
	return r, k.Type == unix.RTN_UNICAST && k.LinkIndex == w.index && k.Encap == nil && state.Has(r.Source)
}

// A neighbour mirrors an entry of the kernel's table that has an Ethernet address.
type neighbour struct {
	mac   [6]byte
	stale bool // the entry is stale, and the kernel has not been asked to confirm it
}

func neighbourOf(n *netlink.Neigh) (neighbour, bool) {
	const usable = unix.NUD_PERMANENT | unix.NUD_NOARP | unix.NUD_REACHABLE | unix.NUD_STALE | unix.NUD_DELAY | unix.NUD_PROBE
	if n.State&usable == 0 || len(n.HardwareAddr) != 6 {
		return neighbour{}, false
	}
	return neighbour{mac: [6]byte(n.HardwareAddr), stale: n.State == unix.NUD_STALE}, true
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
		w.setNeighbour(hop, neighbour{}, false)
	}
}

func (w *Watcher) neighbourEvent(m syscall.NetlinkMessage) {
	if len(m.Data) < unix.SizeofNdMsg {
		return
	}
	if k, err := netlink.NeighDeserialize(m.Data); err == nil && k.IP != nil && k.Flags&netlink.NTF_PROXY == 0 {
		n, ok := neighbourOf(k)
		w.setNeighbour(addrOf(k.IP), n, ok && m.Header.Type == unix.RTM_NEWNEIGH)
	}
}

func (w *Watcher) setNeighbour(hop netip.Addr, n neighbour, present bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if present {
		w.neighbours[hop] = n
	} else {
		delete(w.neighbours, hop)
	}
	// If the lower half overflows, the only harm is a needless route lookup.
	w.version.Add(1)
}

func (w *Watcher) loadNeighbours() error {
	all, err := dump(func() ([]netlink.Neigh, error) { return w.tables.NeighList(w.index, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list neighbours: %w", err)
	}
	table := make(map[netip.Addr]neighbour)
	for i := range all {
		if n, ok := neighbourOf(&all[i]); ok {
			table[addrOf(all[i].IP)] = n
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.neighbours = table
	return nil
}
