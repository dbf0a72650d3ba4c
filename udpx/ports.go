package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/progress"
)

// A socket is a link with one port: a socketLink or a portableLink.
type socket interface {
	Link
	ICMPWatcher
	Vacate(flows []Route) (release func(Route), err error)
	// setMembership joins or leaves a group. An empty name lets the system choose the interface.
	setMembership(group netip.Addr, iface string, join bool) error
}

// A port is one of the sockets of a portLink.
type port struct {
	socket
	number uint16 // as in Route.Port
	unsent bool   // it has trains to flush
}

// A portLink is what Sockets opens: the socket at the link's own port, and one
// for each spare port. Each has its own queues, so one that is full holds up no other.
type portLink struct {
	port
	cfg      socketConfig // its host is nil once closed
	follower follower     // idle without Sockets.Interface
	report   func(ICMPError, []byte)

	spares   []*port
	watch    spareWatch
	reserved *port // of the last reservation
	turn     uint  // counts the calls of Recv, so that each port gets to go first

	waker   *Waker // the last that Arm was given, while it follows the sockets
	armedAt uint64 // RxCalls then
}

// unwatchAfter is how many fruitful polls without an Arm show that the caller
// has stopped sleeping.
const unwatchAfter = 64

// OpenPort implements [PortOpener].
func (l *portLink) OpenPort() (uint16, error) { return l.openSpare(0) }

