package netdev

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A State is an interface at one moment. It is never modified.
type State struct {
	Name  string
	Up    bool // and it has a carrier
	MAC   [6]byte
	MTU   int
	Addrs []netip.Addr // without zones
	Err   error        // if not nil, the watcher has stopped for this reason

	// Active lists the NICs that carry the interface's traffic now, by their
	// place in Interface.NICs. A bond's spare and failed members do not.
	Active []int
}

// A Watcher follows one interface. It is safe for concurrent use, from any
// network namespace.
type Watcher struct {
	index   int
	nics    []NIC
	news    *hostnet.News
	tables  *netlink.Handle // for requests that may wait for the kernel's RTNL lock
	lookups *netlink.Handle // for Route, which must not queue behind those
	running sync.WaitGroup

	// These are nil if the kernel has no IPsec.
	ipsecNews *hostnet.News
	policies  atomic.Pointer[policies]

	state   atomic.Pointer[State]
	version atomic.Uint64 // a Version

	mu         sync.Mutex
	neighbours map[netip.Addr]neighbour
}

// A Version changes when earlier answers of a Watcher may have become wrong.
// Its upper half counts changes that affect State and Route, and its lower half
// those of neighbours.
type Version uint64

// routeStep advances a Version's upper half.
const routeStep = 1 << 32

// SameRoutes reports whether only neighbours changed between v and u.
func (v Version) SameRoutes(u Version) bool { return v/routeStep == u/routeStep }

// Watch follows an interface in the thread's network namespace. It calls changed
// after each new State or IPsec policy.
func Watch(iface Interface, changed func()) (*Watcher, error) {
	w := &Watcher{index: iface.Index, nics: iface.NICs}
	if err := w.open(); err != nil {
		w.Close()
		return nil, fmt.Errorf("watch the interface: %w", err)
	}
	if w.ipsecNews != nil {
		w.loadPolicies()
		w.ipsecNews.Follow(func([]syscall.NetlinkMessage) {
			w.loadPolicies()
			changed()
		})
	}
	w.news.Follow(func(events []syscall.NetlinkMessage) {
		before := w.State()
		if before.Err != nil {
			return
		}
		if err := w.apply(events); err != nil {
			w.setState(&State{Name: before.Name, Err: err})
		}
		if w.State() != before {
			changed()
		}
	})
	return w, nil
}

// open subscribes before it reads the tables, so that no change falls between.
func (w *Watcher) open() (err error) {
	w.news, err = hostnet.Subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return err
	}
	const policyGroup, expiryGroup = 4, 2 // XFRMNLGRP_POLICY and XFRMNLGRP_EXPIRE
	protocols := []int{unix.NETLINK_ROUTE}
	w.ipsecNews, err = hostnet.Subscribe(unix.NETLINK_XFRM, policyGroup, expiryGroup)
	if err == nil {
		protocols = append(protocols, unix.NETLINK_XFRM)
	} else if !errors.Is(err, unix.EPROTONOSUPPORT) {
		return fmt.Errorf("follow IPsec policies: %w", err)
	}
	w.tables, err = netlink.NewHandle(protocols...)
	if err != nil {
		return err
	}
	w.lookups, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	return w.reload()
}

// State returns the interface's latest state.
func (w *Watcher) State() *State { return w.state.Load() }

// Version returns the current version, which is never zero. Read it before asking questions.
func (w *Watcher) Version() Version { return Version(w.version.Load()) }

func (w *Watcher) setState(s *State) {
	w.state.Store(s)
	w.version.Add(routeStep)
}

// apply takes a batch of events, or nil if some were lost.
func (w *Watcher) apply(events []syscall.NetlinkMessage) error {
	if events == nil {
		return w.reload()
	}
	for _, m := range events {
		switch m.Header.Type {
		case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
			if len(m.Data) < unix.SizeofNdMsg {
				continue
			}
			if k, err := netlink.NeighDeserialize(m.Data); err == nil && k.LinkIndex == w.index && k.IP != nil && k.Flags&netlink.NTF_PROXY == 0 {
				w.setNeighbour(k, m.Header.Type == unix.RTM_NEWNEIGH)
			}
		case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWADDR, unix.RTM_DELADDR:
			if !w.follows(m.Data) {
				// When an interface goes, the kernel drops its IPv4 routes
				// without announcing them.
				w.version.Add(routeStep)
			} else if err := w.loadState(); err != nil {
				return err
			}
		default:
			w.version.Add(routeStep)
		}
	}
	return nil
}

// follows reports whether the State depends on the interface that a link or address
// message is about. Both have its index in the same place.
func (w *Watcher) follows(message []byte) bool {
	if len(message) < 8 {
		return false
	}
	index := int(binary.NativeEndian.Uint32(message[4:]))
	return index == w.index || slices.ContainsFunc(w.nics, func(nic NIC) bool { return nic.Index == index })
}

// reload reads the tables anew. Until it has a neighbour again, the socket sends there.
func (w *Watcher) reload() error {
	all, err := dump(func() ([]netlink.Neigh, error) { return w.tables.NeighList(w.index, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list neighbours: %w", err)
	}
	w.mu.Lock()
	w.neighbours = make(map[netip.Addr]neighbour)
	w.mu.Unlock()
	for i := range all {
		w.setNeighbour(&all[i], true)
	}
	return w.loadState()
}

func (w *Watcher) loadState() error {
	link, err := w.tables.LinkByIndex(w.index)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return fmt.Errorf("the interface was removed: %w", unix.ENODEV)
	}
	if err != nil {
		return fmt.Errorf("read the interface's state: %w", err)
	}
	addrs, err := listAddrs(w.tables, link)
	if err != nil {
		return err
	}
	attrs := link.Attrs()
	s := &State{Name: attrs.Name, Up: isUp(attrs), MTU: attrs.MTU, Addrs: addrs}
	copy(s.MAC[:], attrs.HardwareAddr)
	for i, nic := range w.nics {
		if w.isActive(nic) {
			s.Active = append(s.Active, i)
		}
	}
	w.setState(s)
	return nil
}

func isUp(attrs *netlink.LinkAttrs) bool {
	const up = unix.IFF_UP | unix.IFF_LOWER_UP
	return attrs.RawFlags&up == up
}

// isActive reports whether the kernel would send and receive through a NIC, if
// the interface above it is up. In case of doubt it says no, which leaves the
// traffic to the kernel.
func (w *Watcher) isActive(nic NIC) bool {
	if nic.master == 0 {
		return true
	}
	link, err := w.tables.LinkByIndex(nic.Index)
	if err != nil {
		return false
	}
	attrs := link.Attrs()
	member, inBond := attrs.Slave.(*netlink.BondSlave)
	spare := inBond && (member.State != netlink.BondStateActive || member.MiiStatus != netlink.BondLinkUp)
	return !spare && attrs.MasterIndex == nic.master && isUp(attrs)
}

// dump repeats a listing that a change has disturbed. On a host that never
// holds still, it makes do with the last.
func dump[T any](list func() ([]T, error)) (all []T, err error) {
	for range 8 {
		all, err = list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return all, err
		}
	}
	return all, nil
}

func addrOf(ip []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}

// Close stops the watcher, and waits for a call of changed to return. No other
// call may be in progress.
func (w *Watcher) Close() {
	w.news.Close()
	w.ipsecNews.Close()
	w.running.Wait()
	for _, h := range []*netlink.Handle{w.tables, w.lookups} {
		if h != nil {
			h.Close()
		}
	}
}
