package udpx

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
)

// A socket is a link with one port: a socketLink or a portableLink.
type socket interface {
	Link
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
	follower *follower    // nil without Sockets.Interface
	report   func(ICMPError, []byte)

	spares   []*port
	watch    spareWatch
	reserved *port     // of the last reservation
	turn     uint      // counts the calls of Recv, so that each port gets to go first
	retired  LinkStats // of the sockets that have closed
}

func (s socketConfig) open() (socket, error) {
	if s.Portable {
		return openPortable(s)
	}
	return openNative(s)
}

// Unwrap implements [Wrapper].
func (l *portLink) Unwrap() Link { return l.socket }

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
	l.watch.remove(s)
	l.retire(s.socket)
	l.spares = slices.DeleteFunc(l.spares, func(o *port) bool { return o == s })
	if len(l.spares) == 0 {
		l.watch.close()
	}
}

func (l *portLink) retire(s socket) {
	l.retired.add(s.Stats())
	_ = s.Close() // A UDP socket has nothing to report then.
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
	if w, ok := s.socket.(ICMPWatcher); ok && report != nil {
		w.WatchICMP(func(e ICMPError, quote []byte) {
			e.Port = s.number
			report(e, quote)
		})
	}
}

// A vacater is a socket that can leave its port to a successor.
type vacater interface {
	Vacate(flows []Route) (release func(Route), err error)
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
	if f := l.follower; f != nil {
		already := f.vacated.Swap(true)
		defer func() { f.vacated.Store(already || err == nil) }()
		l.changeOver()
	}
	if v, ok := l.socket.(vacater); ok {
		return v.Vacate(flows)
	}
	return nil, fmt.Errorf("portable sockets cannot vacate their port: %w", errors.ErrUnsupported)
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
	if l.follower != nil {
		l.changeOver()
	}
	iface = cmp.Or(iface, group.Zone())
	err := l.setMembership(group, iface, join)
	if f := l.follower; err == nil && f != nil && (iface == "" || iface == l.cfg.Interface) {
		f.groups[group] = struct{}{}
		if !join {
			delete(f.groups, group)
		}
	}
	return err
}

func (l *portLink) Recv(pkts []Packet) (int, error) {
	if l.follower != nil {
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
	if l.follower != nil {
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
	return l.follower.arm(w) || l.socket.Arm(w) || len(l.spares) > 0 && l.watch.arm(l.spares, w)
}

func armEach(spares []*port, w *Waker) (ready bool) {
	return slices.ContainsFunc(spares, func(s *port) bool { return s.Arm(w) })
}

func (l *portLink) Stats() LinkStats {
	sum := l.socket.Stats()
	sum.add(l.retired)
	if f := l.follower; f != nil && f.former != nil {
		sum.add(f.former.Stats())
	}
	for _, s := range l.spares {
		sum.add(s.Stats())
	}
	return sum
}

// add leaves out Extra, which sockets do not have.
func (s *LinkStats) add(o LinkStats) {
	s.RxPackets += o.RxPackets
	s.RxBytes += o.RxBytes
	s.TxPackets += o.TxPackets
	s.TxBytes += o.TxBytes
	s.RxCalls += o.RxCalls
	s.TxCalls += o.TxCalls
	s.RxDropped += o.RxDropped
	s.TxErrors += o.TxErrors
}

func (l *portLink) Close() error {
	for len(l.spares) > 0 {
		l.ClosePort(l.spares[0].number)
	}
	if l.follower != nil {
		l.unfollow()
	}
	if l.cfg.host != nil {
		l.cfg.host.Close()
		l.cfg.host = nil
	}
	return l.socket.Close()
}