func (l *portLink) openSpare(number uint16) (uint16, error) {
	if l.cfg.host == nil {
		return 0, net.ErrClosed
	}
	cfg, s := l.cfg, new(port)
	cfg.LinkConfig = LinkConfig{Addr: netip.AddrPortFrom(cfg.Addr.Addr(), number), DontFragment: cfg.DontFragment}
	cfg.ReuseAddr, cfg.freeBind = false, number != 0
	err := l.cfg.host.Do(func() (err error) {
		s.socket, err = cfg.open()
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("open a spare port: %w", err)
	}
	s.number = s.Info().LocalAddr.Port()
	if err := l.watch.add(s); err != nil {
		l.watch.remove(s)
		return 0, errors.Join(fmt.Errorf("watch a spare port: %w", err), s.Close())
	}
	s.watchICMP(l.report)
	l.spares = append(l.spares, s)
	return s.number, nil
}

// ClosePort implements [PortOpener].
func (l *portLink) ClosePort(number uint16) {
	s := l.find(number)
	if s == &l.port {
		return
	}
	l.unwatch() // The last spare takes the epoll instance with it.
	l.watch.remove(s)
	_ = l.retire(s.socket) // A UDP socket has nothing to report then.
	l.spares = slices.DeleteFunc(l.spares, func(o *port) bool { return o == s })
}

// retire closes a socket, once it has counted its drops.
func (l *portLink) retire(s socket) error {
	l.unwatch()
	s.Stats()
	return s.Close()
}

// find returns the spare port of that number, or else the link's own.
func (l *portLink) find(number uint16) *port {
	for _, s := range l.spares {
		if s.number == number {
			return s
		}
	}
	return &l.port
}

// WatchICMP implements [ICMPWatcher]. The portable path reports nothing.
func (l *portLink) WatchICMP(report func(ICMPError, []byte)) {
	l.report = report
	l.watchICMP(report)
	for _, s := range l.spares {
		s.watchICMP(report)
	}
}

func (s *port) watchICMP(report func(ICMPError, []byte)) {
	if report != nil {
		s.WatchICMP(func(e ICMPError, quote []byte) {
			e.Port = s.number
			report(e, quote)
		})
	}
}

// Vacate stops listening, so that a server can restart while its old process
// drains. From then on only the given flows arrive, after what was queued already.
// Others get "port unreachable" until a link of the same user binds the port, and
// then go to that link. After an error the link is still listening.
//
// A flow is a route's Peer and Local. An unset Local is the address that the
// system sends from. Spare ports stay open, so their routes are ignored. Every
// context of a port must vacate. Until all have, a datagram may arrive at any
// of them, and afterwards a flow that several have named arrives at one. release
// gives up a flow too. It takes the route as it is in flows, and ignores any other.
//
// Package rxd finds this method by [As]. So a wrapper that would keep the
// successor from working has one that fails.
func (l *portLink) Vacate(flows []Route) (release func(Route), err error) {
	already := l.follower.vacated.Swap(true)
	l.changeOver()
	release, err = l.socket.Vacate(flows)
	l.follower.vacated.Store(already || err == nil)
	return release, err
}

func (l *portLink) JoinGroup(group netip.Addr, iface string) error {
	return l.membership(group, iface, true)
}

func (l *portLink) LeaveGroup(group netip.Addr, iface string) error {
	return l.membership(group, iface, false)
}

func (l *portLink) membership(group netip.Addr, iface string, join bool) error {
	switch local := l.Info().LocalAddr.Addr(); {
	case !group.IsMulticast():
		return fmt.Errorf("%v is not a multicast address", group)
	case group.Is6() && local.Is4():
		return fmt.Errorf("the socket is bound to %v, which is IPv4", local)
	case !local.IsUnspecified() && local.WithZone("") != group.WithZone(""):
		return fmt.Errorf("the socket is bound to %v; bind a wildcard address to receive multicast", local)
	}
	l.changeOver()
	iface = cmp.Or(iface, group.Zone())
	err := l.setMembership(group, iface, join)
	if f := &l.follower; err == nil && f.family != nil && (iface == "" || iface == l.cfg.Interface) {
		f.groups[group] = struct{}{}
		if !join {
			delete(f.groups, group)
		}
	}
	return err
}

func (l *portLink) Recv(pkts []Packet) (int, error) {
	if l.waker != nil && l.cfg.stats.RxCalls-l.armedAt >= unwatchAfter {
		l.unwatch()
	}
	if l.follower.isChanging() {
		if n, err := l.recvFormer(pkts); n > 0 || err != nil {
			return n, err
		}
	}
	if len(l.spares) == 0 {
		return l.socket.Recv(pkts)
	}
	ready := l.watch.ready(l.spares)
	l.turn++
	n, ports := 0, uint(len(ready)+1)
	for k := uint(0); k < ports && n < len(pkts); k++ {
		s := &l.port
		if i := (l.turn + k) % ports; i > 0 {
			s = ready[i-1]
		}
		got, err := s.Recv(pkts[n:])
		if err != nil && s == &l.port { // A broken spare is taken for a silent one, which its user then leaves.
			return 0, err
		}
		for end := n + got; n < end; n++ {
			pkts[n].Route.Port = s.number
		}
	}
	return n, nil
}

// Reserve sends from the link's own port if the route's has been closed.
func (l *portLink) Reserve(r *Route, size int) []byte {
	if l.follower.isChanging() {
		l.changeOver()
	}
	l.reserved = &l.port
	if r.Port != 0 {
		l.reserved = l.find(r.Port)
	}
	return l.reserved.Reserve(r, size)
}

func (l *portLink) Commit(t Train) {
	l.reserved.Commit(t)
	l.reserved.unsent = true
}

func (l *portLink) Flush(failed func(Failure)) (pending bool) {
	l.unsent = l.socket.Flush(failed)
	pending = l.unsent
	for _, s := range l.spares {
		s.unsent = s.unsent && s.Flush(failed)
		pending = pending || s.unsent
	}
	return pending
}

func (l *portLink) Arm(w *Waker) bool {
	if l.waker != w {
		l.unwatch()
	}
	l.waker, l.armedAt = w, l.cfg.stats.RxCalls
	l.follower.waker.Store(w)
	return l.follower.isChanging() || l.socket.Arm(w) || l.watch.arm(l.spares, w)
}

// unwatch spares polled sockets the kernel's wake-up calls. It must also precede
// the closing of any descriptor that Arm has had followed.
func (l *portLink) unwatch() {
	if l.waker != nil {
		(*progress.Parker)(l.waker).Mute()
		l.waker = nil
	}
}

// Stats asks every socket, because each then adds its drops to the counters that they share.
func (l *portLink) Stats() LinkStats {
	if l.follower.former != nil {
		l.follower.former.Stats()
	}
	for _, s := range l.spares {
		s.Stats()
	}
	return l.socket.Stats()
}

func (l *portLink) Close() error {
	if l.cfg.host == nil {
		return nil
	}
	for len(l.spares) > 0 {
		l.ClosePort(l.spares[0].number)
	}
	if l.cfg.Interface != "" {
		l.unfollow()
	}
	l.cfg.host.Close()
	l.cfg.host = nil
	return l.retire(l.socket)
}
