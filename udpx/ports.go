package udpx

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/udpfab/udpfab/internal/hostnet"
)

// A socket is a link with one port: a socketLink or a portableLink.
type socket interface {
	Link
	Multicaster
}

// errReopened is how Recv fails on a socket that has a successor.
var errReopened = errors.New("the socket has been opened again")

// A portLink is what Sockets opens: the socket at the link's own port, and one
// for each spare port. Each has its own queues, so one that is full holds up no other.
type portLink struct {
	socket
	driver Sockets
	cfg    LinkConfig
	host   *hostnet.Network // nil once closed
	report func(ICMPError, []byte)

	spares   []*spare
	watch    spareWatch
	reserved *spare    // of the last reservation; nil: the link's own port
	turn     int       // counts the calls of Recv, so that each port gets to go first
	retired  LinkStats // of the sockets that have closed
}

type spare struct {
	socket
	port   uint16
	unsent bool // it has trains to flush
}

func openPorts(s Sockets, cfg LinkConfig) (Link, error) {
	own, err := s.openSocket(cfg)
	if err != nil {
		return nil, err
	}
	return &portLink{socket: own, driver: s, cfg: cfg, host: hostnet.Current()}, nil
}

func (s Sockets) openSocket(cfg LinkConfig) (socket, error) {
	open := openNative
	if s.Portable {
		open = openPortable
	}
	l, err := open(s, cfg)
	if err != nil {
		return nil, err
	}
	return l.(socket), nil
}

// Unwrap implements [Wrapper].
func (l *portLink) Unwrap() Link { return l.socket }

// OpenPort implements [PortOpener].
func (l *portLink) OpenPort() (uint16, error) {
	if l.host == nil {
		return 0, net.ErrClosed
	}
	cfg := LinkConfig{Addr: netip.AddrPortFrom(l.cfg.Addr.Addr(), 0), DontFragment: l.cfg.DontFragment}
	s := new(spare)
	err := l.host.Do(func() (err error) {
		s.socket, err = l.driver.openSocket(cfg)
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("open a spare port: %w", err)
	}
	s.port = s.Info().LocalAddr.Port()
	if err := l.watch.add(s); err != nil {
		return 0, errors.Join(fmt.Errorf("watch a spare port: %w", err), s.Close())
	}
	s.watchICMP(l.report)
	l.spares = append(l.spares, s)
	return s.port, nil
}

// ClosePort implements [PortOpener].
func (l *portLink) ClosePort(port uint16) {
	s := l.find(port)
	if s == nil {
		return
	}
	l.watch.remove(s)
	l.retired.add(s.Stats())
	_ = s.Close() // A UDP socket has nothing to report then.
	l.spares = slices.DeleteFunc(l.spares, func(o *spare) bool { return o == s })
	if len(l.spares) == 0 {
		l.watch.close()
	}
}

// WatchICMP implements [ICMPWatcher]. The portable path reports nothing.
func (l *portLink) WatchICMP(report func(ICMPError, []byte)) {
	l.report = report
	watchICMP(l.socket, report)
	for _, s := range l.spares {
		s.watchICMP(report)
	}
}

func (s *spare) watchICMP(report func(ICMPError, []byte)) {
	if report == nil {
		return
	}
	watchICMP(s.socket, func(e ICMPError, quote []byte) {
		e.Port = s.port
		report(e, quote)
	})
}

func watchICMP(s socket, report func(ICMPError, []byte)) {
	if w, ok := s.(ICMPWatcher); ok && report != nil {
		w.WatchICMP(report)
	}
}

func (l *portLink) find(port uint16) *spare {
	for _, s := range l.spares {
		if s.port == port {
			return s
		}
	}
	return nil
}

func (l *portLink) Recv(pkts []Packet) (int, error) {
	if len(l.spares) == 0 {
		return l.recvOwn(pkts)
	}
	ready := l.watch.ready(l.spares)
	l.turn = (l.turn + 1) % maxTurn
	n := 0
	for k := 0; k <= len(ready) && n < len(pkts); k++ {
		i := (l.turn + k) % (len(ready) + 1)
		if i < len(ready) {
			n += ready[i].recv(pkts[n:])
			continue
		}
		got, err := l.recvOwn(pkts[n:])
		if err != nil {
			return 0, err
		}
		n += got
	}
	return n, nil
}

// recvOwn reads the link's own port, and changes to a new socket if there is one.
func (l *portLink) recvOwn(pkts []Packet) (int, error) {
	n, err := l.socket.Recv(pkts)
	if err == nil || !errors.Is(err, errReopened) {
		return n, err
	}
	old := l.socket
	next, err := old.(interface{ successor() (socket, error) }).successor()
	if err != nil {
		return 0, err
	}
	l.socket = next
	watchICMP(next, l.report)
	l.retired.add(old.Stats())
	return 0, old.Close()
}

// maxTurn keeps the count of turns from overflowing.
const maxTurn = 1 << 20

// recv takes a broken spare for a silent one, which its user then leaves.
func (s *spare) recv(pkts []Packet) int {
	n, _ := s.Recv(pkts)
	for i := range n {
		pkts[i].Route.Port = s.port
	}
	return n
}

// Reserve sends from the link's own port if the route's has been closed.
func (l *portLink) Reserve(r *Route, size int) []byte {
	l.reserved = nil
	if r.Port != 0 {
		l.reserved = l.find(r.Port)
	}
	if l.reserved == nil {
		return l.socket.Reserve(r, size)
	}
	return l.reserved.Reserve(r, size)
}

func (l *portLink) Commit(t Train) {
	if l.reserved == nil {
		l.socket.Commit(t)
		return
	}
	l.reserved.Commit(t)
	l.reserved.unsent = true
}

func (l *portLink) Flush(failed func(Failure)) (pending bool) {
	pending = l.socket.Flush(failed)
	for _, s := range l.spares {
		if s.unsent {
			s.unsent = s.Flush(failed)
			pending = pending || s.unsent
		}
	}
	return pending
}

func (l *portLink) Arm(w *Waker) bool {
	return l.socket.Arm(w) || len(l.spares) > 0 && l.watch.arm(l.spares, w)
}

func armEach(spares []*spare, w *Waker) (ready bool) {
	return slices.ContainsFunc(spares, func(s *spare) bool { return s.Arm(w) })
}

func (l *portLink) Stats() LinkStats {
	sum := l.socket.Stats()
	sum.add(l.retired)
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
		l.ClosePort(l.spares[0].port)
	}
	if l.host != nil {
		l.host.Close()
		l.host = nil
	}
	return l.socket.Close()
}
