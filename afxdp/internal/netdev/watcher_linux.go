package netdev

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrGone means that the interface has left the network namespace.
var ErrGone = fmt.Errorf("the interface was removed: %w", unix.ENODEV)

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

// Has reports whether a is one of the interface's addresses.
func (s *State) Has(a netip.Addr) bool { return slices.Contains(s.Addrs, a.WithZone("")) }

// A Watcher follows one interface. It is safe for concurrent use, from any
// network namespace.
type Watcher struct {
	index   int
	nics    []NIC
	events  *os.File
	tables  *netlink.Handle // for requests that may wait for the kernel's RTNL lock
	lookups *netlink.Handle // for Route, which must not queue behind those
	running sync.WaitGroup
	ipsec   ipsecWatch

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

// Watch reads the state of an interface in the thread's network namespace.
// Changes are held back until Start.
func Watch(iface Interface) (*Watcher, error) {
	w := &Watcher{index: iface.Index, nics: iface.NICs}
	w.version.Store(routeStep) // so that the zero Version is out of date
	if err := w.open(); err != nil {
		w.Close()
		return nil, fmt.Errorf("watch the interface: %w", err)
	}
	return w, nil
}

// subscribe returns a netlink socket that gets the events of some groups.
func subscribe(protocol int, groups ...int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, err
	}
	addr := unix.SockaddrNetlink{Family: unix.AF_NETLINK}
	for _, g := range groups {
		addr.Groups |= 1 << (g - 1)
	}
	if err := unix.Bind(fd, &addr); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// open subscribes before it reads the tables, so that no change falls between.
func (w *Watcher) open() (err error) {
	w.events, err = subscribe(unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return err
	}
	if err := w.openIPsec(); err != nil {
		return err
	}
	w.tables, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	w.lookups, err = netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	return w.reload()
}

// Start follows changes, and calls changed after each new State or IPsec policy.
func (w *Watcher) Start(changed func()) {
	if w.ipsec.events != nil {
		w.running.Go(func() { w.followIPsec(changed) })
	}
	w.running.Go(func() {
		buf := make([]byte, 64<<10)
		for {
			before := w.State()
			err := w.follow(buf)
			if errors.Is(err, os.ErrClosed) {
				return
			}
			if err != nil {
				w.setState(&State{Name: before.Name, Err: err})
			}
			if w.State() != before {
				changed()
			}
			if err != nil {
				return
			}
		}
	})
}

// State returns the interface's latest state.
func (w *Watcher) State() *State { return w.state.Load() }

// Version returns the current version. Read it before asking questions.
func (w *Watcher) Version() Version { return Version(w.version.Load()) }

func (w *Watcher) setState(s *State) {
	w.state.Store(s)
	w.version.Add(routeStep)
}

// follow waits for one batch of events and applies it.
func (w *Watcher) follow(buf []byte) error {
	n, err := w.events.Read(buf)
	if errors.Is(err, unix.ENOBUFS) {
		return w.resync(buf)
	}
	if err != nil {
		return err
	}
	msgs, err := syscall.ParseNetlinkMessage(buf[:n])
	if err != nil {
		return w.resync(buf)
	}
	for _, m := range msgs {
		switch m.Header.Type {
		case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
			if subject(m) == w.index {
				w.neighbourEvent(m)
			}
		case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_NEWADDR, unix.RTM_DELADDR:
			if !w.follows(subject(m)) {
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

// subject returns the index of the interface that a link, address or neighbour
// message is about. All three have it in the same place.
func subject(m syscall.NetlinkMessage) int {
	if len(m.Data) < 8 {
		return 0
	}
	return int(binary.NativeEndian.Uint32(m.Data[4:]))
}

// follows reports whether the State depends on the interface with that index.
func (w *Watcher) follows(index int) bool {
	return index == w.index || slices.ContainsFunc(w.nics, func(nic NIC) bool { return nic.Index == index })
}

// resync recovers from lost events. Those still queued are older than the lost
// ones, and would undo what reload finds.
func (w *Watcher) resync(buf []byte) error {
	if discard(w.events, buf) != nil {
		return os.ErrClosed
	}
	return w.reload()
}

// discard drops the events that are queued.
func discard(events *os.File, buf []byte) error {
	conn, err := events.SyscallConn()
	if err != nil {
		return err
	}
	return conn.Control(func(fd uintptr) {
		for {
			if _, err := unix.Read(int(fd), buf); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
		}
	})
}

func (w *Watcher) reload() error {
	if err := w.loadNeighbours(); err != nil {
		return err
	}
	return w.loadState()
}

func (w *Watcher) loadState() error {
	link, err := w.tables.LinkByIndex(w.index)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return ErrGone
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
	if member, ok := attrs.Slave.(*netlink.BondSlave); ok {
		if member.State != netlink.BondStateActive || member.MiiStatus != netlink.BondLinkUp {
			return false
		}
	}
	return attrs.MasterIndex == nic.master && isUp(attrs)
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
	_, _ = w.events.Close(), w.ipsec.events.Close() // A nil file only returns an error.
	w.running.Wait()
	for _, h := range []*netlink.Handle{w.tables, w.lookups, w.ipsec.handle} {
		if h != nil {
			h.Close()
		}
	}
}
